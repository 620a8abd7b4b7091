//! `linear` and `experts`, on each stored format.

use mie_ops::*;

use crate::call::defaults;
use crate::{BF16, Case, F8, F16, F32, I8, I32, I64, Memory, U8, vary};

const PLAIN: &str = "Matmul";
const BIASED: &str = "Addmm";
const QUANTISED: &str = "WeightQuantBatchMatmulV2";
/// The last of the experts' launches.
pub const EXPERTS: &str = "MoeFinalizeRoutingV2";

/// Quantised values, which are never copied. With `U8` every code of mxfp4 appears.
fn stored(m: &mut Memory, dtype: mie_dtype, shape: &[i64]) -> *const mie_tensor {
    let count = shape.iter().product();
    let bytes = m.encoded(if dtype == U8 { I8 } else { dtype }, count, 127.0);
    m.cache(dtype, shape, bytes)
}

/// Neighbours differ, so that a scale in the wrong place shows. Every float dtype holds them exactly.
fn scales(m: &mut Memory, dtype: mie_dtype, shape: &[i64]) -> *const mie_tensor {
    m.tensor(dtype, shape, |at| (2 + at * 3 % 7) as f32 / 2048.0)
}

fn float(m: &mut Memory, dtype: mie_dtype, x: &[i64], weight: &[i64]) -> mie_linear_args {
    mie_linear_args { x: m.random(dtype, x), weight: m.random(dtype, weight), ..defaults() }
}

fn linear(m: &mut Memory) -> mie_linear_args {
    float(m, BF16, &[5, 80], &[22, 80])
}

/// The weight is `[22, 80]`, so the last block of most grids is short both ways.
fn quantised(m: &mut Memory, [x, values, scale]: [mie_dtype; 3], grid: &[i64]) -> mie_linear_args {
    let (x, weight) = (m.random(x, &[2, 3, 80]), stored(m, values, &[22, 80]));
    mie_linear_args { x, weight, scale: scales(m, scale, grid), ..defaults() }
}

fn int8(m: &mut Memory, grid: &[i64]) -> mie_linear_args {
    quantised(m, [BF16, I8, F32], grid)
}

fn e4m3(m: &mut Memory, grid: &[i64]) -> mie_linear_args {
    quantised(m, [BF16, F8, F32], grid)
}

fn mxfp4(m: &mut Memory, dtype: mie_dtype, grid: &[i64]) -> mie_linear_args {
    let (x, weight) = (m.random(dtype, &[5, 80]), stored(m, U8, &[22, 40]));
    mie_linear_args { x, weight, scale: m.integers(U8, grid, 124, 128), ..defaults() }
}

/// Multiples of 1/8. The vendor rounds the gate and up values and the CPU does not, so these cases keep them exact.
fn eighths(m: &mut Memory, dtype: mie_dtype, shape: &[i64]) -> *const mie_tensor {
    let mut rng = fastrand::Rng::with_seed(1);
    m.tensor(dtype, shape, |_| rng.i32(-3..=3) as f32 / 8.0)
}

/// `count` experts of width 12 on 5 tokens of 40. Expert 1 has no token, and the last token picks one expert twice.
fn stack(m: &mut Memory, dtype: mie_dtype, count: i64) -> mie_experts_args {
    mie_experts_args {
        x: m.integers(dtype, &[5, 40], -1, 1),
        topk_ids: m.table(I32, &[5, 2], &[3, 0, 2, 3, 0, 2, 3, 2, 0, 0]),
        topk_weights: m.random(dtype, &[5, 2]),
        gate_up: eighths(m, dtype, &[count, 24, 40]),
        down: m.random(dtype, &[count, 40, 12]),
        ..defaults()
    }
}

pub fn experts(m: &mut Memory) -> mie_experts_args {
    stack(m, BF16, 4)
}

