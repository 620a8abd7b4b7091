//! Rows between the caller's dtypes and the tile's formats.

use std::ops::Range;

use mie_core::{DType, Matrix, Row, RowMut, Write};
use mie_simd::{Isa, MAX_LANES, Simd, Vector, dispatch, inlined};

use super::{Format, Grid, Rows, prefetch_row};

/// Calls `convert` on steps of `VECTORS` whole vectors that cover slices as long as `to`. The last step may overlap the
/// one before.
#[inline(always)]
fn by_vectors<S: Simd, A: Copy + Default, B: Copy + Default, const N: usize, const VECTORS: usize>(
    from: [&[A]; N],
    to: &mut [B],
    progress: impl Fn(Range<usize>),
    convert: impl Fn([&[A]; N], &mut [B]),
) {
    const UNROLL: usize = 4;
    let (count, step) = (to.len(), VECTORS * S::LANES);
    assert!(from.iter().all(|from| from.len() >= count));
    if count < step {
        assert_eq!(VECTORS, 1);
        let (mut padded, mut converted) = ([[A::default(); MAX_LANES]; N], [B::default(); MAX_LANES]);
        padded.iter_mut().zip(from).for_each(|(padded, from)| padded[..count].copy_from_slice(&from[..count]));
        convert(padded.each_ref().map(|padded| &padded[..]), &mut converted);
        return to.copy_from_slice(&converted[..count]);
    }
    let (mut done, unrolled) = (0, count - count % (UNROLL * S::LANES));
    while done < unrolled {
        progress(done..done + UNROLL * S::LANES);
        for at in 0..UNROLL / VECTORS {
            // SAFETY: these vectors end at or before `unrolled`.
            unsafe { convert_at(from, to, done + at * step, step, &convert) };
        }
        done += UNROLL * S::LANES;
    }
    while done < count {
        // SAFETY: this step ends at or before `count`.
        unsafe { convert_at(from, to, done.min(count - step), step, &convert) };
        done += step;
    }
}

/// [`by_vectors`] in a kernel over `S`, with an [`inlined!`] closure.
macro_rules! by_vectors {
    ($vectors:literal, $from:expr, $to:expr, $progress:expr, $($convert:tt)+) => {
        by_vectors::<S, _, _, _, $vectors>($from, $to, $progress, inlined!($($convert)+))
    };
}

/// # Safety
/// Every slice has `step` elements from `at`.
#[inline(always)]
unsafe fn convert_at<A, B, const N: usize>(
    mut from: [&[A]; N],
    to: &mut [B],
    at: usize,
    step: usize,
    convert: &impl Fn([&[A]; N], &mut [B]),
) {
    // SAFETY: the caller's promise.
    unsafe {
        for from in &mut from {
            *from = from.get_unchecked(at..at + step);
        }
        convert(from, to.get_unchecked_mut(at..at + step));
    }
}

/// `float8_e4m3fn` as the f16 with the same fields, which is 256 times too small.
#[inline(always)]
fn f8_fields_as_f16(bits: u8) -> u16 {
    let nan = if bits & 0x7f == 0x7f { 0x7e00 } else { 0 };
    u16::from(bits & 0x80) << 8 | u16::from(bits & 0x7f) << 7 | nan
}

/// Writes one row of `source` to the start of `out`.
#[inline(always)]
pub fn widen_row<S: Simd>(simd: S, source: &Matrix, row: usize, out: &mut [f32]) {
    let out = &mut out[..source.columns()];
    match source.row(row) {
        Row::Bf16(bits) => by_vectors!(1, [bits], out, drop, |[from], to| simd.load_bf16(from).store(to)),
        Row::F16(bits) => by_vectors!(1, [bits], out, drop, |[from], to| simd.load_f16(from).store(to)),
        Row::F32(values) => out.copy_from_slice(values),
        Row::F8(bits) => by_vectors!(1, [bits], out, drop, |[from], to| {
            let mut halves = [0; MAX_LANES];
            for (half, &bits) in halves.iter_mut().zip(&from[..S::LANES]) {
                *half = f8_fields_as_f16(bits);
            }
            (simd.load_f16(&halves) * simd.splat(256.0)).store(to);
        }),
        Row::I8(values) => out.iter_mut().zip(values).for_each(|(out, &value)| *out = f32::from(value)),
        Row::Bool(flags) => out.iter_mut().zip(flags).for_each(|(out, &flag)| *out = f32::from(flag != 0)),
        Row::Other => widen_elements(source, row, out),
    }
}

