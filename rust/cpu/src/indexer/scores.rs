//! The scores of some tokens against a chunk of keys. The head count alone chooses the product, so a score has the same
//! bits in prefill and in decode.

use std::ops::Range;

use mie_core::{Cache, Matrix, Result, Span, Tensor};
use mie_simd::{Isa, MAX_LANES, Simd, Vector, dispatch, inlined};
use mie_tile::{Arena, Encoding, FewQueries, Grid, Lookahead, MAX_BLOCK, block_for, pieces};

use super::heads::HeadPanels;
use super::operands::Operands;
use super::plan::CHUNK;
use crate::shared::keys::{KeyStream, Stored, Values};

/// Keys of one sequence and key head.
#[derive(Clone)]
pub struct Keys<'a> {
    pub cache: &'a Cache<'a>,
    pub span: Span,
    pub head: usize,
    pub positions: Range<usize>,
}

impl<'a> Keys<'a> {
    /// The rows of one of the cache's views at `positions`, in runs, each with the number of rows before it.
    pub fn runs(&self, view: &'a Tensor<'a>, positions: Range<usize>) -> impl Iterator<Item = (usize, Matrix<'a>)> {
        self.cache.runs(self.span, positions).scan(0, |done, (page, rows)| {
            Some((std::mem::replace(done, *done + rows.len()), view.head_rows(page, self.head).slice_rows(rows)))
        })
    }

    /// The chunk that follows.
    pub fn after(&self, chunk: &Range<usize>) -> Range<usize> {
        chunk.end..self.positions.end.min(chunk.end + CHUNK)
    }
}

