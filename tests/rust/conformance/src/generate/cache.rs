//! Quantised caches, and the operators that write them.

use mie_ops::{MIE_LAYOUT_BSND, MIE_LAYOUT_PA_BSND};

use super::{offsets, packed_rows};
use crate::DType::{self, *};
use crate::array::Geometry;
use crate::draw::Draw;
use crate::dtype::{FLOATS, QUANTISED, SCALES};
use crate::stored::Packing;
use crate::{Array, Case, Size};

pub const MODES: [&str; 3] = ["half", "interleave", "interleave-half"];

/// Values that fill the range of a quantised dtype, or are small integers.
fn code(draw: &mut Draw) -> f64 {
    let number = draw.number();
    if number.fract() == 0.0 { number } else { 128.5 * number }
}

pub fn codes(draw: &mut Draw, dtype: DType, shape: &[usize]) -> Array {
    draw.array(dtype, shape, code)
}

fn scale(draw: &mut Draw) -> f64 {
    (1.0 + draw.rng.f64()) / 256.0
}

/// For each of `tiles` parts of rows of `shape`.
pub fn scales(draw: &mut Draw, shape: &[usize], tiles: usize) -> Array {
    let (dtype, last) = (draw.pick(SCALES), shape.len() - 1);
    let shape = [&shape[..last], &[tiles][..usize::from(tiles > 1 || draw.rng.bool())]].concat();
    draw.array(dtype, &shape, |draw| if dtype == U8 { E8M0.encode(scale(draw)) as f64 } else { scale(draw) })
}

pub fn tiles_of(draw: &mut Draw, size: usize) -> usize {
    let divisors: Vec<usize> = (1..=size.min(16)).filter(|&tiles| size.is_multiple_of(tiles)).collect();
    draw.pick(&divisors)
}

