//! The weights of a tile and chunk, and the gradient of their scores.

use std::ops::Range;

use mie_core::ops::hstu::Hstu;
use mie_core::{Layout, Tensor};
use mie_simd::{Isa, dispatch};
use mie_tile::{Arena, Combine, Grid, Panels, multiply};

use super::activation::weights_and_slopes;
use super::scores::{QueryTile, Scorer, value_packing};
use super::visibility::CHUNK;

pub struct Slopes<'a> {
    pub scorer: Scorer<'a>,
    /// `[1, tokens, heads, value size]`
    pub grad: Tensor<'a>,
    grad_panels: Panels<'a>,
    /// Both `[CHUNK, tile rows]`, from the first key in hand, and 0 where hidden.
    pub weights: Grid<'a>,
    pub slopes: Grid<'a>,
}

impl<'a> Slopes<'a> {
    pub fn new(arena: &mut Arena<'a>, problem: &'a Hstu<'a>, isa: Isa, rows: usize) -> Self {
        Self {
            scorer: Scorer::new(arena, problem, isa, rows),
            grad: Layout::Tnd.view(problem.args.grad.expect("a backward call"), 0),
            grad_panels: value_packing(problem, isa).panels(arena, rows, problem.values.size(3)),
            weights: Grid::new(arena, CHUNK, rows),
            slopes: Grid::new(arena, CHUNK, rows),
        }
    }

    /// See [`Scorer::start`].
    pub fn start(&mut self, tile: &QueryTile, keys: &Range<usize>) -> Option<Range<usize>> {
        let seen = self.scorer.start(tile, keys)?;
        for (at, rows) in tile.panels(self.scorer.isa) {
            self.grad_panels.load(&mut self.scorer.transposer, [at, 0], tile.of(&self.grad, &rows), 1.0);
        }
        Some(seen)
    }

    /// Fills one panel's columns for the keys in hand, and gives the rows that it sees.
    pub fn compute(&mut self, tile: &QueryTile, panel: &(usize, Range<usize>), loaded: &Range<usize>) -> Range<usize> {
        let (scorer, (at, rows)) = (&mut self.scorer, panel);
        let (isa, column, keys) = (scorer.isa, rows.start - tile.rows.start, scorer.visibility.reach(rows, loaded));
        let seen = keys.start - loaded.start..keys.end - loaded.start;
        for hidden in (0..seen.start).chain(seen.end..loaded.len()) {
            self.weights.at_mut(hidden, column)[..rows.len()].fill(0.0);
            self.slopes.at_mut(hidden, column)[..rows.len()].fill(0.0);
        }
        if !seen.is_empty() {
            let (mut weights, mut slopes) =
                (self.weights.from(seen.start, column), self.slopes.from(seen.start, column));
            let values = scorer.values.from(seen.start, 0);
            let operands = self.grad_panels.product(*at, &values, [keys.len(), rows.len()]);
            multiply(isa, operands, Combine::Overwrite, &mut slopes, &mut scorer.lookahead);
            let activation = scorer.score(tile, panel, &keys, loaded.start, &mut weights);
            dispatch!(isa, weights_and_slopes(&activation, &mut weights, &mut slopes));
        }
        seen
    }
}
