//! Rows between the caller's dtypes and the tile's formats.

use std::slice;

use bytemuck::Zeroable;
use mie_core::{DType, Matrix, Row, RowMut, Write, decode_e8m0};
use mie_simd::{F8_SHORTFALL, Isa, Simd, Vector, dispatch, inlined, prefetch};

use super::element::{Bf16, Element, F16, F32, MAX_STEP};
use super::{Format, Grid, Picked, Rows, prefetch_row};

/// Calls `convert` on steps of `VECTORS` whole vectors that cover slices as long as `to`. The last step may overlap the
/// one before.
#[inline(always)]
fn by_vectors<S: Simd, A: Copy + Default, B: Copy + Default, const N: usize, const VECTORS: usize>(
    from: [&[A]; N],
    to: &mut [B],
    convert: impl Fn([&[A]; N], &mut [B]),
) {
    const UNROLL: usize = 4;
    let (count, step) = (to.len(), VECTORS * S::LANES);
    assert!(from.iter().all(|from| from.len() >= count));
    if count < step {
        let (mut padded, mut converted) = ([[A::default(); MAX_STEP]; N], [B::default(); MAX_STEP]);
        padded.iter_mut().zip(from).for_each(|(padded, from)| padded[..count].copy_from_slice(&from[..count]));
        convert(padded.each_ref().map(|padded| &padded[..]), &mut converted);
        return to.copy_from_slice(&converted[..count]);
    }
    let (mut done, unrolled) = (0, count - count % (UNROLL * S::LANES));
    while done < unrolled {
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
    ($vectors:literal, $from:expr, $to:expr, $($convert:tt)+) => {
        by_vectors::<S, _, _, _, $vectors>($from, $to, inlined!($($convert)+))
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

/// One step of e4m3, times `factor / F8_SHORTFALL`.
#[inline(always)]
fn load_f8<S: Simd>(simd: S, bits: &[u8], factor: f32) -> [S::V; 2] {
    let ([first, second], factor) = (simd.load_f8(bits), simd.splat(factor));
    [first * factor, second * factor]
}

/// One step of int8, times `factor`.
#[inline(always)]
fn load_i8<S: Simd>(simd: S, values: &[i8], factor: f32) -> [S::V; 2] {
    let mut floats = [0.0; MAX_STEP];
    for (float, &value) in floats.iter_mut().zip(&values[..2 * S::LANES]) {
        *float = f32::from(value) * factor;
    }
    F32::load(simd, &floats)
}

/// Writes one row of `source` to the start of `out`.
#[inline(always)]
fn widen_row<S: Simd>(simd: S, source: &Matrix, row: usize, out: &mut [f32]) {
    let out = &mut out[..source.columns()];
    match source.row(row) {
        Row::Bf16(bits) => by_vectors!(1, [bits], out, |[from], to| simd.load_bf16(from).store(to)),
        Row::F16(bits) => by_vectors!(1, [bits], out, |[from], to| simd.load_f16(from).store(to)),
        Row::F32(values) => out.copy_from_slice(values),
        Row::F8(bits) => {
            by_vectors!(2, [bits], out, |[from], to| F32::store::<S>(load_f8(simd, from, F8_SHORTFALL), to))
        }
        Row::I8(values) => by_vectors!(2, [values], out, |[from], to| F32::store::<S>(load_i8(simd, from, 1.0), to)),
        Row::Bool(flags) => out.iter_mut().zip(flags).for_each(|(out, &flag)| *out = f32::from(flag != 0)),
        Row::E8M0(_) | Row::Other => widen_elements(source, row, out),
    }
}

fn widen_elements(source: &Matrix, row: usize, out: &mut [f32]) {
    for (column, out) in out.iter_mut().enumerate() {
        *out = source.float(row, column);
    }
}

/// Writes the parts of a row, one after another, in the order of `E`, which is the [`Element`] of `dtype`.
#[inline(always)]
pub fn widen_as<'p, S: Simd, E: Element>(
    simd: S,
    dtype: DType,
    parts: impl Iterator<Item = Matrix<'p>>,
    out: &mut [f32],
) {
    let (step, mut done, mut arranged) = (2 * S::LANES, 0, 0);
    for part in parts {
        match part.row(0) {
            Row::Bf16(bits) if dtype == DType::Bf16 && done == arranged && bits.len().is_multiple_of(step) => {
                for (bits, out) in bits.chunks_exact(step).zip(out[done..].chunks_exact_mut(step)) {
                    F32::store::<S>(simd.load_split_bf16(bits), out);
                }
                arranged += bits.len();
            }
            _ => widen_row(simd, &part, 0, &mut out[done..]),
        }
        done += part.columns();
    }
    out[done..done.next_multiple_of(step)].fill(0.0);
    E::arrange::<S>(&mut out[arranged..done.next_multiple_of(step)]);
}

/// Rounds the start of `values` into one row of `out`.
#[inline(always)]
pub fn narrow_row<S: Simd>(simd: S, values: &[f32], out: &mut Matrix<Write>, row: usize) {
    // SAFETY: no other code runs while the slice lives.
    match unsafe { out.row_mut(row) } {
        RowMut::Bf16(bits) if bits.len() >= 2 * S::LANES => by_vectors!(2, [values], bits, |[from], to| {
            simd.load(from).store_two_bf16(simd.load(&from[S::LANES..]), to);
        }),
        RowMut::Bf16(bits) => by_vectors!(1, [values], bits, |[from], to| simd.load(from).store_bf16(to)),
        RowMut::F16(bits) => by_vectors!(1, [values], bits, |[from], to| simd.load(from).store_f16(to)),
        RowMut::F32(out) => by_vectors!(1, [values], out, |[from], to| simd.load(from).store(to)),
    }
}

/// Rounds `values` to what `dtype` can hold.
#[inline(always)]
pub fn round_row<S: Simd>(simd: S, dtype: DType, values: &mut [f32]) {
    #[inline(always)]
    fn round<S: Simd, E: Element>(simd: S, values: &mut [f32]) {
        // A store and a load of one `Element` undo each other's order.
        let round = std::convert::identity(inlined!(|step: &mut [f32]| {
            let mut bits = [E::Bits::zeroed(); MAX_STEP];
            E::store::<S>(F32::load(simd, step), &mut bits);
            F32::store::<S>(E::load(simd, &bits), step);
        }));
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

/// Copies one row of `source`, of even length, to the start of `out`. bf16 holds its values exactly.
#[inline(always)]
fn copy_pairs<S: Simd>(simd: S, source: &Matrix, row: usize, out: &mut [f32]) {
    let out: &mut [[u16; 2]] = bytemuck::cast_slice_mut(&mut out[..source.columns() / 2]);
    match source.row(row) {
        Row::Bf16(bits) => by_vectors!(1, [bits.as_chunks().0], out, |[from], to| {
            to[..S::LANES].copy_from_slice(&from[..S::LANES]);
        }),
        Row::F8(bits) => by_vectors!(2, [bits], out.as_flattened_mut(), |[from], to| {
            let [first, second] = load_f8(simd, from, F8_SHORTFALL);
            first.store_two_bf16(second, to);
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
        Format::Pairs => copy_pairs(simd, source, row, out),
    }
    let slots = format.slots(source.columns());
    let end = out.as_ptr().addr() / size_of::<f32>() + slots;
    out[slots..].iter_mut().take(end.wrapping_neg() % S::LANES).for_each(|padding| *padding = 0.0);
}

/// [`load_row`] for dense rows of at least a vector of `T`, with all checks made once: they cost more than a short row.
#[inline(always)]
fn widen_rows<S: Simd, T>(simd: S, [source, ahead]: [Matrix; 2], grid: &mut Grid, load: impl Fn(&[T]) -> S::V) {
    let (columns, pitch, Some(last)) = (source.columns(), grid.pitch, source.rows().checked_sub(1)) else { return };
    assert!(size_of::<T>() == source.dtype().size() && source.has_dense_rows() && columns >= S::LANES);
    let (start, room) = (grid.data.as_ptr().addr() / size_of::<f32>(), grid.data[last * pitch + columns..].len());
    let padded = columns + ((start + columns).wrapping_neg() % S::LANES).min(room);
    for row in 0..source.rows() {
        prefetch_row(&ahead, row);
        let (from, to) = (source.row_extent(row).0.cast::<T>(), grid.data.as_mut_ptr().wrapping_add(row * pitch));
        // SAFETY: callers pass a vector that ends inside the padded row, and the grid holds the last such row.
        let vector = std::convert::identity(inlined!(|at| unsafe { slice::from_raw_parts_mut(to.add(at), S::LANES) }));
        // SAFETY: callers pass a vector that ends inside the source's row, whose elements are adjacent.
        let read =
            std::convert::identity(inlined!(|at| load(unsafe { slice::from_raw_parts(from.add(at), S::LANES) })));
        if padded > columns {
            simd.splat(0.0).store(vector(padded - S::LANES));
        }
        let mut at = 0;
        while at + S::LANES < columns {
            read(at).store(vector(at));
            at += S::LANES;
        }
        read(columns - S::LANES).store(vector(columns - S::LANES));
    }
}

#[inline(always)]
fn scale_row(scales: &Matrix, row: usize, values: &mut [f32]) {
    for (group, values) in values.chunks_exact_mut(values.len() / scales.columns()).enumerate() {
        let scale = scales.float(row, group);
        values.iter_mut().for_each(|value| *value *= scale);
    }
}

/// Decodes dense rows whose tiles are whole steps, in one pass. `shortfall` is what `load` divides its factor by. Gives up
/// at a scale that would overflow with it.
#[inline(always)]
fn decode_rows<S: Simd, T>(
    source: &Rows,
    shortfall: f32,
    grid: &mut Grid,
    load: impl Fn(&[T], f32) -> [S::V; 2],
) -> Option<()> {
    let (values, step) = (source.values, 2 * S::LANES);
    let tiles = source.scales.map_or(1, |scales| scales.columns());
    // A narrow division is quicker, and rows are short.
    let tile = Some((values.columns() as u32 / tiles as u32) as usize).filter(|tile| tile.is_multiple_of(step))?;
    assert!(size_of::<T>() == 1 && values.has_dense_rows() && tiles * tile == values.columns());
    for row in 0..values.rows() {
        let (from, to) = (values.row_extent(row).0.cast::<T>(), grid.at_mut(row, 0)[..values.columns()].as_mut_ptr());
        let scales = source.scales.as_ref().map_or(Row::F32(&[1.0]), |scales| scales.row(row));
        for at in 0..tiles {
            let factor = shortfall
                * match scales {
                    Row::F32(scales) => scales[at],
                    Row::E8M0(scales) => decode_e8m0(scales[at]),
                    _ => source.scales.map_or(1.0, |scales| scales.float(row, at)),
                };
            if factor.is_infinite() {
                return None;
            }
            for at in (at * tile..(at + 1) * tile).step_by(step) {
                // SAFETY: the step lies inside both rows, whose elements are adjacent.
                let (from, to) =
                    unsafe { (slice::from_raw_parts(from.add(at), step), slice::from_raw_parts_mut(to.add(at), step)) };
                F32::store::<S>(load(from, factor), to);
            }
        }
    }
    Some(())
}

/// What to prefetch while reading `source`, row for row. Short rows far apart, as one head of many is, defeat the
/// hardware's prefetcher; others need nothing.
#[inline(always)]
fn rows_ahead(source: Matrix) -> Matrix {
    const DISTANCE: usize = 8;
    let (rows, scattered) = (source.rows(), source.columns() <= 256 && !source.is_contiguous());
    source.slice_rows(if scattered { DISTANCE.min(rows)..rows } else { 0..0 })
}

#[inline(always)]
fn load<S: Simd>(simd: S, source: &Rows, grid: &mut Grid) {
    let (values, ahead) = (source.values, rows_ahead(source.values));
    if grid.format == Format::F32 && values.has_dense_rows() && values.columns() >= S::LANES {
        let rows = [values, ahead];
        let done = match values.dtype() {
            DType::Bf16 => return widen_rows(simd, rows, grid, inlined!(|from| simd.load_bf16(from))),
            DType::F16 => return widen_rows(simd, rows, grid, inlined!(|from| simd.load_f16(from))),
            DType::F32 => return widen_rows(simd, rows, grid, inlined!(|from| simd.load(from))),
            DType::F8E4M3 => {
                decode_rows::<S, _>(source, F8_SHORTFALL, grid, inlined!(|from, factor| load_f8(simd, from, factor)))
            }
            DType::I8 => decode_rows::<S, _>(source, 1.0, grid, inlined!(|from, factor| load_i8(simd, from, factor))),
            _ => None,
        };
        if done.is_some() {
            return;
        }
    }
    for row in 0..values.rows() {
        prefetch_row(&ahead, row);
        load_row(simd, &values, row, grid.format, grid.at_mut(row, 0));
        if let Some(scales) = &source.scales {
            scale_row(scales, row, &mut grid.at_mut(row, 0)[..values.columns()]);
        }
    }
}

impl Grid<'_> {
    /// Decodes `source` into the top left corner.
    pub fn load<'s>(&mut self, isa: Isa, source: impl Into<Rows<'s>>) {
        self.load_rows(isa, &source.into());
    }

    /// The same, without a copy of the views.
    pub fn load_rows(&mut self, isa: Isa, source: &Rows) {
        assert!(
            self.format == Format::F32
                || (source.scales.is_none() && matches!(source.values.dtype(), DType::Bf16 | DType::F8E4M3))
        );
        dispatch!(isa, load(source, self));
    }

    /// [`Self::load`] into f32, for rows from anywhere.
    pub fn load_picked(&mut self, isa: Isa, source: &Picked) {
        #[inline(always)]
        fn load_each<S: Simd>(simd: S, source: &Picked, grid: &mut Grid) {
            for (at, &[item, token]) in source.places.iter().enumerate() {
                source.ahead.get(at).into_iter().flatten().for_each(|&address| prefetch(address));
                let values = source.rows.head_rows(item, source.head).slice_rows(token..token + 1);
                let scales =
                    source.scales.map(inlined!(|view| view.head_rows(item, source.head).slice_rows(token..token + 1)));
                load(simd, &Rows { values, scales }, &mut grid.from(at, 0));
            }
        }
        assert!(self.format == Format::F32);
        dispatch!(isa, load_each(source, self));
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
            out.set_floats(row, self.at(row, 0));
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
                        by_vectors!(1, [from], to, |[from], to| simd.load_bf16(from).store_f16(to))
                    }
                    (Row::F16(from), RowMut::F16(to)) => {
                        by_vectors!(1, [from], to, |[from], to| simd.load_f16(from).store_f16(to))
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
