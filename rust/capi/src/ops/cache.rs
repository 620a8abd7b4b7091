//! The operators that write DeepSeek's caches, in C.

use mie_core::ops::{cache_write, compressor, rotary};

use super::*;

operators! {
    /// Takes each row of x through the stages that are asked for: RMS norm, RoPE, Hadamard transform, quantisation. Each
    /// rounds to x's dtype. Then stores it.
    /// Outputs: none.
    fn norm_rope_cache -> 0;

    struct mie_norm_rope_cache_args {
        /// [T, N, D]; bf16, f16 or f32.
        x: Tensor,
        /// [blocks, block size, N, Dq], or [T, N, Dq] without slot_mapping: floats, int8 or e4m3. With cache_format,
        /// the whole buffer of bytes.
        cache: Written,
        /// [T] or shorter: block * block size + row. A token with -1, or without an entry, is skipped. The last token
        /// of a slot wins.
        slot_mapping: Tensor | None,
        /// For a quantised cache, and like it with a last axis of tiles: f32, f16, bf16, e8m0 or uint8.
        cache_scale: Written | None,
        /// Like cache, for the last D - Dq channels; floats.
        cache_rope: Written | None,
        /// "index_fp8", "mla_fp8", "npu_mla", "v4_fp8", "npu_v4" or "v41_fp8".
        cache_format: Text = c"",
        /// [Dn]: normalises the first Dn channels.
        gamma: Tensor | None,
        epsilon: Float = 1e-06,
        /// [T, Dr], with each angle twice: turns the last Dr channels.
        cos: Tensor | None,
        /// Like cos.
        sin: Tensor | None,
        /// "half", "interleave" or "interleave-half".
        rotary_mode: Text = c"interleave",
        /// Turns the first Dr channels instead.
        rope_first: Flag = 0,
        hadamard: Flag = 0,
        /// Raises each scale to a power of two.
        round_scale: Flag = 0,
        /// The least that a tile's largest magnitude counts as.
        min_amax: Float = 0.0,
    }
    into Problem::CacheWrite(cache_write::Args);

    /// Rotary position embedding.
    /// Outputs: out, like input.
    fn npu_rotary_mul -> 1;

    struct mie_npu_rotary_mul_args {
        /// [.., D], with D even.
        input: Tensor => [Spelt("Tensor self")],
        /// Cosines, with each angle twice; they broadcast to input.
        r1: Tensor,
        /// Sines, likewise.
        r2: Tensor,
        /// "half", "interleave" or "interleave-half".
        rotary_mode: Text = c"half",
        /// Must stay null.
        rotate: Tensor | None,
    }
    into Problem::Rotary(rotary::Args);

    /// Pools every cmp_ratio tokens into a row, with a softmax for each channel, and saves the new tokens to the state.
    /// Outputs: out, in x's dtype: the completed rows and then zeros, [B, ceil(S / cmp_ratio), D] or
    /// [min(T, T / cmp_ratio + B), D].
    fn compressor -> 1;

    struct mie_compressor_args {
        /// [B, S, H], or [T, H] with cu_seqlens.
        x: Tensor,
        /// [coff * D, H], in x's dtype. Without both weights x holds their products, kv first.
        wkv: Tensor | None => [Required],
        /// Like wkv.
        wgate: Tensor | None => [Required],
        /// [blocks, block size, 2 * coff * D]; f32.
        state_cache: Written,
        /// [cmp_ratio, coff * D]; f32. Added to the gate.
        ape: Tensor,
        cmp_ratio: Size = 4 => [Required],
        /// [B, blocks per sequence], by position. Entry 0 means no block.
        state_block_table: Tensor => [Keywords, Spelt("Tensor? state_block_table=None")],
        /// [B + 1] offsets from 0.
        cu_seqlens: Tensor | None,
        /// [B]: new tokens, if they are not all.
        seqused: Tensor | None,
        /// [B]: the position of each sequence's first new token, if it is not 0.
        start_pos: Tensor | None,
        /// 2 if a row also pools the tokens of the row before.
        coff: Int = 1,
        /// Must not be changed.
        cache_mode: Int = 1,
    }
    into Problem::Compressor(compressor::Args);
}
