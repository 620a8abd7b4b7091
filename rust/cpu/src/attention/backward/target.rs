//! What the indexer is trained towards: an attention's weights, summed over its heads.
//!
//! Only their proportions count, and all of them may be too small for f32 beside a sink or a window. So each token's are
//! kept relative to its *level*: the largest logarithm of a weight so far.

use std::ops::Range;

use mie_core::ops::kl_loss::KlLoss;
use mie_core::{Matrix, Sequence, Tensor};
use mie_simd::{Isa, Simd, Vector, dispatch, inlined};
use mie_tile::{Arena, Encoding, Grid, add_row_sums, pieces};

use super::scorer::{Normalisers, Queries, Scorer, Statistics};
use crate::attention::engine::description::{Geometry, Softmax};
use crate::shared::keys::KeyRun;
use crate::shared::owners::CHUNK;
use crate::shared::softmax::{self, MAX_ROW, PANEL_LANES, PerLane, STATISTICS_ROWS, SUM_ROW};

pub struct Target<'a> {
    problem: &'a KlLoss<'a>,
    scorer: Scorer<'a>,
    normalisers: Normalisers<'a>,
    /// One panel: a chunk of a list, or all keys against a block of tokens.
    scores: Grid<'a>,
    /// Of one panel of `scores`, as they run.
    statistics: Grid<'a>,
    /// Of the token in hand.
    weights: &'a mut [f32],
    block: Block<'a>,
}

/// Without lists, heads seldom share their keys, so the lanes hold a block of tokens.
struct Block<'a> {
    tokens: usize,
    /// `[keys, tokens]`
    sums: Grid<'a>,
    /// Of the head in hand: its largest scores after each chunk.
    maxima: Grid<'a>,
}

impl<'a> Target<'a> {
    /// For up to `longest` keys. Without lists, tokens come in order, in blocks of `tokens`.
    pub fn new(arena: &mut Arena<'a>, isa: Isa, problem: &'a KlLoss<'a>, [longest, tokens]: [usize; 2]) -> Self {
        let KlLoss { attention, query_rope, indices, .. } = problem;
        let geometry = Geometry {
            encoding: Encoding::of(attention.queries.dtype()),
            key_size: attention.head_size(),
            rope_size: query_rope.map_or(0, |rope| rope.size(3)),
            value_size: 0,
            shared: true,
            softmax: Softmax::Online { segment: usize::MAX },
        };
        let (rows, dense_keys) = if indices.is_some() { (attention.group, 0) } else { (tokens, longest) };
        let columns = rows.min(isa.panel_width());
        Self {
            problem,
            scorer: Scorer::new(arena, isa, &geometry, [CHUNK, rows]),
            normalisers: Normalisers::new(arena, columns),
            scores: Grid::new(arena, dense_keys.max(CHUNK), columns),
            statistics: Grid::new(arena, STATISTICS_ROWS, columns),
            weights: arena.slice(&[longest]),
            block: Block {
                tokens,
                sums: Grid::new(arena, dense_keys, columns),
                maxima: Grid::new(arena, dense_keys.div_ceil(CHUNK), columns),
            },
        }
    }

    /// For each of a token's `keys`, up to a common factor.
    pub fn weights(&mut self, sequence: &Sequence, token: usize, keys: &[u32]) -> &[f32] {
        let count = keys.len();
        if self.problem.indices.is_some() {
            self.weights[..count].fill(0.0);
            let mut level = Level::NONE;
            for key_head in (0..self.problem.attention.key_heads()).filter(|_| count > 0) {
                self.add_listed(sequence, [token, key_head], keys, &mut level);
            }
        } else {
            let lane = token % self.block.tokens;
            if lane == 0 {
                self.weigh_block(sequence, token..sequence.query.len.min(token + self.block.tokens));
            }
            (0..count).for_each(|key| self.weights[key] = self.block.sums.at(key, lane)[0]);
        }
        &self.weights[..count]
    }

