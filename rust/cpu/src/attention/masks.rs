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
            let part = mask.slice_rows(rows.clone()).slice_columns(run.positions());
            if DType::FLAGS.contains(&mask.dtype()) {
                transposer.load(&part.as_flags(), spare);
                dispatch!(isa, remove_flagged(scores, [run.len(), rows.len()], spare));
            } else {
                transposer.load(&part, spare);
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
