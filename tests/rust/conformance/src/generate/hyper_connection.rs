//! V4's hyper-connection.

use crate::draw::Draw;
use crate::dtype::FLOATS;
use crate::{Case, Size};

pub fn hyper_connection(draw: &mut Draw, case: &mut Case) {
    let count = if draw.size == Size::Edges { draw.pick(&[1, 2, 3, 4, 4, 4, 5, 16]) } else { draw.rng.usize(1..=4) };
    let is_head = draw.size != Size::Large && draw.one_in(4);
    let rows = if is_head { count } else { count * (count + 2) };
    let deep = if draw.size == Size::Edges && count <= 4 { draw.pick(&[0, 0, 500, 1000]) } else { 0 };
    let hidden = (draw.extent() + deep).min(1 + 120_000 / (rows * count));
    let tokens = match draw.size {
        Size::Large => (4_000_000 / (rows * count * hidden)).min(700),
        _ => draw.extent().min(1 + 300_000 / (rows * count * (hidden + 100))),
    };
    let (tokens, dtypes) = (draw.or_empty(tokens), [(); 3].map(|()| draw.pick(FLOATS)));
    let gain = draw.pick(&[1.0, 1.0, 4.0]) / ((count * hidden) as f64).sqrt();
    case.set("streams", draw.floats(&[tokens, count, hidden]))
        .set("weight", draw.array(dtypes[0], &[rows, count * hidden], |draw| gain * draw.number()))
        .set("scale", draw.floats_of(dtypes[1], &[if is_head { 1 } else { 3 }]))
        .set("bias", draw.floats_of(dtypes[2], &[rows]))
        .set("iterations", draw.pick(&[1i64, 2, 3, 20]))
        .set("epsilon", draw.pick(&[1e-6, 0.1]))
        .set("norm_epsilon", draw.pick(&[1e-6, 0.3]));
}