    fn start(&mut self, own: impl Fn(&Tensor<'a>) -> Matrix<'a>) {
        let KlLoss { attention, query_rope, scale, .. } = self.problem;
        self.scorer.start(Queries { rows: own(&attention.queries), rope: query_rope.as_ref().map(own), scale: *scale });
    }

    /// One head's keys, and their rope.
    fn keys(&self, sequence: &Sequence, key_head: usize) -> (Matrix<'a>, Option<Matrix<'a>>) {
        let (keys, own) = (&self.problem.attention.keys, |view| sequence.key.head(view, key_head));
        (own(&keys.rows), keys.rope.as_ref().map(own))
    }

    fn add_listed(&mut self, sequence: &Sequence, [token, key_head]: [usize; 2], picks: &[u32], level: &mut Level) {
        let (KlLoss { attention, statistics, .. }, isa) = (self.problem, self.scorer.isa);
        let (keys, rope) = self.keys(sequence, key_head);
        let heads = key_head * attention.group..(key_head + 1) * attention.group;
        self.start(|view| sequence.query.token(view, token).slice_rows(heads.clone()));
        let own = |view| sequence.query.token(&view, token).slice_rows(key_head..key_head + 1).transposed();
        let [maxima, sums] = statistics.expect("the sparse form has statistics").map(own);
        let given = Statistics { maxima, sums: Some(sums) };
        for chunk in pieces(0..picks.len(), CHUNK) {
            self.scorer.gather(&keys, rope.as_ref(), [&picks[chunk.clone()], &picks[after(&chunk, picks.len())]]);
            for (at, rows) in self.scorer.panels() {
                self.scorer.score(at, [chunk.len(), rows.len()], &mut self.scores);
                softmax::reset(&mut self.statistics);
                softmax::weigh(isa, &mut self.scores, [chunk.len(), rows.len()], &mut self.statistics);
                let (mut peaks, mut factors): (_, PerLane) = ([0.0; PANEL_LANES], [0.0; _]);
                let peaks = &mut peaks[..rows.len()];
                for ((peak, &largest), row) in peaks.iter_mut().zip(self.statistics.at(MAX_ROW, 0)).zip(rows.clone()) {
                    *peak = log_weight(largest, given.of(row));
                }
                if let Some(factor) = level.raise(peaks.iter().copied().fold(f64::NEG_INFINITY, f64::max)) {
                    self.weights[..picks.len()].iter_mut().for_each(|weight| *weight *= factor);
                }
                factors.iter_mut().zip(peaks).for_each(|(factor, peak)| *factor = level.relative(*peak));
                dispatch!(isa, add_heads(&self.scores, &factors, rows.len(), &mut self.weights[chunk.clone()]));
            }
        }
    }

    /// Each head's scores are made once. A chunk is weighed against the largest score so far, and set right at the end.
    fn weigh_block(&mut self, sequence: &Sequence, tokens: Range<usize>) {
        let (problem @ KlLoss { attention, .. }, isa, lanes) = (self.problem, self.scorer.isa, tokens.len());
        let [by_all, keys] = [tokens.start, tokens.end - 1].map(|token| problem.visible(sequence, token));
        self.block.sums.rows(0..keys).fill(0.0);
        let mut levels = [Level::NONE; PANEL_LANES];
        for head in (0..attention.queries.size(2)).filter(|_| keys > 0) {
            let (key_head, in_group) = (head / attention.group, head % attention.group);
            let (rows, rope) = self.keys(sequence, key_head);
            let all = KeyRun { rope, ..KeyRun::new(rows, rows) };
            self.start(|view| sequence.query.head(view, head).slice_rows(tokens.clone()));
            let (statistics, maxima) = (&mut self.statistics, &mut self.block.maxima);
            softmax::reset(statistics);
            for (at, chunk) in pieces(0..keys, CHUNK).enumerate() {
                self.scorer.load(&[all.slice(chunk.clone())], &[all.slice(after(&chunk, keys))]);
                self.scorer.score(0, [chunk.len(), lanes], &mut self.scores.from(chunk.start, 0));
                for key in chunk.start.max(by_all)..chunk.end {
                    // Each later token sees one more key, so the last `keys - key` of them see this one.
                    self.scores.at_mut(key, 0)[..lanes - (keys - key)].fill(f32::NEG_INFINITY);
                }
                softmax::weigh(isa, &mut self.scores.from(chunk.start, 0), [chunk.len(), lanes], statistics);
                maxima.at_mut(at, 0)[..lanes].copy_from_slice(&statistics.at(MAX_ROW, 0)[..lanes]);
            }
            let own = |view| {
                sequence.query.head(&view, key_head).slice_rows(tokens.clone()).slice_columns(in_group..in_group + 1)
            };
            let given = problem.statistics.map(|given| given.map(own));
            let given = given.map(|[maxima, sums]| Statistics { maxima, sums: Some(sums) });
            let mut rescale: PerLane = [1.0; _];
            self.normalisers.set((0..lanes).map(|lane| {
                let made @ [largest, _] = [MAX_ROW, SUM_ROW].map(|row| statistics.at(row, lane)[0]);
                let peak = log_weight(largest, given.map_or(made, |given| given.of(lane)));
                rescale[lane] = levels[lane].raise(peak).unwrap_or(1.0);
                [largest, levels[lane].relative(peak).recip()]
            }));
            self.normalisers.weigh(isa, &mut self.block.maxima, keys.div_ceil(CHUNK), 0..lanes);
            dispatch!(isa, add_rescaled(&self.scores, [keys, lanes], &rescale, &mut self.block));
        }
    }
}

fn after(chunk: &Range<usize>, keys: usize) -> Range<usize> {
    chunk.end..keys.min(chunk.end + CHUNK)
}

#[derive(Clone, Copy)]
struct Level(f64);

impl Level {
    const NONE: Self = Self(f64::NEG_INFINITY);

