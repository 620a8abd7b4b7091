//! Tokens times weights that are read as they are stored.
//!
//! Weights are decoded to f32 in the order of columns that suits their format, and the tokens are permuted to match.
//! How a sum is rounded depends on the format, its blocks and the instruction set alone, so the kernels for few and for
//! many tokens give the same bits.

mod dots;
mod packed;
mod product;
mod quad;
mod rounded;
mod steps;
mod transposed;

use std::ops::Range;

use mie_core::{WeightFormat, WeightMatrix};
use mie_simd::F8_SHORTFALL;
pub use product::WeightProduct;
pub use transposed::TransposedProduct;

use crate::Grid;

/// Tokens that share a pass over the weights.
pub const TOKENS_AT_ONCE: usize = 64;

/// From 1 to [`TOKENS_AT_ONCE`] rows of activations.
#[derive(Clone, Copy)]
pub struct Tokens<'t> {
    pub count: usize,
    /// Writes some columns of a token to the start of a grid.
    pub load: &'t dyn Fn(usize, Range<usize>, &mut Grid),
}

/// Makes up for what decoding e4m3 leaves out: a constant factor, and any NaN that was `lost`. `spoiled` gives the
/// column of `sums` that a weight's row and column go to.
fn complete(
    (weights, [rows, columns]): (&WeightMatrix, [Range<usize>; 2]),
    lost: bool,
    spoiled: impl Fn(usize, usize) -> usize,
    (sums, [tokens, width]): (&mut Grid, [usize; 2]),
) {
    if weights.format != WeightFormat::E4m3 {
        return;
    }
    for token in 0..tokens {
        sums.at_mut(token, 0)[..width].iter_mut().for_each(|sum| *sum *= F8_SHORTFALL);
    }
    for row in rows.filter(|_| lost) {
        for column in columns.clone().filter(|&column| weights.values.int(row, column) & 0x7f == 0x7f) {
            (0..tokens).for_each(|token| sums.at_mut(token, spoiled(row, column))[0] = f32::NAN);
        }
    }
}