/// `grid` is that of `gate_up_scale`; `down` has a scale for each row.
fn quantised_experts(m: &mut Memory, [x, values, scale]: [mie_dtype; 3], grid: &[i64]) -> mie_experts_args {
    let (mut rng, codec) =
        (fastrand::Rng::with_seed(1), mie_conformance::DType::from_c(values).expect("a known dtype"));
    let small = codec.to_bytes((0..4 * 24 * 40).map(|_| rng.i32(-3..=3).into()));
    mie_experts_args {
        gate_up: m.cache(values, &[4, 24, 40], small),
        down: stored(m, values, &[4, 40, 12]),
        gate_up_scale: m.tensor(scale, grid, |at| (1 + at * 2 % 5) as f32 / 32.0),
        down_scale: scales(m, scale, &[4, 40, 1]),
        ..stack(m, x, 4)
    }
}

fn int8_experts(m: &mut Memory, grid: &[i64]) -> mie_experts_args {
    quantised_experts(m, [BF16, I8, F32], grid)
}

fn with_biases(m: &mut Memory, dtype: mie_dtype, base: impl Fn(&mut Memory) -> mie_experts_args) -> mie_experts_args {
    mie_experts_args { gate_up_bias: eighths(m, dtype, &[4, 24]), down_bias: m.random(dtype, &[4, 40]), ..base(m) }
}

/// Token 1 has no pick at all, and every skipped pick's weight is NaN.
fn skipping(m: &mut Memory, dtype: mie_dtype) -> mie_experts_args {
    const IDS: [i32; 10] = [3, -1, -1, -1, 0, 2, -1, 2, 1, 0];
    let topk_weights = m.tensor(F32, &[5, 2], |at| if IDS[at] < 0 { f32::NAN } else { 0.1 * at as f32 + 0.3 });
    mie_experts_args { topk_ids: m.table(I64, &[5, 2], &IDS), topk_weights, ..stack(m, dtype, 4) }
}

pub fn for_a2() -> Vec<Case> {
    let oai = c"swigluoai".as_ptr();
    vec![
        vary!(PLAIN, |m| linear(m)),
        vary!(PLAIN, |m| float(m, F16, &[80], &[1, 80])),
        vary!(PLAIN, |m| float(m, F32, &[2, 3, 22], &[22, 80]), transposed = 1),
        vary!(BIASED, |m| linear(m), bias = m.random(BF16, &[22])),
        vary!(BIASED, |m| float(m, F32, &[5, 22], &[22, 80]), transposed = 1, bias = m.random(BF16, &[80])),
        vary!(PLAIN, |m| float(m, BF16, &[5, 3, 16], &[3, 7, 16])),
        vary!(PLAIN, |m| float(m, F32, &[3, 16], &[3, 7, 16]), bias = m.random(F32, &[3, 7])),
        vary!(PLAIN, |m| float(m, F16, &[2, 5, 3, 7], &[3, 7, 16]), transposed = 1, bias = m.random(F16, &[3, 16])),
        vary!(QUANTISED, |m| int8(m, &[])),
        vary!(QUANTISED, |m| int8(m, &[1, 1]), bias = m.random(BF16, &[22])),
        vary!(QUANTISED, |m| int8(m, &[22, 1]), bias = m.random(F32, &[22])),
        vary!(QUANTISED, |m| int8(m, &[22, 3])),
        vary!(QUANTISED, |m| int8(m, &[1, 2])),
        vary!(QUANTISED, |m| int8(m, &[3, 1])),
        vary!(QUANTISED, |m| int8(m, &[6, 3])),
        vary!(QUANTISED, |m| quantised(m, [F16, I8, F16], &[22, 2]), bias = m.random(F16, &[22])),
        vary!(EXPERTS, |m| experts(m)),
        vary!(EXPERTS, |m| with_biases(m, BF16, experts), limit = 1.5, has_limit = 1),
        vary!(EXPERTS, |m| with_biases(m, BF16, |m| stack(m, F32, 4)), activation = oai),
        vary!(EXPERTS, |m| with_biases(m, F16, |m| stack(m, F16, 4)), activation = oai, limit = 1.5, has_limit = 1),
        vary!(EXPERTS, |m| experts(m), topk_weights = m.random(F16, &[5, 2])),
        vary!(EXPERTS, |m| skipping(m, BF16)),
        vary!(EXPERTS, |m| skipping(m, F16)),
        vary!(EXPERTS, |m| with_biases(m, F32, |m| int8_experts(m, &[4, 24, 1]))),
        vary!(EXPERTS, |m| int8_experts(m, &[1]), down = m.random(BF16, &[4, 40, 12]), down_scale = std::ptr::null()),
        vary!(EXPERTS, |m| int8_experts(m, &[4, 1, 1]), down_scale = scales(m, BF16, &[4, 1, 1])),
        vary!(EXPERTS, |m| int8_experts(m, &[4, 2, 1])),
        // Blocks of 8 rows: two in each half of gate_up, or three over its alternating rows.
        vary!(EXPERTS, |m| int8_experts(m, &[4, 4, 1]), down_scale = scales(m, F32, &[4, 3, 1])),
        vary!(EXPERTS, |m| int8_experts(m, &[4, 3, 1]), activation = oai),
        vary!(EXPERTS, |m| quantised_experts(m, [F16, I8, F16], &[4, 24, 1])),
    ]
}

