//! The norms in C.

use mie_core::ops::norm;

use super::*;

operators! {
    /// `layernorm(x) * (1 + scale) + shift`.
    /// Outputs: out, like x.
    fn adaln as AdaLn -> 1;
    /// `mie_adaln` for x [B, S, H], with statistics.
    /// Outputs: out; mean and rstd, [B, S, 1] in x's dtype.
    fn adaln_v2 as AdaLnV2 -> 3;

    struct mie_adaln_args {
        /// [.., S, H]
        x: Tensor,
        /// [.., H], [.., 1, H] or [.., S, H]; leading sizes of 1 broadcast.
        scale: Tensor,
        /// Shaped as scale may be.
        shift: Tensor,
        /// [H]
        weight: Tensor | None,
        /// [H]
        bias: Tensor | None,
        epsilon: Float | None = 1e-05,
    }
    into Problem::Norm(norm::AdalnArgs) with |name| { statistics: name == "adaln_v2" };

    /// Layer normalisation.
    /// Outputs: out; mean and rstd in the input's dtype, with a 1 for each normalised axis.
    fn layernorm as LayerNorm -> 3;

    struct mie_layernorm_args {
        input: Tensor,
        /// The trailing sizes of input.
        normalized_shape[normalized_shape_count]: Sizes,
        /// Of normalized_shape; the input's dtype or f32.
        weight: Tensor | None,
        bias: Tensor | None,
        eps: Float = 1e-05,
        /// 0, 1 or 2; 2 needs f16.
        impl_mode: Int = 0,
    }
    into Problem::Norm(norm::LayernormArgs);

    /// `input * gamma / sqrt(mean(input^2) + epsilon)`, over the trailing axes that gamma spans.
    /// Outputs: out, like input; rstd, f32, with a 1 for each normalised axis.
    fn npu_rms_norm -> 2;

    struct mie_npu_rms_norm_args {
        input: Tensor => [Spelt("Tensor self")],
        /// Trailing sizes of input; bf16, f16 or f32.
        gamma: Tensor,
        epsilon: Float = 1e-06,
    }
    into Problem::Norm(norm::RmsArgs);
}
