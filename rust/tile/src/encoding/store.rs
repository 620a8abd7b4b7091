//! Rounding f32 into the caller's floats.

use std::convert::identity;
use std::slice;

use bytemuck::Zeroable;
use mie_core::{DType, Matrix, Row, RowMut, Write};
use mie_simd::{CACHE_LINE_BYTES, Isa, Simd, Vector, dispatch, inlined, prefetch};

use super::element::{Element, Float, MAX_STEP};
use super::floats::{Bf16, F16, F32};
use super::load::{rows_ahead, widen_row};
use super::steps::by_steps;
use crate::{Grid, prefetch_row};

/// Rounds the start of `values` into one row of `out`.
#[inline(always)]
pub fn narrow_row<S: Simd>(simd: S, values: &[f32], out: &mut Matrix<Write>, row: usize) {
    // SAFETY: no other code runs while the slice lives.
    match unsafe { out.row_mut(row) } {
        RowMut::Bf16(bits) if bits.len() >= 2 * S::LANES => by_steps!(2, [values], bits, |[from], to| {
            simd.load(from).store_two_bf16(simd.load(&from[S::LANES..]), to);
        }),
        RowMut::Bf16(bits) => by_steps!(1, [values], bits, |[from], to| simd.load(from).store_bf16(to)),
        RowMut::F16(bits) => by_steps!(1, [values], bits, |[from], to| simd.load(from).store_f16(to)),
        RowMut::F32(out) => by_steps!(1, [values], out, |[from], to| simd.load(from).store(to)),
    }
}

/// Rounds a step, which arithmetic gave, to what `E` can hold.
#[inline(always)]
pub fn round_step<S: Simd, E: Float>(simd: S, vectors: [S::V; 2], step: &mut [f32]) {
    // A store and a load of one `Float` undo each other's order.
    let mut bits = [E::Bits::zeroed(); MAX_STEP];
    E::store::<S>(vectors, &mut bits);
    F32::store::<S>(E::load(simd, &bits), step);
}

/// [`round_step`] for any number of values.
#[inline(always)]
pub fn round_row<S: Simd>(simd: S, dtype: DType, values: &mut [f32]) {
    #[inline(always)]
    fn round<S: Simd, E: Float>(simd: S, values: &mut [f32]) {
        let round = identity(inlined!(|step: &mut [f32]| round_step::<S, E>(simd, F32::load(simd, step), step)));
        let mut steps = values.chunks_exact_mut(2 * S::LANES);
        for step in &mut steps {
            round(step);
        }
        let last = steps.into_remainder();
        if !last.is_empty() {
            let mut padded = [0.0; MAX_STEP];
            padded[..last.len()].copy_from_slice(last);
            round(&mut padded);
            last.copy_from_slice(&padded[..last.len()]);
        }
    }
    match dtype {
        DType::Bf16 => round::<S, Bf16>(simd, values),
        DType::F16 => round::<S, F16>(simd, values),
        _ => {}
    }
}

