//! Tokens times weights that are read as they are stored.
//!
//! Weights are decoded to f32 in the order of columns that suits their format, and the tokens are permuted to match.
//! How a sum is rounded depends on the format, its blocks and the instruction set alone, so the kernels for few and for
//! many tokens give the same bits.

mod dots;
mod exact;
mod packed;
mod product;
mod quad;
mod rounded;
mod steps;
mod transposed;

use std::ops::Range;

pub use exact::{Codes, ExactProduct};
use mie_core::{Matrix, WeightFormat, WeightMatrix};
use mie_simd::{F8_SHORTFALL, STEP};
pub use product::WeightProduct;
pub use transposed::TransposedProduct;

use crate::Grid;

/// Tokens that share a pass over the weights.
pub const TOKENS_AT_ONCE: usize = 64;
const TALL_BLOCK: usize = 128;

/// From 1 to [`TOKENS_AT_ONCE`] rows of activations.
#[derive(Clone, Copy)]
pub struct Tokens<'t> {
    pub count: usize,
    /// Writes some columns of a token to the start of a grid.
    pub load: &'t dyn Fn(usize, Range<usize>, &mut Grid),
}

/// Some rows and columns of a matrix.
type Part<'p> = (&'p WeightMatrix<'p>, Range<usize>, Range<usize>);

/// Whether 8-bit weights share their scales among so many rows that those are better applied elsewhere. Scaling each
/// weight would take a quarter of the time.
fn has_tall_blocks(weights: &WeightMatrix) -> bool {
    weights.scales.is_some() && weights.format.bits() == 8 && 1 << weights.shifts[0] >= TALL_BLOCK
}

/// Gives each step of `columns` its factor from one row of `scales`, whose blocks are `1 << shift` columns wide.
fn scale_steps(scales: &Matrix, shift: u32, columns: Range<usize>, factors: &mut [f32]) {
    for (factor, column) in factors.iter_mut().zip(columns.step_by(STEP)) {
        *factor = scales.float(0, column >> shift);
    }
}

/// How many times too small a format's weights are decoded.
fn shortfall(format: WeightFormat) -> f32 {
    if format == WeightFormat::E4m3 { F8_SHORTFALL } else { 1.0 }
}

/// Puts back the NaN that decoding e4m3 lost in some rows and columns. `spoiled` gives the column of `sums` that a
/// weight's row and column go to.
#[cold]
fn restore_nan(
    (weights, [rows, columns]): (&WeightMatrix, [Range<usize>; 2]),
    spoiled: impl Fn(usize, usize) -> usize,
    (sums, tokens): (&mut Grid, usize),
) {
    for row in rows {
        for column in columns.clone().filter(|&column| weights.values.int(row, column) & 0x7f == 0x7f) {
            (0..tokens).for_each(|token| sums.at_mut(token, spoiled(row, column))[0] = f32::NAN);
        }
    }
}
