//! The operators that write DeepSeek's caches, in C.

use std::ffi::c_char;

use mie_core::ops::{cache_write, compressor, rotary};

use super::*;

operator! {
    /// Takes each row of x through the stages that are asked for: RMS norm, RoPE, Hadamard transform, quantisation. Each
    /// rounds to x's dtype. Then stores it.
    /// Outputs: none.
    fn norm_rope_cache;

    struct mie_norm_rope_cache_args {
        /// [T, N, D]; bf16, f16 or f32.
        x: *const mie_tensor,
        /// [blocks, block size, N, Dq], or [T, N, Dq] without slot_mapping: floats, int8 or e4m3. With cache_format, the
        /// whole buffer of bytes.
        cache: *mut mie_tensor,
        /// Optional. [T] or shorter: block * block size + row. A token with -1, or without an entry, is skipped. The last
        /// token of a slot wins.
        slot_mapping: *const mie_tensor,
        /// Optional. For a quantised cache, and like it with a last axis of tiles: f32, f16, bf16, e8m0 or uint8.
        cache_scale: *mut mie_tensor,
        /// Optional. Like cache, for the last D - Dq channels; floats.
        cache_rope: *mut mie_tensor,
        /// Optional. "index_fp8", "mla_fp8", "npu_mla", "v4_fp8", "npu_v4" or "v41_fp8".
        cache_format: *const c_char = c"".as_ptr(),
        /// Optional. [Dn]: normalises the first Dn channels.
        gamma: *const mie_tensor,
        /// Default 1e-06.
        epsilon: f64 = 1e-06,
        /// Optional. [T, Dr], with each angle twice: turns the last Dr channels.
        cos: *const mie_tensor,
        /// Optional. Like cos.
        sin: *const mie_tensor,
        /// "half", "interleave-half" or the default, "interleave".
        rotary_mode: *const c_char = c"interleave".as_ptr(),
        /// Turns the first Dr channels instead. Default 0.
        rope_first: i64,
        /// Default 0.
        hadamard: i64,
        /// Raises each scale to a power of two. Default 0.
        round_scale: i64,
        /// The least that a tile's largest magnitude counts as. Default 0.0.
        min_amax: f64,
    }
    into Problem::CacheWrite(cache_write::Args);
}

operator! {
    /// Rotary position embedding.
    /// Outputs: out, like input.
    fn npu_rotary_mul;

    struct mie_npu_rotary_mul_args {
        /// [.., D], with D even.
        input: *const mie_tensor,
        /// Cosines, with each angle twice; they broadcast to input.
        r1: *const mie_tensor,
        /// Sines, likewise.
        r2: *const mie_tensor,
        /// "interleave", "interleave-half" or the default, "half".
        rotary_mode: *const c_char = c"half".as_ptr(),
        /// Must stay null.
        rotate: *const mie_tensor,
    }
    into Problem::Rotary(rotary::Args);
}

operator! {
    /// Pools every cmp_ratio tokens into a row, with a softmax for each channel, and saves the new tokens to the state.
    /// Outputs: out, in x's dtype: the completed rows and then zeros, [B, ceil(S / cmp_ratio), D] or
    /// [min(T, T / cmp_ratio + B), D].
    fn compressor;

    struct mie_compressor_args {
        /// [B, S, H], or [T, H] with cu_seqlens.
        x: *const mie_tensor,
        /// Optional. [coff * D, H], in x's dtype. Without both weights x holds their products, kv first.
        wkv: *const mie_tensor,
        /// Optional. Like wkv.
        wgate: *const mie_tensor,
        /// [blocks, block size, 2 * coff * D]; f32.
        state_cache: *mut mie_tensor,
        /// [cmp_ratio, coff * D]; f32. Added to the gate.
        ape: *const mie_tensor,
        /// Default 4.
        cmp_ratio: i64 = 4,
        /// [B, blocks per sequence], by position. Entry 0 means no block.
        state_block_table: *const mie_tensor,
        /// Optional. [B + 1] offsets from 0.
        cu_seqlens: *const mie_tensor,
        /// Optional. [B]: new tokens, if they are not all.
        seqused: *const mie_tensor,
        /// Optional. [B]: the position of each sequence's first new token, if it is not 0.
        start_pos: *const mie_tensor,
        /// 2 if a row also pools the tokens of the row before. Default 1.
        coff: i64 = 1,
        /// Must stay 1.
        cache_mode: i64 = 1,
    }
    into Problem::Compressor(compressor::Args);
}
