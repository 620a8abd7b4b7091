//! DeepSeek's sparse attention in C.

use std::ffi::c_char;

use mie_core::ops::{indexer, indexer_grad, sparse_flash, sparse_mla, window};

use super::*;

operator! {
    /// Picks each query's top keys by `sum_h w[h] * relu(q[h] . k)`.
    /// Outputs: indices, int32 [B, S, Nk, K] or [T, Nk, K], best first and padded with -1.
    fn npu_lightning_indexer;

    struct mie_npu_lightning_indexer_args {
        /// [B, S, N, D] or [T, N, D]; bf16, f16 or f32.
        query: *const mie_tensor,
        /// [B, Sk, Nk, D], [Tk, Nk, D] or [blocks, block size, Nk, D].
        key: *const mie_tensor,
        /// [B, S, N] or [T, N], with or without a last axis of 1; the query's dtype or f32.
        weights: *const mie_tensor,
        /// Optional. [B]: lengths for BSND (optional), running totals for TND.
        actual_seq_lengths_query: *const mie_tensor,
        /// Optional. [B]: lengths for BSND (optional) and PA_BSND, running totals for TND.
        actual_seq_lengths_key: *const mie_tensor,
        /// Optional. [B, blocks per sequence], for PA_BSND alone.
        block_table: *const mie_tensor,
        /// Default MIE_LAYOUT_BSND.
        layout_query: i64 = MIE_LAYOUT_BSND,
        /// Default MIE_LAYOUT_PA_BSND.
        layout_key: i64 = MIE_LAYOUT_PA_BSND,
        /// K. Default 2048.
        (selected_count): i64 = 2048,
        /// 0 for no mask, 3 for causal. Default 3.
        sparse_mode: i64 = 3,
    }
    into Problem::Indexer(indexer::Args) with {
        results: indexer::Results::Indices, sparse_count: selected_count,
        pre_tokens: i64::MAX, next_tokens: i64::MAX, cmp_ratio: 1, cmp_residual: None,
        query_dequant_scale: None, key_dequant_scale: None, key_format: "",
    };
}

operator! {
    /// `mie_npu_lightning_indexer` with scores, and compressed or quantised keys.
    /// Outputs: indices; values, shaped like them in the query's dtype (f32 for quantised keys), or [0] without
    /// return_value.
    fn lightning_indexer;

    struct mie_lightning_indexer_args {
        /// [B, S, N, D] or [T, N, D]; bf16, f16 or f32.
        query: *const mie_tensor,
        /// [B, Sk, Nk, D], [Tk, Nk, D] or [blocks, block size, Nk, D].
        key: *const mie_tensor,
        /// [B, S, N] or [T, N], with or without a last axis of 1; the query's dtype or f32.
        weights: *const mie_tensor,
        /// Optional. [B]: lengths for BSND (optional), running totals for TND.
        actual_seq_lengths_query: *const mie_tensor,
        /// Optional. [B]: lengths for BSND (optional) and PA_BSND, running totals for TND.
        actual_seq_lengths_key: *const mie_tensor,
        /// Optional. [B, blocks per sequence], for PA_BSND alone.
        block_table: *const mie_tensor,
        /// Default MIE_LAYOUT_BSND.
        layout_query: i64 = MIE_LAYOUT_BSND,
        /// Default MIE_LAYOUT_BSND.
        layout_key: i64 = MIE_LAYOUT_BSND,
        /// K. Default 2048.
        sparse_count: i64 = 2048,
        /// 0 for no mask, 3 for causal. Default 3.
        sparse_mode: i64 = 3,
        /// Must stay INT64_MAX.
        pre_tokens: i64 = i64::MAX,
        /// Must stay INT64_MAX.
        next_tokens: i64 = i64::MAX,
        /// Tokens per stored key. Default 1.
        cmp_ratio: i64 = 1,
        /// Default 1.
        (return_value): i64 = 1,
        /// Optional. [B]: tokens not yet compressed, each below cmp_ratio. A whole prompt and a lone query need none.
        cmp_residual: *const mie_tensor,
        /// Optional. Like weights, for a query in the dtype of quantised keys.
        query_dequant_scale: *const mie_tensor,
        /// Optional. For int8 or e4m3 keys, and like them without the last axis: f32, f16, bf16, e8m0 or uint8.
        key_dequant_scale: *const mie_tensor,
        /// Optional. "index_fp8": key is [blocks, block size, 1, 132] bytes.
        key_format: *const c_char = c"".as_ptr(),
    }
    into Problem::Indexer(indexer::Args) with { results: indexer::Results::IndicesAndValues { return_value } };
}

