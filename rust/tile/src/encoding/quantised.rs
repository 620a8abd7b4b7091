//! What quantised formats share: a scale for each tile of a row.

use std::slice;

use bytemuck::Pod;
use mie_core::{Matrix, Row, decode_e8m0};
use mie_simd::Simd;

use super::element::store_step;
use super::steps::by_steps;
use crate::{Grid, Rows};

pub(super) trait Quantised {
    type Bits: Pod + Default;
    /// The factor with which [`Self::load_times`] gives the stored values.
    const UNIT: f32;

    /// One step, times `factor / UNIT`.
    fn load_times<S: Simd>(simd: S, step: &[Self::Bits], factor: f32) -> [S::V; 2];
}

/// Widens one row without its scales.
#[inline(always)]
pub(super) fn widen<S: Simd, Q: Quantised>(simd: S, bits: &[Q::Bits], out: &mut [f32]) {
    by_steps!(2, [bits], out, |[from], to| store_step::<S>(Q::load_times(simd, from, Q::UNIT), to));
}

#[inline(always)]
pub(super) fn scale_row(scales: &Matrix, row: usize, values: &mut [f32]) {
    for (group, values) in values.chunks_exact_mut(values.len() / scales.columns()).enumerate() {
        let scale = scales.float(row, group);
        values.iter_mut().for_each(|value| *value *= scale);
    }
}

/// Decodes dense rows whose tiles are whole steps, in one pass. Gives up at a scale that would overflow with `Q::UNIT`.
///
/// `source` gives each of the `count` rows as a view and its row there. The views differ only in where they lie.
#[inline(always)]
pub(super) fn decode_rows<'a, S: Simd, Q: Quantised>(
    simd: S,
    count: usize,
    source: impl Fn(usize) -> (Rows<'a>, usize),
    grid: &mut Grid,
) -> Option<()> {
    if count == 0 {
        return Some(());
    }
    let (Rows { values, scales }, step) = (source(0).0, 2 * S::LANES);
    let (columns, tiles) = (values.columns(), scales.map_or(1, |scales| scales.columns()));
    // A narrow division is quicker, and rows are short.
    let tile = Some((columns as u32 / tiles as u32) as usize).filter(|tile| tile.is_multiple_of(step))?;
    assert!(size_of::<Q::Bits>() == values.dtype().size() && tiles * tile == columns);
    for at in 0..count {
        let (source, row) = source(at);
        let ((from, bytes), to) = (source.values.row_extent(row), grid.at_mut(at, 0)[..columns].as_mut_ptr());
        assert!(bytes == columns * size_of::<Q::Bits>());
        let from = from.cast::<Q::Bits>();
        let scales = source.scales.as_ref().map_or(Row::F32(&[1.0]), |scales| scales.row(row));
        let mut column = 0;
        for at in 0..tiles {
            let factor = Q::UNIT
                * match scales {
                    Row::F32(scales) => scales[at],
                    Row::E8M0(scales) => decode_e8m0(scales[at]),
                    _ => source.scales.map_or(1.0, |scales| scales.float(row, at)),
                };
            if factor.is_infinite() {
                return None;
            }
            let end = column + tile;
            while column < end {
                // SAFETY: the step lies inside both rows, whose elements are adjacent.
                let (from, to) = unsafe {
                    (slice::from_raw_parts(from.add(column), step), slice::from_raw_parts_mut(to.add(column), step))
                };
                store_step::<S>(Q::load_times(simd, from, factor), to);
                column += step;
            }
        }
    }
    Some(())
}
