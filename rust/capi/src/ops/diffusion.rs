//! The attention of video diffusion in C.

use mie_core::ops::{ada_block_sparse, attention, block_sparse, estimate, laser, laser_preprocess, rain};

use super::*;

operator! {
    /// PyTorch's scaled dot-product attention, without dropout. CPU only.
    /// Outputs: out, [B, N, Sq, Dv] in the query's dtype; lse, f32 [B, N, Sq]. A row that sees no key gets zeros and -inf.
    fn attention;

    struct mie_attention_args {
        /// [B, N, Sq, D]; bf16, f16 or f32.
        query: *const mie_tensor,
        /// [B or 1, Nk, Sk, D]
        key: *const mie_tensor,
        /// Like key, with a head size Dv of its own.
        value: *const mie_tensor,
        /// Optional. Broadcasts to [B, N, Sq, Sk]. Floats are added; in a bool mask, true keeps a position.
        attn_mask: *const mie_tensor,
        /// Query i sees the keys j <= i. Default 0.
        is_causal: i64,
        /// Without it the scale is D^-0.5. Default 0.
        (has_scale): i64,
        /// Default 0.0.
        (scale): f64,
        /// Gives what `mie_attention_backward` takes: out in f32, and for lse its two terms, [B, N, Sq, 2]: the largest
        /// score, and the sum of exp(score - largest). Default 0.
        unrounded: i64,
    }
    into Problem::Attention(attention::Args) with { scale: bool::then_some(has_scale, scale) };
}

operator! {
    /// Dense attention.
    /// Outputs: softmax_log_max_sum, f32 [B, N, Sq]; out, f32 [B, N, Sq, D].
    fn la;

    struct mie_la_args {
        /// [B, N, Sq, D]
        query: *const mie_tensor,
        /// [B, Nk, Sk, D]
        key: *const mie_tensor,
        /// Shaped like key.
        value: *const mie_tensor,
        /// Optional. Broadcasts to [B, N, Sq, Sk]. Floats are added; non-zero flags remove a position.
        atten_mask: *const mie_tensor,
        /// Optional. Broadcasts likewise, and is added.
        alibi_mask: *const mie_tensor,
        /// Optional. uint8: a bit per score, least significant first; 1 keeps.
        drop_mask: *const mie_tensor,
        /// Default 1.0.
        scale_value: f64 = 1.0,
        /// Must be N. Default 2.
        head_num: i64 = 2,
        /// Default MIE_LAYOUT_BNSD.
        input_layout: i64 = MIE_LAYOUT_BNSD,
        /// Default 1.0.
        keep_prob: f64 = 1.0,
        /// Padding keys at the end; 2147483647 means none. Default 2147483647.
        pre_tokens: i64 = laser::NO_PADDING,
        /// Must stay 1, or hide no key. Default 1.
        next_tokens: i64 = 1,
        /// No effect. Default 1.
        is_high_precision: i64 = 1,
    }
    into Problem::Laser(laser::Args);
}

operator! {
    /// Transposes, pads with zeros and converts the inputs of `mie_la`.
    /// Outputs: three f16 [B, N, S rounded up to align_len, D].
    fn la_preprocess;

    struct mie_la_preprocess_args {
        /// [B, S, N, D]; each input has its own S and N.
        query: *const mie_tensor,
        key: *const mie_tensor,
        value: *const mie_tensor,
        /// Default 256.
        align_len: i64 = 256,
    }
    into Problem::LaserPreprocess(laser_preprocess::Args);
}

operator! {
    /// Block-sparse attention driven by lists of key blocks.
    /// Outputs: out, like query; softmax_lse, with the query's dtype and first three sizes.
    fn rainfusionattention;

    struct mie_rainfusionattention_args {
        /// [T, N, D] or [B, N, Sq, D]
        query: *const mie_tensor,
        /// [Tk, Nk, D] or [B, Nk, Sk, D]
        key: *const mie_tensor,
        /// Shaped like key.
        value: *const mie_tensor,
        /// [query blocks, N, W]: key blocks; -1 is skipped.
        select_idx: *const mie_tensor,
        /// [query blocks, N]: entries that count.
        select_num_idx: *const mie_tensor,
        /// Query and key block sizes.
        blockshape[blockshape_count]: *const i64,
        /// Unsupported; must be null.
        attn_mask: *const mie_tensor,
        /// Query lengths, one per sequence, in host memory.
        actual_seq_qlen[actual_seq_qlen_count]: *const i64,
        /// Key lengths, likewise.
        actual_seq_kvlen[actual_seq_kvlen_count]: *const i64,
        /// Unsupported; must be null.
        block_table: *const mie_tensor,
        /// Default MIE_LAYOUT_TND.
        q_input_layout: i64 = MIE_LAYOUT_TND,
        /// Default MIE_LAYOUT_TND.
        kv_input_layout: i64 = MIE_LAYOUT_TND,
        /// Must be Nk. Default 1.
        head_num: i64 = 1,
        /// Must be 0.
        mask_type: i64,
        /// Default 1.0.
        scale: f64 = 1.0,
        /// Default 1.
        inner_precise: i64 = 1,
        /// Must be 0.
        block_size: i64,
    }
    into Problem::Rain(rain::Args);
}

