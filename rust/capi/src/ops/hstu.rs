//! `hstu_attention` and `hstu_attention_backward` in C.

use mie_core::ops::hstu;

use super::*;

operator! {
    /// Jagged attention with weights `scale * silu(alpha * (q . k + rab)) * mask`.
    /// Outputs: out, [Tq, N, Dv].
    fn hstu_attention;

    struct mie_hstu_attention_args {
        /// [Tq, N, D]
        q: *const mie_tensor,
        /// [Tk, Nk, D]
        k: *const mie_tensor,
        /// [Tk, Nk, Dv]
        v: *const mie_tensor,
        /// [B + 1] offsets from 0.
        seq_offset_q: *const mie_tensor,
        /// [B + 1] offsets from 0.
        seq_offset_k: *const mie_tensor,
        max_seqlen_q: i64,
        max_seqlen_k: i64,
        /// Optional. [B or 1, N or 1, max_seqlen_q, max_seqlen_k], added before alpha.
        rab: *const mie_tensor,
        /// Optional. Shaped as rab may be; bool or floating; multiplies the weights.
        mask: *const mie_tensor,
        /// Default 1.0.
        alpha: f64 = 1.0,
        /// 0 means 1 / max_seqlen_q. Default 0.0.
        scale: f64,
        /// Default 0.
        causal: i64,
        /// Optional. [B]: leading queries that see the whole history. Needs causal.
        num_context: *const mie_tensor,
        /// Optional. [B]: trailing keys, cached or not, that see only their own group of targets. Needs causal.
        num_target: *const mie_tensor,
        /// Default 1.
        target_group_size: i64 = 1,
        /// Above 0, a query sees only this many ranks back. All context tokens have the first rank, and all targets the
        /// last. This and the next two need causal, and exclude num_context and groups. Default 0.
        max_attn_len: i64,
        /// Above 0, the targets and this many ranks before them see past max_attn_len. Default 0.
        min_full_attn_seq_len: i64,
        /// Leading tokens, cached or not, that see the whole history. Default 0.
        contextual_seq_len: i64,
    }
    into Problem::Hstu(hstu::Args) with { grad: None, need_drab: false };
}

operator! {
    /// The gradient of `mie_hstu_attention`.
    /// Outputs: dq, dk, dv and drab, each like its input; drab is [0] without rab.
    fn hstu_attention_backward;

    struct mie_hstu_attention_backward_args {
        /// [Tq, N, Dv]
        (grad): *const mie_tensor,
        /// The arguments of the forward call.
        (forward): *const mie_hstu_attention_args,
        /// 0 spares the time and memory of drab, which is then [0]. Default 1.
        need_drab: i64 = 1,
    }
    into Problem::Hstu(hstu::Args) with { grad: Some(grad), ..forward };
}