fn widen_elements(source: &Matrix, row: usize, out: &mut [f32]) {
    for (column, out) in out.iter_mut().enumerate() {
        *out = source.float(row, column);
    }
}

/// Rounds `compute` of the inputs' vectors into one row of `out`. `progress` hears of each run of columns, the
/// last few aside, and can pace a prefetch. Both are `'static`, so that neither can hold a view of the row.
#[inline(always)]
pub fn narrow_with<S: Simd, const N: usize>(
    simd: S,
    inputs: [&[f32]; N],
    out: &mut Matrix<Write>,
    row: usize,
    progress: impl Fn(Range<usize>) + 'static,
    compute: impl Fn([S::V; N]) -> S::V + 'static,
) {
    #[inline(always)]
    fn load<S: Simd, const N: usize>(simd: S, from: [&[f32]; N], at: usize) -> [S::V; N] {
        let mut vectors = [simd.splat(0.0); N];
        for (vector, from) in vectors.iter_mut().zip(from) {
            *vector = simd.load(&from[at..]);
        }
        vectors
    }
    // SAFETY: only those two closures run while the slice lives.
    match unsafe { out.row_mut(row) } {
        RowMut::Bf16(bits) if bits.len() >= 2 * S::LANES => {
            by_vectors!(2, inputs, bits, progress, |from, to| {
                compute(load(simd, from, 0)).store_two_bf16(compute(load(simd, from, S::LANES)), to);
            })
        }
        RowMut::Bf16(bits) => {
            by_vectors!(1, inputs, bits, progress, |from, to| compute(load(simd, from, 0)).store_bf16(to))
        }
        RowMut::F16(bits) => {
            by_vectors!(1, inputs, bits, progress, |from, to| compute(load(simd, from, 0)).store_f16(to))
        }
        RowMut::F32(values) => {
            by_vectors!(1, inputs, values, progress, |from, to| compute(load(simd, from, 0)).store(to))
        }
    }
}

#[inline(always)]
fn narrow_row<S: Simd>(simd: S, values: &[f32], out: &mut Matrix<Write>, row: usize) {
    narrow_with(simd, [values], out, row, drop, inlined!(|[value]| value));
}

/// Copies one bf16 row of `source`, of even length, to the start of `out`.
#[inline(always)]
fn copy_pairs<S: Simd>(source: &Matrix, row: usize, out: &mut [f32]) {
    let out: &mut [[u16; 2]] = bytemuck::cast_slice_mut(&mut out[..source.columns() / 2]);
    match source.row(row) {
        Row::Bf16(bits) => by_vectors!(1, [bits.as_chunks().0], out, drop, |[from], to| {
            to[..S::LANES].copy_from_slice(&from[..S::LANES]);
        }),
        _ => copy_elements(source, row, out.as_flattened_mut()),
    }
}

fn copy_elements(source: &Matrix, row: usize, out: &mut [u16]) {
    for (column, out) in out.iter_mut().enumerate() {
        *out = (source.float(row, column).to_bits() >> 16) as u16;
    }
}

/// Packs a row, and zeroes the rest of its last vector: stale bits there could be subnormal, which some cores multiply
/// very slowly.
#[inline(always)]
fn load_row<S: Simd>(simd: S, source: &Matrix, row: usize, format: Format, out: &mut [f32]) {
    match format {
        Format::F32 => widen_row(simd, source, row, out),
        Format::Pairs => copy_pairs::<S>(source, row, out),
    }
    let slots = format.slots(source.columns());
    let end = out.as_ptr().addr() / size_of::<f32>() + slots;
    out[slots..].iter_mut().take(end.wrapping_neg() % S::LANES).for_each(|padding| *padding = 0.0);
}

#[inline(always)]
fn scale_row(scales: &Matrix, row: usize, values: &mut [f32]) {
    for (group, values) in values.chunks_exact_mut(values.len() / scales.columns()).enumerate() {
        let scale = scales.float(row, group);
        values.iter_mut().for_each(|value| *value *= scale);
    }
}