pub fn for_950() -> Vec<Case> {
    vec![
        vary!(QUANTISED, |m| int8(m, &[22, 3])),
        vary!(QUANTISED, |m| e4m3(m, &[22, 1]), bias = m.random(BF16, &[22])),
        vary!(QUANTISED, |m| e4m3(m, &[1, 1])),
        vary!(QUANTISED, |m| mxfp4(m, BF16, &[22, 3]), bias = m.random(BF16, &[22])),
        vary!(QUANTISED, |m| mxfp4(m, F16, &[3, 3]), weight = stored(m, I8, &[22, 40])),
        vary!(EXPERTS, |m| skipping(m, F16)),
        vary!(EXPERTS, |m| int8_experts(m, &[4, 24, 1])),
        vary!(EXPERTS, |m| with_biases(m, BF16, |m| quantised_experts(m, [BF16, F8, F32], &[4, 2, 1]))),
    ]
}

fn picking(m: &mut Memory, count: i64, picks: i64, id: i32) -> mie_experts_args {
    let (topk_ids, topk_weights) = (m.table(I32, &[5, picks], &[id]), m.random(BF16, &[5, picks]));
    mie_experts_args { topk_ids, topk_weights, ..stack(m, BF16, count) }
}

fn without_width(m: &mut Memory) -> mie_experts_args {
    mie_experts_args { gate_up: m.random(BF16, &[4, 0, 40]), down: m.random(BF16, &[4, 40, 0]), ..experts(m) }
}

pub fn empty() -> Vec<Case> {
    vec![
        vary!("", |m| float(m, BF16, &[0, 80], &[22, 80])),
        vary!("", |m| float(m, BF16, &[5, 80], &[0, 80])),
        vary!("", |m| float(m, BF16, &[5, 0], &[22, 0])),
        vary!("", |m| float(m, BF16, &[2, 5, 0], &[22, 0]), bias = m.random(F32, &[22])),
        vary!("", |m| float(m, F16, &[5, 3, 0], &[3, 0, 7]), transposed = 1, bias = m.random(F16, &[3, 7])),
        vary!("", |m| picking(m, 4, 0, 0)),
        vary!("", |m| picking(m, 0, 2, -1)),
        vary!("", |m| without_width(m)),
    ]
}

fn backward(m: &mut Memory) -> mie_experts_backward_args {
    let forward = experts(m);
    mie_experts_backward_args { grad: m.random(BF16, &[5, 40]), forward: m.keep(&[forward]), ..defaults() }
}

