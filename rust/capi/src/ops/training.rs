//! The backward passes of softmax attention, and the indexer's losses, in C.

use mie_core::ops::{attention_grad, block_sparse_grad, kl_loss, sparse_flash_grad, sparse_mla_grad};

use super::*;

operator! {
    /// The gradient of `mie_npu_sparse_flash_attention`, for keys that are neither paged nor quantised.
    /// Outputs: d_query, d_key, d_value, d_query_rope and d_key_rope, each like its input, or [0] without it.
    fn npu_sparse_flash_attention_grad;

    struct mie_npu_sparse_flash_attention_grad_args {
        /// [B, S, N, D] or [T, N, D]; bf16, f16 or f32.
        query: *const mie_tensor,
        /// [B, Sk, Nk, D] or [Tk, Nk, D]
        key: *const mie_tensor,
        /// Optional. Null means that key is the value too, and d_key is then the sum of both gradients.
        value: *const mie_tensor,
        /// The forward's.
        sparse_indices: *const mie_tensor,
        /// Like out.
        d_out: *const mie_tensor,
        /// The forward's result, in its dtype or f32.
        out: *const mie_tensor,
        /// The forward's result.
        softmax_max: *const mie_tensor,
        /// The forward's result.
        softmax_sum: *const mie_tensor,
        /// This and all that follow are the forward's. Default 1.0.
        scale_value: f64 = 1.0,
        /// Default 1.
        sparse_block_size: i64 = 1,
        /// Optional.
        query_rope: *const mie_tensor,
        /// Optional.
        key_rope: *const mie_tensor,
        /// Optional. [B]: lengths for BSND (optional), running totals for TND.
        actual_seq_qlen: *const mie_tensor,
        /// Optional. Likewise.
        actual_seq_kvlen: *const mie_tensor,
        /// Default MIE_LAYOUT_BSND.
        layout: i64 = MIE_LAYOUT_BSND,
        /// Default 3.
        sparse_mode: i64 = 3,
        /// Must stay INT64_MAX.
        pre_tokens: i64 = i64::MAX,
        /// Must stay INT64_MAX.
        next_tokens: i64 = i64::MAX,
        /// Default 0.
        attention_mode: i64,
        /// Default MIE_UNSET.
        skip_holes: i64 = MIE_UNSET,
        /// Optional. Like softmax_sum: the gradient of softmax_max + log(softmax_sum). CPU only.
        d_lse: *const mie_tensor,
        /// Optional. The forward's. With them, the rounding of out is undone as it is without sinks.
        sinks: *const mie_tensor,
    }
    into Problem::SparseFlashGrad(sparse_flash_grad::Args);
}

operator! {
    /// The gradient of `mie_sparse_flash_mla`, for rows that are neither paged nor quantised.
    /// Outputs: dq, d_ori_kv, d_cmp_kv and dsinks, each like its input; ori_softmax_l1norm and cmp_softmax_l1norm, f32
    /// like their lists: each slot's weight, as a mean over the heads. Each is [0] without its input.
    fn sparse_flash_mla_grad;

    struct mie_sparse_flash_mla_grad_args {
        /// [B, S, N, D] or [T, N, D]; bf16, f16 or f32.
        q: *const mie_tensor,
        /// Like attn_out.
        dout: *const mie_tensor,
        /// The forward's result, in its dtype or f32.
        attn_out: *const mie_tensor,
        /// The forward's result.
        softmax_lse: *const mie_tensor,
        /// [B, Sk, 1, D] or [Tk, 1, D]. This and all that follow are the forward's.
        ori_kv: *const mie_tensor,
        /// Optional.
        cmp_kv: *const mie_tensor,
        /// Optional.
        ori_sparse_indices: *const mie_tensor,
        /// Optional.
        cmp_sparse_indices: *const mie_tensor,
        /// Optional.
        cu_seqlens_q: *const mie_tensor,
        /// Optional.
        cu_seqlens_ori_kv: *const mie_tensor,
        /// Optional.
        cu_seqlens_cmp_kv: *const mie_tensor,
        /// Optional.
        seqused_q: *const mie_tensor,
        /// Optional.
        seqused_ori_kv: *const mie_tensor,
        /// Optional.
        seqused_cmp_kv: *const mie_tensor,
        /// Optional.
        cmp_residual_kv: *const mie_tensor,
        /// Optional.
        ori_topk_length: *const mie_tensor,
        /// Optional.
        cmp_topk_length: *const mie_tensor,
        /// Optional.
        sinks: *const mie_tensor,
        /// Must be set, since the forward's default scale is 1 and CANN's gradient's is D^-0.5. Default 0.
        (has_softmax_scale): i64,
        /// Default 0.0.
        (softmax_scale): f64,
        /// Without it the ratio is 1. Default 0.
        (has_cmp_ratio): i64,
        /// Default 0.
        (cmp_ratio): i64,
        /// Default 0.
        ori_mask_mode: i64,
        /// Default 0.
        cmp_mask_mode: i64,
        /// Default -1.
        ori_win_left: i64 = -1,
        /// Default -1.
        ori_win_right: i64 = -1,
        /// Default MIE_LAYOUT_BSND.
        layout_q: i64 = MIE_LAYOUT_BSND,
        /// Default MIE_LAYOUT_BSND.
        layout_kv: i64 = MIE_LAYOUT_BSND,
        /// Default MIE_UNSET.
        skip_holes: i64 = MIE_UNSET,
        /// Optional. The gradient of softmax_lse.
        d_lse: *const mie_tensor,
    }
    into Problem::WindowGrad(sparse_mla_grad::Args) with {
        softmax_scale: bool::then_some(has_softmax_scale, softmax_scale),
        cmp_ratio: bool::then_some(has_cmp_ratio, cmp_ratio),
    };
}

