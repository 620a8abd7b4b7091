//! What hides or biases single scores. Sparsity itself needs none of this: keys outside a group's runs are never read.

use std::ops::Range;

use mie_core::{DType, Matrix, Stacked};
use mie_simd::{Isa, Simd, Vector, dispatch};

use crate::keys::KeyRun;
use crate::tile::{Grid, Transposer};

#[derive(Clone, Copy, Default)]
pub struct Masks<'a> {
    pub causal: Option<Causal>,
    /// `[rows, positions]`. Floats are added to the scores; non-zero flags remove them.
    pub dense: [Option<Stacked<'a>>; 2],
    pub dropout: Option<Dropout<'a>>,
}

/// Rows see no key past their token's position. Positions then rise along the group's runs.
#[derive(Clone, Copy)]
pub struct Causal {
    /// Of the first token.
    pub position: usize,
    pub rows_per_token: usize,
}

impl Causal {
    fn end(&self, row: usize) -> usize {
        self.position + row / self.rows_per_token + 1
    }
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
    pub fn is_any(&self) -> bool {
        self.causal.is_some() || self.dense.iter().any(Option::is_some)
    }

    /// The leading keys of the run, after which none of `rows` sees any.
    pub fn seen(&self, rows: &Range<usize>, run: &KeyRun) -> usize {
        self.causal.map_or(usize::MAX, |causal| causal.end(rows.end - 1).saturating_sub(run.position)).min(run.len())
    }

    /// Whether one of `rows` might not see one of the run's keys.
    pub fn may_hide(&self, rows: &Range<usize>, run: &KeyRun) -> bool {
        self.dense.iter().any(Option::is_some)
            || self.causal.is_some_and(|causal| run.positions().end > causal.end(rows.start))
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
                transposer.load(part.as_flags(), spare);
                dispatch!(isa, remove_flagged(scores, [run.len(), rows.len()], spare));
            } else {
                transposer.load(part, spare);
                scores.add(isa, [run.len(), rows.len()], spare);
            }
        }
        if let Some(causal) = self.causal {
            for (key, position) in run.positions().enumerate() {
                let earlier_rows = position.saturating_sub(causal.position) * causal.rows_per_token;
                scores.at_mut(key, 0)[..earlier_rows.saturating_sub(rows.start).min(rows.len())]
                    .fill(f32::NEG_INFINITY);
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
