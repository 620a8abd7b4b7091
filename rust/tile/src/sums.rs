//! Sums that the products leave to their callers: across lanes, and of whole rows.

use mie_simd::{Isa, Simd, Vector, dispatch};

use crate::Grid;

/// Adds to each of `sums` the first `columns` elements of its row, whose vectors are `term(row, first column)`.
#[inline(always)]
pub fn add_row_sums<S: Simd>(simd: S, columns: usize, sums: &mut [f32], term: impl Fn(usize, usize) -> S::V) {
    let (whole, in_last) = (columns - columns % S::LANES, !(u16::MAX << (columns % S::LANES)));
    for (row, total) in sums.iter_mut().enumerate() {
        let mut sum = if whole < columns { term(row, whole).keep_lanes(in_last) } else { simd.splat(0.0) };
        for column in (0..whole).step_by(S::LANES) {
            sum = sum + term(row, column);
        }
        *total += sum.sum();
    }
}

impl Grid<'_> {
    /// Adds the top left corner of `source`.
    pub fn add(&mut self, isa: Isa, [rows, columns]: [usize; 2], source: &Grid) {
        self.scatter_add(isa, 0..rows, columns, source);
    }

    /// Adds the rows of `source`, in order, to the listed rows.
    pub fn scatter_add(&mut self, isa: Isa, rows: impl Iterator<Item = usize>, columns: usize, source: &Grid) {
        #[inline(always)]
        fn add<S: Simd>(simd: S, grid: &mut Grid, rows: impl Iterator<Item = usize>, columns: usize, source: &Grid) {
            let whole = columns - columns % S::LANES;
            for (at, row) in rows.enumerate() {
                let (sums, last_sums) = grid.at_mut(row, 0)[..columns].split_at_mut(whole);
                let (terms, last_terms) = source.at(at, 0)[..columns].split_at(whole);
                for (sum, term) in sums.chunks_exact_mut(S::LANES).zip(terms.chunks_exact(S::LANES)) {
                    (simd.load(sum) + simd.load(term)).store(sum);
                }
                last_sums.iter_mut().zip(last_terms).for_each(|(sum, term)| *sum += term);
            }
        }
        dispatch!(isa, add(self, rows, columns, source));
    }
}