fn strided_int8(m: &mut Memory) -> mie_linear_args {
    let args = int8(m, &[22, 1]);
    // SAFETY: the memory keeps the tensor.
    let weight = mie_tensor { strides: m.keep(&[1_i64, 22]), ..unsafe { *args.weight } };
    mie_linear_args { weight: m.keep(&[weight]), ..args }
}

fn int8_of(m: &mut Memory, x: &[i64], weight: &[i64]) -> mie_linear_args {
    mie_linear_args { x: m.random(BF16, x), weight: stored(m, I8, weight), ..int8(m, &[1]) }
}

pub fn refused() -> Vec<Case> {
    vec![
        vary!("weight has dtype bfloat16, but Ascend needs the float32", |m| linear(m), x = m.random(F32, &[5, 80])),
        vary!("bias has dtype float32, but Ascend needs the bfloat16", |m| linear(m), bias = m.random(F32, &[22])),
        vary!("x has dtype float32", |m| quantised(m, [F32, I8, F32], &[22, 1])),
        vary!("scale has dtype float32, but Ascend needs the float16", |m| quantised(m, [F16, I8, F32], &[22, 1])),
        vary!("weight is e4m3, but the Ascend A2 lacks it: use a bfloat16", |m| e4m3(m, &[22, 1])),
        vary!("weight is mxfp4, but the Ascend A2 lacks it", |m| mxfp4(m, BF16, &[22, 3])),
        vary!("weight is int4", |m| int8(m, &[22, 3]), weight = m.integers(I32, &[22, 10], -99, 99)),
        vary!("weight has strides [1, 22]", |m| strided_int8(m)),
        vary!("transposed is true", |m| int8_of(m, &[5, 22], &[22, 80]), transposed = 1),
        vary!("weight is a stack of int8 matrices", |m| int8_of(m, &[5, 3, 16], &[3, 7, 16])),
        vary!("weight has 65536 rows", |m| int8_of(m, &[1, 1], &[65536, 1])),
        vary!("weight has 65536 columns", |m| int8_of(m, &[1, 65536], &[1, 65536])),
        vary!("down has dtype float16", |m| experts(m), down = m.random(F16, &[4, 40, 12])),
        vary!("gate_up_bias has dtype float32", |m| with_biases(m, F32, |m| stack(m, F16, 4))),
        vary!("gate_up_scale has 2 columns", |m| int8_experts(m, &[4, 24, 2])),
        vary!("gate_up is e4m3, but the Ascend A2", |m| quantised_experts(m, [BF16, F8, F32], &[4, 24, 1])),
        vary!("topk_ids has 5 picks", |m| picking(m, 4, 5, 0)),
        vary!("gate_up has 1025 experts", |m| picking(m, 1025, 2, 0)),
        vary!("down has no columns", |m| without_width(m), down_bias = m.random(BF16, &[4, 40])),
        vary!("it runs on the CPU only", |m| backward(m)),
    ]
}

pub fn refused_on_950() -> Vec<Case> {
    vec![
        vary!("weight is e4m3 in blocks", |m| e4m3(m, &[1, 3])),
        vary!("convert it, if its values fit", |m| e4m3(m, &[22, 1]), scale = m.integers(U8, &[22, 1], 120, 127)),
        vary!("bias has dtype float32", |m| e4m3(m, &[22, 1]), bias = m.random(F32, &[22])),
        vary!("scale has 2 columns, but Ascend needs one for every 32", |m| mxfp4(m, BF16, &[22, 2])),
        vary!("gate_up is e4m3 in blocks", |m| quantised_experts(m, [BF16, F8, F32], &[4, 2, 2])),
        vary!(
            "gate_up is mxfp4",
            |m| experts(m),
            gate_up = stored(m, U8, &[4, 24, 20]),
            gate_up_scale = m.integers(U8, &[4, 24, 2], 120, 127)
        ),
    ]
}
