//! Sums across lanes, which the tile's products leave to their callers.

use mie_simd::{Simd, Vector};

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