operator! {
    /// The gradient of the indexer's values.
    /// Outputs: dq, dk and dweights, each like its input.
    fn lightning_indexer_grad;

    struct mie_lightning_indexer_grad_args {
        /// [B, S, N, D] or [T, N, D]; bf16, f16 or f32.
        query: *const mie_tensor,
        /// [B, Sk, Nk, D] or [Tk, Nk, D]
        key: *const mie_tensor,
        /// Shaped like the indexer's values.
        dy: *const mie_tensor,
        /// The indexer's indices. Negative ones are skipped.
        sparse_indices: *const mie_tensor,
        /// [B, S, N] or [T, N], with or without a last axis of 1; the query's dtype or f32.
        weights: *const mie_tensor,
        /// Optional. [B]: lengths for BSND (optional), running totals for TND.
        actual_seq_lengths_query: *const mie_tensor,
        /// Optional. Likewise.
        actual_seq_lengths_key: *const mie_tensor,
        /// Default MIE_LAYOUT_BSND.
        layout: i64 = MIE_LAYOUT_BSND,
        /// 0 for no mask, 3 for causal. Default 3.
        sparse_mode: i64 = 3,
        /// Must stay INT64_MAX.
        pre_tokens: i64 = i64::MAX,
        /// Must stay INT64_MAX.
        next_tokens: i64 = i64::MAX,
        /// Default 1.
        cmp_ratio: i64 = 1,
    }
    into Problem::IndexerGrad(indexer_grad::Args);
}

operator! {
    /// Attention over the keys that the indexer picked.
    /// Outputs: out, like query with the value's head size; softmax_max and softmax_sum, f32 [B, Nk, S, N / Nk] or
    /// [Nk, T, N / Nk], or [0] without return_softmax_lse.
    fn npu_sparse_flash_attention;

    struct mie_npu_sparse_flash_attention_args {
        /// [B, S, N, D] or [T, N, D]; bf16, f16 or f32.
        query: *const mie_tensor,
        /// [B, Sk, Nk, D], [Tk, Nk, D] or [blocks, block size, Nk, D].
        key: *const mie_tensor,
        /// Like key, with any head size. May be key itself, and with kv_format must be that or null.
        value: *const mie_tensor,
        /// [B, S, Nk or 1, K] or [T, Nk or 1, K]. See skip_holes for -1.
        sparse_indices: *const mie_tensor,
        /// Default 1.0.
        scale_value: f64 = 1.0,
        /// Optional. [B, blocks per sequence], for PA_BSND alone.
        block_table: *const mie_tensor,
        /// Optional. [B]: lengths for BSND (optional), running totals for TND.
        actual_seq_lengths_query: *const mie_tensor,
        /// Optional. [B]: lengths for BSND (optional) and PA_BSND, running totals for TND.
        actual_seq_lengths_kv: *const mie_tensor,
        /// Optional. Like query, with its own head size.
        query_rope: *const mie_tensor,
        /// Optional. Like key, with that head size.
        key_rope: *const mie_tensor,
        /// Keys per index. Default 1.
        sparse_block_size: i64 = 1,
        /// Default MIE_LAYOUT_BSND.
        layout_query: i64 = MIE_LAYOUT_BSND,
        /// Default MIE_LAYOUT_BSND.
        layout_kv: i64 = MIE_LAYOUT_BSND,
        /// 0 for no mask, 3 for causal. Default 3.
        sparse_mode: i64 = 3,
        /// Must stay INT64_MAX.
        pre_tokens: i64 = i64::MAX,
        /// Must stay INT64_MAX.
        next_tokens: i64 = i64::MAX,
        /// 0, or 2 for absorbed MLA, with the same result. Default 0.
        attention_mode: i64,
        /// Default 0.
        return_softmax_lse: i64,
        /// Optional. [N]
        sinks: *const mie_tensor,
        /// 1: a -1 in a list is an empty slot. 0: it ends the list. Default MIE_UNSET, which on the CPU is as 1.
        skip_holes: i64 = MIE_UNSET,
        /// Optional. For int8 or e4m3 keys, and like them with a last axis of tiles: f32, f16, bf16, e8m0 or uint8.
        key_dequant_scale: *const mie_tensor,
        /// Optional. Likewise.
        value_dequant_scale: *const mie_tensor,
        /// Optional. "mla_fp8" or "npu_mla": key has rows of 656 bytes, which hold values and rope too. Without
        /// query_rope, "mla_fp8" has no rope, and its rows may have 528 bytes.
        kv_format: *const c_char = c"".as_ptr(),
    }
    into Problem::SparseFlash(sparse_flash::Args);
}

