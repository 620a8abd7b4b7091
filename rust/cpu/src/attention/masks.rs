//! What hides or biases single scores. Sparsity itself needs none of this: keys outside a group's runs are never read.

use std::ops::Range;

use mie_core::{DType, Matrix};
use mie_simd::{Isa, Simd, Vector, dispatch};

use super::description::KeyRun;
use crate::tile::{Grid, Transposer};

#[derive(Clone, Copy, Default)]
pub struct Masks<'a> {
    /// The position of the group's first row, if rows see no key past their own position.
    pub causal: Option<usize>,
    /// `[rows, positions]`. Floats are added to the scores; non-zero flags remove them.
    pub dense: [Option<Matrix<'a>>; 2],
    pub dropout: Option<Dropout<'a>>,
}

#[derive(Clone, Copy)]
pub struct Dropout<'a> {
    /// One row of bytes, least significant bit first; 1 keeps.
    pub bits: Matrix<'a>,
    /// The bit of the group's first row and key 0, and the bits from one row to the next.
    pub first: usize,
    pub pitch: usize,
    pub keep_prob: f32,
}

impl Masks<'_> {
    /// Whether one of `rows` might not see one of the run's keys.
    pub fn may_hide(&self, rows: &Range<usize>, run: &KeyRun) -> bool {
        self.dense.iter().any(Option::is_some)
            || self.causal.is_some_and(|first| run.positions().end > first + rows.start + 1)
    }

    /// Applies the masks to one run's scores. `spare` is a panel at least as tall.
    pub fn apply(
        &self,
        isa: Isa,
        rows: &Range<usize>,
        run: &KeyRun,
        scores: &mut Grid,
        (transposer, spare): (&mut Transposer, &mut Grid),
    ) {
        for mask in self.dense.iter().flatten() {
            transposer.load(&mask.slice_rows(rows.clone()).slice_columns(run.positions()), 1.0, spare);
            if DType::FLAGS.contains(&mask.dtype()) {
                dispatch!(isa, remove_flagged(scores, [run.len(), rows.len()], spare));
            } else {
                scores.add(isa, [run.len(), rows.len()], spare);
            }
        }
        if let Some(first) = self.causal {
            for (key, position) in run.positions().enumerate() {
                let earlier_rows = position.saturating_sub(first + rows.start).min(rows.len());
                scores.at_mut(key, 0)[..earlier_rows].fill(f32::NEG_INFINITY);
            }
        }
    }
}

impl Dropout<'_> {
    pub fn apply(&self, rows: &Range<usize>, run: &KeyRun, weights: &mut Grid) {
        let factors = [0.0, 1.0 / self.keep_prob];
        for (key, position) in run.positions().enumerate() {
            for (weight, row) in weights.at_mut(key, 0).iter_mut().zip(rows.clone()) {
                let bit = self.first + row * self.pitch + position;
                *weight *= factors[(self.bits.int(0, bit / 8) >> (bit % 8) & 1) as usize];
            }
        }
    }
}

#[inline(always)]
fn remove_flagged<S: Simd>(simd: S, scores: &mut Grid, [keys, lanes]: [usize; 2], flags: &Grid) {
    for lane in (0..lanes).step_by(S::LANES) {
        for (score, flag) in scores.vectors_mut::<S>(lane, keys).zip(flags.vectors::<S>(lane, keys)) {
            simd.splat(0.0).if_less(simd.load(flag), simd.splat(f32::NEG_INFINITY), simd.load(score)).store(score);
        }
    }
}

/// Whether the top left corner holds an infinity or a NaN.
pub fn has_non_finite(isa: Isa, values: &Grid, [rows, columns]: [usize; 2]) -> bool {
    #[inline(always)]
    fn scan<S: Simd>(_: S, values: &Grid, rows: usize, columns: usize) -> bool {
        let mut found = false;
        for row in 0..rows {
            for value in &values.at(row, 0)[..columns] {
                found |= !value.is_finite();
            }
        }
        found
    }
    dispatch!(isa, scan(values, rows, columns))
}

/// `sums = sums * rescale + values' x weights` without the terms of weight 0, so that a hidden NaN stays hidden. It is
/// slow, but adds in the tile's order and so gives the other lanes the tile's bits.
pub fn add_visible_values(isa: Isa, operands: [&Grid; 2], sizes: [usize; 3], rescale: &[f32], sums: &mut Grid) {
    #[inline(always)]
    fn add<S: Simd>(
        simd: S,
        [values, weights]: [&Grid; 2],
        [size, keys, lanes]: [usize; 3],
        rescale: &[f32],
        sums: &mut Grid,
    ) {
        let zero = simd.splat(0.0);
        for lane in (0..lanes).step_by(S::LANES) {
            for (column, old) in sums.vectors_mut::<S>(lane, size).enumerate() {
                let mut sum = zero;
                for (key, weight) in weights.vectors::<S>(lane, keys).enumerate() {
                    let weight = simd.load(weight);
                    sum = zero.if_less(weight, simd.splat(values.at(key, column)[0]).mul_add(weight, sum), sum);
                }
                simd.load(old).mul_add(simd.load(&rescale[lane..]), sum).store(old);
            }
        }
    }
    dispatch!(isa, add(operands, sizes, rescale, sums));
}
