//! The two kinds of operands that score keys on the tile.

use mie_core::Matrix;
use mie_simd::{IntegerIsa, Isa};
use mie_tile::{Arena, Grid, Integers, Lookahead, Panels, Transposer, add_weighted_relu};

use super::heads::HeadPanels;
use super::plan::CHUNK;

/// Panels of heads, and a chunk of keys.
pub trait Operands<'a>: Send {
    fn new(arena: &mut Arena<'a>, isa: Isa, heads: HeadPanels, panels: usize) -> Self;
    fn load_heads(&mut self, panel: usize, queries: Matrix);
    fn load_keys(&mut self, first: usize, keys: Matrix);
    /// Adds `weights[head] * relu(query . key)` to `sums`. `sizes` count keys and heads.
    fn add(&mut self, panel: usize, sizes: [usize; 2], weights: &[f32], sums: &mut Grid, lookahead: &mut Lookahead);
}

pub struct Floats<'a> {
    isa: Isa,
    transposer: Transposer<'a>,
    queries: Panels<'a>,
    keys: Grid<'a>,
}

impl<'a> Operands<'a> for Floats<'a> {
    fn new(
        arena: &mut Arena<'a>,
        isa: Isa,
        HeadPanels { packing, width, size, .. }: HeadPanels,
        panels: usize,
    ) -> Self {
        let (queries, keys) = (packing.panels(arena, panels * width, size), packing.rows(arena, CHUNK, size));
        Self { isa, transposer: Transposer::new(arena, isa), queries, keys }
    }

    fn load_heads(&mut self, panel: usize, queries: Matrix) {
        self.queries.load(&mut self.transposer, [panel, 0], queries, 1.0);
    }

    fn load_keys(&mut self, first: usize, keys: Matrix) {
        self.keys.from(first, 0).load(self.isa, keys);
    }

    fn add(&mut self, panel: usize, sizes: [usize; 2], weights: &[f32], sums: &mut Grid, lookahead: &mut Lookahead) {
        add_weighted_relu(self.isa, self.queries.product(panel, &self.keys, sizes), weights, sums, lookahead);
    }
}

impl<'a> Operands<'a> for Integers<'a> {
    fn new(arena: &mut Arena<'a>, isa: Isa, heads: HeadPanels, panels: usize) -> Self {
        Self::new(arena, (isa, IntegerIsa::best(isa)), [CHUNK, heads.size, panels])
    }

    fn load_heads(&mut self, panel: usize, queries: Matrix) {
        self.load_panel(panel, queries);
    }

    fn load_keys(&mut self, first: usize, keys: Matrix) {
        self.load_rows(first, keys);
    }

    fn add(&mut self, panel: usize, sizes: [usize; 2], weights: &[f32], sums: &mut Grid, lookahead: &mut Lookahead) {
        self.add_weighted_relu(panel, sizes, weights, sums, lookahead);
    }
}
