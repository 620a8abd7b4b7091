//! The tile with the indexer's epilogue.

use std::convert::identity;

use mie_simd::{Isa, Simd, Vector, inlined};

use super::Product;
use super::product::{dispatch_tile, product};
use crate::{Grid, Lookahead};

/// Adds `weights[lane] * relu(product)` to `sums`, for a product of one panel that has no scale.
pub fn add_weighted_relu(isa: Isa, operands: Product, weights: &[f32], sums: &mut Grid, lookahead: &mut Lookahead) {
    assert_eq!(operands.factor, 1.0);
    dispatch_tile!(isa, operands.format, add(operands, weights, sums, lookahead));
}

#[inline(always)]
pub(super) fn add_relu<S: Simd>(simd: S, dot: S::V, weights: &[f32], sum: S::V) -> S::V {
    simd.splat(0.0).max(dot).mul_add(simd.load(weights), sum)
}

#[inline(always)]
fn add<S: Simd>(simd: S, operands: Product, weights: &[f32], sums: &mut Grid, lookahead: &mut Lookahead) {
    let lanes = operands.columns;
    let add = identity(inlined!(|dot, sum, lane| add_relu(simd, dot, &weights[lane..], sum)));
    if lanes.is_multiple_of(S::LANES) {
        return product::<S, false>(simd, operands, sums, lookahead, add);
    }
    // An idle lane holds 0 times the row, which is NaN for an infinite one.
    let in_use = |lane: usize| !(u32::MAX << (lanes - lane).min(S::LANES)) as u16;
    let masked = identity(inlined!(|dot: S::V, sum, lane| add(dot.keep_lanes(in_use(lane)), sum, lane)));
    product::<S, false>(simd, operands, sums, lookahead, masked);
}