pub trait Scorer<'a>: Sized + Send {
    /// `encoding` is that of the keys.
    fn new(arena: &mut Arena<'a>, isa: Isa, heads: HeadPanels, encoding: Encoding, tokens: usize) -> Result<Self>;
    /// Multiply-adds for one key, idle lanes included.
    fn cost_per_key(heads: HeadPanels) -> usize;
    /// Takes `[heads, size]` queries, and each head's weight.
    fn pack(&mut self, token: usize, queries: Matrix<'a>, weight: impl Fn(usize) -> f32);
    fn start(&mut self, keys: &Keys<'a>);
    /// Takes up the next `chunk` of the keys.
    fn advance(&mut self, keys: &Keys<'a>, chunk: Range<usize>);
    /// Writes the scores of the chunk's first `count` keys, without their scales.
    fn score(&mut self, token: usize, count: usize, scores: &mut [f32; CHUNK]);
}

/// Each lane is a head.
pub struct Tiled<'a, O> {
    isa: Isa,
    heads: HeadPanels,
    operands: O,
    /// A row for each panel. Each token starts a new one.
    weights: Grid<'a>,
    /// One panel: each key's score, still spread over lanes.
    sums: Grid<'a>,
    lookahead: Lookahead<'a>,
}

impl<'a, O: Operands<'a>> Scorer<'a> for Tiled<'a, O> {
    fn new(arena: &mut Arena<'a>, isa: Isa, heads: HeadPanels, _: Encoding, tokens: usize) -> Result<Self> {
        Ok(Self {
            isa,
            heads,
            operands: O::new(arena, isa, heads, tokens * heads.count()),
            weights: Grid::panels(arena, isa, tokens * heads.count(), 1),
            sums: Grid::panels(arena, isa, 1, CHUNK),
            lookahead: Lookahead::new(arena, CHUNK),
        })
    }

    fn cost_per_key(heads: HeadPanels) -> usize {
        heads.cost_per_key()
    }

    fn pack(&mut self, token: usize, queries: Matrix<'a>, weight: impl Fn(usize) -> f32) {
        for (panel, heads) in self.heads.lanes() {
            let at = token * self.heads.count() + panel;
            self.operands.load_heads(at, queries.slice_rows(heads.clone()));
            self.weights.panel(at, 1).fill(0.0);
            self.weights.at_mut(at, 0).iter_mut().zip(heads).for_each(|(out, head)| *out = weight(head));
        }
    }

    fn start(&mut self, _: &Keys<'a>) {
        self.sums.fill(0.0);
    }

    fn advance(&mut self, keys: &Keys<'a>, chunk: Range<usize>) {
        keys.runs(&keys.cache.rows, chunk.clone()).for_each(|(first, rows)| self.operands.load_keys(first, rows));
        self.lookahead.clear();
        keys.runs(&keys.cache.rows, keys.after(&chunk)).for_each(|(_, rows)| self.lookahead.push(&rows));
    }

    fn score(&mut self, token: usize, count: usize, scores: &mut [f32; CHUNK]) {
        /// Leaves `sums` zeroed for the next.
        #[inline(always)]
        fn add_lanes<S: Simd>(simd: S, sums: &mut Grid, heads: usize, scores: &mut [f32]) {
            let (width, used) = (S::LANES * S::TILE_VECTORS, heads.div_ceil(S::LANES).min(S::TILE_VECTORS));
            for (scores, rows) in
                scores.chunks_exact_mut(S::LANES).zip(sums.at_mut(0, 0).chunks_exact_mut(S::LANES * width))
            {
                let mut by_key = [simd.splat(0.0); MAX_LANES];
                for (sum, row) in by_key.iter_mut().zip(rows.chunks_exact_mut(width)) {
                    for vector in row.chunks_exact_mut(S::LANES).take(used) {
                        *sum = *sum + simd.load(vector);
                        simd.splat(0.0).store(vector);
                    }
                }
                simd.sum_each(inlined!(|key| by_key[key])).store(scores);
            }
        }
        for (panel, lanes) in self.heads.lanes() {
            let at = token * self.heads.count() + panel;
            self.operands.add(at, [count, lanes.len()], self.weights.at(at, 0), &mut self.sums, &mut self.lookahead);
        }
        let scores = &mut scores[..count.next_multiple_of(MAX_LANES)];
        dispatch!(self.isa, add_lanes(&mut self.sums, self.heads.heads, scores));
    }
}

/// For up to `MAX_BLOCK` heads. Lanes run along the head size.
pub struct Few<'a> {
    isa: Isa,
    heads: usize,
    /// For each token, with its weights.
    queries: Vec<(FewQueries<'a>, [f32; MAX_BLOCK])>,
    keys: KeyStream<'a>,
    /// `[CHUNK, block]`
    dots: &'a mut [f32],
}

impl<'a> Scorer<'a> for Few<'a> {
    fn new(
        arena: &mut Arena<'a>,
        isa: Isa,
        HeadPanels { heads, size, .. }: HeadPanels,
        encoding: Encoding,
        tokens: usize,
    ) -> Result<Self> {
        Ok(Self {
            isa,
            heads,
            queries: arena
                .each(tokens, |arena, _| (FewQueries::new(arena, isa, encoding, heads, [size, 0]), [0.0; _]))?,
            keys: KeyStream::new(arena, isa, encoding, CHUNK, [size, 0], Values::Unused)?,
            dots: arena.slice(&[CHUNK, MAX_BLOCK]),
        })
    }

    fn cost_per_key(heads: HeadPanels) -> usize {
        2 * heads.heads.next_multiple_of(4) * heads.size
    }

    fn pack(&mut self, token: usize, query: Matrix<'a>, weight: impl Fn(usize) -> f32) {
        let (queries, weights) = &mut self.queries[token];
        queries.load([Some(query.into()), None], block_for(self.isa, self.heads), 1.0);
        weights.iter_mut().take(self.heads).enumerate().for_each(|(head, out)| *out = weight(head));
    }

    fn start(&mut self, &Keys { cache, span, head, ref positions }: &Keys<'a>) {
        let stored = Stored { unscaled: true, ..Stored::shared(cache, span, head) };
        self.keys.start((stored.range(positions.clone()), positions.len()));
    }

    fn advance(&mut self, _: &Keys<'a>, _: Range<usize>) {
        self.keys.advance();
    }

    fn score(&mut self, token: usize, count: usize, scores: &mut [f32; CHUNK]) {
        /// An idle row holds 0 times the key, which is NaN for an infinite one, so it is left out.
        #[inline(always)]
        fn add_rows<S: Simd>(simd: S, dots: &mut [f32], block: usize, weights: &[f32], scores: &mut [f32]) {
            let row = |lane: usize| lane & (block - 1);
            let factors: [f32; MAX_LANES] = std::array::from_fn(|lane| weights.get(row(lane)).copied().unwrap_or(0.0));
            let in_use = (0..S::LANES).fold(0, |bits, lane| bits | u16::from(row(lane) < weights.len()) << lane);
            for dots in dots.chunks_exact_mut(S::LANES) {
                (simd.splat(0.0).max(simd.load(dots)).keep_lanes(in_use) * simd.load(&factors)).store(dots);
            }
            match block {
                1 => add_each::<1>(dots, scores),
                4 => add_each::<4>(dots, scores),
                _ => add_each::<MAX_BLOCK>(dots, scores),
            }
        }
        #[inline(always)]
        fn add_each<const BLOCK: usize>(terms: &[f32], scores: &mut [f32]) {
            for (score, terms) in scores.iter_mut().zip(terms.as_chunks::<BLOCK>().0) {
                *score = terms.iter().fold(*score, |sum, term| sum + term);
            }
        }
        let ((queries, weights), block) = (&self.queries[token], block_for(self.isa, self.heads));
        let dots = &mut self.dots[..count.next_multiple_of(MAX_LANES) * block];
        let blocks = self.heads.div_ceil(block);
        scores.fill(0.0);
        for (at, heads) in pieces(0..self.heads, block).enumerate() {
            queries.score(at, self.keys.keys([token * blocks + at, self.queries.len() * blocks]), count, dots);
            dispatch!(self.isa, add_rows(dots, block, &weights[heads], scores));
        }
    }
}
