//! Quantised caches, and the operators that write caches.

use std::ffi::CStr;
use std::ptr::null;

use mie_ops::*;

use super::{attention, indexer};
use crate::call::defaults;
use crate::{BF16, Case, F8, F16, F32, I8, I32, Memory, vary};

/// Whole values and scales of 1 and 2 make the scores exact. `dtypes` are of the values, the weights and the scales.
fn index(m: &mut Memory, [values, weights, scales]: [mie_dtype; 3]) -> mie_lightning_indexer_args {
    let bytes = |dtype, count: usize, value: fn(usize) -> f64| {
        mie_conformance::DType::from_c(dtype).expect("a known dtype").to_bytes((0..count).map(value))
    };
    mie_lightning_indexer_args {
        query: m.integers(values, &[2, 3, 64, 128], -2, 2),
        key: m.cache(values, &[6, 16, 1, 128], bytes(values, 96 * 128, |at| (at * at / 7 % 5) as f64 - 2.0)),
        weights: m.integers(weights, &[2, 3, 64], -2, 2),
        query_dequant_scale: m.integers(scales, &[2, 3, 64], 1, 2),
        key_dequant_scale: m.cache(scales, &[6, 16, 1], bytes(scales, 96, |at| (1 + at % 2) as f64)),
        return_value: 0,
        ..indexer::paged(m)
    }
}

/// Each page of keys has room for as much again.
fn padded_pages(m: &mut Memory) -> mie_lightning_indexer_args {
    let bytes = (0..192 * 128).map(|at| ((at * at / 7 % 5) as i8 - 2) as u8).collect();
    // SAFETY: the memory keeps the tensor.
    let whole = unsafe { *m.cache(I8, &[6, 32, 1, 128], bytes) };
    let key = mie_tensor { shape: m.keep(&[6_i64, 16, 1, 128]), strides: m.keep(&[4096_i64, 128, 0, 1]), ..whole };
    mie_lightning_indexer_args { key: m.keep(&[key]), ..index(m, INT8) }
}

fn packed_index(m: &mut Memory) -> mie_lightning_indexer_args {
    let page = |m: &mut Memory| [m.encoded(F8, 16 * 128, 100.0), m.encoded(F32, 16, 1.0)].concat();
    let pages = (0..6).flat_map(|_| page(m)).collect();
    let (key, key_format) = (m.cache(I8, &[6, 16, 1, 132], pages), c"index_fp8".as_ptr());
    mie_lightning_indexer_args { key, key_format, key_dequant_scale: null(), ..index(m, [F8, BF16, F32]) }
}

pub(super) fn flash(m: &mut Memory, dtype: mie_dtype) -> mie_npu_sparse_flash_attention_args {
    let row =
        |m: &mut Memory| [m.encoded(dtype, 512, 127.0), m.encoded(BF16, 64, 1.0), m.encoded(F32, 4, 0.01)].concat();
    let rows = (0..96).flat_map(|_| row(m)).collect();
    let (key, kv_format) = (m.cache(dtype, &[6, 16, 1, 656], rows), c"npu_mla".as_ptr());
    mie_npu_sparse_flash_attention_args { key, value: key, key_rope: null(), kv_format, ..attention::serving(m) }
}

pub(super) fn mla(m: &mut Memory) -> mie_sparse_flash_mla_args {
    let old = attention::picked_window(m, 512);
    mie_sparse_flash_mla_args {
        q: old.q,
        ori_kv: old.ori_kv,
        cmp_kv: old.cmp_kv,
        cmp_sparse_indices: old.cmp_sparse_indices,
        ori_block_table: old.ori_block_table,
        cmp_block_table: old.cmp_block_table,
        cu_seqlens_q: old.cu_seqlens_q,
        seqused_ori_kv: old.seqused_kv,
        seqused_cmp_kv: m.ints(&[35, 0]),
        cmp_residual_kv: m.ints(&[1, 2]),
        sinks: old.sinks,
        softmax_scale: 0.1,
        cmp_ratio: 4,
        ori_mask_mode: 4,
        cmp_mask_mode: 3,
        ori_win_left: 127,
        ori_win_right: 0,
        layout_q: MIE_LAYOUT_TND,
        layout_kv: MIE_LAYOUT_PA_BSND,
        ..defaults()
    }
}

