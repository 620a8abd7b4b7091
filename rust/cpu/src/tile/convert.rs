//! Rows between the caller's dtypes and f32.

use mie_core::{Matrix, Row, RowMut, Write};
use mie_simd::{Isa, MAX_LANES, Simd, Vector, dispatch, prefetch};

use super::Grid;

/// Calls `convert` on whole vectors that cover slices as long as `to`. The last vector may overlap the one before.
#[inline(always)]
fn by_vectors<S: Simd, A: Copy + Default, B: Copy + Default, const N: usize>(
    from: [&[A]; N],
    to: &mut [B],
    convert: impl Fn([&[A]; N], &mut [B]),
) {
    const UNROLL: usize = 4;
    let count = to.len();
    assert!(from.iter().all(|from| from.len() >= count));
    if count < S::LANES {
        let (mut padded, mut converted) = ([[A::default(); MAX_LANES]; N], [B::default(); MAX_LANES]);
        padded.iter_mut().zip(from).for_each(|(padded, from)| padded[..count].copy_from_slice(&from[..count]));
        convert(padded.each_ref().map(|padded| &padded[..]), &mut converted);
        return to.copy_from_slice(&converted[..count]);
    }
    let (mut done, unrolled) = (0, count - count % (UNROLL * S::LANES));
    while done < unrolled {
        for at in 0..UNROLL {
            // SAFETY: these vectors end at or before `unrolled`.
            unsafe { convert_at::<S, _, _, N>(from, to, done + at * S::LANES, &convert) };
        }
        done += UNROLL * S::LANES;
    }
    while done < count {
        // SAFETY: this vector ends at or before `count`.
        unsafe { convert_at::<S, _, _, N>(from, to, done.min(count - S::LANES), &convert) };
        done += S::LANES;
    }
}

/// # Safety
/// Every slice has a whole vector from `at`.
#[inline(always)]
unsafe fn convert_at<S: Simd, A, B, const N: usize>(
    mut from: [&[A]; N],
    to: &mut [B],
    at: usize,
    convert: &impl Fn([&[A]; N], &mut [B]),
) {
    // SAFETY: the caller's promise.
    unsafe {
        for from in &mut from {
            *from = from.get_unchecked(at..at + S::LANES);
        }
        convert(from, to.get_unchecked_mut(at..at + S::LANES));
    }
}

/// `float8_e4m3fn` as the f16 with the same fields, which is 256 times too small.
#[inline(always)]
fn f8_fields_as_f16(bits: u8) -> u16 {
    let nan = if bits & 0x7f == 0x7f { 0x7e00 } else { 0 };
    u16::from(bits & 0x80) << 8 | u16::from(bits & 0x7f) << 7 | nan
}

/// Writes one row of `source` to the start of `out`. Flags become 0 or 1.
#[inline(always)]
pub fn widen_row<S: Simd>(simd: S, source: &Matrix, row: usize, out: &mut [f32]) {
    let out = &mut out[..source.columns()];
    match source.row(row) {
        Row::Bf16(bits) => by_vectors::<S, _, _, 1>(
            [bits],
            out,
            #[inline(always)]
            |[from], to| simd.load_bf16(from).store(to),
        ),
        Row::F16(bits) => by_vectors::<S, _, _, 1>(
            [bits],
            out,
            #[inline(always)]
            |[from], to| simd.load_f16(from).store(to),
        ),
        Row::F32(values) => out.copy_from_slice(values),
        Row::F8(bits) => by_vectors::<S, _, _, 1>(
            [bits],
            out,
            #[inline(always)]
            |[from], to| {
                let mut halves = [0; MAX_LANES];
                for (half, &bits) in halves.iter_mut().zip(&from[..S::LANES]) {
                    *half = f8_fields_as_f16(bits);
                }
                (simd.load_f16(&halves) * simd.splat(256.0)).store(to);
            },
        ),
        Row::Flags(flags) => out.iter_mut().zip(flags).for_each(|(out, &flag)| *out = f32::from(flag != 0)),
        Row::Other => widen_elements(source, row, out),
    }
}

fn widen_elements(source: &Matrix, row: usize, out: &mut [f32]) {
    for (column, out) in out.iter_mut().enumerate() {
        *out = source.float(row, column);
    }
}

