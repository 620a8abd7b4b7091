//! The caller's rows into lanes, and back.

use std::convert::identity;

use mie_core::{Stacked, Write};
use mie_simd::{Isa, MAX_LANES, Simd, dispatch, inlined};

use super::squares;
use crate::grid::Format;
use crate::{Arena, Grid, pieces};

/// Columns converted at a time, so that the staged rows stay in L1.
const STAGE_COLUMNS: usize = 128;

pub struct Transposer<'a> {
    isa: Isa,
    /// `[lanes, STAGE_COLUMNS]`
    stage: Grid<'a>,
}

impl<'a> Transposer<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa) -> Self {
        Self { isa, stage: Grid::new(arena, MAX_LANES, STAGE_COLUMNS) }
    }

    /// `grid[c][r] = source[r][c]`. The lanes that complete the last vector are zeroed.
    pub fn load<'s>(&mut self, source: impl Into<Stacked<'s>>, grid: &mut Grid) {
        self.load_scaled(&source.into(), 1.0, grid);
    }

    /// Pairs take no factor.
    pub(crate) fn load_scaled(&mut self, source: &Stacked, factor: f32, grid: &mut Grid) {
        #[inline(always)]
        fn spread<S: Simd>(simd: S, stage: &mut Grid, columns: usize, factor: f32, grid: &mut Grid) {
            let (factor, is_f32) = (simd.splat(factor), grid.format == Format::F32);
            for first in (0..columns).step_by(S::LANES) {
                let mut below = grid.from(first, 0);
                let (from, mut to) =
                    (stage.column(simd, first, S::LANES), below.column(simd, 0, S::LANES.min(columns - first)));
                simd.transpose(
                    inlined!(|row| if is_f32 { from.get(row, 0.0) * factor } else { from.get(row, 0.0) }),
                    inlined!(|row, vector| to.set(row, vector)),
                );
            }
        }
        let (lanes, format) = (self.isa.lanes(), grid.format);
        assert!(format == Format::F32 || factor == 1.0);
        let done = if format == Format::F32 { squares::load(self.isa, source, factor, grid) } else { 0 };
        let mut stage = self.stage.from(0, 0).holding(format);
        for rows in pieces(done..source.rows(), lanes) {
            stage.rows(rows.len()..lanes).fill(0.0);
            for columns in pieces(0..source.columns(), STAGE_COLUMNS) {
                for (row, piece) in source.slice_rows(rows.clone()).slice_columns(columns.clone()).pieces() {
                    stage.from(row, 0).load(self.isa, piece);
                }
                let mut part = grid.from(format.slots(columns.start), rows.start);
                dispatch!(self.isa, spread(&mut stage, format.slots(columns.len()), factor, &mut part));
            }
        }
    }

    /// `out[r][c] = grid[c][r]`, rounded.
    pub fn store<'o>(&mut self, grid: &mut Grid, out: impl Into<Stacked<'o, Write>>) {
        self.store_divided(grid, None, &out.into());
    }

    /// The same, over any divisor for each lane.
    pub fn store_divided(&mut self, grid: &mut Grid, divisors: Option<&[f32]>, out: &Stacked<Write>) {
        #[inline(always)]
        fn gather<S: Simd>(simd: S, grid: &mut Grid, columns: usize, divisors: Option<&[f32]>, stage: &mut Grid) {
            for first in (0..columns).step_by(S::LANES) {
                let mut below = grid.from(first, 0);
                let (from, mut to) =
                    (below.column(simd, 0, S::LANES.min(columns - first)), stage.column(simd, first, S::LANES));
                let row = identity(inlined!(|row| match divisors {
                    Some(divisors) => from.get(row, 0.0) / simd.load(divisors),
                    None => from.get(row, 0.0),
                }));
                simd.transpose(row, inlined!(|row, vector| to.set(row, vector)));
            }
        }
        let done = squares::store(self.isa, grid, divisors, out);
        for rows in pieces(done..out.rows(), self.isa.lanes()) {
            let divisors = divisors.map(|divisors| &divisors[rows.start..]);
            for columns in pieces(0..out.columns(), STAGE_COLUMNS) {
                let grid = &mut grid.from(columns.start, rows.start);
                dispatch!(self.isa, gather(grid, columns.len(), divisors, &mut self.stage));
                for (row, piece) in out.slice_rows(rows.clone()).slice_columns(columns).pieces() {
                    self.stage.from(row, 0).store(self.isa, piece);
                }
            }
        }
    }
}