/// What to prefetch while reading `source`, row for row. Short rows far apart, as one head of many is, defeat the
/// hardware's prefetcher; others need nothing.
#[inline(always)]
fn rows_ahead(source: Matrix) -> Matrix {
    const DISTANCE: usize = 8;
    let (rows, scattered) = (source.rows(), source.columns() <= 256 && !source.is_contiguous());
    source.slice_rows(if scattered { DISTANCE.min(rows)..rows } else { 0..0 })
}

impl Grid<'_> {
    /// Decodes `source` into the top left corner.
    pub fn load<'s>(&mut self, isa: Isa, source: impl Into<Rows<'s>>) {
        self.load_rows(isa, &source.into());
    }

    fn load_rows(&mut self, isa: Isa, source: &Rows) {
        #[inline(always)]
        fn load<S: Simd>(simd: S, source: &Rows, grid: &mut Grid) {
            let (values, ahead) = (source.values, rows_ahead(source.values));
            for row in 0..values.rows() {
                prefetch_row(&ahead, row);
                load_row(simd, &values, row, grid.format, grid.at_mut(row, 0));
                if let Some(scales) = &source.scales {
                    scale_row(scales, row, &mut grid.at_mut(row, 0)[..values.columns()]);
                }
            }
        }
        assert!(self.format == Format::F32 || source.values.dtype() == DType::Bf16);
        dispatch!(isa, load(source, self));
    }

    /// [`Self::load`] for the listed rows of `source`.
    pub fn gather(&mut self, isa: Isa, source: &Matrix, rows: impl Iterator<Item = usize>) {
        #[inline(always)]
        fn gather<S: Simd>(simd: S, source: Matrix, rows: impl Iterator<Item = usize>, grid: &mut Grid) {
            for (at, row) in rows.enumerate() {
                load_row(simd, &source, row, grid.format, grid.at_mut(at, 0));
            }
        }
        dispatch!(isa, gather(*source, rows, self));
    }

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
            self.at(row, 0)[..out.columns()]
                .iter()
                .enumerate()
                .for_each(|(column, &value)| out.set(row, column, value));
        }
    }

    /// Rounds `source` into `out`. Dense 16-bit rows go straight to f16, and all else passes through the first row.
    pub fn convert(&mut self, isa: Isa, source: &Matrix, out: Matrix<Write>) {
        #[inline(always)]
        fn convert<S: Simd>(simd: S, source: Matrix, stage: &mut [f32], mut out: Matrix<Write>) {
            let ahead = rows_ahead(source);
            for row in 0..source.rows() {
                prefetch_row(&ahead, row);
                // SAFETY: the arms that use the slice write nothing else, and the last one does not use it.
                match (source.row(row), unsafe { out.row_mut(row) }) {
                    (Row::Bf16(from), RowMut::F16(to)) => {
                        by_vectors!(1, [from], to, drop, |[from], to| simd.load_bf16(from).store_f16(to))
                    }
                    (Row::F16(from), RowMut::F16(to)) => {
                        by_vectors!(1, [from], to, drop, |[from], to| simd.load_f16(from).store_f16(to))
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

    /// Adds the top left corner of `source`.
    pub fn add(&mut self, isa: Isa, [rows, columns]: [usize; 2], source: &Grid) {
        self.scatter_add(isa, 0..rows, columns, source);
    }

    /// Adds the rows of `source`, in order, to the listed rows.
    pub fn scatter_add(&mut self, isa: Isa, rows: impl Iterator<Item = usize>, columns: usize, source: &Grid) {
        #[inline(always)]
        fn add<S: Simd>(simd: S, grid: &mut Grid, rows: impl Iterator<Item = usize>, columns: usize, source: &Grid) {
            for (at, row) in rows.enumerate() {
                let mut sums = grid.at_mut(row, 0)[..columns].chunks_exact_mut(S::LANES);
                let mut terms = source.at(at, 0)[..columns].chunks_exact(S::LANES);
                for (sum, term) in (&mut sums).zip(&mut terms) {
                    (simd.load(sum) + simd.load(term)).store(sum);
                }
                sums.into_remainder().iter_mut().zip(terms.remainder()).for_each(|(sum, term)| *sum += term);
            }
        }
        dispatch!(isa, add(self, rows, columns, source));
    }
}