operator! {
    /// Attention over a sliding window of a paged cache, with sinks. Probabilities are rounded to q's dtype.
    /// Outputs: out, like q.
    fn sliding_window_attention;

    struct mie_sliding_window_attention_args {
        /// [T, N, D]
        q: *const mie_tensor,
        /// [B, blocks per sequence]
        ori_block_table: *const mie_tensor,
        /// [blocks, block size, 1, D]: both keys and values.
        ori_kv: *const mie_tensor,
        /// [B]: cached tokens, the new ones included.
        seqused_kv: *const mie_tensor,
        /// [N]: a logit without a value.
        sinks: *const mie_tensor,
        /// Keys in the window, the query's own included. Default 128.
        win_size: i64 = 128,
        /// [B + 1] offsets from 0.
        cu_seqlens_q: *const mie_tensor,
        /// Optional. pypto's constant table, which win_size implies. Any other mask is refused.
        mask: *const mie_tensor,
    }
    into Problem::Window(window::Args) with { compressed: None, scale: None };
}

operator! {
    /// One softmax over a sliding window, rows of a compressed cache and a sink.
    /// Outputs: out, like q.
    fn sparse_window_attention;

    struct mie_sparse_window_attention_args {
        /// [T, N, D]
        q: *const mie_tensor,
        /// [B, blocks per sequence]
        ori_block_table: *const mie_tensor,
        /// [blocks, block size, 1, D]: both keys and values.
        ori_kv: *const mie_tensor,
        /// [B]: cached tokens, the new ones included.
        seqused_kv: *const mie_tensor,
        /// [N]: a logit without a value.
        sinks: *const mie_tensor,
        /// Keys in the window, the query's own included. Default 128.
        win_size: i64 = 128,
        /// [B + 1] offsets from 0.
        cu_seqlens_q: *const mie_tensor,
        /// [B, blocks per sequence]
        (cmp_block_table): *const mie_tensor,
        /// [blocks, block size, 1, D]: seqused_kv / cmp_ratio rows per sequence.
        (cmp_kv): *const mie_tensor,
        /// Default 4.
        (cmp_ratio): i64 = 4,
        /// Optional. [T, 1, K]. Null means every visible row. See skip_holes for -1.
        (cmp_sparse_indices): *const mie_tensor,
        /// Without it the scale is D^-0.5. Default 0.
        (has_scale): i64,
        /// Default 0.0.
        (scale): f64,
        /// 1: a -1 in a list is an empty slot. 0: it ends the list. Default MIE_UNSET, which on the CPU is as 1.
        (skip_holes): i64 = MIE_UNSET,
    }
    into Problem::Window(window::Args) with {
        compressed: Some(window::CompressedArgs { cmp_block_table, cmp_kv, cmp_ratio, cmp_sparse_indices, skip_holes }),
        scale: bool::then_some(has_scale, scale),
        mask: None,
    };
}

