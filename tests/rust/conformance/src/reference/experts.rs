//! `experts` and `experts_backward`.

use std::collections::BTreeMap;

use super::weights::{WILD, Weights, add_bias, product};
use crate::approx::{Approx, ROUNDING, UNDERFLOW};
use crate::dtype::{FLOATS, INDICES};
use crate::expected::{Answer, Expected};
use crate::{Case, DType};

/// A dot product whose left side is itself in doubt.
fn carried(left: &[Approx], right: &[f64]) -> Approx {
    let (mut value, mut error, mut magnitude) = (0.0, 0.0, 0.0);
    for at in 0..left.len() {
        value += left[at].value * right[at];
        error += left[at].error * right[at].abs();
        magnitude += (left[at].value * right[at]).abs();
    }
    Approx { value, error: error + (left.len() + 4) as f64 * ROUNDING * (magnitude + error) }
}

/// The kernels' is good to 6 units in the last place, until it is flushed to zero.
fn sigmoid(x: Approx) -> Approx {
    let [low, high] = x.ends().map(|x| 1.0 / (1.0 + (-x).exp()));
    Approx::between(low - UNDERFLOW, high + UNDERFLOW).rounded(12)
}

/// Passes NaN on.
fn clamp(x: Approx, [least, most]: [f64; 2]) -> Approx {
    let [low, high] = x.ends().map(|x| x.clamp(least, most));
    Approx::between(low, high)
}

/// What the clamp of `x` leaves of a gradient. At the limit that may be all or nothing.
fn through_clamp(gradient: Approx, x: Approx, [least, most]: [f64; 2]) -> Approx {
    let [low, high] = x.ends();
    match (low > most || high < least, high >= most || low <= least) {
        (true, _) => Approx::exact(0.0),
        (_, true) if gradient.value.is_nan() => Approx::ANY,
        (_, true) => Approx::between(gradient.ends()[0].min(0.0), gradient.ends()[1].max(0.0)),
        _ => gradient,
    }
}

struct Activation {
    is_silu: bool,
    limit: f64,
    width: usize,
}

impl Activation {
    fn new(case: &Case) -> Self {
        let name = case.text("activation").to_lowercase();
        let limit = if case.flag("has_limit") { (case.finite("limit") as f32).into() } else { f64::INFINITY };
        assert!(["silu", "swigluoai"].contains(&&*name) && limit > 0.0);
        Self { is_silu: name == "silu", limit, width: case.tensor("gate_up").sizes::<3>()[1] / 2 }
    }

    /// The rows of `gate_up` that give a column's `g` and `u`.
    fn rows(&self, column: usize) -> [usize; 2] {
        if self.is_silu { [column, self.width + column] } else { [2 * column, 2 * column + 1] }
    }

    /// What `g` and `u` are clamped to.
    fn bounds(&self) -> [[f64; 2]; 2] {
        [[f64::NEG_INFINITY, self.limit], [-self.limit, self.limit]]
    }

    /// `h`, and its derivatives by the clamped `g` and `u`.
    fn apply(&self, [gate, up]: [Approx; 2]) -> (Approx, [Approx; 2]) {
        let (slope, offset) = if self.is_silu { (1.0, 0.0) } else { (1.702, 1.0) };
        let (g, u) = (clamp(gate, self.bounds()[0]), clamp(up, self.bounds()[1]) + Approx::exact(offset));
        let (scaled, one) = (g * slope, Approx::exact(1.0));
        let (open, shut) = (sigmoid(scaled), sigmoid(Approx { value: -scaled.value, ..scaled }));
        (g * open * u, [u * open * (scaled * shut + one), g * open])
    }
}

/// Each expert that was picked, with the token and the slot of its picks.
fn picks(case: &Case, experts: usize) -> BTreeMap<usize, Vec<[usize; 2]>> {
    let (ids, mut picks) = (case.tensor("topk_ids").of(INDICES), BTreeMap::<_, Vec<_>>::new());
    let [_, slots] = ids.sizes();
    for (at, id) in ids.values().into_iter().enumerate().filter(|&(_, id)| id != -1.0) {
        assert!((0.0..experts as f64).contains(&id), "{id} is no expert");
        picks.entry(id as usize).or_default().push([at / slots, at % slots]);
    }
    picks
}

