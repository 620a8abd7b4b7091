//! The register tile's operands in hand, and the steps that every kind of softmax takes with them.

use std::ops::Range;

use mie_core::Result;
use mie_simd::Isa;
use mie_tile::{
    Arena, Combine, Grid, Lookahead, Panels, Product, Stack, Transposer, Weights, multiply, multiply_masked,
};

use super::chunks::KeyChunk;
use super::description::{Geometry, Group, Softmax};
use super::sums::{Sums, panels};
use crate::machine::Precision;
use crate::shared::keys::Chunks;
use crate::shared::softmax::{self, MAX_ROW, STATISTICS_ROWS, SUM_ROW};

pub struct Workspace<'a> {
    pub isa: Isa,
    pub geometry: Geometry,
    pub chunk: usize,
    pub transposer: Transposer<'a>,
    pub lookahead: Lookahead<'a>,
    /// The next item's memory, which is fetched once no chunk is left to.
    pub upcoming: Lookahead<'a>,
    queries: Panels<'a>,
    pub chunks: Chunks<'a>,
    pub keys: KeyChunk<'a>,
    fast: Option<Fast<'a>>,
    /// Both one panel of `chunk` rows.
    pub scores: Grid<'a>,
    pub spare: Grid<'a>,
}

/// The operands of a second product in bf16.
struct Fast<'a> {
    values: Stack<'a>,
    weights: Stack<'a>,
    /// Only for a masked chunk. If it holds a NaN to hide, its product is the exact one.
    wide_values: Grid<'a>,
}

impl<'a> Workspace<'a> {
    /// For `rows` queries, and `chunk` keys with room for `slide` more.
    pub fn new(
        arena: &mut Arena<'a>,
        isa: Isa,
        precision: Precision,
        geometry: &Geometry,
        [rows, chunk]: [usize; 2],
        slide: usize,
    ) -> Result<Self> {
        let fast = geometry.rounded_packing(isa, precision).map(|packing| Fast {
            values: Stack::new(arena, packing, chunk, geometry.value_size),
            weights: Stack::new(arena, packing, chunk, isa.panel_width()),
            wide_values: Grid::new(arena, chunk, geometry.value_size),
        });
        Ok(Self {
            isa,
            geometry: *geometry,
            chunk,
            transposer: Transposer::new(arena, isa),
            lookahead: Lookahead::new(arena, 5 * chunk),
            upcoming: Lookahead::new(arena, 5 * chunk),
            queries: geometry.packing(isa).panels(arena, rows, geometry.depth()),
            chunks: Chunks::new(chunk)?,
            keys: KeyChunk::new(arena, isa, geometry, chunk + slide, fast.is_some()),
            fast,
            scores: Grid::panels(arena, isa, 1, chunk),
            spare: Grid::panels(arena, isa, 1, chunk),
        })
    }

    pub fn pack_queries(&mut self, group: &Group, rows: &Range<usize>) {
        for (at, rows) in panels(self.isa, rows) {
            for (first, part) in [(0, Some(group.queries)), (self.geometry.key_size, group.rope)] {
                if let Some(part) = part {
                    self.queries.load(&mut self.transposer, [at, first], part.slice_rows(rows.clone()), group.scale);
                }
            }
        }
    }

    /// Widens the next chunk, and gives its length.
    pub fn advance(&mut self) -> usize {
        self.chunks.advance();
        let keys = self.keys.take(self.isa, self.chunks.current(), self.chunks.next(), &mut self.lookahead);
        if self.chunks.next().is_empty() {
            std::mem::swap(&mut self.lookahead, &mut self.upcoming);
            self.lookahead.hurry();
        }
        keys
    }

    /// Readies the chunk's values, and says whether weights of 0 must be left out of their product.
    pub fn prepare_values(&mut self, keys: usize, masked: bool) -> Option<Weights> {
        let (sizes, mut values) = ([keys, self.geometry.value_size], self.keys.values());
        if let Some(fast) = &mut self.fast {
            fast.values.load(values, sizes);
            for (row, run) in self.chunks.runs().take_while(|_| masked) {
                fast.wide_values.from(row, 0).load(self.isa, run.values);
            }
            values = &fast.wide_values;
        }
        (masked && values.has_non_finite(self.isa, sizes)).then_some(Weights::Right)
    }

    /// Leaves in `self.scores` those of the keys from row `first` on against panel `at`. `sizes` count keys and lanes.
    pub fn score(&mut self, first: usize, at: usize, sizes: [usize; 2]) {
        let keys = self.keys.packed.from(first, 0);
        let operands = self.queries.product(at, &keys, sizes);
        multiply(self.isa, operands, Combine::Overwrite, &mut self.scores, &mut self.lookahead);
    }

    /// Joins the chunk's values to `sums`, with the weights in `self.scores`.
    pub fn add_values(
        &mut self,
        [keys, lanes]: [usize; 2],
        skip_zero: Option<Weights>,
        combine: Combine,
        sums: &mut Grid,
    ) {
        let (values, weights) = match (&mut self.fast, skip_zero) {
            (None, _) => (self.keys.values(), &self.scores),
            (Some(fast), Some(_)) => (&fast.wide_values, &self.scores),
            (Some(fast), None) => {
                fast.weights.load(&self.scores, [keys, lanes]);
                (fast.values.operand(self.keys.values()), fast.weights.operand(&self.scores))
            }
        };
        let operands = Product::transposed(values, weights, [self.geometry.value_size, keys, lanes]);
        multiply_masked(self.isa, operands, skip_zero, combine, sums, &mut self.lookahead);
    }

    pub fn finish(&mut self, total: &mut Sums, group: &Group, rows: &Range<usize>) {
        for (at, rows) in panels(self.isa, rows) {
            let mut panel = total.panel(at);
            let (statistics, mut values) = panel.split(STATISTICS_ROWS);
            let divisors = softmax::divisors(self.isa, statistics.at(SUM_ROW, 0));
            let divisors = matches!(self.geometry.softmax, Softmax::Online { .. }).then_some(&divisors[..]);
            self.transposer.store_divided(&mut values, divisors, &group.out.slice_rows(rows.clone()));
            group.statistics.write(self.isa, rows, statistics.at(MAX_ROW, 0), statistics.at(SUM_ROW, 0));
        }
    }
}
