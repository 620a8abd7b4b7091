//! The operators of MindIE-LLM's server.

use super::cache::{any_floats, written};
use crate::DType::{F32, I8, I32, I64};
use crate::draw::Draw;
use crate::dtype::FLOATS;
use crate::{Case, Size};

/// A norm, a quantiser and a product, whose results are near 1.
fn projection(draw: &mut Draw, case: &mut Case, (number, weight): (usize, &str), [rows, columns]: [usize; 2]) {
    let (name, is_calibrated) = (|name| format!("{name}{number}"), case.text("quant_mode_opt").ends_with("asymm"));
    let is_nz = columns.is_multiple_of(32) && !draw.one_in(3);
    let shape = if is_nz { vec![1, columns / 32, rows, 32] } else { vec![rows, columns] };
    let (dtype, gain) = (draw.pick(&[F32, I64]), if is_calibrated { 3e-4 } else { 1e-2 } / (columns as f64).sqrt());
    let descale = |draw: &mut Draw| {
        let value = gain * (1.0 + draw.rng.f64());
        if dtype == F32 { value } else { (F32.encode(value) + draw.pick(&[0, 1 << 46])) as f64 }
    };
    case.set(&name("gamma"), any_floats(draw, &[columns]))
        .set(&name("beta"), any_floats(draw, &[columns]))
        .set(weight, draw.array(I8, &shape, |draw| draw.rng.i8(..).into()))
        .set(&name("descale"), draw.array(dtype, &[rows], descale));
    if is_calibrated || draw.one_in(4) {
        let (dtype, length) = (draw.pick(FLOATS), if draw.size == Size::Edges { draw.pick(&[1, columns]) } else { 1 });
        let (scale, offset) = (0.01 + 0.03 * draw.rng.f64(), draw.rng.i8(-20..20).into());
        case.set(&name("quant_scale"), draw.array(dtype, &[length], |_| scale))
            .set(&name("quant_offset"), draw.array(I8, &[length], |_| offset))
            .set(&name("bias"), draw.array(I32, &[rows], |draw| draw.rng.i32(-5000..5000).into()));
    }
}

pub fn mla_process(draw: &mut Draw, case: &mut Case) {
    let is_small = matches!(draw.size, Size::Tiny | Size::Crowded);
    let depth = |draw: &mut Draw| match draw.rng.u8(..3) {
        _ if is_small => draw.rng.usize(1..6),
        0 => draw.extent(),
        _ => 32 * draw.pick(&[1, 2, 3, 8, 9, 11]),
    };
    let (hidden, rank) = (depth(draw), depth(draw));
    let (hidden, rank) = if hidden * rank > 20_000 { (hidden, rank.min(33)) } else { (hidden, rank) };
    let (heads, size) = (draw.rng.usize(1..3), if is_small { 1 } else { draw.pick(&[1, 3, 8, 8, 17, 32, 131]) });
    let tokens = match draw.size {
        Size::Large => 37,
        Size::Edges => draw.pick(&[1, 1, 2, 3, 4, 5, 7, 33]).min(1 + 2000 / (hidden + heads * size)),
        _ => draw.rng.usize(1..3),
    };
    let tokens = draw.or_empty(tokens);
    case.set("quant_mode_opt", draw.pick(&["per_tensor_quant_asymm", "per_token_quant_symm"]));
    projection(draw, case, (0, "wdqkv"), [576 + rank, hidden]);
    projection(draw, case, (1, "wuq"), [heads * (size + 64), rank]);
    let page = draw.rng.usize(1..3);
    let (blocks, count) = (tokens / page + 1, if draw.one_in(4) { draw.up_to(tokens) } else { tokens });
    let slots: Vec<_> = (0..count).map(|_| draw.rng.i64(-1..(blocks * page) as i64)).collect();
    case.set("input", draw.floats(&[tokens, hidden]))
        .set("gamma2", any_floats(draw, &[512]))
        .set("cos", any_floats(draw, &[tokens, 1, 1, 64]))
        .set("sin", any_floats(draw, &[tokens, 64]))
        .set("wuk", any_floats(draw, &[heads, size, 512]))
        .set("kv_cache", written(draw, draw.dtype, &[blocks, page, 1, 512]))
        .set("kv_cache_rope", written(draw, draw.dtype, &[blocks, page, 1, 64]))
        .set("slotmapping", draw.integers(&[count], slots));
}

pub fn top_k_top_p(draw: &mut Draw, case: &mut Case) {
    let stretch = if draw.size == Size::Tiny { 1 } else { draw.pick(&[1, 1, 9]) };
    let size = draw.extent() * stretch;
    let rows = if draw.size == Size::Large { 160_000 / size } else { draw.rng.usize(1..6) };
    let (shape, spread) = ([draw.or_empty(rows), draw.or_empty(size)], draw.pick(&[1e-3, 1.0, 5.0, 100.0]));
    let logit = |draw: &mut Draw| if draw.one_in(20) { f64::NEG_INFINITY } else { spread * draw.number() };
    let share = |draw: &mut Draw| if draw.one_in(4) { draw.pick(&[0.0, 0.5, 1.0]) } else { draw.rng.f64() };
    let counts: Vec<_> =
        (0..shape[0]).map(|_| (draw.rng.i64(-1..size as i64 + 2)).min(draw.pick(&[3, 50, i64::MAX]))).collect();
    let (dtype, given) = (draw.pick(FLOATS), draw.rng.u8(..3));
    case.set("logits", draw.array(draw.dtype, &shape, logit))
        .set("p", (given != 0).then(|| draw.array(dtype, &shape[..1], share)))
        .set("k", (given != 1).then(|| draw.integers(&shape[..1], counts)))
        .set("out", written(draw, draw.dtype, &shape));
}