    /// If it has to rise to `peak`, gives the factor for the earlier weights.
    fn raise(&mut self, peak: f64) -> Option<f32> {
        (peak > self.0).then(|| (std::mem::replace(&mut self.0, peak) - peak).exp() as f32)
    }

    /// The weight whose logarithm is `peak`.
    fn relative(self, peak: f64) -> f32 {
        if peak == f64::NEG_INFINITY { 0.0 } else { ((peak - self.0) as f32).exp() }
    }
}

/// Of a score, in a softmax with these statistics. One that had no weight at all gives none.
fn log_weight(score: f32, [max, sum]: [f32; 2]) -> f64 {
    if max == f32::NEG_INFINITY || sum == 0.0 {
        return f64::NEG_INFINITY;
    }
    f64::from(score) - f64::from(max) - f64::from(sum.ln())
}

/// Adds each row of `weights` to `sums`, every head times its factor.
#[inline(always)]
fn add_heads<S: Simd>(simd: S, weights: &Grid, factors: &PerLane, heads: usize, sums: &mut [f32]) {
    add_row_sums(
        simd,
        heads,
        sums,
        inlined!(|key, head| simd.load(weights.at(key, head)) * simd.load(&factors[head..])),
    );
}

/// Adds `weights` to the block's rescaled sums, each chunk times its row of what were the maxima.
#[inline(always)]
fn add_rescaled<S: Simd>(simd: S, weights: &Grid, [keys, lanes]: [usize; 2], rescale: &PerLane, block: &mut Block) {
    for key in 0..keys {
        let factors = block.maxima.at(key / CHUNK, 0).chunks_exact(S::LANES).zip(rescale.chunks_exact(S::LANES));
        let terms = weights.at(key, 0).chunks_exact(S::LANES).zip(factors).take(lanes.div_ceil(S::LANES));
        for (sum, (weight, (factor, rescale))) in block.sums.at_mut(key, 0).chunks_exact_mut(S::LANES).zip(terms) {
            simd.load(weight).mul_add(simd.load(factor), simd.load(sum) * simd.load(rescale)).store(sum);
        }
    }
}
