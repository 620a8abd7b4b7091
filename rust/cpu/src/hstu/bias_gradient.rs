//! `drab`, apart from the scores that the main pass stores for a full-sized bias.
//!
//! For that one, a pass beforehand writes zeros. A bias shared by sequences or heads needs their sum in a fixed order.
//! The main pass gives it where one worker runs all heads of a short sequence in turn. Any other piece recomputes its own
//! scores afterwards, to the same bits. That costs two more products, and saves an f32 copy of the bias.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use mie_core::ops::hstu::{History, Hstu};
use mie_core::{Output, Result, try_collect};
use mie_tile::{Arena, Grid, pieces};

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
    /// For each sequence of a bias that only heads share: whether the main pass has written its part.
    finished: Vec<AtomicBool>,
}

/// One worker's part of a summed drab.
pub struct BiasSums<'a> {
    /// `[BAND, tile rows]`
    grid: Grid<'a>,
    /// In the main pass, the sequence and head that continue the sum.
    next: Option<[usize; 2]>,
}

impl BiasSums<'_> {
    /// Adds the slopes in hand, which are those of `keys`, counted from the sum's first.
    pub fn add(&mut self, slopes: &Slopes, tile: &QueryTile, keys: Range<usize>) {
        self.grid.from(keys.start, 0).add(slopes.scorer.isa, [keys.len(), tile.rows.len()], &slopes.slopes);
    }
}

impl<'a> BiasGradient<'a> {
    pub fn new(problem: &Hstu, histories: &'a [History], drab: Output<'a>, tile_rows: usize) -> Result<Self> {
        let heads = problem.queries.size(2);
        let own = if drab.size(0) == histories.len() && drab.size(1) < heads { histories.len() } else { 0 };
        let finished = try_collect((0..own).map(|_| Ok(AtomicBool::new(false))))?;
        Ok(Self { histories, heads, drab, tile_rows, finished })
    }

    pub fn is_summed(&self) -> bool {
        self.drab.shape()[..2] != [self.histories.len(), self.heads]
    }

    pub fn sums<'s>(&self, arena: &mut Arena<'s>) -> BiasSums<'s> {
        BiasSums { grid: Grid::new(arena, if self.is_summed() { BAND } else { 0 }, self.tile_rows), next: None }
    }

    /// Whether a tile of the main pass, against `keys`, is the next term of its sequence's sum. If so, its slopes must be
    /// added, and [`Self::leave`] called.
    pub fn enter(&self, sums: &mut BiasSums, tile: &QueryTile, keys: &Range<usize>) -> bool {
        let (spans, next) = (tile.history.spans, sums.next.take());
        let is_whole = tile.rows.len() == spans.query.len && keys.len() == spans.key.len && keys.len() <= BAND;
        if self.finished.is_empty() || !is_whole {
            return false;
        }
        if tile.head == 0 {
            sums.grid.rows(keys.clone()).fill(0.0);
        }
        tile.head == 0 || next == Some([tile.sequence, tile.head])
    }

    pub fn leave(&self, sums: &mut BiasSums, tile: &QueryTile, slopes: &mut Slopes) {
        sums.next = Some([tile.sequence, tile.head + 1]);
        if tile.head + 1 == self.heads {
            let out = self.drab.matrix(&[tile.sequence, 0]);
            out.fill(0.0);
            let corner = out.slice_rows(tile.rows.clone()).slice_columns(0..tile.history.spans.key.len);
            slopes.scorer.transposer.store(&mut sums.grid, corner);
            self.finished[tile.sequence].store(true, Ordering::Relaxed);
        }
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

    pub fn run(&self, item: usize, slopes: &mut Slopes, sums: &mut BiasSums) {
        let [batch, heads, tiles, bands] = self.counts();
        let (sequence, head) = (item / bands / tiles / heads, item / bands / tiles % heads);
        if self.finished.get(sequence).is_some_and(|flag| flag.load(Ordering::Relaxed)) {
            return;
        }
        let (first_row, first_key) = (item / bands % tiles * self.tile_rows, item % bands * self.band());
        let rows = first_row..self.drab.size(2).min(first_row + self.tile_rows);
        let keys = first_key..self.drab.size(3).min(first_key + self.band());
        let out = self.drab.matrix(&[sequence, head]).slice_rows(rows.clone()).slice_columns(keys.clone());
        if !self.is_summed() {
            return out.fill(0.0);
        }

        let sharers = |own: usize, size: usize, all: usize| if size == all { own..own + 1 } else { 0..all };
        sums.grid.rows(0..keys.len()).fill(0.0);
        for sequence in sharers(sequence, batch, self.histories.len()) {
            let history = &self.histories[sequence];
            let (rows, keys) =
                (rows.start..rows.end.min(history.spans.query.len), keys.start..keys.end.min(history.spans.key.len));
            for head in sharers(head, heads, self.heads).filter(|_| !rows.is_empty() && !keys.is_empty()) {
                let tile = &QueryTile { sequence, history, head, rows: rows.clone() };
                let Some(seen) = slopes.start(tile, &keys) else { continue };
                for chunk in pieces(seen.clone(), CHUNK) {
                    let loaded = slopes.scorer.load(tile, &chunk, seen.end);
                    for panel in tile.panels(slopes.scorer.isa) {
                        slopes.compute(tile, &panel, &loaded);
                    }
                    sums.add(slopes, tile, loaded.start - keys.start..loaded.end - keys.start);
                }
            }
        }
        slopes.scorer.transposer.store(&mut sums.grid, out);
    }
}
