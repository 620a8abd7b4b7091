//! Pairs for products whose depth runs down a grid's rows: each slot takes one column of two rows.

use bytemuck::{cast_slice, cast_slice_mut};
use mie_simd::{Isa, MAX_LANES, Simd, dispatch};

use super::{Format, Grid};

impl Grid<'_> {
    /// Pairs the rows of the top left corner of `source`, whose values are all bf16. An odd last row pairs with zeros.
    pub fn pair_rows(&mut self, isa: Isa, source: &Grid, sizes: [usize; 2]) {
        #[inline(always)]
        fn pair<S: Simd>(_: S, source: &Grid, [rows, columns]: [usize; 2], grid: &mut Grid) {
            let columns = columns.next_multiple_of(MAX_LANES);
            for row in (0..rows).step_by(2) {
                let out = cast_slice_mut(&mut grid.at_mut(row / 2, 0)[..columns]);
                let (first, second) = (source.at(row, 0), source.at((row + 1).min(rows - 1), 0));
                let kept = if row + 1 < rows { u32::MAX } else { 0xffff };
                match source.format {
                    Format::F32 => join::<u32>(out, [first, second], |low, high| (low >> 16 | high) & kept),
                    Format::Pairs => {
                        join::<u16>(out, [first, second], |low, high| (u32::from(low) | u32::from(high) << 16) & kept);
                    }
                }
            }
        }
        assert_eq!(self.format, Format::Pairs);
        dispatch!(isa, pair(source, sizes, self));
    }
}

#[inline(always)]
fn join<T: bytemuck::Pod>(out: &mut [u32], [first, second]: [&[f32]; 2], pair: impl Fn(T, T) -> u32) {
    for ((out, &low), &high) in out.iter_mut().zip(cast_slice(first)).zip(cast_slice(second)) {
        *out = pair(low, high);
    }
}
