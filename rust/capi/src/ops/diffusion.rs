//! The attention of video diffusion in C.

use mie_core::ops::{ada_block_sparse, attention, block_sparse, estimate, laser, laser_preprocess, rain};

use super::*;

operators! {
    /// PyTorch's scaled dot-product attention, without dropout. CPU only.
    /// Outputs: out, [B, N, Sq, Dv] in the query's dtype; lse, f32 [B, N, Sq]. A row that sees no key gets zeros and -inf.
    fn attention -> 2;

    struct mie_attention_args {
        /// [B, N, Sq, D]; bf16, f16 or f32.
        query: Tensor,
        /// [B or 1, Nk, Sk, D]
        key: Tensor,
        /// Like key, with a head size Dv of its own.
        value: Tensor,
        /// Broadcasts to [B, N, Sq, Sk]. Floats are added; in a bool mask, true keeps a position.
        attn_mask: Tensor | None,
        /// Query i sees the keys j <= i.
        is_causal: Flag = 0,
        /// Without it the scale is D^-0.5.
        scale ? has_scale: Float | None,
        /// Gives what `mie_attention_backward` takes: out in f32, and for lse its two terms, [B, N, Sq, 2]: the
        /// largest score, and the sum of exp(score - largest).
        unrounded: Flag = 0,
    }
    into Problem::Attention(attention::Args);

    /// Dense attention.
    /// Outputs: softmax_log_max_sum, f32 [B, N, Sq]; out, f32 [B, N, Sq, D].
    fn la -> 2;

    struct mie_la_args {
        /// [B, N, Sq, D]
        query: Tensor,
        /// [B, Nk, Sk, D]
        key: Tensor,
        /// Shaped like key.
        value: Tensor,
        /// Broadcasts to [B, N, Sq, Sk]. Floats are added; non-zero flags remove a position.
        atten_mask: Tensor | None,
        /// Broadcasts likewise, and is added.
        alibi_mask: Tensor | None,
        /// uint8: a bit per score, least significant first; 1 keeps.
        drop_mask: Tensor | None,
        scale_value: Float = 1.0,
        /// Must be N.
        head_num: Size = 2,
        input_layout: Layout = MIE_LAYOUT_BNSD,
        keep_prob: Float = 1.0,
        /// Padding keys at the end; 2147483647 means none.
        pre_tokens: Size = laser::NO_PADDING,
        /// Must stay 1, or hide no key.
        next_tokens: Size = 1,
        /// No effect.
        is_high_precision: Flag = 1 => [Spelt("bool is_highPrecision=True")],
    }
    into Problem::Laser(laser::Args);

    /// Transposes, pads with zeros and converts the inputs of `mie_la`.
    /// Outputs: three f16 [B, N, S rounded up to align_len, D].
    fn la_preprocess -> 3;

    struct mie_la_preprocess_args {
        /// [B, S, N, D]; each input has its own S and N.
        query: Tensor,
        key: Tensor,
        value: Tensor,
        align_len: Size = 256,
    }
    into Problem::LaserPreprocess(laser_preprocess::Args);

    /// Block-sparse attention driven by lists of key blocks.
    /// Outputs: out, like query; softmax_lse, with the query's dtype and first three sizes.
    fn rainfusionattention as RainFusionAttention -> 2;

    struct mie_rainfusionattention_args {
        /// [T, N, D] or [B, N, Sq, D]
        query: Tensor,
        /// [Tk, Nk, D] or [B, Nk, Sk, D]
        key: Tensor,
        /// Shaped like key.
        value: Tensor,
        /// [query blocks, N, W]: key blocks; -1 is skipped.
        select_idx: Tensor,
        /// [query blocks, N]: entries that count.
        select_num_idx: Tensor,
        /// Query and key block sizes.
        blockshape[blockshape_count]: Sizes,
        /// Must stay null.
        attn_mask: Tensor | None,
        /// Query lengths, one per sequence, in host memory.
        actual_seq_qlen[actual_seq_qlen_count]: Sizes | None,
        /// Key lengths, likewise.
        actual_seq_kvlen[actual_seq_kvlen_count]: Sizes | None,
        /// Must stay null.
        block_table: Tensor | None,
        q_input_layout: Layout = MIE_LAYOUT_TND,
        kv_input_layout: Layout = MIE_LAYOUT_TND,
        /// Must be Nk.
        head_num: Size = 1,
        /// Must not be changed.
        mask_type: Int = 0,
        scale: Float = 1.0,
        inner_precise: Int = 1,
        /// Must not be changed.
        block_size: Size = 0,
    }
    into Problem::Rain(rain::Args);

    /// Predicts which key blocks matter to each query block.
    /// Outputs: sparse_mask, int8 [B, N, query blocks, key blocks rounded up to 32]; sparse_count_table, int32 row sums.
    fn sparse_block_estimate -> 2;

    struct mie_sparse_block_estimate_args {
        /// BNSD, BSND or BSH.
        query: Tensor,
        key: Tensor,
        /// Query lengths, one per sequence, in host memory.
        actual_seq_lengths[actual_seq_lengths_count]: Sizes | None,
        /// Key lengths, likewise.
        actual_seq_lengths_kv[actual_seq_lengths_kv_count]: Sizes | None,
        input_layout: Layout = MIE_LAYOUT_BNSD,
        stride: Size = 8,
        /// Tokens per block; a multiple of stride.
        sparse_size: Size = 128,
        num_heads: Size = 1,
        num_key_value_heads: Size = 1,
        /// Usually D^-0.5 / stride.
        scale_value: Float = 1.0,
        /// The share of the weight to keep.
        threshold: Float = 1.0,
        causal: Flag = 1,
        keep_sink: Flag = 1,
        keep_recent: Flag = 1,
        /// The largest share of blocks to keep.
        row_sparse: Float = 1.0,
    }
    into Problem::Estimate(estimate::Args);

    /// Attention over the blocks that `mie_sparse_block_estimate` kept.
    /// Outputs: out, like query.
    fn ada_block_sparse_attention -> 1;

    struct mie_ada_block_sparse_attention_args {
        /// BNSD, BSND or BSH.
        query: Tensor,
        key: Tensor,
        /// Shaped like key.
        value: Tensor,
        /// [B, N, query blocks, at least the key blocks]
        sparse_mask: Tensor,
        /// [B, N, query blocks]: how many of a row's set columns count.
        sparse_count_table: Tensor,
        input_layout: Layout = MIE_LAYOUT_BNSD,
        sparse_size: Size = 128,
        num_heads: Size = 1,
        num_key_value_heads: Size = 1,
        scale_value: Float = 1.0,
        /// Aligned top-left.
        causal: Flag = 1,
        inner_precise: Int = 1,
        /// Must hide no key.
        pre_tokens: Size = ada_block_sparse::NO_BAND,
        /// Must stay 0, or hide no key.
        next_tokens: Size = 0,
        /// Query lengths, one per sequence, in host memory.
        actual_seq_lengths[actual_seq_lengths_count]: Sizes | None,
        /// Key lengths, likewise.
        actual_seq_lengths_kv[actual_seq_lengths_kv_count]: Sizes | None,
    }
    into Problem::AdaBlockSparse(ada_block_sparse::Args);

    /// Attention driven by a dense block mask.
    /// Outputs: out, like query (bf16 for FP8 inputs); lse, f32 like query with a last axis of 1.
    fn block_sparse_attention -> 2;

    struct mie_block_sparse_attention_args {
        /// [T, N, D] or [B, N, Sq, D]; may be float8_e4m3fn.
        query: Tensor,
        /// [Tk, Nk, D] or [B, Nk, Sk, D]
        key: Tensor,
        /// Shaped like key.
        value: Tensor,
        /// [B, N, query blocks, key blocks]; non-zero attends. Zeros may pad the rows to a multiple of 32. Null means
        /// dense.
        block_sparse_mask: Tensor | None,
        /// Query and key block sizes. Null means 128 and 128.
        (block_shape)[block_shape_count]: Sizes | None => [Spelt("SymInt[] block_shape=[128,128]")],
        q_input_layout: Layout = MIE_LAYOUT_BNSD,
        kv_input_layout: Layout = MIE_LAYOUT_BNSD,
        num_key_value_heads: Size = 1,
        scale_value: Float = 1.0,
        inner_precise: Int = 0,
        /// Query lengths, one per sequence, in host memory.
        actual_seq_lengths[actual_seq_lengths_count]: Sizes | None,
        /// Key lengths, likewise.
        actual_seq_lengths_kv[actual_seq_lengths_kv_count]: Sizes | None,
        /// Ascend writes lse only if this is 1.
        softmax_lse_flag: Int = 0,
        /// For FP8: f32 [B, N, query blocks, 1].
        q_dequant_scale: Tensor | None,
        /// For FP8: f32 [B, Nk, key blocks, 1].
        k_dequant_scale: Tensor | None,
        /// Likewise.
        v_dequant_scale: Tensor | None,
        /// Gives out in f32, for a backward pass or a merge. CPU only.
        unrounded: Flag = 0,
    }
    into Problem::BlockSparse(block_sparse::Args) with { block_shape: Option::unwrap_or(block_shape, &[128, 128]) };
}