operator! {
    /// The gradient of `mie_block_sparse_attention`, except in FP8.
    /// Outputs: dq, dk and dv, each like its input.
    fn npu_block_sparse_attention_backward;

    struct mie_npu_block_sparse_attention_backward_args {
        /// Like attention_out.
        d_out: *const mie_tensor,
        /// [T, N, D] or [B, N, Sq, D]; bf16, f16 or f32.
        query: *const mie_tensor,
        /// [Tk, Nk, D] or [B, Nk, Sk, D]
        key: *const mie_tensor,
        /// Shaped like key.
        value: *const mie_tensor,
        /// The forward's result, in its dtype or f32.
        attention_out: *const mie_tensor,
        /// The forward's result.
        softmax_lse: *const mie_tensor,
        /// Optional. This and all that follow are the forward's. Null means dense.
        block_sparse_mask: *const mie_tensor,
        /// Null means 128 and 128.
        block_shape[block_shape_count]: *const i64,
        /// Query lengths, one per sequence, in host memory.
        actual_seq_lengths[actual_seq_lengths_count]: *const i64,
        /// Key lengths, likewise.
        actual_seq_lengths_kv[actual_seq_lengths_kv_count]: *const i64,
        /// Default MIE_LAYOUT_BNSD.
        q_input_layout: i64 = MIE_LAYOUT_BNSD,
        /// Default MIE_LAYOUT_BNSD.
        kv_input_layout: i64 = MIE_LAYOUT_BNSD,
        /// Default 1.
        num_key_value_heads: i64 = 1,
        /// Default 1.0.
        scale_value: f64 = 1.0,
        /// Optional. The gradient of softmax_lse. CPU only.
        d_lse: *const mie_tensor,
    }
    into Problem::BlockSparseGrad(block_sparse_grad::Args);
}

