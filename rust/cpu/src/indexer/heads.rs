//! One query token's heads, packed for the tile.

use std::ops::Range;

use mie_core::{Batch, DType, Matrix, Span, Tensor};
use mie_simd::Isa;
use mie_tile::{Arena, Grid, Packing, Panels, Product, Transposer, pieces};

/// Each panel has a row of weights.
pub struct PackedHeads<'a> {
    queries: Panels<'a>,
    weights: Grid<'a>,
}

/// How a token's heads divide into panels.
#[derive(Debug, Clone, Copy)]
pub struct HeadPanels {
    /// Query heads per key head.
    pub heads: usize,
    pub size: usize,
    pub width: usize,
    /// Of the query and the keys.
    pub packing: Packing,
}

impl HeadPanels {
    pub fn new(batch: &Batch, isa: Isa) -> Self {
        // bf16 holds every e4m3 value.
        let dtypes = [batch.queries.dtype(), batch.keys.rows.dtype()];
        let is_narrow = dtypes.iter().all(|dtype| matches!(dtype, DType::Bf16 | DType::F8E4M3));
        let size = batch.head_size();
        Self {
            heads: batch.group,
            size,
            width: isa.panel_width(),
            packing: Packing::of(isa, if is_narrow { DType::Bf16 } else { DType::F32 }, &[size]),
        }
    }

    pub fn count(&self) -> usize {
        self.heads.div_ceil(self.width)
    }

    /// The heads in each panel.
    pub fn lanes(&self) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        pieces(0..self.heads, self.width).enumerate()
    }

    /// Multiply-adds for one key, idle lanes included.
    pub fn cost_per_key(&self) -> usize {
        self.count() * self.width * self.size
    }

    pub fn reserve<'a>(&self, arena: &mut Arena<'a>, isa: Isa) -> PackedHeads<'a> {
        let panels = self.count();
        let queries = self.packing.panels(arena, panels * self.width, self.size);
        PackedHeads { queries, weights: Grid::panels(arena, isa, panels, 1) }
    }

    /// The product of `keys` with one panel, and that panel's weights. `sizes` count keys and heads.
    pub fn product<'a>(
        &self,
        all: &'a PackedHeads,
        at: usize,
        keys: &'a Grid,
        sizes: [usize; 2],
    ) -> (Product<'a>, &'a [f32]) {
        (all.queries.product(at, keys, sizes), &all.weights.at(at, 0)[..self.width])
    }

    /// The rows of an `[items, tokens, heads, ..]` view that belong to one token and key head.
    pub fn rows<'a, A: Copy>(&self, view: &Tensor<'a, A>, span: &Span, token: usize, key_head: usize) -> Matrix<'a, A> {
        span.token(view, token).slice_rows(key_head * self.heads..(key_head + 1) * self.heads)
    }

    /// Packs `[heads, size]` queries and `[heads, 1]` weights.
    pub fn pack(&self, transposer: &mut Transposer, [query, weights]: [Matrix; 2], all: &mut PackedHeads) {
        for (at, heads) in self.lanes() {
            all.queries.load(transposer, [at, 0], query.slice_rows(heads.clone()), 1.0);
            for (lane, weight) in all.weights.at_mut(at, 0)[..self.width].iter_mut().enumerate() {
                *weight = if lane < heads.len() { weights.float(heads.start + lane, 0) } else { 0.0 };
            }
        }
    }
}
