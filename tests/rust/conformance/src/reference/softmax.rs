//! One row of softmax attention.

use crate::Case;
use crate::approx::{Approx, ROUNDING, UNDERFLOW, accumulate};

pub struct Softmax {
    /// One for each score. With a sink they sum to less than 1.
    pub weights: Vec<Approx>,
    pub max: Approx,
    /// Of `exp(score - max)`.
    pub sum: Approx,
    pub log_sum_exp: Approx,
    /// A score is +inf, which must show as NaN.
    overflows: bool,
}

impl Softmax {
    /// Scores that are all minus infinity count as none. The sink is a score without a weight.
    pub fn new(scores: &[Approx], sink: Option<f64>) -> Self {
        let all: Vec<Approx> = scores.iter().copied().chain(sink.map(Approx::exact)).collect();
        let live = || all.iter().filter(|score| score.value != f64::NEG_INFINITY);
        let (zero, nothing) = (Approx::exact(0.0), Approx::exact(f64::NEG_INFINITY));
        if live().next().is_none() {
            return Self {
                weights: vec![zero; scores.len()],
                max: zero,
                sum: zero,
                log_sum_exp: nothing,
                overflows: false,
            };
        }
        if scores.iter().any(|score| score.value == f64::INFINITY) {
            let (weights, nan) = (vec![Approx { value: f64::NAN, error: f64::NAN }; scores.len()], Approx::NAN);
            return Self { weights, max: Approx::ANY, sum: nan, log_sum_exp: nan, overflows: true };
        }
        if sink == Some(f64::INFINITY) && scores.iter().all(|score| score.value < f64::INFINITY) {
            let (max, sum) = (Approx::exact(f64::INFINITY), Approx::exact(1.0));
            return Self { weights: vec![zero; scores.len()], max, sum, log_sum_exp: max, overflows: false };
        }
        let highest = |side: f64| live().map(|score| score.value + side * score.error).fold(f64::MIN, f64::max);
        let top = live().map(|score| score.value).fold(f64::MIN, f64::max);
        // An error in the exponent is a relative error in the term. A kernel may work in base 2, and `exp` itself
        // may be a few units off.
        let term = |score: &Approx| {
            if score.value == f64::NEG_INFINITY {
                return zero;
            }
            let value = (score.value - top).exp();
            let drift = score.error + ROUNDING * (8.0 + 2.0 * score.value.abs() + 4.0 * (top - score.value));
            Approx { value, error: value * drift * (1.0 + drift) + UNDERFLOW }
        };
        let terms: Vec<Approx> = all.iter().map(term).collect();
        let sum = terms.iter().copied().sum::<Approx>().rounded(all.len() + 8);
        let relative = sum.error / sum.value;
        let inverse = Approx { value: 1.0 / sum.value, error: relative * (1.0 + relative) / sum.value };
        let max = Approx { value: top, error: (highest(1.0) - top).max(top - highest(-1.0)) }.rounded(2);
        Self {
            weights: terms[..scores.len()].iter().map(|&term| term * inverse).collect(),
            max: if sum.value.is_nan() { Approx::ANY } else { max },
            sum: Approx { error: sum.error + sum.value * max.error, ..sum },
            log_sum_exp: Approx::exact(top) + Approx { value: sum.value.ln(), error: relative }.rounded(4),
            overflows: false,
        }
    }

    /// The weighted sum of rows of `size`. Fast precision may round each weight to bf16 first.
    pub fn mix<'a>(&self, case: &Case, rows: impl IntoIterator<Item = &'a Vec<f64>>, size: usize) -> Vec<Approx> {
        if self.overflows {
            return vec![Approx::NAN; size];
        }
        let mut sums = vec![Approx::exact(0.0); size];
        let roundings = if case.precision == mie_ops::MIE_PRECISION_FAST { 1 << 16 } else { 0 };
        for (&weight, row) in self.weights.iter().zip(rows) {
            accumulate(&mut sums, weight.rounded(roundings), row, self.weights.len());
        }
        sums
    }
}
