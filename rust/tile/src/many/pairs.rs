//! Products whose depth runs down a grid's rows. In pairs, each slot then takes one column of two rows.

use bytemuck::{cast_slice, cast_slice_mut};
use mie_simd::{Isa, MAX_LANES, Simd, Vector, dispatch};

use super::Packing;
use crate::grid::Format;
use crate::{Arena, Grid};

/// Turns rows into an operand of such a product. In pairs, f32 values are rounded to bf16.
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
    #[inline]
    pub fn operand<'g>(&'g self, source: &'g Grid<'g>) -> &'g Grid<'g> {
        self.pairs.as_ref().unwrap_or(source)
    }

    /// Takes up the top left corner of `source`. An odd last row pairs with zeros.
    pub fn load(&mut self, source: &Grid, sizes: [usize; 2]) {
        #[inline(always)]
        fn pair<S: Simd>(simd: S, source: &Grid, [rows, columns]: [usize; 2], grid: &mut Grid) {
            let columns = columns.next_multiple_of(MAX_LANES);
            for row in (0..rows).step_by(2) {
                let (out, has_second) = (&mut grid.at_mut(row / 2, 0)[..columns], row + 1 < rows);
                let (first, second) = (source.at(row, 0), source.at(row + usize::from(has_second), 0));
                if source.format == Format::F32 {
                    for (at, out) in out.chunks_exact_mut(S::LANES).enumerate() {
                        let odd = if has_second { simd.load(&second[at * S::LANES..]) } else { simd.splat(0.0) };
                        simd.load(&first[at * S::LANES..]).store_split_bf16(odd, cast_slice_mut(out));
                    }
                    continue;
                }
                let halves = cast_slice::<_, u16>(first).iter().zip(cast_slice::<_, u16>(second));
                for (out, (&low, &high)) in cast_slice_mut::<_, u32>(out).iter_mut().zip(halves) {
                    *out = u32::from(low) | if has_second { u32::from(high) << 16 } else { 0 };
                }
            }
        }
        if let Some(pairs) = &mut self.pairs {
            dispatch!(self.isa, pair(source, sizes, pairs));
        }
    }
}