operator! {
    /// The KL divergence of the indexer's softmax from the attention's mean over heads, on each token's picks.
    /// Outputs: d_query_index, d_key_index and d_weights, each like its input; loss, f32 [1], a sum over the tokens.
    fn npu_sparse_lightning_indexer_grad_kl_loss;

    struct mie_npu_sparse_lightning_indexer_grad_kl_loss_args {
        /// The attention's: [B, S, N, D] or [T, N, D]; bf16, f16 or f32.
        query: *const mie_tensor,
        /// [B, Sk, Nk, D] or [Tk, Nk, D]
        key: *const mie_tensor,
        /// The indexer's: [B, S, Ni, Di] or [T, Ni, Di].
        query_index: *const mie_tensor,
        /// [B, Sk, 1, Di] or [Tk, 1, Di]
        key_index: *const mie_tensor,
        /// [B, S, Ni] or [T, Ni]; the dtype of query_index, or f32.
        weights: *const mie_tensor,
        /// [B, S, 1, K] or [T, 1, K]. See skip_holes for -1.
        (sparse_indices): *const mie_tensor,
        /// From `mie_npu_sparse_flash_attention`.
        (softmax_max): *const mie_tensor,
        /// Likewise.
        (softmax_sum): *const mie_tensor,
        /// The attention's. Default 1.0.
        scale_value: f64 = 1.0,
        /// Optional. Like query, with its own head size.
        query_rope: *const mie_tensor,
        /// Optional. Like key, with that head size.
        key_rope: *const mie_tensor,
        /// In host memory: lengths for BSND (optional), running totals for TND.
        actual_seq_qlen[actual_seq_qlen_count]: *const i64,
        /// Likewise.
        actual_seq_klen[actual_seq_klen_count]: *const i64,
        /// Default MIE_LAYOUT_BSND.
        layout: i64 = MIE_LAYOUT_BSND,
        /// 0 for no mask, 3 for causal. Default 3.
        sparse_mode: i64 = 3,
        /// Must stay INT64_MAX.
        pre_tokens: i64 = i64::MAX,
        /// Must stay INT64_MAX.
        next_tokens: i64 = i64::MAX,
        /// Optional. [N]: the attention's. Only Ascend needs them.
        sinks: *const mie_tensor,
        /// As in the attention. Default MIE_UNSET.
        skip_holes: i64 = MIE_UNSET,
        /// Gives the gradients in f32, so that they can be scaled before they are rounded. CPU only. Default 0.
        unrounded: i64,
    }
    into Problem::KlLoss(kl_loss::Args) with {
        sparse_indices: Some(sparse_indices),
        softmax_max: Some(softmax_max),
        softmax_sum: Some(softmax_sum),
        softmax_max_index: None,
        softmax_sum_index: None,
    };
}

operator! {
    /// The same loss as `mie_npu_sparse_lightning_indexer_grad_kl_loss`, with its outputs, on every visible key.
    fn npu_dense_lightning_indexer_grad_kl_loss;

    struct mie_npu_dense_lightning_indexer_grad_kl_loss_args {
        /// As in the sparse form, like all that has no description here.
        query: *const mie_tensor,
        key: *const mie_tensor,
        query_index: *const mie_tensor,
        key_index: *const mie_tensor,
        weights: *const mie_tensor,
        /// Optional. f32 [B, Nk, S, N / Nk] or [Nk, T, N / Nk]. A missing pair is computed.
        softmax_max: *const mie_tensor,
        /// Optional. Likewise.
        softmax_sum: *const mie_tensor,
        /// Optional. f32 [B, 1, S] or [1, T]: of the indexer's softmax. The CPU always computes this pair.
        softmax_max_index: *const mie_tensor,
        /// Optional. Likewise.
        softmax_sum_index: *const mie_tensor,
        /// Default 1.0.
        scale_value: f64 = 1.0,
        /// Optional.
        query_rope: *const mie_tensor,
        /// Optional.
        key_rope: *const mie_tensor,
        actual_seq_qlen[actual_seq_qlen_count]: *const i64,
        actual_seq_klen[actual_seq_klen_count]: *const i64,
        /// Default MIE_LAYOUT_BSND.
        layout: i64 = MIE_LAYOUT_BSND,
        /// Default 3.
        sparse_mode: i64 = 3,
        /// Must stay INT64_MAX.
        pre_tokens: i64 = i64::MAX,
        /// Must stay INT64_MAX.
        next_tokens: i64 = i64::MAX,
        /// Gives the gradients in f32, so that they can be scaled before they are rounded. CPU only. Default 0.
        unrounded: i64,
    }
    into Problem::KlLoss(kl_loss::Args) with { sparse_indices: None, sinks: None, skip_holes: None };
}

operator! {
    /// The gradient of `mie_attention`. CPU only.
    /// Outputs: dq, like query; dk and dv, like their inputs but with the query's batch size.
    fn attention_backward;

    struct mie_attention_backward_args {
        /// Like out.
        d_out: *const mie_tensor,
        /// The forward's first result, in f32 or the query's dtype.
        out: *const mie_tensor,
        /// The forward's second result, with unrounded set: f32 [B, N, Sq, 2].
        statistics: *const mie_tensor,
        /// This and all up to scale are the forward's.
        query: *const mie_tensor,
        key: *const mie_tensor,
        value: *const mie_tensor,
        /// Optional.
        attn_mask: *const mie_tensor,
        /// Default 0.
        is_causal: i64,
        /// Default 0.
        (has_scale): i64,
        /// Default 0.0.
        (scale): f64,
        /// Optional. f32 [B, N, Sq]: the gradient of the log-sum-exp.
        d_lse: *const mie_tensor,
    }
    into Problem::AttentionGrad(attention_grad::Args) with { scale: bool::then_some(has_scale, scale) };
}
