//! Four rows of weights with their scales: what every kernel reads.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use mie_core::{DType, Matrix, WeightFormat, WeightMatrix};
use mie_simd::{Isa, STEP};

use crate::{Arena, Grid, prefetch_row};

pub const QUAD: usize = 4;
/// The most columns of a quad, and the most if they are strided or end inside a step.
pub const LONGEST: usize = 1 << 14;
pub const LONGEST_COPY: usize = 1 << 10;

/// Whole steps of four rows.
pub struct Quad<'a> {
    pub format: WeightFormat,
    pub rows: [&'a [u8]; QUAD],
    /// Step `i` has scale number `(skipped + i) >> shift`.
    pub scales: [&'a [u8]; QUAD],
    pub skipped: usize,
    pub shift: u32,
    /// How many bytes past what they read the kernels prefetch.
    pub ahead: isize,
}

impl Quad<'_> {
    #[inline]
    pub fn is_scaled(&self) -> bool {
        !self.scales[0].is_empty()
    }
}

/// Makes quads. Weights are copied only if their rows are strided or end inside a step, and scales only if they must
/// be converted.
pub struct Reader<'a> {
    isa: Isa,
    copies: &'a mut [u8],
    scales: Grid<'a>,
}

impl<'a> Reader<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa) -> Self {
        let copies = arena.slice(&[QUAD, LONGEST_COPY, size_of::<f32>()]);
        Self { isa, copies, scales: Grid::new(arena, QUAD, LONGEST / STEP + 1) }
    }

    /// `columns` start on a step. The scales come as f32, or for mxfp4 as bytes unless `widens_scales` is set.
    #[inline]
    pub fn quad<'q>(
        &'q mut self,
        weights: &WeightMatrix<'q>,
        (rows, columns): ([usize; QUAD], Range<usize>),
        ahead: isize,
        widens_scales: bool,
    ) -> Quad<'q> {
        let (values, shift) = (stored(weights, columns.clone()), weights.shifts[1]);
        let blocks = columns.start >> shift..((columns.end - 1) >> shift) + 1;
        let skipped = (columns.start - (blocks.start << shift)) / STEP;
        let wanted = if weights.format == WeightFormat::Mxfp4 && !widens_scales { DType::E8M0 } else { DType::F32 };
        let scales = match weights.scales.map(|scales| scales.slice_columns(blocks)) {
            None => [&[][..]; QUAD],
            Some(scales) => {
                let rows = rows.map(|row| row >> weights.shifts[0]);
                if scales.dtype() == wanted && scales.has_dense_rows() {
                    rows.map(|row| scales.row_bytes(row))
                } else {
                    convert_scales(self.isa, (&scales, rows), wanted, &mut self.scales)
                }
            }
        };
        let rows = if values.has_dense_rows() && columns.len().is_multiple_of(STEP) {
            rows.map(|row| values.row_bytes(row))
        } else {
            let bytes = columns.len().next_multiple_of(STEP) * weights.format.bits() / 8;
            let zero = if weights.format == WeightFormat::Int4 { 0x88 } else { 0 };
            copy_rows((&values, rows), zero, &mut self.copies[..QUAD * bytes])
        };
        Quad { format: weights.format, rows, scales, skipped, shift: shift - STEP.ilog2(), ahead }
    }
}

/// The elements that hold some columns.
#[inline]
pub fn stored<'a>(weights: &WeightMatrix<'a>, columns: Range<usize>) -> Matrix<'a> {
    let packed = (8 * weights.values.dtype().size()).ilog2() - weights.format.bits().ilog2();
    weights.values.slice_columns(columns.start >> packed..columns.end >> packed)
}

fn convert_scales<'g>(
    isa: Isa,
    (scales, rows): (&Matrix, [usize; QUAD]),
    wanted: DType,
    room: &'g mut Grid,
) -> [&'g [u8]; QUAD] {
    // These are read in bursts, which the hardware does not foresee.
    rows.into_iter().for_each(|row| prefetch_row(scales, row + 1));
    if wanted == DType::F32 {
        room.gather(isa, scales, rows.into_iter());
    } else {
        (0..QUAD).for_each(|at| scales.copy_row(rows[at], cast_slice_mut(room.at_mut(at, 0))));
    }
    from_fn(|at| &cast_slice(room.at(at, 0))[..scales.columns() * wanted.size()])
}

fn copy_rows<'c>((values, rows): (&Matrix, [usize; QUAD]), zero: u8, room: &'c mut [u8]) -> [&'c [u8]; QUAD] {
    let bytes = room.len() / QUAD;
    for (row, copy) in rows.into_iter().zip(room.chunks_exact_mut(bytes)) {
        values.copy_row(row, copy);
        copy[values.columns() * values.dtype().size()..].fill(zero);
    }
    from_fn(|at| &room[at * bytes..][..bytes])
}
