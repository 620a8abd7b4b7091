//! The tile with the indexer's epilogue.

use mie_simd::{Isa, Simd, Vector};

use super::product::product;
use super::{Grid, Lookahead, Product, dispatch_tile};

/// Adds `weights[lane] * relu(product)` to `sums`, for a product of one panel that has no scale.
pub fn add_weighted_relu(isa: Isa, operands: Product, weights: &[f32], sums: &mut Grid, lookahead: &mut Lookahead) {
    assert_eq!(operands.factor, 1.0);
    dispatch_tile!(isa, operands.format, add(operands, weights, sums, lookahead));
}

#[inline(always)]
fn add<S: Simd>(simd: S, operands: Product, weights: &[f32], sums: &mut Grid, lookahead: &mut Lookahead) {
    let (zero, lanes) = (simd.splat(0.0), operands.columns);
    if lanes.is_multiple_of(S::LANES) {
        product::<S, false>(
            simd,
            operands,
            sums,
            lookahead,
            #[inline(always)]
            |dot, sum, lane| zero.max(dot).mul_add(simd.load(&weights[lane..]), sum),
        );
    } else {
        // An idle lane holds 0 times the row, which is NaN for an infinite one.
        product::<S, false>(
            simd,
            operands,
            sums,
            lookahead,
            #[inline(always)]
            |dot, sum, lane| {
                let in_use = !(u32::MAX << (lanes - lane).min(S::LANES)) as u16;
                zero.max(dot.keep_lanes(in_use)).mul_add(simd.load(&weights[lane..]), sum)
            },
        );
    }
}
