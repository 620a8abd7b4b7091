//! The norms.

use crate::draw::Draw;
use crate::dtype::FLOATS;
use crate::{Array, Case, DType, Size};

/// `lead` axes that count rows, then `trailing` axes that are normalised.
fn input(draw: &mut Draw, lead: usize, trailing: usize) -> Array {
    let mut shape: Vec<_> = (0..lead + trailing).map(|_| draw.pick(&[1, 1, 2, 3])).collect();
    let stretch = if draw.size != Size::Tiny && draw.one_in(4) { 5 } else { 1 };
    shape[lead + trailing - 1] = draw.extent() * stretch;
    let elements: usize = shape.iter().product();
    if lead > 0 {
        let more = if draw.size == Size::Large { 300_000 / elements } else { draw.extent().min(8000 / elements) };
        shape[draw.rng.usize(..lead)] *= more.max(1);
    }
    let emptied = draw.rng.usize(..shape.len());
    shape[emptied] = draw.or_empty(shape[emptied]);
    // Ordinary rows, a large mean, constant rows, and a variance that overflows f32.
    let huge = if draw.dtype == DType::F16 { 3e4 } else { 1e30 };
    let (mean, spread) = draw.pick(&[(0.0, 1.0), (0.0, 1.0), (0.5, 4.0), (40.0, 2.0), (1234.0, 0.0), (0.0, huge)]);
    draw.array(draw.dtype, &shape, |draw| mean + spread * draw.number())
}

fn affine(draw: &mut Draw, case: &mut Case, shape: &[usize]) -> DType {
    let dtype = draw.own_or_f32();
    for name in ["weight", "bias"] {
        case.set(name, draw.maybe(|draw| draw.floats_of(dtype, shape)));
    }
    dtype
}

pub fn adaln(draw: &mut Draw, case: &mut Case) {
    let lead = if case.operator.outputs == 3 { 2 } else { draw.pick(&[1, 2, 2, 2, 3, 7]) };
    let (x, dtype) = (input(draw, lead, 1), draw.own_or_f32());
    for name in ["scale", "shift"] {
        let mut shape = draw.broadcastable(x.shape(), lead);
        if draw.one_in(3) {
            shape.remove(lead - 1);
        } else if draw.one_in(5) {
            shape.drain(..lead);
        }
        case.set(name, draw.floats_of(dtype, &shape));
    }
    affine(draw, case, &x.shape()[lead..]);
    case.set("x", x).set("epsilon", draw.pick(&[1e-5, 1e-6, 0.1]));
}

pub fn layernorm(draw: &mut Draw, case: &mut Case) {
    let (lead, trailing) = (draw.pick(&[0, 1, 1, 2, 2, 5]), draw.pick(&[1, 1, 2, 3]));
    let x = input(draw, lead, trailing);
    let all_f16 = affine(draw, case, &x.shape()[lead..]) == DType::F16;
    case.set("normalized_shape", &x.shape()[lead..])
        .set("input", x)
        .set("eps", draw.pick(&[1e-5, 1e-6, 0.1]))
        .set("impl_mode", draw.rng.i64(0..2 + i64::from(all_f16)));
}

pub fn rms_norm(draw: &mut Draw, case: &mut Case) {
    let (lead, trailing, dtype) = (draw.pick(&[0, 1, 1, 2, 2, 5]), draw.pick(&[1, 1, 2, 3]), draw.pick(FLOATS));
    let x = input(draw, lead, trailing);
    case.set("gamma", draw.floats_of(dtype, &x.shape()[lead..]))
        .set("input", x)
        .set("epsilon", draw.pick(&[1e-6, 0.1]));
}
