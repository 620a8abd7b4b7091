//! The weight products in C.

use mie_core::ops::{experts, hyper_connection, linear};

use super::*;

operators! {
    /// `x . W^T + bias`, where W is the weight times its scales.
    /// Outputs: out, [.., N] or [.., G, N] in x's dtype.
    fn linear -> 1;

    struct mie_linear_args {
        /// [.., K], or [.., G, K] for a stack of weights.
        x: Tensor,
        /// [N, K] or [G, N, K] of floats, e4m3 or int8; [.., K / 2] bytes of MXFP4; or [.., K / 8] int32 of int4.
        weight: Tensor,
        /// For a quantised weight: one for each block of rows and columns. With bytes, e8m0 or uint8 means MXFP4.
        scale: Tensor | None,
        /// [N] or [G, N]
        bias: Tensor | None,
        /// Gives `x . W + bias`, so N and K change places in x, bias and out.
        transposed: Flag = 0,
    }
    into Problem::Linear(linear::Args);

    /// Each token's weighted sum of the gated MLPs that it picked.
    /// Outputs: out, like x.
    fn experts -> 1;

    struct mie_experts_args {
        /// [T, H]
        x: Tensor,
        /// [T, P]; -1 skips a pick.
        topk_ids: Tensor,
        /// [T, P]
        topk_weights: Tensor,
        /// [E, 2I, H], in any format of `mie_linear`.
        gate_up: Tensor,
        /// [E, H, I], likewise.
        down: Tensor,
        /// With "silu", each half of gate_up has its own rows of scales.
        gate_up_scale: Tensor | None,
        down_scale: Tensor | None,
        /// [E, 2I]
        gate_up_bias: Tensor | None,
        /// [E, H]
        down_bias: Tensor | None,
        /// "silu", with the gate's rows first, or "swigluoai", with alternating rows.
        activation: Text = c"silu",
        /// Clamps the gate from above, and the up value from both sides.
        limit ? has_limit: Float | None,
    }
    into Problem::Experts(experts::Args) with { grad: None };

    /// The gradient of `mie_experts`.
    /// Outputs: dx and dtopk_weights, each like its input.
    fn experts_backward -> 2;

    struct mie_experts_backward_args {
        /// [T, H]
        (grad): Tensor,
        /// The arguments of the forward call.
        (forward): Forward<mie_experts_args>,
    }
    into Problem::Experts(experts::Args) with { grad: Some(grad), ..forward };

    /// DeepSeek-V4's hyper-connection before a sublayer, or its head. All is in f32 until x is stored.
    /// Outputs: x, [T, H] in the dtype of streams; post, f32 [T, n]; comb, f32 [T, n, n]. For the head, the last two have
    /// 0 for n.
    fn hyper_connection -> 3;

    struct mie_hyper_connection_args {
        /// [T, n, H]
        streams: Tensor,
        /// [n * (n + 2), n * H], with the rows of pre, post and comb; or [n, n * H] for the head.
        weight: Tensor,
        /// [3], or [1] for the head.
        scale: Tensor,
        /// One for each row of weight.
        bias: Tensor,
        /// Of Sinkhorn's normalisation.
        iterations: Int = 20,
        /// Added to pre, to comb's softmax and to the sums that divide comb.
        epsilon: Float = 1e-06,
        /// Added to the mean square of a token's streams.
        norm_epsilon: Float = 1e-06,
    }
    into Problem::HyperConnection(hyper_connection::Args);
}
