//! Products whose weights are 0 where a mask hides the other operand. In the tile, 0 times a hidden NaN would be NaN.

use mie_simd::{Isa, Simd, Vector, dispatch};

use super::product::DEPTH_BLOCK;
use super::{Combine, Product, multiply};
use crate::grid::Format;
use crate::{Grid, Lookahead};

/// The operand that holds the weights.
#[derive(Clone, Copy)]
pub enum Weights {
    Left,
    Right,
}

impl Grid<'_> {
    /// Whether the top left corner holds an infinity or a NaN.
    pub fn has_non_finite(&self, isa: Isa, [rows, columns]: [usize; 2]) -> bool {
        #[inline(always)]
        fn scan<S: Simd>(simd: S, grid: &Grid, rows: usize, columns: usize) -> bool {
            let (infinity, whole) = (simd.splat(f32::INFINITY), columns - columns % S::LANES);
            let (mut finite_lanes, mut finite_tails) = (u16::MAX, true);
            for row in 0..rows {
                let (vectors, tail) = grid.at(row, 0)[..columns].split_at(whole);
                for vector in vectors.chunks_exact(S::LANES) {
                    finite_lanes &= simd.load(vector).abs().less_bits(infinity);
                }
                finite_tails &= tail.iter().all(|value| value.is_finite());
            }
            !finite_tails || (finite_lanes.trailing_ones() as usize) < S::LANES
        }
        dispatch!(isa, scan(self, rows, columns))
    }
}

/// [`multiply`], leaving out the terms in which `skip_zero` names a weight of 0. That is slow, so callers ask for it only
/// when the other operand is not finite. It adds in the tile's order, and so gives unaffected sums the tile's bits.
#[inline]
pub fn multiply_masked(
    isa: Isa,
    operands: Product,
    skip_zero: Option<Weights>,
    combine: Combine,
    out: &mut Grid,
    lookahead: &mut Lookahead,
) {
    #[inline(always)]
    fn skipping<S: Simd>(simd: S, operands: Product, weights: Weights, combine: Combine, out: &mut Grid) {
        assert!(operands.depth <= DEPTH_BLOCK && operands.format == Format::F32);
        let zero = simd.splat(0.0);
        for column in (0..operands.columns).step_by(S::LANES) {
            for (row, old) in out.vectors_mut::<S>(column, operands.rows).enumerate() {
                let mut sum = zero;
                for step in 0..operands.depth {
                    let left =
                        simd.splat(operands.left[row * operands.left_row_step + step * operands.left_depth_step]);
                    let right = simd.load(&operands.right[step * operands.right_pitch + column..]);
                    let weight = if let Weights::Left = weights { left } else { right };
                    sum = weight.abs().if_less(simd.splat(f32::from_bits(1)), sum, left.mul_add(right, sum));
                }
                match combine {
                    Combine::Overwrite => sum,
                    Combine::Add => simd.load(old) + sum,
                    Combine::Rescale(factors) => simd.load(old).mul_add(simd.load(&factors[column..]), sum),
                }
                .store(old);
            }
        }
    }
    match skip_zero {
        Some(weights) => dispatch!(isa, skipping(operands, weights, combine, out)),
        None => multiply(isa, operands, combine, out, lookahead),
    }
}
