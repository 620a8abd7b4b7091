//! What the indexer is trained towards: an attention's weights, summed over its heads.

use std::ops::Range;

use mie_core::ops::kl_loss::KlLoss;
use mie_core::{Matrix, Sequence, Tensor};
use mie_simd::{Isa, Simd, Vector, dispatch};

use super::lists::add_heads;
use super::scorer::{Normalisers, Queries, Scorer, Statistics};
use crate::attention::description::{Geometry, Softmax};
use crate::keys::KeyRun;
use crate::owners::CHUNK;
use crate::scratch::Arena;
use crate::softmax::{self, MAX_ROW, STATISTICS_ROWS, SUM_ROW};
use crate::tile::{Grid, pieces};

pub struct Target<'a> {
    problem: &'a KlLoss<'a>,
    scorer: Scorer<'a>,
    normalisers: Normalisers<'a>,
    /// One panel: a chunk of a list, or all keys against a block of tokens.
    scores: Grid<'a>,
    /// Of the token in hand.
    weights: &'a mut [f32],
    block: Block<'a>,
}

/// Without lists, heads seldom share their keys, so the lanes hold a block of tokens.
struct Block<'a> {
    tokens: usize,
    /// `[keys, tokens]`
    sums: Grid<'a>,
    /// Of the head in hand: its running statistics, and their maxima after each chunk.
    statistics: Grid<'a>,
    maxima: Grid<'a>,
}

impl<'a> Target<'a> {
    /// For up to `longest` keys. Without lists, tokens come in order, in blocks of `tokens`.
    pub fn new(arena: &mut Arena<'a>, isa: Isa, problem: &'a KlLoss<'a>, [longest, tokens]: [usize; 2]) -> Self {
        let KlLoss { attention, query_rope, indices, .. } = problem;
        let geometry = Geometry {
            dtype: attention.queries.dtype(),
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
            normalisers: Normalisers::new(arena, rows),
            scores: Grid::new(arena, dense_keys.max(CHUNK), columns),
            weights: arena.slice(&[longest]),
            block: Block {
                tokens,
                sums: Grid::new(arena, dense_keys, columns),
                statistics: Grid::new(arena, STATISTICS_ROWS, columns),
                maxima: Grid::new(arena, dense_keys.div_ceil(CHUNK), columns),
            },
        }
    }

    /// For each of a token's `keys`.
    pub fn weights(&mut self, sequence: &Sequence, token: usize, keys: &[u32]) -> &[f32] {
        let count = keys.len();
        if self.problem.indices.is_some() {
            self.weights[..count].fill(0.0);
            for key_head in (0..self.problem.attention.key_heads()).filter(|_| count > 0) {
                self.add_listed(sequence, [token, key_head], keys);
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

    fn load_statistics(&mut self, [maxima, sums]: [Matrix; 2]) {
        self.normalisers.load(Statistics { maxima, sums: Some(sums) });
    }

    fn add_listed(&mut self, sequence: &Sequence, [token, key_head]: [usize; 2], picks: &[u32]) {
        let (KlLoss { attention, statistics, .. }, isa) = (self.problem, self.scorer.isa);
        let (keys, rope) = self.keys(sequence, key_head);
        let heads = key_head * attention.group..(key_head + 1) * attention.group;
        self.start(|view| sequence.query.token(view, token).slice_rows(heads.clone()));
        let own = |view| sequence.query.token(&view, token).slice_rows(key_head..key_head + 1).transposed();
        self.load_statistics(statistics.expect("the sparse form has statistics").map(own));
        for chunk in pieces(0..picks.len(), CHUNK) {
            self.scorer.gather(&keys, rope.as_ref(), [&picks[chunk.clone()], &picks[after(&chunk, picks.len())]]);
            for (at, rows) in self.scorer.panels() {
                self.scorer.score(at, [chunk.len(), rows.len()], &mut self.scores);
                self.normalisers.weigh(isa, &mut self.scores, chunk.len(), rows.clone());
                add_heads(isa, &self.scores, rows.len(), &mut self.weights[chunk.clone()]);
            }
        }
    }

    /// Each head's scores are made once. A chunk is weighed against the largest score so far, and set right at the end.
    fn weigh_block(&mut self, sequence: &Sequence, tokens: Range<usize>) {
        let (problem @ KlLoss { attention, .. }, isa, lanes) = (self.problem, self.scorer.isa, tokens.len());
        let [by_all, keys] = [tokens.start, tokens.end - 1].map(|token| problem.visible(sequence, token));
        self.block.sums.rows(0..keys).fill(0.0);
        for head in (0..attention.queries.size(2)).filter(|_| keys > 0) {
            let (key_head, in_group) = (head / attention.group, head % attention.group);
            let (rows, rope) = self.keys(sequence, key_head);
            let all = KeyRun { rope, ..KeyRun::new(rows, rows) };
            self.start(|view| sequence.query.head(view, head).slice_rows(tokens.clone()));
            let Block { statistics, maxima, .. } = &mut self.block;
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
            match problem.statistics {
                Some(given) => self.load_statistics(given.map(own)),
                None => self
                    .normalisers
                    .set((0..lanes).map(|lane| [MAX_ROW, SUM_ROW].map(|row| statistics.at(row, lane)[0]))),
            }
            self.normalisers.weigh(isa, &mut self.block.maxima, keys.div_ceil(CHUNK), 0..lanes);
            dispatch!(isa, add_rescaled(&self.scores, [keys, lanes], &mut self.block));
        }
    }
}

fn after(chunk: &Range<usize>, keys: usize) -> Range<usize> {
    chunk.end..keys.min(chunk.end + CHUNK)
}

/// Adds `weights` to the block's sums, each chunk times its row of what were the maxima.
#[inline(always)]
fn add_rescaled<S: Simd>(simd: S, weights: &Grid, [keys, lanes]: [usize; 2], block: &mut Block) {
    for key in 0..keys {
        let factors = block.maxima.at(key / CHUNK, 0).chunks_exact(S::LANES);
        let terms = weights.at(key, 0).chunks_exact(S::LANES).zip(factors).take(lanes.div_ceil(S::LANES));
        for (sum, (weight, factor)) in block.sums.at_mut(key, 0).chunks_exact_mut(S::LANES).zip(terms) {
            simd.load(weight).mul_add(simd.load(factor), simd.load(sum)).store(sum);
        }
    }
}
