//! Walks down one vector's worth of a grid's columns, with the bounds checked once.

use std::marker::PhantomData;
use std::slice;

use mie_simd::{Bundle, Simd, Vector};

use crate::Grid;
use crate::grid::holds;

/// Rows that a pass with a long dependency chain takes at a time.
pub const BUNDLE: usize = 4;

/// The vector at one column in each of some rows.
pub struct Column<'a, S> {
    simd: S,
    first: *mut f32,
    pitch: usize,
    rows: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

impl Grid<'_> {
    #[inline(always)]
    fn check_column<S: Simd>(&self, column: usize, rows: usize) {
        assert!(self.pitch >= S::LANES && holds(self.data.len(), rows, self.pitch, column.saturating_add(S::LANES)));
    }

    /// The vector at `column` in each of the first `rows` rows.
    #[inline(always)]
    pub fn vectors<S: Simd>(&self, column: usize, rows: usize) -> impl Iterator<Item = &[f32]> {
        self.check_column::<S>(column, rows);
        let (first, pitch) = (self.data.as_ptr().wrapping_add(column), self.pitch);
        // SAFETY: checked just above.
        (0..rows).map(move |row| unsafe { slice::from_raw_parts(first.add(row * pitch), S::LANES) })
    }

    #[inline(always)]
    pub fn vectors_mut<S: Simd>(&mut self, column: usize, rows: usize) -> impl Iterator<Item = &mut [f32]> {
        self.check_column::<S>(column, rows);
        let (first, pitch) = (self.data.as_mut_ptr().wrapping_add(column), self.pitch);
        // SAFETY: checked just above. Rows are at least a vector apart, so the slices are disjoint.
        (0..rows).map(move |row| unsafe { slice::from_raw_parts_mut(first.add(row * pitch), S::LANES) })
    }

    /// The same vectors, for reading and writing in any order.
    #[inline(always)]
    pub fn column<S: Simd>(&mut self, simd: S, column: usize, rows: usize) -> Column<'_, S> {
        self.check_column::<S>(column, rows);
        Column {
            simd,
            first: self.data.as_mut_ptr().wrapping_add(column),
            pitch: self.pitch,
            rows,
            borrow: PhantomData,
        }
    }
}

impl<S: Simd> Column<'_, S> {
    /// # Safety
    /// `row` is below `self.rows`.
    #[inline(always)]
    unsafe fn read(&self, row: usize) -> S::V {
        // SAFETY: `Grid::column` checked these rows.
        self.simd.load(unsafe { slice::from_raw_parts(self.first.add(row * self.pitch), S::LANES) })
    }

    /// # Safety
    /// `row` is below `self.rows`.
    #[inline(always)]
    unsafe fn write(&mut self, row: usize, vector: S::V) {
        // SAFETY: `Grid::column` checked these rows, and lent them to us alone.
        vector.store(unsafe { slice::from_raw_parts_mut(self.first.add(row * self.pitch), S::LANES) });
    }

    /// Rows past the end read as `missing`.
    #[inline(always)]
    pub fn get(&self, row: usize, missing: f32) -> S::V {
        // SAFETY: the condition.
        if row < self.rows { unsafe { self.read(row) } } else { self.simd.splat(missing) }
    }

    /// Rows past the end are dropped.
    #[inline(always)]
    pub fn set(&mut self, row: usize, vector: S::V) {
        if row < self.rows {
            // SAFETY: the condition.
            unsafe { self.write(row, vector) };
        }
    }

    /// One test for a whole bundle. Given a branch per row, the optimiser moves each row's arithmetic up to its own
    /// store, and the bundle is no longer worked on in step.
    #[inline(always)]
    fn has_bundle(&self, row: usize) -> bool {
        row < self.rows.saturating_sub(BUNDLE - 1)
    }

    /// [`Self::get`] for a bundle of rows from `row` on.
    #[inline(always)]
    pub fn load(&self, row: usize, missing: f32) -> Bundle<S::V, BUNDLE> {
        let mut vectors = [self.simd.splat(missing); BUNDLE];
        if self.has_bundle(row) {
            for (at, vector) in vectors.iter_mut().enumerate() {
                // SAFETY: the bundle's last row exists.
                *vector = unsafe { self.read(row + at) };
            }
        } else {
            for (at, vector) in vectors.iter_mut().enumerate() {
                *vector = self.get(row + at, missing);
            }
        }
        Bundle(vectors)
    }

    #[inline(always)]
    pub fn store(&mut self, row: usize, vectors: Bundle<S::V, BUNDLE>) {
        if self.has_bundle(row) {
            for (at, vector) in vectors.0.into_iter().enumerate() {
                // SAFETY: the bundle's last row exists.
                unsafe { self.write(row + at, vector) };
            }
        } else {
            for (at, vector) in vectors.0.into_iter().enumerate() {
                self.set(row + at, vector);
            }
        }
    }
}