fn quantised_mla(m: &mut Memory, by_page: bool) -> mie_sparse_flash_mla_args {
    let mut bytes = Vec::new();
    for row in 1..=6 * 48 {
        let (values, rope) = (m.encoded(F8, 448, 400.0), m.encoded(BF16, 64, 1.0));
        bytes.extend(if by_page {
            [values, rope].concat()
        } else {
            [rope, values, m.encoded(BF16, 16, 0.003)].concat()
        });
        bytes.extend((0..48 * 8).filter(|_| by_page && row % 48 == 0).map(|at| 117 + (at % 3) as u8));
    }
    let (width, format) = if by_page { (584, c"v4_fp8") } else { (608, c"npu_v4") };
    let cache = m.cache(I8, &[6, 48, 1, width], bytes);
    mie_sparse_flash_mla_args { ori_kv: cache, cmp_kv: cache, kv_format: format.as_ptr(), ..mla(m) }
}

fn rms_norm(m: &mut Memory) -> mie_npu_rms_norm_args {
    mie_npu_rms_norm_args { input: m.random(BF16, &[3, 4, 24]), gamma: m.random(BF16, &[24]), ..defaults() }
}

fn rotary(m: &mut Memory) -> mie_npu_rotary_mul_args {
    let [input, r1, r2] = [&[2, 5, 3, 16][..], &[5, 1, 16], &[2, 5, 1, 16]].map(|shape| m.random(BF16, shape));
    mie_npu_rotary_mul_args { input, r1, r2, ..defaults() }
}

fn rotary_of(m: &mut Memory, x: &[i64], tables: &[i64], mode: &'static CStr) -> mie_npu_rotary_mul_args {
    let [input, r1, r2] = [x, tables, tables].map(|shape| m.random(BF16, shape));
    mie_npu_rotary_mul_args { input, r1, r2, rotary_mode: mode.as_ptr(), ..defaults() }
}

fn write(m: &mut Memory) -> mie_norm_rope_cache_args {
    mie_norm_rope_cache_args {
        x: m.random(BF16, &[3, 1, 576]),
        cache: m.target(BF16, &[2, 16, 1, 512]),
        slot_mapping: m.ints(&[20, -1, 3]),
        cache_rope: m.target(BF16, &[2, 16, 1, 64]),
        gamma: m.random(BF16, &[512]),
        cos: m.random(BF16, &[3, 64]),
        sin: m.random(BF16, &[3, 64]),
        rotary_mode: c"interleave-half".as_ptr(),
        ..defaults()
    }
}

/// Whole numbers make the products exact.
pub fn compressor(m: &mut Memory, tokens: &[i64]) -> mie_compressor_args {
    mie_compressor_args {
        x: m.integers(BF16, &[tokens, &[1024]].concat(), -1, 1),
        wkv: m.integers(BF16, &[256, 1024], -1, 1),
        wgate: m.tensor(BF16, &[256, 1024], |at| f32::from(at % 341 == 0)),
        state_cache: m.target(F32, &[5, 8, 512]),
        ape: m.random(F32, &[4, 256]),
        state_block_table: m.table(I32, &[2, 2], &[1, 0, 4, 2]),
        start_pos: m.ints(&[4, 7]),
        coff: 2,
        ..defaults()
    }
}

const INDEXER: &str = "QuantLightningIndexer";
const INDEXER_V2: &str = "QuantLightningIndexerV2";
const FLASH: &str = "KvQuantSparseFlashAttention";
const ROTARY: &str = "RotaryPositionEmbedding";
const INT8: [mie_dtype; 3] = [I8, F16, F16];