operator! {
    /// Predicts which key blocks matter to each query block.
    /// Outputs: sparse_mask, int8 [B, N, query blocks, key blocks rounded up to 32]; sparse_count_table, int32 row sums.
    fn sparse_block_estimate;

    struct mie_sparse_block_estimate_args {
        /// BNSD, BSND or BSH.
        query: *const mie_tensor,
        key: *const mie_tensor,
        /// Query lengths, one per sequence, in host memory.
        actual_seq_lengths[actual_seq_lengths_count]: *const i64,
        /// Key lengths, likewise.
        actual_seq_lengths_kv[actual_seq_lengths_kv_count]: *const i64,
        /// Default MIE_LAYOUT_BNSD.
        input_layout: i64 = MIE_LAYOUT_BNSD,
        /// Default 8.
        stride: i64 = 8,
        /// Tokens per block; a multiple of stride. Default 128.
        sparse_size: i64 = 128,
        /// Default 1.
        num_heads: i64 = 1,
        /// Default 1.
        num_key_value_heads: i64 = 1,
        /// Usually D^-0.5 / stride. Default 1.0.
        scale_value: f64 = 1.0,
        /// The share of the weight to keep. Default 1.0.
        threshold: f64 = 1.0,
        /// Default 1.
        causal: i64 = 1,
        /// Default 1.
        keep_sink: i64 = 1,
        /// Default 1.
        keep_recent: i64 = 1,
        /// The largest share of blocks to keep. Default 1.0.
        row_sparse: f64 = 1.0,
    }
    into Problem::Estimate(estimate::Args);
}

operator! {
    /// Attention over the blocks that `mie_sparse_block_estimate` kept.
    /// Outputs: out, like query.
    fn ada_block_sparse_attention;

    struct mie_ada_block_sparse_attention_args {
        /// BNSD, BSND or BSH.
        query: *const mie_tensor,
        key: *const mie_tensor,
        /// Shaped like key.
        value: *const mie_tensor,
        /// [B, N, query blocks, at least the key blocks]
        sparse_mask: *const mie_tensor,
        /// [B, N, query blocks]: how many of a row's set columns count.
        sparse_count_table: *const mie_tensor,
        /// Default MIE_LAYOUT_BNSD.
        input_layout: i64 = MIE_LAYOUT_BNSD,
        /// Default 128.
        sparse_size: i64 = 128,
        /// Default 1.
        num_heads: i64 = 1,
        /// Default 1.
        num_key_value_heads: i64 = 1,
        /// Default 1.0.
        scale_value: f64 = 1.0,
        /// Aligned top-left. Default 1.
        causal: i64 = 1,
        /// Default 1.
        inner_precise: i64 = 1,
        /// Must hide no key. Default 214748647.
        pre_tokens: i64 = ada_block_sparse::NO_BAND,
        /// Must stay 0, or hide no key. Default 0.
        next_tokens: i64,
        /// Query lengths, one per sequence, in host memory.
        actual_seq_lengths[actual_seq_lengths_count]: *const i64,
        /// Key lengths, likewise.
        actual_seq_lengths_kv[actual_seq_lengths_kv_count]: *const i64,
    }
    into Problem::AdaBlockSparse(ada_block_sparse::Args);
}

operator! {
    /// Attention driven by a dense block mask.
    /// Outputs: out, like query (bf16 for FP8 inputs); lse, f32 like query with a last axis of 1.
    fn block_sparse_attention;

    struct mie_block_sparse_attention_args {
        /// [T, N, D] or [B, N, Sq, D]; may be float8_e4m3fn.
        query: *const mie_tensor,
        /// [Tk, Nk, D] or [B, Nk, Sk, D]
        key: *const mie_tensor,
        /// Shaped like key.
        value: *const mie_tensor,
        /// Optional. [B, N, query blocks, key blocks]; non-zero attends. Zeros may pad the rows to a multiple of 32. Null
        /// means dense.
        block_sparse_mask: *const mie_tensor,
        /// Query and key block sizes. Null means 128 and 128.
        (block_shape)[block_shape_count]: *const i64,
        /// Default MIE_LAYOUT_BNSD.
        q_input_layout: i64 = MIE_LAYOUT_BNSD,
        /// Default MIE_LAYOUT_BNSD.
        kv_input_layout: i64 = MIE_LAYOUT_BNSD,
        /// Default 1.
        num_key_value_heads: i64 = 1,
        /// Default 1.0.
        scale_value: f64 = 1.0,
        /// Default 0.
        inner_precise: i64,
        /// Query lengths, one per sequence, in host memory.
        actual_seq_lengths[actual_seq_lengths_count]: *const i64,
        /// Key lengths, likewise.
        actual_seq_lengths_kv[actual_seq_lengths_kv_count]: *const i64,
        /// Ascend writes lse only if this is 1. Default 0.
        softmax_lse_flag: i64,
        /// Optional. For FP8: f32 [B, N, query blocks, 1].
        q_dequant_scale: *const mie_tensor,
        /// Optional. For FP8: f32 [B, Nk, key blocks, 1].
        k_dequant_scale: *const mie_tensor,
        /// Optional. Likewise.
        v_dequant_scale: *const mie_tensor,
        /// Gives out in f32, for a backward pass or a merge. CPU only. Default 0.
        unrounded: i64,
    }
    into Problem::BlockSparse(block_sparse::Args) with { block_shape: Option::unwrap_or(block_shape, &[128, 128]) };
}
