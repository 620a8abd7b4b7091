//! Makes a forward's scores again, and its weights from the statistics that it saved.

use std::ops::Range;

use mie_core::Matrix;
use mie_simd::{Bundle, Isa, Simd, dispatch};
use mie_tile::{Arena, BUNDLE, Combine, Grid, Lookahead, Panels, Transposer, multiply, pieces};

use crate::attention::engine::chunks::KeyChunk;
use crate::attention::engine::description::Geometry;
use crate::shared::keys::KeyRun;
use crate::shared::softmax::{MAX_ROW, STATISTICS_ROWS, SUM_ROW};

/// Query rows that visit the same keys. Every matrix has one row for each.
#[derive(Clone, Copy)]
pub struct Queries<'a> {
    pub rows: Matrix<'a>,
    pub rope: Option<Matrix<'a>>,
    pub scale: f32,
}

/// One column each. Without sums, the maxima are log-sum-exps.
#[derive(Clone, Copy)]
pub struct Statistics<'a> {
    pub maxima: Matrix<'a>,
    pub sums: Option<Matrix<'a>>,
}

impl Statistics<'_> {
    /// A row's maximum and sum.
    pub fn of(&self, row: usize) -> [f32; 2] {
        [self.maxima.float(row, 0), self.sums.map_or(1.0, |sums| sums.float(row, 0))]
    }
}

pub struct Scorer<'a> {
    pub isa: Isa,
    pub transposer: Transposer<'a>,
    pub lookahead: Lookahead<'a>,
    pub keys: KeyChunk<'a>,
    queries: Panels<'a>,
    /// The query rows in hand.
    pub rows: usize,
}

impl<'a> Scorer<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa, geometry: &Geometry, [keys, rows]: [usize; 2]) -> Self {
        Self {
            isa,
            transposer: Transposer::new(arena, isa),
            lookahead: Lookahead::new(arena, 3 * keys),
            keys: KeyChunk::new(arena, isa, geometry, keys, true),
            queries: geometry.packing(isa).panels(arena, rows, geometry.depth()),
            rows: 0,
        }
    }

    /// Each panel's number and rows.
    pub fn panels(&self) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        pieces(0..self.rows, self.isa.panel_width()).enumerate()
    }

    pub fn start(&mut self, Queries { rows: all, rope, scale }: Queries) {
        self.rows = all.rows();
        for (at, rows) in self.panels() {
            self.queries.load(&mut self.transposer, [at, 0], all.slice_rows(rows.clone()), scale);
            if let Some(rope) = &rope {
                self.queries.load(&mut self.transposer, [at, all.columns()], rope.slice_rows(rows), scale);
            }
        }
    }

    /// Takes up the `current` runs, queues the `next`, and counts the keys in hand.
    pub fn load(&mut self, current: &[KeyRun], next: &[KeyRun]) -> usize {
        self.keys.take(self.isa, current, next, &mut self.lookahead)
    }

    /// [`Self::load`] for the rows `now` and `later` of unpaged keys and their rope, without the cost of listing runs.
    pub fn gather(&mut self, keys: &Matrix, rope: Option<&Matrix>, [now, later]: [&[u32]; 2]) {
        let rows = || now.iter().map(|&key| key as usize);
        self.keys.packed.gather(self.isa, keys, rows());
        if let Some(rope) = rope {
            self.keys.packed.after(keys.columns()).gather(self.isa, rope, rows());
        }
        self.lookahead.clear();
        [keys].into_iter().chain(rope).for_each(|part| self.lookahead.push_picked(part, later));
    }

    /// Of the keys in hand against panel `at`. `sizes` count keys and lanes.
    pub fn score(&mut self, at: usize, sizes: [usize; 2], scores: &mut Grid) {
        let operands = self.queries.product(at, &self.keys.packed, sizes);
        multiply(self.isa, operands, Combine::Overwrite, scores, &mut self.lookahead);
    }
}

/// For each query row, what to take from a score before `exp`, and the reciprocal of the sum.
pub struct Normalisers<'a>(Grid<'a>);

impl<'a> Normalisers<'a> {
    pub fn new(arena: &mut Arena<'a>, rows: usize) -> Self {
        Self(Grid::new(arena, STATISTICS_ROWS, rows))
    }

    pub fn load(&mut self, statistics: Statistics) {
        self.set((0..statistics.maxima.rows()).map(|row| statistics.of(row)));
    }

    /// From maxima and sums. A row that had no weight at all gets none now.
    pub fn set(&mut self, statistics: impl Iterator<Item = [f32; 2]>) {
        self.0.fill(0.0);
        for (row, [max, sum]) in statistics.enumerate() {
            let is_empty = max == f32::NEG_INFINITY || sum == 0.0;
            (self.0.at_mut(MAX_ROW, row)[0], self.0.at_mut(SUM_ROW, row)[0]) =
                if is_empty { (f32::INFINITY, 0.0) } else { (max, sum.recip()) };
        }
    }

    /// Of one score, which may be a sink of +inf.
    pub fn weight(&self, row: usize, score: f32) -> f32 {
        let [max, factor] = [MAX_ROW, SUM_ROW].map(|statistic| self.0.at(statistic, row)[0]);
        factor * if score == max { 1.0 } else { (score - max).exp() }
    }

    /// The weights of `scores`, whose lanes are the query rows from `row` on.
    #[inline(always)]
    pub fn weigher<S: Simd>(&self, simd: S, row: usize) -> Weigher<S::V> {
        Weigher { max: simd.load(self.0.at(MAX_ROW, row)), factor: simd.load(self.0.at(SUM_ROW, row)) }
    }

    /// Replaces `keys` rows of scores, whose lanes are the query `rows`, with their weights.
    pub fn weigh(&self, isa: Isa, scores: &mut Grid, keys: usize, rows: Range<usize>) {
        #[inline(always)]
        fn weigh<S: Simd>(simd: S, normalisers: &Normalisers, scores: &mut Grid, keys: usize, rows: Range<usize>) {
            for lane in (0..rows.len()).step_by(S::LANES) {
                let (weigher, mut scores) =
                    (normalisers.weigher(simd, rows.start + lane), scores.column(simd, lane, keys));
                for key in (0..keys).step_by(BUNDLE) {
                    scores.store(key, weigher.weights(scores.load(key, 0.0)));
                }
            }
        }
        dispatch!(isa, weigh(self, scores, keys, rows));
    }
}

/// The normalisers of one vector of query rows.
pub struct Weigher<V> {
    max: V,
    factor: V,
}

impl<V: mie_simd::Vector> Weigher<V> {
    /// The statistics are the caller's, so a score may lie above its maximum.
    #[inline(always)]
    pub fn weights(&self, scores: Bundle<V, BUNDLE>) -> Bundle<V, BUNDLE> {
        (scores - Bundle([self.max; BUNDLE])).exp_of_any() * Bundle([self.factor; BUNDLE])
    }
}