pub fn experts(case: &Case) -> Answer {
    let (x, activation) = (case.tensor("x").of(FLOATS), Activation::new(case));
    let ([tokens, hidden], [_, slots], width) = (x.sizes(), case.tensor("topk_ids").sizes(), activation.width);
    let topk_weights = case.tensor("topk_weights").of(&[FLOATS, &[DType::F64]].concat());
    topk_weights.shaped(&[tokens, slots]).shaped(case.tensor("topk_ids").shape());
    let grad = case.has("grad").then(|| case.tensor("grad").of(FLOATS).shaped(x.shape()));
    let gate_up =
        Weights::new(case.tensor("gate_up"), case.optional("gate_up_scale"), 1 + usize::from(activation.is_silu));
    let (down, [count, ..]) =
        (Weights::new(case.tensor("down"), case.optional("down_scale"), 1), case.tensor("down").sizes::<3>());
    assert_eq!([gate_up.count, gate_up.rows, gate_up.columns], [count, 2 * width, hidden]);
    assert!([down.rows, down.columns] == [hidden, width] && tokens < 1 << 31 && slots <= 1 << 16);
    let bias = |name, rows| case.optional(name).map(|bias| bias.of(FLOATS).shaped(&[count, rows]));
    let (gate_up_bias, down_bias) = (bias("gate_up_bias", 2 * width), bias("down_bias", hidden));

    let (mut out, mut by_weight) = (Expected::zeros_like(x), Expected::zeros_like(topk_weights));
    // A clamp makes a number of an infinity but not of a NaN, and which of the two a sum gives depends on its order.
    let mut is_wild = case.tensors().any(|(_, array)| array.storage.iter().any(|at| at.value.get().is_infinite()));
    for (expert, picks) in picks(case, count) {
        let (first, second) = (gate_up.matrix(expert), down.matrix(expert));
        let backwards = grad.map(|grad| (grad, gate_up.transpose(&first), down.transpose(&second)));
        for [token, slot] in picks {
            let (input, weight) = (x.row(&[token]), Approx::exact(topk_weights.at(&[token, slot])).rounded(1));
            let both = add_bias(first.iter().map(|row| product(&input, row)), gate_up_bias, expert);
            let gate = |column| activation.apply(activation.rows(column).map(|row| both[row]));
            let (h, slopes): (Vec<_>, Vec<_>) = (0..width).map(gate).unzip();
            let largest = if x.dtype == DType::F16 { 65504.0 } else { WILD };
            is_wild |= h.iter().any(|h| h.value.abs() + h.error > largest) || both.iter().any(|x| x.value.abs() > WILD);
            let h: Vec<_> = h.into_iter().map(|h| h.stored_as(x.dtype)).collect();

            let terms: Vec<_> = if let Some((grad, first, second)) = &backwards {
                let (grad, mut by_both) = (grad.row(&[token]), both.clone());
                let pulls: Vec<_> = second.iter().map(|column| product(&grad, column)).collect();
                let by_h: Approx = pulls.iter().zip(&h).map(|(&pull, &h)| (pull * h).rounded(width)).sum();
                let by_bias = down_bias.map_or(Approx::default(), |bias| product(&grad, &bias.row(&[expert])));
                by_weight.put(&[token, slot], &[by_h + by_bias]);
                for (column, side) in (0..width).flat_map(|column| [(column, 0), (column, 1)]) {
                    let (row, gradient) =
                        (activation.rows(column)[side], pulls[column] * weight * slopes[column][side]);
                    by_both[row] = through_clamp(gradient, both[row], activation.bounds()[side]);
                }
                first.iter().map(|column| carried(&by_both, column)).collect()
            } else {
                let sums = add_bias(second.iter().map(|row| carried(&h, row)), down_bias, expert);
                sums.into_iter().map(|sum| sum * weight).collect()
            };
            for (at, term) in terms.into_iter().enumerate() {
                let total = &mut out.row(&[token, at], 1)[0];
                *total = [*total, term.rounded(slots)].into_iter().sum();
            }
        }
    }
    let answer = if grad.is_some() { Answer::from([out, by_weight]) } else { [out].into() };
    answer.open_if(is_wild || gate_up.is_wild.get() || down.is_wild.get())
}