operator! {
    /// One softmax over a sink and the rows of two caches, in any layout, plain or quantised. A row, with any rope, is
    /// both key and value.
    /// Outputs: out, like q; softmax_lse, f32 [B, 1, S, N] or [1, T, N] with the sink, or [0] without return_softmax_lse.
    fn sparse_flash_mla;

    struct mie_sparse_flash_mla_args {
        /// [B, S, N, D] or [T, N, D]; bf16, f16 or f32.
        q: *const mie_tensor,
        /// [B, Sk, 1, Dq], [Tk, 1, Dq] or [blocks, block size, 1, Dq]: q's dtype, int8 or e4m3. With kv_format, bytes.
        ori_kv: *const mie_tensor,
        /// Optional. Likewise: a row for every cmp_ratio tokens.
        cmp_kv: *const mie_tensor,
        /// Optional. [B, S, 1, K] or [T, 1, K]: narrows the visible rows to those listed. See skip_holes for -1.
        ori_sparse_indices: *const mie_tensor,
        /// Optional. Likewise.
        cmp_sparse_indices: *const mie_tensor,
        /// Optional. [B, blocks per sequence], for PA_BSND alone.
        ori_block_table: *const mie_tensor,
        /// Optional. Likewise.
        cmp_block_table: *const mie_tensor,
        /// Optional. [B + 1] offsets from 0, for TND alone.
        cu_seqlens_q: *const mie_tensor,
        /// Optional. Likewise.
        cu_seqlens_ori_kv: *const mie_tensor,
        /// Optional. Likewise.
        cu_seqlens_cmp_kv: *const mie_tensor,
        /// Optional. [B] lengths.
        seqused_q: *const mie_tensor,
        /// Optional. [B] lengths, which PA_BSND needs.
        seqused_ori_kv: *const mie_tensor,
        /// Optional. Likewise, in stored rows.
        seqused_cmp_kv: *const mie_tensor,
        /// Optional. [B]: tokens not yet compressed. Without it, the original cache's length counts the tokens.
        cmp_residual_kv: *const mie_tensor,
        /// Optional. [B, S, 1] or [T, 1]: the entries of each list that count.
        ori_topk_length: *const mie_tensor,
        /// Optional. Likewise.
        cmp_topk_length: *const mie_tensor,
        /// Optional. [N]: a logit without a value.
        sinks: *const mie_tensor,
        /// Default 1.0.
        softmax_scale: f64 = 1.0,
        /// Default 1.
        cmp_ratio: i64 = 1,
        /// 0 for no mask, 3 for causal, 4 for a causal window. Default 0.
        ori_mask_mode: i64,
        /// 0 or 3. Default 0.
        cmp_mask_mode: i64,
        /// In mode 4, the keys before the query's own, or -1 for all. Default -1.
        ori_win_left: i64 = -1,
        /// 0 in mode 4. Default -1.
        ori_win_right: i64 = -1,
        /// Default MIE_LAYOUT_BSND.
        layout_q: i64 = MIE_LAYOUT_BSND,
        /// Default MIE_LAYOUT_BSND.
        layout_kv: i64 = MIE_LAYOUT_BSND,
        /// Must stay 1.
        topk_value_mode: i64 = 1,
        /// Default 0.
        return_softmax_lse: i64,
        /// Optional. For quantised rows, and like them with a last axis of tiles: f32, f16, bf16, e8m0 or uint8.
        ori_scale: *const mie_tensor,
        /// Optional. Like ori_kv, for the last D - Dq channels; floats.
        ori_rope: *const mie_tensor,
        /// Optional. As ori_scale.
        cmp_scale: *const mie_tensor,
        /// Optional. As ori_rope.
        cmp_rope: *const mie_tensor,
        /// Optional. "v4_fp8", "npu_v4" or "v41_fp8", for both caches.
        kv_format: *const c_char = c"".as_ptr(),
        /// 1: a -1 in a list is an empty slot. 0: it ends the list. Default MIE_UNSET, which on the CPU is as 1.
        skip_holes: i64 = MIE_UNSET,
    }
    into Problem::Window(sparse_mla::Args);
}
