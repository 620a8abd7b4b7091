//! The backward passes of softmax attention, and the indexer's losses, in C.

use mie_core::ops::{attention_grad, block_sparse_grad, kl_loss, sparse_flash_grad, sparse_mla_grad};

use super::*;

operators! {
    /// The gradient of `mie_npu_sparse_flash_attention`, for keys that are neither paged nor quantised.
    /// Outputs: d_query, d_key, d_value, d_query_rope and d_key_rope, each like its input, or [0] without it.
    fn npu_sparse_flash_attention_grad -> 5;

    struct mie_npu_sparse_flash_attention_grad_args {
        /// [B, S, N, D] or [T, N, D]; bf16, f16 or f32.
        query: Tensor,
        /// [B, Sk, Nk, D] or [Tk, Nk, D]
        key: Tensor,
        /// Null means that key is the value too, and d_key is then the sum of both gradients.
        value: Tensor | None => [Required],
        /// The forward's.
        sparse_indices: Tensor,
        /// Like out.
        d_out: Tensor,
        /// The forward's result, in its dtype or f32.
        out: Tensor,
        /// The forward's result.
        softmax_max: Tensor,
        /// The forward's result.
        softmax_sum: Tensor,
        /// This and all that follow are the forward's.
        scale_value: Float = 1.0 => [Required],
        sparse_block_size: Size = 1 => [Required],
        query_rope: Tensor | None,
        key_rope: Tensor | None,
        /// [B]: lengths for BSND, running totals for TND.
        actual_seq_qlen: Tensor | None,
        /// Likewise.
        actual_seq_kvlen: Tensor | None,
        layout: Layout | None = MIE_LAYOUT_BSND,
        sparse_mode: Int | None = 3,
        /// Must not be changed.
        pre_tokens: Int | None = i64::MAX,
        /// Must not be changed.
        next_tokens: Int | None = i64::MAX,
        attention_mode: Int | None = 0,
        skip_holes: Flag | None = MIE_UNSET,
        /// Like softmax_sum: the gradient of softmax_max + log(softmax_sum). CPU only.
        d_lse: Tensor | None,
        /// The forward's. With them, the rounding of out is undone as it is without sinks.
        sinks: Tensor | None,
    }
    into Problem::SparseFlashGrad(sparse_flash_grad::Args);

    /// The gradient of `mie_sparse_flash_mla`, for rows that are neither paged nor quantised.
    /// Outputs: dq, d_ori_kv, d_cmp_kv and dsinks, each like its input; ori_softmax_l1norm and cmp_softmax_l1norm, f32
    /// like their lists: each slot's weight, as a mean over the heads. Each is [0] without its input.
    fn sparse_flash_mla_grad -> 6;

    struct mie_sparse_flash_mla_grad_args {
        /// [B, S, N, D] or [T, N, D]; bf16, f16 or f32.
        q: Tensor,
        /// Like attn_out.
        dout: Tensor,
        /// The forward's result, in its dtype or f32.
        attn_out: Tensor,
        /// The forward's result.
        softmax_lse: Tensor,
        /// [B, Sk, 1, D] or [Tk, 1, D]. This and all that follow are the forward's.
        ori_kv: Tensor => [Spelt("Tensor? ori_kv=None")],
        cmp_kv: Tensor | None,
        ori_sparse_indices: Tensor | None,
        cmp_sparse_indices: Tensor | None,
        cu_seqlens_q: Tensor | None,
        cu_seqlens_ori_kv: Tensor | None,
        cu_seqlens_cmp_kv: Tensor | None,
        seqused_q: Tensor | None,
        seqused_ori_kv: Tensor | None,
        seqused_cmp_kv: Tensor | None,
        cmp_residual_kv: Tensor | None,
        ori_topk_length: Tensor | None,
        cmp_topk_length: Tensor | None,
        sinks: Tensor | None => [ThenUnread("metadata")],
        /// Must be set, since the forward's default scale is 1 and CANN's gradient's is D^-0.5.
        softmax_scale ? has_softmax_scale: Float | None,
        /// Without it the ratio is 1.
        cmp_ratio ? has_cmp_ratio: Size | None,
        ori_mask_mode: Int = 0,
        cmp_mask_mode: Int = 0,
        ori_win_left: Size = -1,
        ori_win_right: Size = -1,
        layout_q: Layout = MIE_LAYOUT_BSND,
        layout_kv: Layout = MIE_LAYOUT_BSND,
        skip_holes: Flag | None = MIE_UNSET,
        /// The gradient of softmax_lse.
        d_lse: Tensor | None,
    }
    into Problem::WindowGrad(sparse_mla_grad::Args);

    /// The gradient of `mie_block_sparse_attention`, except in FP8.
    /// Outputs: dq, dk and dv, each like its input.
    fn npu_block_sparse_attention_backward -> 3;

    struct mie_npu_block_sparse_attention_backward_args {
        /// Like attention_out.
        d_out: Tensor,
        /// [T, N, D] or [B, N, Sq, D]; bf16, f16 or f32.
        query: Tensor,
        /// [Tk, Nk, D] or [B, Nk, Sk, D]
        key: Tensor,
        /// Shaped like key.
        value: Tensor,
        /// The forward's result, in its dtype or f32.
        attention_out: Tensor,
        /// The forward's result.
        softmax_lse: Tensor,
        /// This and all that follow are the forward's. Null means dense.
        block_sparse_mask: Tensor | None => [Required],
        /// Null means 128 and 128.
        block_shape[block_shape_count]: Sizes | None => [Required],
        /// Query lengths, one per sequence, in host memory.
        actual_seq_lengths[actual_seq_lengths_count]: Sizes | None => [Required],
        /// Key lengths, likewise.
        actual_seq_lengths_kv[actual_seq_lengths_kv_count]: Sizes | None => [Required],
        q_input_layout: Layout = MIE_LAYOUT_BNSD => [Required],
        kv_input_layout: Layout = MIE_LAYOUT_BNSD => [Required],
        num_key_value_heads: Size = 1 => [Required],
        scale_value: Float = 1.0 => [Required],
        /// The gradient of softmax_lse. CPU only.
        d_lse: Tensor | None,
    }
    into Problem::BlockSparseGrad(block_sparse_grad::Args);

    /// The KL divergence of the indexer's softmax from the attention's mean over heads, on each token's picks.
    /// Outputs: d_query_index, d_key_index and d_weights, each like its input; loss, f32 [1], a sum over the tokens.
    fn npu_sparse_lightning_indexer_grad_kl_loss -> 4;

    struct mie_npu_sparse_lightning_indexer_grad_kl_loss_args {
        /// The attention's: [B, S, N, D] or [T, N, D]; bf16, f16 or f32.
        query: Tensor,
        /// [B, Sk, Nk, D] or [Tk, Nk, D]
        key: Tensor,
        /// The indexer's: [B, S, Ni, Di] or [T, Ni, Di].
        query_index: Tensor,
        /// [B, Sk, 1, Di] or [Tk, 1, Di]
        key_index: Tensor,
        /// [B, S, Ni] or [T, Ni]; the dtype of query_index, or f32.
        weights: Tensor,
        /// [B, S, 1, K] or [T, 1, K]. See skip_holes for -1.
        (sparse_indices): Tensor,
        /// From `mie_npu_sparse_flash_attention`.
        (softmax_max): Tensor,
        /// Likewise.
        (softmax_sum): Tensor,
        /// The attention's.
        scale_value: Float = 1.0 => [Required],
        /// Like query, with its own head size.
        query_rope: Tensor | None => [Keywords],
        /// Like key, with that head size.
        key_rope: Tensor | None,
        /// In host memory: lengths for BSND, running totals for TND.
        actual_seq_qlen[actual_seq_qlen_count]: Sizes | None,
        /// Likewise.
        actual_seq_klen[actual_seq_klen_count]: Sizes | None,
        layout: Layout | None = MIE_LAYOUT_BSND,
        /// 0 for no mask, 3 for causal.
        sparse_mode: Int | None = 3,
        /// Must not be changed.
        pre_tokens: Int | None = i64::MAX,
        /// Must not be changed.
        next_tokens: Int | None = i64::MAX,
        /// [N]: the attention's. Only Ascend needs them.
        sinks: Tensor | None,
        /// As in the attention.
        skip_holes: Flag | None = MIE_UNSET,
        /// Gives the gradients in f32, so that they can be scaled before they are rounded. CPU only.
        unrounded: Flag = 0,
    }
    into Problem::KlLoss(kl_loss::Args) with {
        sparse_indices: Some(sparse_indices),
        softmax_max: Some(softmax_max),
        softmax_sum: Some(softmax_sum),
        softmax_max_index: None,
        softmax_sum_index: None,
    };

    /// The same loss as `mie_npu_sparse_lightning_indexer_grad_kl_loss`, with its outputs, on every visible key.
    fn npu_dense_lightning_indexer_grad_kl_loss -> 4;

    struct mie_npu_dense_lightning_indexer_grad_kl_loss_args {
        /// As in the sparse form, like all that has no description here.
        query: Tensor,
        key: Tensor,
        query_index: Tensor,
        key_index: Tensor,
        weights: Tensor,
        /// f32 [B, Nk, S, N / Nk] or [Nk, T, N / Nk]. A missing pair is computed.
        softmax_max: Tensor | None => [Required],
        /// Likewise.
        softmax_sum: Tensor | None => [Required],
        /// f32 [B, 1, S] or [1, T]: of the indexer's softmax. The CPU always computes this pair.
        softmax_max_index: Tensor | None => [Required],
        /// Likewise.
        softmax_sum_index: Tensor | None => [Required],
        scale_value: Float = 1.0 => [Required],
        query_rope: Tensor | None => [Keywords],
        key_rope: Tensor | None,
        actual_seq_qlen[actual_seq_qlen_count]: Sizes | None,
        actual_seq_klen[actual_seq_klen_count]: Sizes | None,
        layout: Layout | None = MIE_LAYOUT_BSND,
        sparse_mode: Int | None = 3,
        /// Must not be changed.
        pre_tokens: Int | None = i64::MAX,
        /// Must not be changed.
        next_tokens: Int | None = i64::MAX,
        /// Gives the gradients in f32, so that they can be scaled before they are rounded. CPU only.
        unrounded: Flag = 0,
    }
    into Problem::KlLoss(kl_loss::Args) with { sparse_indices: None, sinks: None, skip_holes: None };

    /// The gradient of `mie_attention`. CPU only.
    /// Outputs: dq, like query; dk and dv, like their inputs but with the query's batch size.
    fn attention_backward -> 3;

    struct mie_attention_backward_args {
        /// Like out.
        d_out: Tensor,
        /// The forward's first result, in f32 or the query's dtype.
        out: Tensor,
        /// The forward's second result, with unrounded set: f32 [B, N, Sq, 2].
        statistics: Tensor,
        /// This and all up to scale are the forward's.
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None,
        is_causal: Flag = 0,
        scale ? has_scale: Float | None,
        /// f32 [B, N, Sq]: the gradient of the log-sum-exp.
        d_lse: Tensor | None,
    }
    into Problem::AttentionGrad(attention_grad::Args);
}
