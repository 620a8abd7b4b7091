//! `npu_rotary_mul` and `norm_rope_cache`.

use mie_ops::{MIE_LAYOUT_PA_BSND, MIE_LAYOUT_TND};

use super::norm::root_mean_square;
use crate::approx::{Approx, ROUNDING};
use crate::dtype::{FLOATS, INDICES};
use crate::expected::{Answer, Expected};
use crate::stored::Stored;
use crate::{Case, DType};

pub fn turn(mode: &str, x: &[Approx], cos: &[f64], sin: &[f64]) -> Vec<Approx> {
    let (mode, half) = (mode.to_lowercase(), x.len() / 2);
    let pair = |at: usize| match &*mode {
        "half" => (at, (at + half) % x.len(), at < half),
        "interleave" => (at, at ^ 1, at.is_multiple_of(2)),
        "interleave-half" => (at % half * 2 + at / half, at % half * 2 + 1 - at / half, at < half),
        _ => panic!("{mode} is no mode"),
    };
    assert!(x.len().is_multiple_of(2));
    let turned = |at| {
        let (own, other, is_first) = pair(at);
        x[own] * cos[at] + x[other] * if is_first { -sin[at] } else { sin[at] }
    };
    (0..x.len()).map(turned).collect()
}

fn exactly(values: &[f64]) -> Vec<Approx> {
    values.iter().copied().map(Approx::exact).collect()
}

pub fn rotary(case: &Case) -> Answer {
    let x = case.tensor("input").of(FLOATS);
    let [cos, sin] = ["r1", "r2"].map(|name| case.tensor(name).of(FLOATS).broadcast(x.shape()).values());
    assert!(case.optional("rotate").is_none());
    let (size, mut out) = (x.shape()[x.shape().len() - 1].max(1), Expected::zeros_like(x));
    let rows = x.values();
    let turned = rows.chunks(size).zip(cos.chunks(size).zip(sin.chunks(size)));
    let turned: Vec<_> =
        turned.flat_map(|(row, (cos, sin))| turn(case.text("rotary_mode"), &exactly(row), cos, sin)).collect();
    out.put(&[], &turned);
    [out].into()
}

/// The row after the stages that work on floats, and whether there were any.
fn staged(case: &Case, token: usize, head: usize) -> (Vec<Approx>, bool) {
    let x = case.tensor("x");
    let (given, round) = (x.row(&[token, head]), |value: Approx| value.stored_as(x.dtype));
    let (mut row, size) = (exactly(&given), given.len());
    if let Some(gamma) = case.optional("gamma").map(|gamma| gamma.of(FLOATS).row(&[])) {
        let (normalised, _) = root_mean_square(&given[..gamma.len()], &gamma, case.finite("epsilon"));
        row.splice(..gamma.len(), normalised.into_iter().map(round));
    }
    if case.optional("cos").or(case.optional("sin")).is_some() {
        let [cos, sin] = ["cos", "sin"].map(|name| case.tensor(name).of(FLOATS).row(&[token]));
        assert_eq!(cos.len(), sin.len());
        let span = if case.flag("rope_first") { 0..cos.len() } else { size - cos.len()..size };
        let turned = turn(case.text("rotary_mode"), &row[span.clone()], &cos, &sin);
        row.splice(span, turned.into_iter().map(round));
    }
    if case.flag("hadamard") {
        assert!(size.is_power_of_two());
        let error = row.iter().map(|term| term.error + (size.ilog2() + 2) as f64 * ROUNDING * term.value.abs()).sum();
        let sign = |m: usize, n: usize| if (m & n).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
        let sum = |m| Approx { value: (0..size).map(|n| sign(m, n) * row[n].value).sum(), error };
        row = (0..size).map(|m| round(sum(m) * (size as f64).powf(-0.5))).collect();
    }
    (row, case.optional("gamma").or(case.optional("cos")).is_some() || case.flag("hadamard"))
}

/// The codes and the scale of one tile, in f32 as the contract has it.
fn quantise(case: &Case, tile: &[f64], [dtype, scale_dtype]: [DType; 2]) -> (Vec<f64>, f64) {
    let top: f32 = if dtype == DType::I8 { 127.0 } else { 448.0 };
    if tile.iter().any(|value| !value.is_finite()) {
        return (vec![0.0; tile.len()], f64::NAN);
    }
    let largest = tile.iter().fold(case.finite("min_amax") as f32, |largest, &value| largest.max(value.abs() as f32));
    let scale = largest * top.recip();
    if scale < f32::MIN_POSITIVE {
        return (vec![0.0; tile.len()], 0.0);
    }
    let scale = if case.flag("round_scale") { f64::from(scale).log2().ceil().exp2() as f32 } else { scale };
    // Subnormal f16 numbers are the multiples of 2^-24 below 2^-14.
    let scale = match scale {
        _ if scale_dtype != DType::F16 => scale,
        _ if scale > 65504.0 => return (vec![0.0; tile.len()], f64::NAN),
        _ if scale < 2f32.powi(-14) => (scale * 2f32.powi(24)).ceil() * 2f32.powi(-24),
        _ => scale,
    };
    let nearest = |value: &f64| {
        let value = f64::from((*value as f32 / scale).clamp(-top, top));
        let step = if dtype == DType::I8 { 1.0 } else { (value.abs().log2().floor().max(-6.0) - 3.0).exp2() };
        (value / step).round_ties_even() * step
    };
    (tile.iter().map(nearest).collect(), scale.into())
}