pub fn for_a2() -> Vec<Case> {
    vec![
        vary!(INDEXER, |m| index(m, INT8)),
        vary!(INDEXER, |m| index(m, INT8), query_dequant_scale = null()),
        vary!(INDEXER_V2, |m| index(m, INT8), cmp_ratio = 4, cmp_residual = m.ints(&[3, 1])),
        vary!(INDEXER, |m| padded_pages(m)),
        vary!(FLASH, |m| flash(m, I8)),
        vary!(attention::MLA, |m| mla(m)),
        vary!("RmsNorm", |m| rms_norm(m)),
        vary!("RmsNorm", |m| rms_norm(m), gamma = m.random(F16, &[4, 24])),
        vary!(ROTARY, |m| rotary(m)),
        vary!(ROTARY, |m| rotary(m), rotary_mode = c"interleave".as_ptr()),
        vary!(ROTARY, |m| rotary_of(m, &[2, 3, 5, 16], &[2, 1, 5, 16], c"interleave")),
        vary!(ROTARY, |m| rotary_of(m, &[5, 3, 16], &[5, 3, 16], c"interleave")),
        vary!(ROTARY, |m| rotary_of(m, &[2, 8, 2, 16], &[2, 16], c"half")),
        vary!(ROTARY, |m| rotary_of(m, &[2, 9, 2, 16], &[2, 16], c"half")),
        vary!(ROTARY, |m| rotary_of(m, &[16], &[1], c"half")),
        vary!("KvRmsNormRopeCache", |m| write(m)),
    ]
}

pub fn for_950() -> Vec<Case> {
    vec![
        vary!(INDEXER, |m| index(m, [F8, BF16, F32])),
        vary!(INDEXER, |m| index(m, [F8, F16, F16])),
        vary!(INDEXER, |m| packed_index(m)),
        vary!(INDEXER_V2, |m| index(m, [F8, BF16, F32]), cmp_ratio = 3, cmp_residual = m.ints(&[0, 2])),
        vary!(INDEXER_V2, |m| padded_pages(m), cmp_ratio = 4, cmp_residual = m.ints(&[3, 1])),
        vary!(FLASH, |m| flash(m, F8)),
        vary!("KvQuantSparseFlashAttentionV2", |m| flash(m, I8), sinks = m.random(F32, &[4])),
        vary!("MixedQuantSparseFlashMla", |m| quantised_mla(m, false)),
        vary!("MixedQuantSparseFlashMla", |m| quantised_mla(m, true)),
        vary!(ROTARY, |m| rotary(m), rotary_mode = c"interleave-half".as_ptr()),
        vary!(ROTARY, |m| rotary_of(m, &[2, 2, 2, 3, 16], &[2, 1, 1, 16], c"interleave")),
        vary!("Compressor", |m| compressor(m, &[2, 6]), seqused = m.ints(&[6, 5])),
        vary!("Compressor", |m| compressor(m, &[11]), cu_seqlens = m.ints(&[0, 2, 11])),
    ]
}

pub fn refused() -> Vec<Case> {
    vec![
        vary!("key holds float8_e4m3fn, but Ascend A2 needs int8", |m| packed_index(m)),
        vary!("weights has dtype float32, but Ascend needs float16", |m| index(m, [I8, F32, F16])),
        vary!("return_value is true", |m| index(m, INT8), return_value = 1),
        vary!("needs this cache to be contiguous", |m| padded_pages(m), cmp_ratio = 4, cmp_residual = m.ints(&[3, 1])),
        vary!("cmp_ratio is 3", |m| index(m, INT8), cmp_ratio = 3),
        vary!("kv_format is 'mla_fp8', but Ascend reads", |m| flash(m, I8), kv_format = c"mla_fp8".as_ptr()),
        vary!("no statistics for quantised keys", |m| flash(m, I8), return_softmax_lse = 1),
        vary!("reads no quantised rows of V4", |m| quantised_mla(m, true)),
        vary!("would spoil a merge", |m| mla(m), return_softmax_lse = 1),
        vary!("ori_win_left is 3, but Ascend A2 needs 127", |m| mla(m), ori_win_left = 3),
        vary!("cmp_residual_kv is missing", |m| mla(m), cmp_residual_kv = null()),
        vary!("sinks is missing", |m| mla(m), sinks = null()),
        vary!("seqused_q is given", |m| mla(m), seqused_q = m.ints(&[1, 1])),
        vary!("r1 has dtype float32", |m| rotary(m), r1 = m.random(F32, &[16])),
        vary!("the stages are others", |m| write(m), rotary_mode = c"half".as_ptr()),
        vary!("an argument is missing", |m| write(m), gamma = null()),
        vary!("aclnnCompressor runs only on Ascend A3", |m| compressor(m, &[2, 6])),
    ]
}
