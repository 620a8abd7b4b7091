//! SiLU and its derivative over a panel of scores.

use mie_simd::{Simd, Vector, inlined};

use crate::tile::{BUNDLE, Grid};

/// A panel of `q . k + rab`, and what turns it into weights.
#[derive(Clone, Copy)]
pub struct Activation<'a> {
    pub keys: usize,
    pub lanes: usize,
    pub alpha: f32,
    pub scale: f32,
    /// The mask, where it is not all ones.
    pub mask: Option<&'a Grid<'a>>,
}

/// Multiplies by the mask, except that a mask of 0 gives 0 even from NaN.
#[inline(always)]
fn apply_mask<S: Simd>(simd: S, activation: Activation, values: &mut Grid) {
    let Some(mask) = activation.mask else { return };
    for lane in (0..activation.lanes).step_by(S::LANES) {
        for (value, mask) in
            values.vectors_mut::<S>(lane, activation.keys).zip(mask.vectors::<S>(lane, activation.keys))
        {
            let mask = simd.load(mask);
            simd.splat(0.0).if_less(mask.abs(), simd.load(value) * mask, mask).store(value);
        }
    }
}

/// Replaces scores with weights.
#[inline(always)]
pub fn weights<S: Simd>(simd: S, activation: Activation, scores: &mut Grid) {
    for lane in (0..activation.lanes).step_by(S::LANES) {
        let mut scores = scores.column(simd, lane, activation.keys);
        for row in (0..activation.keys).step_by(BUNDLE) {
            let score = scores.load(row, 0.0);
            let x = (score * score.constant(activation.alpha)).above_sigmoid_floor();
            scores.store(row, x * x.constant(activation.scale) / x.sigmoid_divisor());
        }
    }
    apply_mask(simd, activation, scores);
}

/// Replaces scores with weights, and the weights' gradients with the scores'.
#[inline(always)]
pub fn weights_and_slopes<S: Simd>(simd: S, activation: Activation, scores: &mut Grid, gradients: &mut Grid) {
    for lane in (0..activation.lanes).step_by(S::LANES) {
        let mut scores = scores.column(simd, lane, activation.keys);
        let mut gradients = gradients.column(simd, lane, activation.keys);
        for row in (0..activation.keys).step_by(BUNDLE) {
            let score = scores.load(row, 0.0);
            let alpha = score.constant(activation.alpha);
            let x = (score * alpha).above_sigmoid_floor();
            let (gate, complement) = x.sigmoid();
            let gate = gate * x.constant(activation.scale);
            scores.store(row, x * gate);
            let slope = gradients.load(row, 0.0) * alpha * gate * x.mul_add(complement, x.constant(1.0));
            gradients.store(row, slope);
        }
    }
    apply_mask(simd, activation, scores);
    apply_mask(simd, activation, gradients);
}

/// Zeroes the mask where the rules hide a key. Each lane sees keys from its first bound to its second, and from its
/// third to its fourth, which come later. Without `keep_mask`, the mask starts as ones.
#[inline(always)]
pub fn apply_rules<S: Simd>(simd: S, bounds: &Grid, [keys, lanes]: [usize; 2], keep_mask: bool, mask: &mut Grid) {
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    for lane in (0..lanes).step_by(S::LANES) {
        let bound = std::convert::identity(inlined!(|which| simd.load(bounds.at(which, lane))));
        let (history_start, history_end, start, end) = (bound(0), bound(1), bound(2), bound(3));
        let mut key = zero;
        for mask in mask.vectors_mut::<S>(lane, keys) {
            let seen = if keep_mask { simd.load(mask) } else { one };
            let later = key.if_less(start, zero, key.if_less(end, seen, zero));
            key.if_less(history_start, zero, key.if_less(history_end, seen, later)).store(mask);
            key = key + one;
        }
    }
}
