//! The backward pass where a tile is some tokens of one head, on [`crate::shared::waves`].

use std::ops::Range;

use mie_core::{Output, Result, Sequence};
use mie_tile::{Combine, Product, Scratch, Weights, multiply_masked, pieces};

use super::slopes::{Rows, Slopes};
use crate::attention::engine::description::Geometry;
use crate::attention::engine::masks::Masks;
use crate::machine::Machine;
use crate::shared::keys::KeyRun;
use crate::shared::waves::{Shape, Sums, Tile, Waves};

const TILE_ROWS: usize = 128;
const CHUNK: usize = 128;
/// A tile may meet few blocks in a band of keys, and packs its rows again for each band. So units stay whole for long.
const WHOLE_UNIT_BYTES: usize = 64 << 20;

/// What an operator tells this pass.
pub trait Tiled: Sync {
    /// A sequence's scores, for an average head.
    fn scores(&self, sequence: usize) -> f64;
    fn rows(&self, tile: &Tile) -> Rows<'_>;
    /// In the order of their positions.
    fn runs(&self, tile: &Tile) -> impl Iterator<Item = KeyRun<'_>>;
    fn masks(&self, _tile: &Tile) -> Masks<'_> {
        Masks::default()
    }
}

pub struct Tiles<'a, T> {
    pub tiled: &'a T,
    pub geometry: Geometry,
    pub sequences: &'a [Sequence],
    /// dq, dk and dv, each `[items, tokens, heads, size]`.
    pub gradients: [Output<'a>; 3],
    /// No tile crosses a multiple of this many tokens.
    pub block_rows: usize,
}

impl<T: Tiled> Tiles<'_, T> {
    pub fn run(&self, Machine { isa, threads, .. }: Machine) -> Result<()> {
        let Self { tiled, ref geometry, sequences, gradients, block_rows } = *self;
        let tile_rows = TILE_ROWS.min(block_rows);
        let shape =
            Shape { isa, sequences, gradients, tile_rows, block_rows, chunk: CHUNK, whole_bytes: WHOLE_UNIT_BYTES };
        let waves = Waves::new(shape, |sequence| tiled.scores(sequence), threads)?;
        let mut scratch = Scratch::take(threads);
        let (mut workers, slots) = scratch
            .carve(|arena| waves.reserve(arena, |arena| Slopes::new(arena, isa, geometry, [CHUNK, tile_rows])))?;
        waves.run(threads, (&mut workers, &slots), |kernel, tile, keys, sums| self.add(kernel, &tile, keys, sums));
        Ok(())
    }

    fn add(&self, kernel: &mut Slopes, tile: &Tile, keys: &Range<usize>, mut sums: Sums) {
        let (isa, masks, lanes) = (kernel.scorer.isa, self.tiled.masks(tile), &(0..tile.rows.len()));
        // Chunks end at multiples of their size, wherever the range of keys does.
        let chunks = self.tiled.runs(tile).take_while(|run| run.position < keys.end).flat_map(|run| {
            let (start, end) = (run.position.max(keys.start), run.positions().end.min(keys.end));
            let parts = pieces(if start < end { start - start % CHUNK..end } else { 0..0 }, CHUNK);
            parts.map(move |part| run.slice(part.start.max(start) - run.position..part.end - run.position))
        });
        let seen = chunks.filter_map(|run| {
            let (count, masks) = masks.seen(isa, lanes, std::slice::from_ref(&run));
            (count > 0).then(|| (run.slice(0..count), masks))
        });
        let mut seen = seen.peekable();
        if seen.peek().is_none() {
            return;
        }
        let (rows, sizes) = (self.tiled.rows(tile), [self.geometry.key_size, self.geometry.value_size]);
        kernel.start(&rows);
        kernel.subtract_from_deltas(rows.d_lse);
        kernel.load_queries(rows.queries);
        // A row's NaN must not reach the keys that are hidden from it.
        let skip_zero = [(&kernel.queries, sizes[0]), (&kernel.d_out, sizes[1])].map(|(grid, size)| {
            (masks.is_any() && grid.has_non_finite(isa, [lanes.end, size])).then_some(Weights::Left)
        });
        while let Some((run, masks)) = seen.next() {
            let masks = masks.may_hide(lanes, &run).then_some(&masks);
            kernel.differentiate(&run, seen.peek().map(|(next, _)| next), masks, &mut sums.dq);
            let Slopes { scorer, queries, d_out, weights, slopes, .. } = kernel;
            for (at, (left, right)) in [(&*slopes, &*queries), (weights, d_out)].into_iter().enumerate() {
                let operands = Product::new(left, right, [run.len(), lanes.end, sizes[at]]);
                let sums = &mut sums.keys[at].from(run.position - keys.start, 0);
                multiply_masked(isa, operands, skip_zero[at], Combine::Add, sums, &mut scorer.lookahead);
            }
        }
    }
}
