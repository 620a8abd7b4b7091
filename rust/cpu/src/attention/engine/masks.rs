//! What hides or biases single scores. Sparsity itself needs none of this: keys outside a group's runs are never read.

use std::ops::Range;

use mie_core::{DType, Matrix, Stacked};
use mie_simd::{Isa, Simd, Vector, dispatch};
use mie_tile::{Grid, Transposer, pieces};

use super::survey::Mask;
use crate::shared::keys::KeyRun;

#[derive(Clone, Copy, Default)]
pub struct Masks<'a> {
    pub causal: Option<Causal>,
    /// `[rows, positions]`, added before `dense`, so that a removed score stays removed.
    pub bias: Option<Stacked<'a>>,
    /// With it, the group's keys are one run, from position `first_key` on.
    pub dense: Option<Mask<'a>>,
    pub first_key: usize,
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

impl<'a> Masks<'a> {
    pub fn is_any(&self) -> bool {
        self.causal.is_some() || self.dense.is_some()
    }

    /// The leading keys of a chunk, after which none of `rows` sees any; and the masks that those need.
    pub fn seen(&self, isa: Isa, rows: &Range<usize>, runs: &[KeyRun]) -> (usize, Self) {
        let end = self.causal.map_or(usize::MAX, |causal| causal.end(rows.end - 1));
        let count = runs.iter().map(|run| end.saturating_sub(run.position).min(run.len())).sum();
        let Some(mask) = self.dense else { return (count, *self) };
        let (own, first) = (Mask { entries: mask.entries.slice_rows(rows.clone()), ..mask }, runs[0].position);
        let sight = own.survey(isa, first..first + count, false);
        let is_needed = sight.is_needed || sight.holes > 0 || sight.keys.start > first || sight.keys.is_empty();
        (sight.keys.end - first, Self { dense: is_needed.then_some(mask), ..*self })
    }

    /// Whether one of `rows` might not see one of the run's keys.
    pub fn may_hide(&self, rows: &Range<usize>, run: &KeyRun) -> bool {
        self.dense.is_some() || self.causal.is_some_and(|causal| run.positions().end > causal.end(rows.start))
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
        // A vector of rows at a time, which stays in L1 beside the scores.
        for own in pieces(rows.clone(), isa.lanes()).filter(|_| self.dense.is_some() || self.bias.is_some()) {
            let part = |all: Stacked<'a>| all.slice_rows(own.clone()).slice_columns(run.positions());
            let scores = &mut scores.from(0, own.start - rows.start);
            if let Some(bias) = self.bias {
                transposer.load(part(bias), spare);
                scores.add(isa, [run.len(), own.len()], spare);
            }
            if let Some(Mask { entries, flags_keep }) = self.dense {
                let is_flags = DType::FLAGS.contains(&entries.dtype());
                transposer.load(if is_flags { part(entries).as_flags() } else { part(entries) }, spare);
                dispatch!(isa, join(scores, run.len(), spare, is_flags.then_some(flags_keep)));
            }
        }
        if let Some(causal) = self.causal.filter(|causal| run.positions().end > causal.end(rows.start)) {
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

/// A removed score becomes -inf even if it was NaN.
#[inline(always)]
fn join<S: Simd>(simd: S, scores: &mut Grid, keys: usize, mask: &Grid, flags_keep: Option<bool>) {
    let (zero, removed) = (simd.splat(0.0), simd.splat(f32::NEG_INFINITY));
    for (out, entry) in scores.vectors_mut::<S>(0, keys).zip(mask.vectors::<S>(0, keys)) {
        let (score, entry) = (simd.load(out), simd.load(entry));
        match flags_keep {
            Some(true) => zero.if_less(entry, score, removed),
            Some(false) => zero.if_less(entry, removed, score),
            None => entry.if_less(simd.splat(f32::MIN), removed, score + entry),
        }
        .store(out);
    }
}
