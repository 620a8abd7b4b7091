//! Block weights: the softmax of the strided scores, summed over each pair of blocks.
//!
//! Scores are not kept. Each key block has softmax statistics of its own, which are brought to one scale at the end.

use std::ops::Range;

use mie_core::Matrix;
use mie_core::ops::estimate::Estimate;
use mie_simd::{Isa, Simd, Vector, dispatch, exp};
use mie_tile::{Arena, Combine, Grid, HOT_BYTES, Lookahead, Packing, Panels, Transposer, multiply, pieces};

use super::plan::Item;
use crate::shared::softmax::{self, MAX_ROW, STATISTICS_ROWS, SUM_ROW};

pub struct Weigher<'a> {
    isa: Isa,
    tile_rows: usize,
    chunk: usize,
    transposer: Transposer<'a>,
    lookahead: Lookahead<'a>,
    queries: Panels<'a>,
    /// `chunk` strided rows.
    keys: Grid<'a>,
    /// One panel of `chunk` rows.
    scores: Grid<'a>,
    /// For each panel and key block.
    statistics: Grid<'a>,
}

impl<'a> Weigher<'a> {
    pub fn new(
        arena: &mut Arena<'a>,
        isa: Isa,
        packing: Packing,
        depth: usize,
        tile_rows: usize,
        key_blocks: usize,
    ) -> Self {
        let panels = tile_rows / isa.panel_width();
        let chunk = (HOT_BYTES / 2 / packing.bytes(depth)).clamp(6, 96) / 6 * 6;
        Self {
            isa,
            tile_rows,
            chunk,
            transposer: Transposer::new(arena, isa),
            lookahead: Lookahead::new(arena, 1024),
            queries: packing.panels(arena, tile_rows, depth),
            keys: packing.rows(arena, chunk, depth),
            scores: Grid::panels(arena, isa, 1, chunk),
            statistics: Grid::panels(arena, isa, panels * key_blocks, STATISTICS_ROWS),
        }
    }

    /// Writes one row of `weights`, `pitch` apart, for each of the item's query blocks.
    pub fn weigh(&mut self, problem: &Estimate, item: &Item, weights: &mut [f32], pitch: usize) {
        let (qkv, rows_per_block) = (&problem.qkv, problem.block / problem.stride);
        let spans = qkv.sequences[item.sequence];
        let (queries, keys) =
            (spans.query.head(&qkv.queries, item.head), spans.key.head(&qkv.keys, item.head / qkv.group));
        let rows = item.blocks.start * rows_per_block
            ..spans.query.len.div_ceil(problem.stride).min(item.blocks.end * rows_per_block);
        let key_blocks = item.keys.div_ceil(rows_per_block);

        weights.fill(0.0);
        for tile in pieces(rows, self.tile_rows).filter(|_| key_blocks > 0) {
            let panels = pieces(tile, self.isa.panel_width()).enumerate();
            for (at, rows) in panels.clone() {
                self.pack_queries(problem, &queries, at, rows);
                (0..key_blocks).for_each(|block| {
                    softmax::reset(&mut self.statistics.panel(at * key_blocks + block, STATISTICS_ROWS))
                });
            }
            for chunk in pieces(0..item.keys, self.chunk) {
                self.load_keys(&keys.slice_rows(0..item.keys * problem.stride), problem.stride, &chunk);
                for (at, rows) in panels.clone() {
                    let operands = self.queries.product(at, &self.keys, [chunk.len(), rows.len()]);
                    multiply(self.isa, operands, Combine::Overwrite, &mut self.scores, &mut self.lookahead);
                    for block in chunk.start / rows_per_block..chunk.end.div_ceil(rows_per_block) {
                        let part = chunk.start.max(block * rows_per_block)..chunk.end.min((block + 1) * rows_per_block);
                        let mut statistics = self.statistics.panel(at * key_blocks + block, STATISTICS_ROWS);
                        softmax::weigh(
                            self.isa,
                            &mut self.scores.from(part.start - chunk.start, 0),
                            [part.len(), rows.len()],
                            &mut statistics,
                        );
                    }
                }
            }
            for (at, rows) in panels {
                let mut statistics = self.statistics.panel(at, key_blocks * STATISTICS_ROWS);
                dispatch!(self.isa, to_probabilities(&mut statistics, key_blocks, rows.len()));
                for (lane, row) in rows.enumerate() {
                    let weights = &mut weights[(row / rows_per_block - item.blocks.start) * pitch..][..key_blocks];
                    for (block, weight) in weights.iter_mut().enumerate() {
                        *weight += statistics.at(block * STATISTICS_ROWS + SUM_ROW, lane)[0];
                    }
                }
            }
        }
    }

    /// The last strided row may lack tokens, which count as zeros.
    fn pack_queries(&mut self, problem: &Estimate, queries: &Matrix, at: usize, rows: Range<usize>) {
        let stride = problem.stride;
        if rows.end * stride > queries.rows() {
            self.queries.clear(at);
        }
        let tokens = queries.slice_rows(rows.start * stride..queries.rows().min(rows.end * stride));
        for slot in 0..stride {
            let rows = tokens.step_rows(stride - 1 - slot, stride);
            self.queries.load(&mut self.transposer, [at, slot * queries.columns()], rows, problem.scale);
        }
    }

    fn load_keys(&mut self, keys: &Matrix, stride: usize, chunk: &Range<usize>) {
        for (at, row) in chunk.clone().enumerate() {
            self.keys
                .from(at, 0)
                .with_pitch(keys.columns())
                .load(self.isa, keys.slice_rows(row * stride..(row + 1) * stride));
        }
        self.lookahead.clear();
        self.lookahead.push(&keys.slice_rows(chunk.end * stride..keys.rows().min((chunk.end + self.chunk) * stride)));
    }
}

/// Replaces each block's sum with the share of its lane's softmax that falls in the block.
#[inline(always)]
fn to_probabilities<S: Simd>(simd: S, statistics: &mut Grid, blocks: usize, lanes: usize) {
    let rows = (0..blocks).map(|block| block * STATISTICS_ROWS);
    for lane in (0..lanes).step_by(S::LANES) {
        let (mut max, mut total) = (simd.splat(f32::NEG_INFINITY), simd.splat(0.0));
        for row in rows.clone() {
            max = simd.load(statistics.at(row + MAX_ROW, lane)).max(max);
        }
        for row in rows.clone() {
            let sum = simd.load(statistics.at(row + SUM_ROW, lane))
                * exp(simd.load(statistics.at(row + MAX_ROW, lane)) - softmax::offset(max));
            total = total + sum;
            sum.store(statistics.at_mut(row + SUM_ROW, lane));
        }
        for row in rows.clone() {
            (simd.load(statistics.at(row + SUM_ROW, lane)) / softmax::divisor(total))
                .store(statistics.at_mut(row + SUM_ROW, lane));
        }
    }
}
