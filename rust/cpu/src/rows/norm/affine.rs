//! Weight, bias, scale and shift, folded so that the result is `normalised * gain + offset`.

use std::ops::Range;

use mie_core::{Matrix, Tensor};
use mie_simd::Simd;
use mie_tile::{Arena, Float, MAX_STEP, widen_as};

use super::source::parts;

/// One block of columns, in the order of the input's [`Float`].
pub struct Affine<'a> {
    pub gain: &'a mut [f32],
    pub offset: &'a mut [f32],
    /// Empty unless they are given beside a modulation.
    weight: &'a mut [f32],
    bias: &'a mut [f32],
    /// What is loaded: the first column, and the addresses of the scale and shift.
    column: Option<usize>,
    modulation: Option<[usize; 2]>,
}

impl<'a> Affine<'a> {
    pub fn new(arena: &mut Arena<'a>, block: usize, has_two_stages: bool) -> Self {
        let (width, more) = (block.next_multiple_of(MAX_STEP), usize::from(has_two_stages));
        let mut rows = |count| arena.slice(&[count, width]);
        let (gain, offset, weight, bias) = (rows(1), rows(1), rows(more), rows(more));
        Self { gain, offset, weight, bias, column: None, modulation: None }
    }

    /// Loads the weight and bias of some columns of rows of `width`.
    #[inline(always)]
    pub fn place<S: Simd, E: Float>(
        &mut self,
        simd: S,
        given: [Option<&Tensor>; 2],
        width: usize,
        columns: &Range<usize>,
    ) {
        let before = self.column.replace(columns.start);
        if before == self.column {
            return;
        }
        self.modulation = None;
        let targets = if self.weight.is_empty() {
            [&mut self.gain, &mut self.offset]
        } else {
            [&mut self.weight, &mut self.bias]
        };
        for ((out, given), absent) in targets.into_iter().zip(given).zip([1.0, -0.0]) {
            match given {
                Some(given) => widen_as::<S, E>(simd, parts(given, width, 0, columns.clone()), out),
                None if before.is_none() => out.fill(absent),
                None => {}
            }
        }
    }

    /// Folds in one row of scale and one of shift, cut to the columns in place.
    #[inline(always)]
    pub fn modulate<S: Simd, E: Float>(&mut self, simd: S, rows: [Matrix; 2]) {
        let addresses = Some(rows.map(|row| row.row_extent(0).0.addr()));
        if std::mem::replace(&mut self.modulation, addresses) == addresses {
            return;
        }
        for (row, out) in rows.into_iter().zip([&mut *self.gain, &mut *self.offset]) {
            widen_as::<S, E>(simd, std::iter::once(row), out);
        }
        self.gain.iter_mut().for_each(|gain| *gain += 1.0);
        let (folded, affine) = (self.gain.iter_mut().zip(&mut *self.offset), self.weight.iter().zip(&*self.bias));
        for ((gain, offset), (weight, bias)) in folded.zip(affine) {
            *offset += bias * *gain;
            *gain *= weight;
        }
    }
}
