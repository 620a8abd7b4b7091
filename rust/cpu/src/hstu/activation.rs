//! SiLU and its derivative over a panel of scores. Each vector of lanes computes only the keys that it sees.

use std::ops::Range;

use mie_simd::{Bundle, Simd, Vector};
use mie_tile::{BUNDLE, Grid};

use super::visibility::{Sight, Visibility};

/// A panel of `q . k + rab`, and what turns it into weights.
pub struct Activation<'a> {
    pub keys: Range<usize>,
    pub rows: Range<usize>,
    pub alpha: f32,
    pub scale: f32,
    pub visibility: &'a Visibility<'a>,
    pub mask: Option<&'a Grid<'a>>,
}

impl Activation<'_> {
    /// Multiplies one vector's values by the mask, and zeroes what the rules hide. Either gives 0 even from NaN.
    #[inline(always)]
    fn hide<S: Simd>(&self, simd: S, lane: usize, sight: &Sight, values: &mut Grid) {
        let zero = simd.splat(0.0);
        if let Some(mask) = self.mask {
            let both = values.vectors_mut::<S>(lane, sight.seen.end).zip(mask.vectors::<S>(lane, sight.seen.end));
            for (value, mask) in both.skip(sight.seen.start) {
                let mask = simd.load(mask);
                zero.if_less(mask.abs(), simd.load(value) * mask, mask).store(value);
            }
        }
        let mut values = values.column(simd, lane, self.keys.len());
        for edge in sight.edges.clone() {
            for key in edge {
                values.set(key, values.get(key, 0.0).keep_lanes(sight.lanes[key]));
            }
        }
        for hidden in [0..sight.seen.start, sight.seen.end..self.keys.len()] {
            for key in hidden {
                values.set(key, zero);
            }
        }
    }
}

#[inline(always)]
pub fn weight<V: Vector>(score: Bundle<V, BUNDLE>, alpha: f32, scale: f32) -> Bundle<V, BUNDLE> {
    let x = (score * score.constant(alpha)).above_sigmoid_floor();
    x * x.constant(scale) / x.sigmoid_divisor()
}

/// Replaces scores with weights.
#[inline(always)]
pub fn weights<S: Simd>(simd: S, activation: &Activation, scores: &mut Grid) {
    for lane in (0..activation.rows.len()).step_by(S::LANES) {
        let sight = activation.visibility.sight(activation.rows.start + lane, &activation.keys);
        let mut column = scores.column(simd, lane, sight.seen.end);
        for row in sight.seen.clone().step_by(BUNDLE) {
            column.store(row, weight(column.load(row, 0.0), activation.alpha, activation.scale));
        }
        activation.hide(simd, lane, &sight, scores);
    }
}

/// Replaces scores with weights, and the weights' gradients with the scores'.
#[inline(always)]
pub fn weights_and_slopes<S: Simd>(simd: S, activation: &Activation, scores: &mut Grid, gradients: &mut Grid) {
    for lane in (0..activation.rows.len()).step_by(S::LANES) {
        let sight = activation.visibility.sight(activation.rows.start + lane, &activation.keys);
        let mut weights = scores.column(simd, lane, sight.seen.end);
        let mut slopes = gradients.column(simd, lane, sight.seen.end);
        for row in sight.seen.clone().step_by(BUNDLE) {
            let score = weights.load(row, 0.0);
            let alpha = score.constant(activation.alpha);
            let x = (score * alpha).above_sigmoid_floor();
            let (gate, complement) = x.sigmoid();
            let gate = gate * x.constant(activation.scale);
            weights.store(row, x * gate);
            let slope = slopes.load(row, 0.0) * alpha * gate * x.mul_add(complement, x.constant(1.0));
            slopes.store(row, slope);
        }
        activation.hide(simd, lane, &sight, scores);
        activation.hide(simd, lane, &sight, gradients);
    }
}
