//! DeepSeek's sparse attention in C.

use mie_core::ops::{indexer, indexer_grad, sparse_flash, sparse_mla, window};

use super::*;

operators! {
    /// Picks each query's top keys by `sum_h w[h] * relu(q[h] . k)`.
    /// Outputs: indices, int32 [B, S, Nk, K] or [T, Nk, K], best first and padded with -1.
    fn npu_lightning_indexer -> 1;

    struct mie_npu_lightning_indexer_args {
        /// [B, S, N, D] or [T, N, D]; bf16, f16 or f32.
        query: Tensor,
        /// [B, Sk, Nk, D], [Tk, Nk, D] or [blocks, block size, Nk, D].
        key: Tensor,
        /// [B, S, N] or [T, N], with or without a last axis of 1; the query's dtype or f32.
        weights: Tensor,
        /// [B]: lengths for BSND, running totals for TND.
        actual_seq_lengths_query: Tensor | None => [Keywords],
        /// [B]: lengths for BSND and PA_BSND, running totals for TND.
        actual_seq_lengths_key: Tensor | None,
        /// [B, blocks per sequence], for PA_BSND alone.
        block_table: Tensor | None,
        layout_query: Layout = MIE_LAYOUT_BSND,
        layout_key: Layout = MIE_LAYOUT_PA_BSND,
        /// K.
        (selected_count): Size = 2048,
        /// 0 for no mask, 3 for causal.
        sparse_mode: Int = 3,
    }
    into Problem::Indexer(indexer::Args) with {
        results: indexer::Results::Indices, sparse_count: selected_count,
        pre_tokens: i64::MAX, next_tokens: i64::MAX, cmp_ratio: 1, cmp_residual: None,
        query_dequant_scale: None, key_dequant_scale: None, key_format: "",
    };

    /// `mie_npu_lightning_indexer` with scores, and compressed or quantised keys.
    /// Outputs: indices; values, shaped like them in the query's dtype (f32 for quantised keys), or [0] without
    /// return_value.
    fn lightning_indexer -> 2;

    struct mie_lightning_indexer_args {
        /// [B, S, N, D] or [T, N, D]; bf16, f16 or f32.
        query: Tensor,
        /// [B, Sk, Nk, D], [Tk, Nk, D] or [blocks, block size, Nk, D].
        key: Tensor,
        /// [B, S, N] or [T, N], with or without a last axis of 1; the query's dtype or f32.
        weights: Tensor,
        /// [B]: lengths for BSND, running totals for TND.
        actual_seq_lengths_query: Tensor | None,
        /// [B]: lengths for BSND and PA_BSND, running totals for TND.
        actual_seq_lengths_key: Tensor | None,
        /// [B, blocks per sequence], for PA_BSND alone.
        block_table: Tensor | None,
        layout_query: Layout = MIE_LAYOUT_BSND,
        layout_key: Layout = MIE_LAYOUT_BSND,
        /// K.
        sparse_count: Size = 2048,
        /// 0 for no mask, 3 for causal.
        sparse_mode: Int = 3,
        /// Must not be changed.
        pre_tokens: Int = i64::MAX,
        /// Must not be changed.
        next_tokens: Int = i64::MAX,
        /// Tokens per stored key.
        cmp_ratio: Size = 1,
        (return_value): Flag = 1,
        /// [B]: tokens not yet compressed, each below cmp_ratio. A whole prompt and a lone query need none.
        cmp_residual: Tensor | None,
        /// Like weights, for a query in the dtype of quantised keys.
        query_dequant_scale: Tensor | None,
        /// For int8 or e4m3 keys, and like them without the last axis: f32, f16, bf16, e8m0 or uint8.
        key_dequant_scale: Tensor | None,
        /// "index_fp8": key is [blocks, block size, 1, 132] bytes.
        key_format: Text = c"",
    }
    into Problem::Indexer(indexer::Args) with { results: indexer::Results::IndicesAndValues { return_value } };

    /// The gradient of the indexer's values.
    /// Outputs: dq, dk and dweights, each like its input.
    fn lightning_indexer_grad -> 3;

    struct mie_lightning_indexer_grad_args {
        /// [B, S, N, D] or [T, N, D]; bf16, f16 or f32.
        query: Tensor,
        /// [B, Sk, Nk, D] or [Tk, Nk, D]
        key: Tensor,
        /// Shaped like the indexer's values.
        dy: Tensor,
        /// The indexer's indices. Negative ones are skipped.
        sparse_indices: Tensor,
        /// [B, S, N] or [T, N], with or without a last axis of 1; the query's dtype or f32.
        weights: Tensor,
        /// [B]: lengths for BSND, running totals for TND.
        actual_seq_lengths_query: Tensor | None,
        /// Likewise.
        actual_seq_lengths_key: Tensor | None,
        layout: Layout = MIE_LAYOUT_BSND,
        /// 0 for no mask, 3 for causal.
        sparse_mode: Int = 3,
        /// Must not be changed.
        pre_tokens: Int = i64::MAX,
        /// Must not be changed.
        next_tokens: Int = i64::MAX,
        cmp_ratio: Size = 1,
    }
    into Problem::IndexerGrad(indexer_grad::Args);

    /// Attention over the keys that the indexer picked.
    /// Outputs: out, like query with the value's head size; softmax_max and softmax_sum, f32 [B, Nk, S, N / Nk] or
    /// [Nk, T, N / Nk], or [0] without return_softmax_lse.
    fn npu_sparse_flash_attention -> 3;

    struct mie_npu_sparse_flash_attention_args {
        /// [B, S, N, D] or [T, N, D]; bf16, f16 or f32.
        query: Tensor,
        /// [B, Sk, Nk, D], [Tk, Nk, D] or [blocks, block size, Nk, D].
        key: Tensor,
        /// Like key, with any head size. May be key itself, and with kv_format must be that or null.
        value: Tensor | None => [Spelt("Tensor value")],
        /// [B, S, Nk or 1, K] or [T, Nk or 1, K]. See skip_holes for -1.
        sparse_indices: Tensor,
        scale_value: Float = 1.0 => [Required],
        /// [B, blocks per sequence], for PA_BSND alone.
        block_table: Tensor | None => [Keywords],
        /// [B]: lengths for BSND, running totals for TND.
        actual_seq_lengths_query: Tensor | None,
        /// [B]: lengths for BSND and PA_BSND, running totals for TND.
        actual_seq_lengths_kv: Tensor | None,
        /// Like query, with its own head size.
        query_rope: Tensor | None,
        /// Like key, with that head size.
        key_rope: Tensor | None,
        /// Keys per index.
        sparse_block_size: Size = 1,
        layout_query: Layout = MIE_LAYOUT_BSND,
        layout_kv: Layout = MIE_LAYOUT_BSND,
        /// 0 for no mask, 3 for causal.
        sparse_mode: Int = 3,
        /// Must not be changed.
        pre_tokens: Int = i64::MAX,
        /// Must not be changed.
        next_tokens: Int = i64::MAX,
        /// 0, or 2 for absorbed MLA, with the same result.
        attention_mode: Int = 0,
        return_softmax_lse: Flag = 0,
        /// [N]
        sinks: Tensor | None,
        /// 1: a -1 in a list is an empty slot. 0: it ends the list. On the CPU, unset is as 1.
        skip_holes: Flag | None = MIE_UNSET,
        /// For int8 or e4m3 keys, and like them with a last axis of tiles: f32, f16, bf16, e8m0 or uint8.
        key_dequant_scale: Tensor | None,
        /// Likewise.
        value_dequant_scale: Tensor | None,
        /// "mla_fp8" or "npu_mla": key has rows of 656 bytes, which hold values and rope too. Without query_rope,
        /// "mla_fp8" has no rope, and its rows may have 528 bytes.
        kv_format: Text = c"",
    }
    into Problem::SparseFlash(sparse_flash::Args);

    /// Attention over a sliding window of a paged cache, with sinks. Probabilities are rounded to q's dtype.
    /// Outputs: out, like q.
    fn sliding_window_attention -> 1;

    struct mie_sliding_window_attention_args {
        /// [T, N, D]
        q: Tensor,
        /// [B, blocks per sequence]
        ori_block_table: Tensor,
        /// [blocks, block size, 1, D]: both keys and values.
        ori_kv: Tensor,
        /// [B]: cached tokens, the new ones included.
        seqused_kv: Tensor,
        /// [N]: a logit without a value.
        sinks: Tensor,
        /// Keys in the window, the query's own included.
        win_size: Size = 128 => [Required],
        /// [B + 1] offsets from 0.
        cu_seqlens_q: Tensor,
        /// pypto's constant table, which win_size implies. Any other mask is refused.
        mask: Tensor | None => [Required, Before("cu_seqlens_q")],
    }
    into Problem::Window(window::Args) with { compressed: None, scale: None };

    /// One softmax over a sliding window, rows of a compressed cache and a sink.
    /// Outputs: out, like q.
    fn sparse_window_attention -> 1;

    struct mie_sparse_window_attention_args {
        /// [T, N, D]
        q: Tensor,
        /// [B, blocks per sequence]
        ori_block_table: Tensor,
        /// [blocks, block size, 1, D]: both keys and values.
        ori_kv: Tensor,
        /// [B]: cached tokens, the new ones included.
        seqused_kv: Tensor,
        /// [N]: a logit without a value.
        sinks: Tensor,
        /// Keys in the window, the query's own included.
        win_size: Size = 128 => [Required],
        /// [B + 1] offsets from 0.
        cu_seqlens_q: Tensor,
        /// [B, blocks per sequence]
        (cmp_block_table): Tensor,
        /// [blocks, block size, 1, D]: seqused_kv / cmp_ratio rows per sequence.
        (cmp_kv): Tensor,
        (cmp_ratio): Size = 4 => [Required],
        /// [T, 1, K]. Null means every visible row. See skip_holes for -1.
        (cmp_sparse_indices): Tensor | None,
        /// Without it the scale is D^-0.5.
        scale ? has_scale: Float | None,
        /// 1: a -1 in a list is an empty slot. 0: it ends the list. On the CPU, unset is as 1.
        (skip_holes): Flag | None = MIE_UNSET,
    }
    into Problem::Window(window::Args) with {
        compressed: Some(window::CompressedArgs { cmp_block_table, cmp_kv, cmp_ratio, cmp_sparse_indices, skip_holes }),
        mask: None,
    };

    /// One softmax over a sink and the rows of two caches, in any layout, plain or quantised. A row, with any rope, is
    /// both key and value.
    /// Outputs: out, like q; softmax_lse, f32 [B, 1, S, N] or [1, T, N] with the sink, or [0] without return_softmax_lse.
    fn sparse_flash_mla -> 2;

    struct mie_sparse_flash_mla_args {
        /// [B, S, N, D] or [T, N, D]; bf16, f16 or f32.
        q: Tensor,
        /// [B, Sk, 1, Dq], [Tk, 1, Dq] or [blocks, block size, 1, Dq]: q's dtype, int8 or e4m3. With kv_format, bytes.
        ori_kv: Tensor => [Keywords, Spelt("Tensor? ori_kv=None")],
        /// Likewise: a row for every cmp_ratio tokens.
        cmp_kv: Tensor | None,
        /// [B, S, 1, K] or [T, 1, K]: narrows the visible rows to those listed. See skip_holes for -1.
        ori_sparse_indices: Tensor | None,
        /// Likewise.
        cmp_sparse_indices: Tensor | None,
        /// [B, blocks per sequence], for PA_BSND alone.
        ori_block_table: Tensor | None,
        /// Likewise.
        cmp_block_table: Tensor | None,
        /// [B + 1] offsets from 0, for TND alone.
        cu_seqlens_q: Tensor | None,
        /// Likewise.
        cu_seqlens_ori_kv: Tensor | None,
        /// Likewise.
        cu_seqlens_cmp_kv: Tensor | None,
        /// [B] lengths.
        seqused_q: Tensor | None,
        /// [B] lengths, which PA_BSND needs.
        seqused_ori_kv: Tensor | None,
        /// Likewise, in stored rows.
        seqused_cmp_kv: Tensor | None,
        /// [B]: tokens not yet compressed. Without it, the original cache's length counts the tokens.
        cmp_residual_kv: Tensor | None,
        /// [B, S, 1] or [T, 1]: the entries of each list that count.
        ori_topk_length: Tensor | None,
        /// Likewise.
        cmp_topk_length: Tensor | None,
        /// [N]: a logit without a value.
        sinks: Tensor | None => [ThenUnread("metadata")],
        softmax_scale: Float = 1.0,
        cmp_ratio: Size = 1,
        /// 0 for no mask, 3 for causal, 4 for a causal window.
        ori_mask_mode: Int = 0,
        /// 0 or 3.
        cmp_mask_mode: Int = 0,
        /// In mode 4, the keys before the query's own, or -1 for all.
        ori_win_left: Size = -1,
        /// 0 in mode 4.
        ori_win_right: Size = -1,
        layout_q: Layout = MIE_LAYOUT_BSND,
        layout_kv: Layout = MIE_LAYOUT_BSND,
        /// Must not be changed.
        topk_value_mode: Int = 1,
        return_softmax_lse: Flag = 0,
        /// For quantised rows, and like them with a last axis of tiles: f32, f16, bf16, e8m0 or uint8.
        ori_scale: Tensor | None,
        /// Like ori_kv, for the last D - Dq channels; floats.
        ori_rope: Tensor | None,
        /// As ori_scale.
        cmp_scale: Tensor | None,
        /// As ori_rope.
        cmp_rope: Tensor | None,
        /// "v4_fp8", "npu_v4" or "v41_fp8", for both caches.
        kv_format: Text = c"",
        /// 1: a -1 in a list is an empty slot. 0: it ends the list. On the CPU, unset is as 1.
        skip_holes: Flag | None = MIE_UNSET,
    }
    into Problem::Window(sparse_mla::Args);
}
