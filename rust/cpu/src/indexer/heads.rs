//! One query token's heads, packed for the tile.

use std::ops::Range;

use mie_core::{Batch, Matrix, Span, Tensor};
use mie_simd::Isa;

use crate::scratch::Arena;
use crate::tile::{Format, Grid, Transposer, pieces};

/// A token's heads lie in panels of `size + 1` rows: the query, transposed, and in the last row the weights.
#[derive(Debug, Clone, Copy)]
pub struct HeadPanels {
    /// Query heads per key head.
    pub heads: usize,
    pub size: usize,
    pub width: usize,
    /// Of the query and the keys.
    pub format: Format,
}

impl HeadPanels {
    pub fn new(batch: &Batch, isa: Isa) -> Self {
        let size = batch.head_size();
        Self {
            heads: batch.group,
            size,
            width: isa.panel_width(),
            format: Format::of(isa, batch.queries.dtype(), &[size]),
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

    pub fn reserve<'a>(&self, arena: &mut Arena<'a>, isa: Isa, tokens: usize) -> Grid<'a> {
        Grid::panels(arena, isa, tokens * self.count(), self.size + 1)
    }

    pub fn panel<'a>(&self, all: &'a mut Grid, token: usize, panel: usize) -> Grid<'a> {
        // Counted in rows whatever the format, since the weights are f32.
        let first = (token * self.count() + panel) * (self.size + 1);
        all.rows(first..first + self.size + 1)
    }

    /// The rows of an `[items, tokens, heads, ..]` view that belong to one token and key head.
    pub fn rows<'a, A: Copy>(&self, view: &Tensor<'a, A>, span: &Span, token: usize, key_head: usize) -> Matrix<'a, A> {
        span.token(view, token).slice_rows(key_head * self.heads..(key_head + 1) * self.heads)
    }

    /// Packs `[heads, size]` queries and `[heads, 1]` weights as token number `token` of `all`.
    pub fn pack(&self, transposer: &mut Transposer, [query, weights]: [Matrix; 2], all: &mut Grid, token: usize) {
        for (at, heads) in self.lanes() {
            let mut panel = self.panel(all, token, at);
            transposer.load(&query.slice_rows(heads.clone()), 1.0, &mut panel);
            for (lane, weight) in panel.at_mut(self.size, 0).iter_mut().enumerate() {
                *weight = if lane < heads.len() { weights.float(heads.start + lane, 0) } else { 0.0 };
            }
        }
    }
}
