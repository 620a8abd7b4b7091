//! The operators of MindIE-LLM's server.

use std::ptr::null;

use mie_ops::*;

use crate::call::defaults;
use crate::{BF16, Case, F16, F32, I8, I32, I64, Memory, vary};

/// Weights, like caches, are tidy in any place: the stand-in would take seconds to copy one.
fn weight(m: &mut Memory, shape: &[i64]) -> *const mie_tensor {
    let mut bytes = vec![0; shape.iter().product::<i64>() as usize];
    fastrand::Rng::with_seed(3).fill(&mut bytes);
    m.cache(I8, shape, bytes)
}

fn descale(m: &mut Memory, dtype: mie_dtype, rows: i64) -> *const mie_tensor {
    let bits = |row: i64| u64::from((1e-5 * (1 + row % 3) as f32).to_bits()).to_le_bytes();
    m.cache(dtype, &[rows], (0..rows).flat_map(|row| bits(row).into_iter().take(usize::from(dtype.bits / 8))).collect())
}

fn bias(m: &mut Memory, rows: i64) -> *const mie_tensor {
    let bytes = m.encoded(I32, rows, 30_000.0);
    m.cache(I32, &[rows], bytes)
}

/// The sizes are the tokens, the hidden size and the heads.
fn mla_of(m: &mut Memory, dtype: mie_dtype, [tokens, hidden, heads]: [i64; 3]) -> mie_npu_mla_process_args {
    let descales = if dtype == F16 { I64 } else { F32 };
    mie_npu_mla_process_args {
        input: m.random(dtype, &[tokens, hidden]),
        gamma0: m.random(dtype, &[hidden]),
        beta0: m.random(dtype, &[hidden]),
        wdqkv: weight(m, &[1, hidden / 32, 2112, 32]),
        descale0: descale(m, descales, 2112),
        gamma1: m.random(dtype, &[1536]),
        beta1: m.random(dtype, &[1536]),
        wuq: weight(m, &[1, 48, heads * 192, 32]),
        descale1: descale(m, descales, heads * 192),
        gamma2: m.random(dtype, &[512]),
        cos: m.random(dtype, &[tokens, 64]),
        sin: m.random(dtype, &[tokens, 64]),
        wuk: m.random(dtype, &[heads, 128, 512]),
        kv_cache: m.target(dtype, &[2, 128, 1, 512]),
        kv_cache_rope: m.target(dtype, &[2, 128, 1, 64]),
        slotmapping: m.table(I32, &[tokens], &[-1, 130]),
        ..defaults()
    }
}

fn mla(m: &mut Memory) -> mie_npu_mla_process_args {
    mla_of(m, BF16, [2, 2048, 8])
}

/// As the server calls it.
fn calibrated(m: &mut Memory) -> mie_npu_mla_process_args {
    mie_npu_mla_process_args {
        quant_scale0: m.tensor(F16, &[2048], |_| 0.02),
        quant_offset0: m.table(I8, &[2048], &[5]),
        bias0: bias(m, 2112),
        quant_scale1: m.tensor(F16, &[1], |_| 0.03),
        quant_offset1: m.table(I8, &[1], &[-7]),
        bias1: bias(m, 1536),
        cos: m.random(F16, &[2, 1, 1, 64]),
        quant_mode_opt: c"per_tensor_quant_asymm".as_ptr(),
        ..mla_of(m, F16, [2, 2048, 8])
    }
}

fn filter(m: &mut Memory, dtype: mie_dtype) -> mie_apply_top_k_top_p_custom_args {
    mie_apply_top_k_top_p_custom_args {
        logits: m.random(dtype, &[4, 100]),
        p: m.tensor(dtype, &[4], |at| [0.7, 0.0, 1.0, 0.3][at]),
        k: m.ints(&[20, 5, 0, 1000]),
        out: m.target(dtype, &[4, 100]),
        ..defaults()
    }
}

const MLA: &str = "MlaPreprocess";
const FILTER: &str = "ApplyTopKTopP";

pub fn for_a2() -> Vec<Case> {
    vec![
        vary!(MLA, |m| calibrated(m)),
        vary!(MLA, |m| mla(m), slotmapping = m.ints(&[7])),
        vary!(FILTER, |m| filter(m, BF16)),
        vary!(FILTER, |m| filter(m, F16), p = null()),
        vary!(FILTER, |m| filter(m, F32), k = null()),
    ]
}

pub fn empty() -> Vec<Case> {
    vec![vary!("", |m| mla_of(m, BF16, [0, 2048, 8]))]
}

pub fn refused() -> Vec<Case> {
    vec![
        vary!("input has dtype float32", |m| mla_of(m, F32, [1, 32, 1])),
        vary!("token count of 257, but Ascend needs at most 256", |m| mla_of(m, BF16, [257, 32, 1])),
        vary!("hidden size of 32", |m| mla_of(m, BF16, [1, 32, 1])),
        vary!("head count of 1", |m| mla_of(m, BF16, [1, 2048, 1])),
        vary!("wuq is a plain matrix", |m| mla(m), wuq = weight(m, &[1536, 1536])),
        vary!("descale1 has dtype int64, but Ascend needs float32", |m| mla(m), descale1 = descale(m, I64, 1536)),
        vary!("cos has dtype float32", |m| mla(m), cos = m.random(F32, &[2, 64])),
        vary!("p has dtype float32", |m| filter(m, BF16), p = m.random(F32, &[4])),
    ]
}
