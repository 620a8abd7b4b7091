//! The pass over `drab` that precedes the other gradients.
//!
//! For a full-sized bias it only writes zeros, which the main pass then overwrites where scores are visible. A bias
//! shared by sequences or heads needs their sum in a fixed order, so each piece of it recomputes its own scores. That
//! costs two more products, and saves an f32 copy of the bias.

use mie_core::Output;
use mie_core::ops::hstu::{History, Hstu};
use mie_tile::{Grid, pieces};

use super::scores::QueryTile;
use super::slopes::Slopes;
use super::visibility::CHUNK;

/// Keys in a summed piece.
const BAND: usize = 4 * CHUNK;

pub struct BiasGradient<'a> {
    histories: &'a [History],
    heads: usize,
    drab: Output<'a>,
    tile_rows: usize,
}

impl<'a> BiasGradient<'a> {
    pub fn new(problem: &Hstu, histories: &'a [History], drab: Output<'a>, tile_rows: usize) -> Self {
        Self { histories, heads: problem.queries.size(2), drab, tile_rows }
    }

    pub fn is_summed(&self) -> bool {
        self.drab.shape()[..2] != [self.histories.len(), self.heads]
    }

    pub fn scratch_rows(&self) -> usize {
        if self.is_summed() { BAND } else { 0 }
    }

    fn band(&self) -> usize {
        if self.is_summed() { BAND } else { self.drab.size(3).max(1) }
    }

    /// Pieces along each axis.
    fn counts(&self) -> [usize; 4] {
        let drab = &self.drab;
        [drab.size(0), drab.size(1), drab.size(2).div_ceil(self.tile_rows), drab.size(3).div_ceil(self.band())]
    }

    pub fn items(&self) -> usize {
        self.counts().iter().product()
    }

    pub fn run(&self, item: usize, slopes: &mut Slopes, sums: &mut Grid) {
        let [batch, heads, tiles, bands] = self.counts();
        let (sequence, head) = (item / bands / tiles / heads, item / bands / tiles % heads);
        let (first_row, first_key) = (item / bands % tiles * self.tile_rows, item % bands * self.band());
        let rows = first_row..self.drab.size(2).min(first_row + self.tile_rows);
        let keys = first_key..self.drab.size(3).min(first_key + self.band());
        let out = self.drab.matrix(&[sequence, head]).slice_rows(rows.clone()).slice_columns(keys.clone());
        if !self.is_summed() {
            return out.fill(0.0);
        }

        let sharers = |own: usize, size: usize, all: usize| if size == all { own..own + 1 } else { 0..all };
        sums.fill(0.0);
        for sequence in sharers(sequence, batch, self.histories.len()) {
            let history = &self.histories[sequence];
            let (rows, keys) =
                (rows.start..rows.end.min(history.spans.query.len), keys.start..keys.end.min(history.spans.key.len));
            for head in sharers(head, heads, self.heads).filter(|_| !rows.is_empty() && !keys.is_empty()) {
                let tile = &QueryTile { sequence, history, head, rows: rows.clone() };
                let Some(seen) = slopes.start(tile, &keys) else { continue };
                for chunk in pieces(seen.clone(), CHUNK) {
                    let (isa, loaded) = (slopes.scorer.isa, slopes.scorer.load(tile, &chunk, seen.end));
                    for panel in tile.panels(isa) {
                        slopes.compute(tile, &panel, &loaded);
                    }
                    sums.from(loaded.start - keys.start, 0).add(isa, [loaded.len(), rows.len()], &slopes.slopes);
                }
            }
        }
        slopes.scorer.transposer.store(sums, out);
    }
}