/// A format that suits the activations and the layout, now and then. Its rows are long, so its calls are few.
pub fn format(draw: &mut Draw, formats: &[&'static str], layout: i64) -> Option<(&'static str, DType, Packing)> {
    let (name, is_rare) = (draw.pick(formats), draw.size == Size::Tiny);
    let buffer = draw.pick(&[I8, F8, U8][..if name == "npu_mla" { 2 } else { 3 }]);
    let wanted = draw.size != Size::Crowded && draw.one_in(if is_rare { 12 } else { 5 });
    let packing =
        (wanted && (name != "npu_mla" || draw.dtype != F32)).then(|| Packing::named(name, buffer, draw.dtype))?;
    let packing =
        if name == "mla_fp8" && draw.rng.bool() { packing.without_rope(draw.pick(&[528, 656])) } else { packing };
    // The fuzzer keeps e4m3 as numbers, which lose the sign of 0 and of NaN.
    let buffer = if buffer == F8 && name != "npu_mla" { U8 } else { buffer };
    (packing.split == packing.width || layout == MIE_LAYOUT_PA_BSND).then_some((name, buffer, packing))
}

/// A packed cache with `lead` sizes before its one head, whose first axis may be padded.
pub fn packed(draw: &mut Draw, (_, buffer, packing): (&str, DType, Packing), lead: &[usize]) -> Array {
    let shape = [lead, &[1, packing.width]].concat();
    let mut strides = Geometry::contiguous(&shape).strides;
    strides[0] += draw.pick(&[0, 0, 4, 64]);
    let array = Array::filled(buffer, Geometry::strided(&shape, strides), || 1.0);
    let view = array.as_bsnd(if lead.len() == 2 { MIE_LAYOUT_BSND } else { mie_ops::MIE_LAYOUT_TND }, 0);
    let [items, tokens, ..] = view.sizes::<4>();
    for (item, token) in (0..items).flat_map(|item| (0..tokens).map(move |token| (item, token))) {
        for ((start, count, dtype), value) in packing.parts.into_iter().zip([code, scale, Draw::number]) {
            for (at, byte) in dtype.to_bytes((0..count).map(|_| value(draw))).into_iter().enumerate() {
                let [token, column] = packing.place(tokens, token, start + at);
                view.storage[view.geometry.position(&[item, token, 0, column])].value.set(buffer.decode(byte.into()));
            }
        }
    }
    array
}

pub fn written(draw: &mut Draw, dtype: DType, shape: &[usize]) -> Array {
    Array::filled(dtype, draw.geometry(shape, false), || draw.number())
}

pub fn any_floats(draw: &mut Draw, shape: &[usize]) -> Array {
    let dtype = draw.pick(FLOATS);
    draw.floats_of(dtype, shape)
}

/// Rows of `size` that make a call of the drawn size.
fn row_count(draw: &mut Draw, size: usize) -> usize {
    let rows = if draw.size == Size::Large { 160_000 / size } else { draw.extent().min(1 + 6000 / size) };
    draw.or_empty(rows)
}

pub fn rotary(draw: &mut Draw, case: &mut Case) {
    let (size, rank) = (draw.extent().next_multiple_of(2), draw.rng.usize(2..6));
    let mut shape: Vec<_> = (1..rank).map(|_| draw.pick(&[1, 1, 2])).chain([size]).collect();
    shape[draw.rng.usize(..rank - 1)] = row_count(draw, size);
    for name in ["r1", "r2"] {
        let table = draw.broadcastable(&shape, rank - 1).split_off(draw.pick(&[0, 0, 1]));
        case.set(name, any_floats(draw, &table));
    }
    case.set("input", draw.floats(&shape)).set("rotary_mode", draw.pick(&MODES));
}

pub fn cache_write(draw: &mut Draw, case: &mut Case) {
    let is_paged = !draw.one_in(3);
    let all = ["index_fp8", "mla_fp8", "npu_mla", "v4_fp8", "npu_v4", "v41_fp8"];
    let format = format(draw, &all, if is_paged { MIE_LAYOUT_PA_BSND } else { MIE_LAYOUT_BSND });
    let (heads, size) = match format {
        Some((.., packing)) => (1, packing.parts[0].1 + packing.parts[2].1),
        None => (draw.pick(&[1, 1, 2, 5]), draw.extent()),
    };
    let tokens = row_count(draw, heads * size);
    let page = draw.piece(tokens);
    let lead = if is_paged { vec![tokens.div_ceil(page) + draw.rng.usize(..2), page] } else { vec![tokens] };
    if is_paged {
        let count = if draw.one_in(4) { draw.up_to(tokens) } else { tokens };
        let slots: Vec<_> = (0..count).map(|_| draw.rng.i64(-1..(lead[0] * page) as i64)).collect();
        case.set("slot_mapping", draw.integers(&[count], slots));
    }
    let values = if draw.rng.bool() { size } else { draw.rng.usize(1..=size) };
    let shape = |last| [&lead[..], &[heads, last]].concat();
    let (is_quantised, dtypes) =
        (format.is_some() || draw.rng.bool(), [FLOATS, QUANTISED, SCALES].map(|all| draw.pick(all)));
    let mut scale_dtype = dtypes[2];
    if let Some(format @ (name, _, packing)) = format {
        case.set("cache", packed(draw, format, &lead)).set("cache_format", name);
        scale_dtype = packing.parts[1].2;
    } else {
        let tiles = tiles_of(draw, values);
        case.set("cache", written(draw, dtypes[usize::from(is_quantised)], &shape(values)))
            .set("cache_scale", is_quantised.then(|| written(draw, scale_dtype, &shape(tiles))))
            .set("cache_rope", (values < size).then(|| written(draw, dtypes[0], &shape(size - values))));
    }
    if is_quantised {
        case.set("round_scale", scale_dtype.size() == 1 || draw.rng.bool())
            .set("min_amax", draw.pick(&[0.0, 1e-4, 0.5]));
    }
    let (normalised, turning) = (draw.up_to(size).max(1), draw.up_to(size) / 2 * 2);
    if draw.rng.bool() {
        case.set("cos", any_floats(draw, &[tokens, turning])).set("sin", any_floats(draw, &[tokens, turning]));
    }
    // Rows whose scales lie below and above the normal numbers of f16.
    let gains = [1.0, 1e-3, 1e-6, if draw.dtype == F16 { 1.0 } else { 4e7 }];
    let gain = if is_quantised && scale_dtype == F16 { draw.pick(&gains) } else { 1.0 };
    case.set("x", draw.array(draw.dtype, &[tokens, heads, size], |draw| gain * draw.number()))
        .set("gamma", draw.maybe(|draw| any_floats(draw, &[normalised])))
        .set("epsilon", draw.pick(&[1e-6, 0.1]))
        .set("rotary_mode", draw.pick(&MODES))
        .set("rope_first", draw.rng.bool())
        .set("hadamard", size.is_power_of_two() && size <= 128 && draw.rng.bool());
}

pub fn compressor(draw: &mut Draw, case: &mut Case) {
    let dims = draw.dims();
    let (ratio, coff, has_weights) = (draw.pick(&[1, 2, 4, 4, 5, 16]), draw.rng.usize(1..=2), !draw.one_in(3));
    let (size, most) = if draw.size == Size::Large { (130, 150) } else { (dims.size.min(70), dims.queries.min(70)) };
    let deep = if draw.size == Size::Edges && size * most < 300 { draw.pick(&[0, 500, 1000]) } else { 0 };
    let (width, lengths) = (coff * size, draw.lengths(dims.batch, most));
    let hidden = if has_weights { draw.extent().min(65) + deep } else { 2 * width };
    let starts: Vec<_> = lengths.iter().map(|_| draw.rng.usize(..3 * ratio)).collect();
    let (has_starts, is_packed, page) = (!draw.one_in(4), draw.rng.bool(), draw.piece(most).min(20));
    let spare: Vec<_> = lengths.iter().map(|len| len + draw.rng.usize(..2)).collect();
    let lead = if is_packed { vec![packed_rows(draw, &spare)] } else { vec![dims.batch, most] };

    // Each sequence has blocks of its own, but for new positions that no block holds.
    let entries = (3 * ratio + most).div_ceil(page);
    let mut blocks: Vec<i64> = (1..=(dims.batch * entries) as i64).collect();
    draw.rng.shuffle(&mut blocks);
    for (at, block) in blocks.iter_mut().enumerate() {
        if at % entries * page >= starts[at / entries] && draw.one_in(8) {
            *block = 0;
        }
    }
    for name in ["wkv", "wgate"].into_iter().filter(|_| has_weights) {
        case.set(name, draw.array(draw.dtype, &[width, hidden], |draw| draw.number() / (hidden as f64).sqrt()));
    }
    case.set("x", draw.floats(&[&lead[..], &[hidden]].concat()))
        .set("state_cache", written(draw, F32, &[blocks.len() + 1, page, 2 * width]))
        .set("ape", draw.floats_of(F32, &[ratio, width]))
        .set("cmp_ratio", ratio)
        .set("state_block_table", draw.integers(&[dims.batch, entries], blocks))
        .set("cu_seqlens", is_packed.then(|| draw.counts(&offsets(&spare))))
        .set("seqused", draw.counts(&lengths))
        .set("start_pos", has_starts.then(|| draw.counts(&starts)))
        .set("coff", coff);
}