pub fn cache_write(case: &Case) -> Answer {
    let (x, slots) = (case.tensor("x").of(FLOATS), case.optional("slot_mapping"));
    let ([tokens, heads, size], layout) = (x.sizes(), slots.map_or(MIE_LAYOUT_TND, |_| MIE_LAYOUT_PA_BSND));
    let formats = ["index_fp8", "mla_fp8", "npu_mla", "v4_fp8", "npu_v4", "v41_fp8"];
    let cache = Stored::new(case, ["cache", "cache_scale", "cache_rope", "cache_format"], &formats, layout, x.dtype);
    let (parts @ [(values, dtype), (tiles, scale_dtype), (rope, _)], page) = (cache.parts(), cache.rows.shape()[1]);
    assert!(values + rope == size && cache.rows.shape()[2] == heads && (slots.is_some() || page == tokens));
    assert!(if tiles == 0 { !case.flag("round_scale") } else { scale_dtype.size() > 1 || case.flag("round_scale") });
    let views = [Some(&cache.rows), cache.scale.as_ref(), cache.rope.as_ref()];
    let mut written = views.map(|view| view.map(Expected::unchanged));

    let real_tokens = slots.map_or(tokens, |slots| slots.of(INDICES).sizes::<1>()[0]);
    assert!(real_tokens <= tokens);
    for token in 0..real_tokens {
        let slot = slots.map_or(token as f64, |slots| slots.at(&[token]));
        assert!(slot >= -1.0);
        for head in (0..heads).filter(|_| slot >= 0.0) {
            let ((row, is_staged), index) =
                (staged(case, token, head), [slot as usize / page, slot as usize % page, head]);
            if cache.packing.is_some_and(|packing| packing.width == 656 && rope == 0) {
                let unused_rope = [index[0], index[1], 0, 528];
                written[0].iter_mut().for_each(|buffer| buffer.put(&unused_rope, &[Approx::exact(0.0); 128]));
            }
            // Bytes are known only of a value that is, and a stage leaves the sign of 0 open.
            let is_known = |value: &Approx| value.error == 0.0;
            let mut elements = [row[..values].to_vec(), Vec::new(), row[values..].to_vec()];
            for tile in elements[0].clone().chunks(values / tiles.max(1)).filter(|_| tiles > 0) {
                let (codes, scale) =
                    quantise(case, &tile.iter().map(|value| value.value).collect::<Vec<_>>(), [dtype, scale_dtype]);
                let known = |value| if tile.iter().all(is_known) { Approx::exact(value) } else { Approx::ANY };
                let first = elements[1].len() * tile.len();
                elements[0].splice(first..first + tile.len(), codes.into_iter().map(known));
                elements[1].push(known(scale));
            }
            for (part, (elements, (_, dtype))) in
                elements.iter().zip(parts).enumerate().filter(|(_, (_, (count, _)))| *count > 0)
            {
                let dtype = if dtype == DType::U8 { DType::E8M0 } else { dtype };
                let bytes = elements.iter().flat_map(|element| {
                    let is_open = !is_known(element) || element.value.is_nan() || (is_staged && element.value == 0.0);
                    let sign = u8::from(dtype == DType::F8 && element.value.is_sign_negative()) << 7;
                    let bytes = dtype.to_bytes(std::iter::once(element.value)).into_iter();
                    bytes.map(move |byte| if is_open { Approx::ANY } else { Approx::exact((byte | sign).into()) })
                });
                match cache.packing {
                    Some(packing) => bytes.enumerate().for_each(|(at, byte)| {
                        let [token, column] = packing.place(page, index[1], packing.parts[part].0 + at);
                        written[0].iter_mut().for_each(|buffer| buffer.put(&[index[0], token, 0, column], &[byte]));
                    }),
                    None => {
                        let row = if dtype.size() == 1 { bytes.collect() } else { elements.clone() };
                        written[part].iter_mut().for_each(|view| view.put(&index, &row));
                    }
                }
            }
        }
    }
    Answer { outputs: written.into_iter().flatten().collect(), rule: None }
}