/// Rounds `normalise(value) * gain + offset` into the dense rows of `out`, with all checks made once. `row` gives a row's
/// values and its `normalise`. All operands are padded to whole steps, in the order of `E`. Meanwhile it fetches what lies
/// `ahead` bytes after the values and the results, and calls `beside` with the first column of each whole pair of steps.
#[inline(always)]
pub fn store_affine<'v, S: Simd, E: Float, Normalise: Fn(S::V) -> S::V>(
    simd: S,
    out: Matrix<Write>,
    [gain, offset]: [&[f32]; 2],
    ahead: [usize; 2],
    row: impl Fn(usize) -> (&'v [E::Bits], Normalise),
    mut beside: impl FnMut(usize),
) {
    let (columns, step) = (out.columns(), 2 * S::LANES);
    assert!(out.has_dense_rows() && out.dtype() == E::DTYPE);
    let padded = columns.next_multiple_of(step);
    let (gain, offset) = (&gain[..padded], &offset[..padded]);
    for at in 0..out.rows() {
        let ((values, normalise), first) = (row(at), out.row_extent(at).0.cast_mut().cast::<E::Bits>());
        let values = &values[..padded];
        let compute = identity(inlined!(|column: usize| {
            // SAFETY: callers pass the start of a step below `columns`, so the step ends by `padded`.
            let (values, gain, offset) = unsafe {
                let own = column..column + step;
                (values.get_unchecked(own.clone()), gain.get_unchecked(own.clone()), offset.get_unchecked(own))
            };
            let ([a, b], gain, offset) = (E::load(simd, values), F32::load(simd, gain), F32::load(simd, offset));
            [normalise(a).mul_add(gain[0], offset[0]), normalise(b).mul_add(gain[1], offset[1])]
        }));
        let store = identity(inlined!(|column: usize, vectors| {
            // SAFETY: callers pass a step inside the row, which is for writing. No other code runs while the slice lives.
            E::store::<S>(vectors, unsafe { slice::from_raw_parts_mut(first.add(column), step) });
        }));
        let mut column = 0;
        while column + 2 * step <= columns {
            for line in (0..2 * step * size_of::<E::Bits>()).step_by(CACHE_LINE_BYTES) {
                let later = column * size_of::<E::Bits>() + line;
                prefetch(values.as_ptr().addr() + ahead[0] + later);
                prefetch(first.addr() + ahead[1] + later);
            }
            beside(column);
            let (one, other) = (compute(column), compute(column + step));
            store(column, one);
            store(column + step, other);
            column += 2 * step;
        }
        while column < columns {
            let vectors = compute(column);
            if column + step <= columns {
                store(column, vectors);
            } else {
                let mut last = [E::Bits::zeroed(); MAX_STEP];
                E::store::<S>(vectors, &mut last);
                // SAFETY: these are the row's last elements.
                unsafe { first.add(column).copy_from_nonoverlapping(last.as_ptr(), columns - column) };
            }
            column += step;
        }
    }
}

impl Grid<'_> {
    /// Rounds the top left corner into `out`.
    pub fn store(&self, isa: Isa, out: Matrix<Write>) {
        #[inline(always)]
        fn store<S: Simd>(simd: S, grid: &Grid, mut out: Matrix<Write>) {
            for row in 0..out.rows() {
                narrow_row(simd, grid.at(row, 0), &mut out, row);
            }
        }
        if out.has_dense_rows() {
            return dispatch!(isa, store(self, out));
        }
        for row in 0..out.rows() {
            out.set_floats(row, self.at(row, 0));
        }
    }

    /// Rounds `source` into `out`. Dense 16-bit rows go straight to f16, and all else passes through the first row.
    #[inline]
    pub fn convert(&mut self, isa: Isa, source: &Matrix, out: Matrix<Write>) {
        #[inline(always)]
        fn convert<S: Simd>(simd: S, source: Matrix, stage: &mut [f32], mut out: Matrix<Write>) {
            let ahead = rows_ahead(source);
            for row in 0..source.rows() {
                prefetch_row(&ahead, row);
                // SAFETY: the arms that use the slice write nothing else, and the last one does not use it.
                match (source.row(row), unsafe { out.row_mut(row) }) {
                    (Row::Bf16(from), RowMut::F16(to)) => {
                        by_steps!(1, [from], to, |[from], to| simd.load_bf16(from).store_f16(to))
                    }
                    (Row::F16(from), RowMut::F16(to)) => {
                        by_steps!(1, [from], to, |[from], to| simd.load_f16(from).store_f16(to))
                    }
                    _ => {
                        widen_row(simd, &source, row, stage);
                        narrow_row(simd, stage, &mut out, row);
                    }
                }
            }
        }
        dispatch!(isa, convert(*source, self.at_mut(0, 0), out));
    }
}
