//! The caller's rows, in any dtype, into a grid. This file chooses the format's own code.

use std::convert::identity;

use mie_core::{DType, Matrix, Row, Tensor, decode_e8m0};
use mie_simd::{Isa, Simd, Vector, dispatch, inlined, prefetch};

use super::element::{Float, store_step};
use super::floats::widen_rows;
use super::fp8::{E4m3, widen_to_bf16};
use super::int8::Int8;
use super::quantised::{decode_rows, scale_row, widen};
use super::steps::by_steps;
use crate::grid::Format;
use crate::rows::check_scales;
use crate::{Grid, Picked, Rows, prefetch_row};

/// Writes one row of `source` to the start of `out`.
#[inline(always)]
pub(super) fn widen_row<S: Simd>(simd: S, source: &Matrix, row: usize, out: &mut [f32]) {
    let out = &mut out[..source.columns()];
    match source.row(row) {
        Row::Bf16(bits) => by_steps!(1, [bits], out, |[from], to| simd.load_bf16(from).store(to)),
        Row::F16(bits) => by_steps!(1, [bits], out, |[from], to| simd.load_f16(from).store(to)),
        Row::F32(values) => out.copy_from_slice(values),
        Row::F8(bits) => widen::<S, E4m3>(simd, bits, out),
        Row::I8(values) => widen::<S, Int8>(simd, values, out),
        Row::Bool(flags) => out.iter_mut().zip(flags).for_each(|(out, &flag)| *out = f32::from(flag != 0)),
        Row::E8M0(bytes) => out.iter_mut().zip(bytes).for_each(|(out, &byte)| *out = decode_e8m0(byte)),
        Row::Other => widen_elements(source, row, out),
    }
}

fn widen_elements(source: &Matrix, row: usize, out: &mut [f32]) {
    for (column, out) in out.iter_mut().enumerate() {
        *out = source.float(row, column);
    }
}

/// Writes the parts of a row, one after another, in the order of `E`.
#[inline(always)]
pub fn widen_as<'p, S: Simd, E: Float>(simd: S, parts: impl Iterator<Item = Matrix<'p>>, out: &mut [f32]) {
    let (step, mut done, mut arranged) = (2 * S::LANES, 0, 0);
    for part in parts {
        match part.row(0) {
            Row::Bf16(bits) if E::DTYPE == DType::Bf16 && done == arranged && bits.len().is_multiple_of(step) => {
                for (bits, out) in bits.chunks_exact(step).zip(out[done..].chunks_exact_mut(step)) {
                    store_step::<S>(simd.load_split_bf16(bits), out);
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

/// Copies one row of `source`, of even length, to the start of `out`. bf16 holds its values exactly.
#[inline(always)]
fn copy_pairs<S: Simd>(simd: S, source: &Matrix, row: usize, out: &mut [f32]) {
    let out: &mut [[u16; 2]] = bytemuck::cast_slice_mut(&mut out[..source.columns() / 2]);
    match source.row(row) {
        Row::Bf16(bits) => by_steps!(1, [bits.as_chunks().0], out, |[from], to| {
            to[..S::LANES].copy_from_slice(&from[..S::LANES]);
        }),
        Row::F8(bits) => widen_to_bf16(simd, bits, out.as_flattened_mut()),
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

/// What to prefetch while reading `source`, row for row. Short rows far apart, as one head of many is, defeat the
/// hardware's prefetcher; others need nothing.
#[inline(always)]
pub(super) fn rows_ahead(source: Matrix) -> Matrix {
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
            DType::F8E4M3 => decode_rows::<S, E4m3>(simd, values.rows(), inlined!(|row| (*source, row)), grid),
            DType::I8 => decode_rows::<S, Int8>(simd, values.rows(), inlined!(|row| (*source, row)), grid),
            _ => None,
        };
        if done.is_some() {
            return;
        }
    }
    for row in 0..values.rows() {
        prefetch_row(&ahead, row);
        load_scaled_row(simd, source, row, grid.format, grid.at_mut(row, 0));
    }
}

#[inline(always)]
fn load_scaled_row<S: Simd>(simd: S, source: &Rows, row: usize, format: Format, out: &mut [f32]) {
    load_row(simd, &source.values, row, format, out);
    if let Some(scales) = &source.scales {
        scale_row(scales, row, &mut out[..source.columns()]);
    }
}

impl Grid<'_> {
    /// Pairs take only values that bf16 holds exactly.
    #[inline(always)]
    fn check_format(&self, values: &Matrix, is_scaled: bool) {
        assert!(self.format == Format::F32 || (!is_scaled && matches!(values.dtype(), DType::Bf16 | DType::F8E4M3)));
    }

    /// Decodes `source` into the top left corner.
    pub fn load<'s>(&mut self, isa: Isa, source: impl Into<Rows<'s>>) {
        self.load_rows(isa, &source.into());
    }

    /// The same, without a copy of the views.
    pub fn load_rows(&mut self, isa: Isa, source: &Rows) {
        self.check_format(&source.values, source.scales.is_some());
        dispatch!(isa, load(source, self));
    }

    /// [`Self::load`] into f32, for rows from anywhere.
    pub(crate) fn load_picked(&mut self, isa: Isa, source: &Picked) {
        #[inline(always)]
        fn load_each<'a, S: Simd>(simd: S, source: &Picked<'a>, grid: &mut Grid) {
            let (count, values, scales) = (source.places.len(), *source.rows, source.scales.copied());
            let locate = identity(inlined!(|at: usize| {
                source.ahead.get(at).into_iter().flatten().for_each(|&address| prefetch(address));
                let [item, token] = source.places[at];
                let rows = identity(inlined!(|view: &Tensor<'a>| view.head_rows(item, source.head)));
                (Rows { values: rows(&values), scales: scales.as_ref().map(rows) }, token)
            }));
            let done = match values.dtype() {
                _ if values.strides()[3] != 1 => None,
                DType::F8E4M3 => decode_rows::<S, E4m3>(simd, count, locate, grid),
                DType::I8 => decode_rows::<S, Int8>(simd, count, locate, grid),
                _ => None,
            };
            for at in 0..if done.is_some() { 0 } else { count } {
                let (rows, token) = locate(at);
                load_scaled_row(simd, &rows, token, Format::F32, grid.at_mut(at, 0));
            }
        }
        assert!(self.format == Format::F32);
        source.scales.inspect(|scales| check_scales(source.rows.dtype(), source.rows.size(3), scales.size(3)));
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
        self.check_format(source, false);
        dispatch!(isa, gather(*source, rows, self));
    }
}