/// Rounds `compute` of the inputs' vectors into one row of `out`.
#[inline(always)]
pub fn narrow_with<S: Simd, const N: usize>(
    simd: S,
    inputs: [&[f32]; N],
    out: &mut Matrix<Write>,
    row: usize,
    compute: impl Fn([S::V; N]) -> S::V,
) {
    #[inline(always)]
    fn load<S: Simd, const N: usize>(simd: S, from: [&[f32]; N]) -> [S::V; N] {
        let mut vectors = [simd.splat(0.0); N];
        for (vector, from) in vectors.iter_mut().zip(from) {
            *vector = simd.load(from);
        }
        vectors
    }
    match out.row_mut(row) {
        RowMut::Bf16(bits) => by_vectors::<S, _, _, N>(
            inputs,
            bits,
            #[inline(always)]
            |from, to| compute(load(simd, from)).store_bf16(to),
        ),
        RowMut::F16(bits) => by_vectors::<S, _, _, N>(
            inputs,
            bits,
            #[inline(always)]
            |from, to| compute(load(simd, from)).store_f16(to),
        ),
        RowMut::F32(values) => by_vectors::<S, _, _, N>(
            inputs,
            values,
            #[inline(always)]
            |from, to| compute(load(simd, from)).store(to),
        ),
        RowMut::I32(_) | RowMut::I8(_) => unreachable!("integers are not rounded from f32"),
    }
}

impl Grid<'_> {
    /// Widens `source` into the top left corner, and zeroes the rest of each row's last vector.
    pub fn load(&mut self, isa: Isa, source: &Matrix) {
        #[inline(always)]
        fn load<S: Simd>(simd: S, source: Matrix, grid: &mut Grid) {
            // Short rows far apart, as one head of many is, defeat the hardware's prefetcher.
            const ROWS_AHEAD: usize = 8;
            let columns = source.columns();
            let scattered = source.rows() > ROWS_AHEAD && columns <= 256 && !source.is_contiguous();
            for row in 0..source.rows() {
                if scattered && row + ROWS_AHEAD < source.rows() {
                    let (start, bytes) = source.row_extent(row + ROWS_AHEAD);
                    (0..bytes).step_by(64).for_each(|offset| prefetch(start.addr() + offset));
                }
                let out = grid.at_mut(row, 0);
                widen_row(simd, &source, row, out);
                // Stale bits there could be subnormal, which some cores multiply very slowly.
                let end = out.as_ptr().addr() / size_of::<f32>() + columns;
                out[columns..].iter_mut().take(end.wrapping_neg() % S::LANES).for_each(|padding| *padding = 0.0);
            }
        }
        dispatch!(isa, load(*source, self));
    }

    /// Rounds the top left corner into `out`.
    pub fn store(&self, isa: Isa, out: Matrix<Write>) {
        #[inline(always)]
        fn store<S: Simd>(simd: S, grid: &Grid, mut out: Matrix<Write>) {
            for row in 0..out.rows() {
                narrow_with(
                    simd,
                    [grid.at(row, 0)],
                    &mut out,
                    row,
                    #[inline(always)]
                    |[value]| value,
                );
            }
        }
        dispatch!(isa, store(self, out));
    }

    /// Multiplies the top left corner.
    pub fn scale(&mut self, isa: Isa, [rows, columns]: [usize; 2], factor: f32) {
        #[inline(always)]
        fn scale<S: Simd>(_: S, grid: &mut Grid, rows: usize, columns: usize, factor: f32) {
            for row in 0..rows {
                grid.at_mut(row, 0)[..columns].iter_mut().for_each(|value| *value *= factor);
            }
        }
        if factor != 1.0 {
            dispatch!(isa, scale(self, rows, columns, factor));
        }
    }

    /// Adds the top left corner of `source`.
    pub fn add(&mut self, isa: Isa, [rows, columns]: [usize; 2], source: &Grid) {
        #[inline(always)]
        fn add<S: Simd>(simd: S, grid: &mut Grid, rows: usize, columns: usize, source: &Grid) {
            for row in 0..rows {
                let mut sums = grid.at_mut(row, 0)[..columns].chunks_exact_mut(S::LANES);
                let mut terms = source.at(row, 0)[..columns].chunks_exact(S::LANES);
                for (sum, term) in (&mut sums).zip(&mut terms) {
                    (simd.load(sum) + simd.load(term)).store(sum);
                }
                sums.into_remainder().iter_mut().zip(terms.remainder()).for_each(|(sum, term)| *sum += term);
            }
        }
        dispatch!(isa, add(self, rows, columns, source));
    }
}
