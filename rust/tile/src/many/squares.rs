//! Whole squares of dense floats, transposed straight between the caller's rows and a panel.

use std::convert::identity;
use std::slice;

use mie_core::{DType, Matrix, Stacked, Write};
use mie_simd::{Isa, Simd, Vector, dispatch, inlined};

use crate::Grid;
use crate::grid::holds;

/// The leading rows that are whole squares, if there are any.
#[inline]
fn whole_rows<'a, Access: Copy>(isa: Isa, rows: &Stacked<'a, Access>) -> Option<Matrix<'a, Access>> {
    let (_, first) = rows.pieces().next()?;
    let suits = DType::FLOATS.contains(&first.dtype()) && first.has_dense_rows() && first.columns() >= isa.lanes();
    (suits && first.rows() >= isa.lanes()).then(|| first.slice_rows(0..first.rows() & !(isa.lanes() - 1)))
}

/// Calls `work(square, panel, first_row)` for squares that cover `rows`. The last of a row may overlap the one
/// before. `square` and `panel` lead to `LANES` vectors, one row of `rows` and of the grid apart.
#[inline(always)]
fn each<S: Simd, T, Access: Copy>(rows: &Matrix<Access>, grid: &mut Grid, work: impl Fn(*mut T, *mut f32, usize)) {
    let (count, columns) = (rows.rows(), rows.columns());
    assert!(size_of::<T>() == rows.dtype().size() && rows.has_dense_rows() && count.is_multiple_of(S::LANES));
    assert!(columns >= S::LANES && holds(grid.data.len(), columns, grid.pitch, count));
    let (panel, pitch) = (grid.data.as_mut_ptr(), grid.pitch);
    for first in (0..count / S::LANES).map(|square| square * S::LANES) {
        let start = rows.row_extent(first).0.cast_mut().cast::<T>();
        for column in (0..columns.div_ceil(S::LANES)).map(|square| (square * S::LANES).min(columns - S::LANES)) {
            work(start.wrapping_add(column), panel.wrapping_add(column * pitch + first), first);
        }
    }
}

/// `grid[c][r] = source[r][c] * factor`, for as many leading rows as it gives.
#[inline]
pub(super) fn load(isa: Isa, source: &Stacked, factor: f32, grid: &mut Grid) -> usize {
    #[inline(always)]
    fn load_as<S: Simd, T>(simd: S, source: &Matrix, factor: f32, grid: &mut Grid, widen: impl Fn(&[T]) -> S::V) {
        let (step, pitch, factor) = (source.row_step(), grid.pitch, simd.splat(factor));
        let square = identity(inlined!(|from: *mut T, to: *mut f32, _| {
            let row = identity(inlined!(|row: usize| {
                // SAFETY: `each` gives a square of the source.
                widen(unsafe { slice::from_raw_parts(from.byte_offset(row as isize * step), S::LANES) }) * factor
            }));
            let put = identity(inlined!(|row: usize, vector: S::V| {
                // SAFETY: `each` gives a square of the grid.
                vector.store(unsafe { slice::from_raw_parts_mut(to.add(row * pitch), S::LANES) });
            }));
            simd.transpose(row, put);
        }));
        each::<S, T, _>(source, grid, square);
    }
    #[inline(always)]
    fn load<S: Simd>(simd: S, source: &Matrix, factor: f32, grid: &mut Grid) {
        match source.dtype() {
            DType::Bf16 => load_as(simd, source, factor, grid, inlined!(|from| simd.load_bf16(from))),
            DType::F16 => load_as(simd, source, factor, grid, inlined!(|from| simd.load_f16(from))),
            _ => load_as(simd, source, factor, grid, inlined!(|from| simd.load(from))),
        }
    }
    let Some(source) = &whole_rows(isa, source) else { return 0 };
    dispatch!(isa, load(source, factor, grid));
    source.rows()
}

/// `out[r][c] = grid[c][r]`, over any divisor for each `r`, and rounded, for as many leading rows as it gives.
#[inline]
pub(super) fn store(isa: Isa, grid: &mut Grid, divisors: Option<&[f32]>, out: &Stacked<Write>) -> usize {
    #[inline(always)]
    fn store_as<S: Simd, T>(
        simd: S,
        grid: &mut Grid,
        divisors: Option<&[f32]>,
        out: &Matrix<Write>,
        narrow: impl Fn(S::V, &mut [T]),
    ) {
        let (step, pitch) = (out.row_step(), grid.pitch);
        let square = identity(inlined!(|to: *mut T, from: *mut f32, first: usize| {
            // SAFETY: `each` gives a square of the grid.
            let row = identity(inlined!(
                |row: usize| simd.load(unsafe { slice::from_raw_parts(from.add(row * pitch), S::LANES) })
            ));
            let put = identity(inlined!(|row: usize, vector| {
                // SAFETY: and one of `out`, which is for writing. No other code runs while the slice lives.
                narrow(vector, unsafe { slice::from_raw_parts_mut(to.byte_offset(row as isize * step), S::LANES) });
            }));
            match divisors {
                Some(divisors) => {
                    let divisor = simd.load(&divisors[first..]);
                    simd.transpose(inlined!(|at| row(at) / divisor), put);
                }
                None => simd.transpose(row, put),
            }
        }));
        each::<S, T, _>(out, grid, square);
    }
    #[inline(always)]
    fn store<S: Simd>(simd: S, grid: &mut Grid, divisors: Option<&[f32]>, out: &Matrix<Write>) {
        match out.dtype() {
            DType::Bf16 => store_as(simd, grid, divisors, out, inlined!(|vector: S::V, to| vector.store_bf16(to))),
            DType::F16 => store_as(simd, grid, divisors, out, inlined!(|vector: S::V, to| vector.store_f16(to))),
            _ => store_as(simd, grid, divisors, out, inlined!(|vector: S::V, to| vector.store(to))),
        }
    }
    let Some(out) = &whole_rows(isa, out) else { return 0 };
    dispatch!(isa, store(grid, divisors, out));
    out.rows()
}
