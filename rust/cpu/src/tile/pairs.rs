//! Products whose depth runs down a grid's rows. In pairs, each slot then takes one column of two rows.

use bytemuck::{cast_slice, cast_slice_mut};
use mie_simd::{Isa, MAX_LANES, Simd, dispatch};

use super::{Format, Grid, Packing};
use crate::scratch::Arena;

/// Turns rows into an operand of such a product. Their values must be exact in the dtype that the packing is for.
pub struct Stack<'a> {
    isa: Isa,
    /// Rows of f32 serve as they are.
    pairs: Option<Grid<'a>>,
}

impl<'a> Stack<'a> {
    pub fn new(arena: &mut Arena<'a>, Packing { isa, format }: Packing, rows: usize, columns: usize) -> Self {
        Self {
            isa,
            pairs: (format == Format::Pairs).then(|| Grid::new(arena, rows.div_ceil(2), columns).holding(format)),
        }
    }

    /// What to multiply in place of `source`, which was the last to be loaded.
    pub fn operand<'g>(&'g self, source: &'g Grid<'g>) -> &'g Grid<'g> {
        self.pairs.as_ref().unwrap_or(source)
    }

    /// Takes up the top left corner of `source`. An odd last row pairs with zeros.
    pub fn load(&mut self, source: &Grid, sizes: [usize; 2]) {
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
        if let Some(pairs) = &mut self.pairs {
            dispatch!(self.isa, pair(source, sizes, pairs));
        }
    }
}

#[inline(always)]
fn join<T: bytemuck::Pod>(out: &mut [u32], [first, second]: [&[f32]; 2], pair: impl Fn(T, T) -> u32) {
    for ((out, &low), &high) in out.iter_mut().zip(cast_slice(first)).zip(cast_slice(second)) {
        *out = pair(low, high);
    }
}
