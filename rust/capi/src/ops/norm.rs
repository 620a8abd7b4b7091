//! The norms in C.

use mie_core::ops::norm;

use super::*;

pub type mie_adaln_v2_args = mie_adaln_args;

operator! {
    /// `layernorm(x) * (1 + scale) + shift`.
    /// Outputs: out, like x.
    fn adaln;
    /// `mie_adaln` for x [B, S, H], with statistics.
    /// Outputs: out; mean and rstd, [B, S, 1] in x's dtype.
    fn adaln_v2;

    struct mie_adaln_args {
        /// [.., S, H]
        x: *const mie_tensor,
        /// [.., H], [.., 1, H] or [.., S, H]; leading sizes of 1 broadcast.
        scale: *const mie_tensor,
        /// Shaped as scale may be.
        shift: *const mie_tensor,
        /// Optional. [H]
        weight: *const mie_tensor,
        /// Optional. [H]
        bias: *const mie_tensor,
        /// Default 1e-05.
        epsilon: f64 = 1e-05,
    }
    into Problem::Norm(norm::AdalnArgs) with |name| { statistics: name == "adaln_v2" };
}

operator! {
    /// Layer normalisation.
    /// Outputs: out; mean and rstd in the input's dtype, with a 1 for each normalised axis.
    fn layernorm;

    struct mie_layernorm_args {
        input: *const mie_tensor,
        /// The trailing sizes of input.
        normalized_shape[normalized_shape_count]: *const i64,
        /// Optional. Of normalized_shape; the input's dtype or f32.
        weight: *const mie_tensor,
        /// Optional.
        bias: *const mie_tensor,
        /// Default 1e-05.
        eps: f64 = 1e-05,
        /// 0, 1 or 2; 2 needs f16. Default 0.
        impl_mode: i64,
    }
    into Problem::Norm(norm::LayernormArgs);
}

operator! {
    /// `input * gamma / sqrt(mean(input^2) + epsilon)`, over the trailing axes that gamma spans.
    /// Outputs: out, like input; rstd, f32, with a 1 for each normalised axis.
    fn npu_rms_norm;

    struct mie_npu_rms_norm_args {
        input: *const mie_tensor,
        /// Trailing sizes of input; bf16, f16 or f32.
        gamma: *const mie_tensor,
        /// Default 1e-06.
        epsilon: f64 = 1e-06,
    }
    into Problem::Norm(norm::RmsArgs);
}
