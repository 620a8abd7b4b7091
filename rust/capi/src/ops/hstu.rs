//! `hstu_attention` and `hstu_attention_backward` in C.

use mie_core::ops::hstu;

use super::*;

operators! {
    /// Jagged attention with weights `scale * silu(alpha * (q . k + rab)) * mask`.
    /// Outputs: out, [Tq, N, Dv].
    fn hstu_attention -> 1;

    struct mie_hstu_attention_args {
        /// [Tq, N, D]
        q: Tensor,
        /// [Tk, Nk, D]
        k: Tensor,
        /// [Tk, Nk, Dv]
        v: Tensor,
        /// [B + 1] offsets from 0.
        seq_offset_q: Tensor,
        /// [B + 1] offsets from 0.
        seq_offset_k: Tensor,
        max_seqlen_q: Size,
        max_seqlen_k: Size,
        /// [B or 1, N or 1, max_seqlen_q, max_seqlen_k], added before alpha.
        rab: Tensor | None,
        /// Shaped as rab may be; bool or floating; multiplies the weights.
        mask: Tensor | None,
        alpha: Float = 1.0,
        /// 0 means 1 / max_seqlen_q.
        scale: Float = 0.0,
        causal: Flag = 0,
        /// [B]: leading queries that see the whole history. Needs causal.
        num_context: Tensor | None,
        /// [B]: trailing keys, cached or not, that see only their own group of targets. Needs causal.
        num_target: Tensor | None,
        target_group_size: Size = 1,
        /// Above 0, a query sees only this many ranks back. All context tokens have the first rank, and all targets
        /// the last. This and the next two need causal, and exclude num_context and groups.
        max_attn_len: Size = 0,
        /// Above 0, the targets and this many ranks before them see past max_attn_len.
        min_full_attn_seq_len: Size = 0,
        /// Leading tokens, cached or not, that see the whole history.
        contextual_seq_len: Size = 0,
    }
    into Problem::Hstu(hstu::Args) with { grad: None, need_drab: false };

    /// The gradient of `mie_hstu_attention`.
    /// Outputs: dq, dk, dv and drab, each like its input; drab is [0] without rab.
    fn hstu_attention_backward -> 4;

    struct mie_hstu_attention_backward_args {
        /// [Tq, N, Dv]
        (grad): Tensor,
        /// The arguments of the forward call.
        (forward): Forward<mie_hstu_attention_args>,
        /// 0 spares the time and memory of drab, which is then [0].
        need_drab: Flag = 1,
    }
    into Problem::Hstu(hstu::Args) with { grad: Some(grad), ..forward };
}
