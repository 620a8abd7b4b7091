//! Dot products with lanes along the columns.
//!
//! In both kernels a token and a row have one vector of sums, which takes the vectors of a *segment* of columns in order.
//! Its lanes are then added up, and that is added to the total.

use std::ops::Range;

use mie_simd::{CACHE_LINE_BYTES, Decode, Isa, STEP, Simd, Vector, dispatch, prefetch};

use super::packed::{Packed, Step};
use super::quad::{QUAD, Quad};
use super::steps::{Room, Steps};
use crate::Grid;
use crate::encoding::{Weight, dispatch_weight};

/// A segment of a tile's rows is this many decoded weights, which stay in L1 while the tokens pass.
pub const TILE_WEIGHTS: usize = 4096;
pub const MAX_TILE_ROWS: usize = 2 * QUAD;
pub const TILE_TOKENS: usize = 3;
/// Decoding needs registers too.
pub const IN_PLACE_TOKENS: usize = 2;

/// With three tokens, these leave four registers for operands, or eight.
const fn tile_rows<S: Simd>() -> usize {
    2 * S::TILE_VECTORS
}

const fn segment<S: Simd>() -> usize {
    TILE_WEIGHTS / tile_rows::<S>()
}

/// The rows of a tile, and the columns of a segment.
pub fn tile_shape(isa: Isa) -> [usize; 2] {
    fn shape<S: Simd>(_: S) -> [usize; 2] {
        [tile_rows::<S>(), segment::<S>()]
    }
    dispatch!(isa, shape())
}

/// Adds a quad's products with `tokens`, `[steps, T]`, to `totals`. Weights go from memory to the multiplier without a
/// store. Says whether it lost a NaN.
pub fn dot_in_place<const T: usize>(
    isa: Isa,
    quad: &Quad,
    tokens: &[[Step; T]],
    totals: &mut [[f32; QUAD]; T],
) -> bool {
    #[inline(always)]
    fn dot<S: Decode, F: Weight, const T: usize>(
        simd: S,
        format: F,
        quad: &Quad,
        tokens: &[[Step; T]],
        totals: &mut [[f32; QUAD]; T],
    ) -> bool {
        let room = &mut Room::default();
        let mut steps = Steps::new(simd, format, quad, room);
        let (tokens, mut step, vectors) = (&tokens[..steps.count()], 0, STEP / S::LANES);
        // Taking the rows in turn hides their latency, but two tokens leave no registers for four rows of nibbles.
        let in_turn = T == 1 || size_of::<F::Step>() >= STEP;
        while step < tokens.len() {
            let (mut sums, end) = ([[simd.splat(0.0); QUAD]; T], tokens.len().min(step + segment::<S>() / STEP));
            while step < end {
                let current = steps.take(step);
                for outer in 0..if in_turn { vectors } else { QUAD } {
                    for inner in 0..if in_turn { QUAD } else { vectors } {
                        let (at, row) = if in_turn { (outer, inner) } else { (inner, outer) };
                        let weights = current.vector(row, at);
                        for (sums, token) in sums.iter_mut().zip(&tokens[step]) {
                            sums[row] = weights.mul_add(simd.load(&token[at * S::LANES..]), sums[row]);
                        }
                    }
                }
                step += 1;
            }
            for (totals, sums) in totals.iter_mut().zip(sums) {
                add_lanes(simd, sums, totals);
            }
        }
        steps.lost_nan()
    }
    dispatch_weight!(isa, (quad.format, quad.is_scaled()), dot(quad, tokens, totals))
}

#[inline(always)]
fn add_lanes<S: Decode>(simd: S, sums: [S::V; QUAD], totals: &mut [f32]) {
    let sums = simd.sum_four(sums);
    for (total, sum) in totals[..QUAD].iter_mut().zip(sums) {
        *total += sum;
    }
}

/// The stored weights of the next tile, which are fetched during this one's.
#[derive(Clone, Copy)]
pub struct Next {
    pub address: usize,
    pub row_step: isize,
    pub row_bytes: usize,
}

/// Adds the products of one decoded segment of a tile's rows with every token to the start of the token's row of `totals`.
pub fn dot_decoded(isa: Isa, weights: &Grid, (tokens, steps): (&Packed, Range<usize>), next: Next, totals: &mut Grid) {
    #[inline(always)]
    fn dot<S: Decode>(
        simd: S,
        weights: &Grid,
        tokens: &Packed,
        steps: Range<usize>,
        mut next: Next,
        totals: &mut Grid,
    ) {
        let count = steps.len();
        // Each step of each tile asks for this many more bytes of every row, so that memory is busy throughout.
        let pace = next.row_bytes.div_ceil(count * tokens.tokens().div_ceil(TILE_TOKENS)).min(CACHE_LINE_BYTES);
        assert!(weights.pitch == segment::<S>() + STEP / 2 && count <= segment::<S>() / STEP);
        for (first, size, tokens) in tokens.tiles(steps) {
            let totals = &mut totals.from(first, 0);
            match size {
                TILE_TOKENS => tile::<S, TILE_TOKENS>(simd, weights.data, tokens.as_chunks().0, (next, pace), totals),
                _ => tile::<S, 2>(simd, weights.data, tokens.as_chunks().0, (next, pace), totals),
            }
            next.address = next.address.wrapping_add(count * pace);
        }
    }
    assert!(tokens.tokens() >= 2);
    dispatch!(isa, dot(weights, tokens, steps, next, totals));
}

#[inline(always)]
fn tile<S: Decode, const T: usize>(
    simd: S,
    weights: &[f32],
    tokens: &[[Step; T]],
    (mut next, pace): (Next, usize),
    totals: &mut Grid,
) {
    let (rows, pitch) = (tile_rows::<S>(), segment::<S>() + STEP / 2);
    let (weights, tokens) = (&weights[..rows * pitch], &tokens[..tokens.len().min(segment::<S>() / STEP)]);
    let mut sums = [[[simd.splat(0.0); QUAD]; MAX_TILE_ROWS / QUAD]; T];
    for (step, tokens) in tokens.iter().enumerate() {
        for row in 0..rows {
            prefetch(next.address.wrapping_add_signed(next.row_step.wrapping_mul(row as isize)));
        }
        next.address = next.address.wrapping_add(pace);
        for at in 0..STEP / S::LANES {
            let mut factors = [simd.splat(0.0); T];
            for (factor, token) in factors.iter_mut().zip(tokens) {
                *factor = simd.load(&token[at * S::LANES..]);
            }
            for row in 0..rows {
                let weights = simd.load(&weights[row * pitch + step * STEP + at * S::LANES..]);
                for (sums, factor) in sums.iter_mut().zip(factors) {
                    sums[row / QUAD][row % QUAD] = weights.mul_add(factor, sums[row / QUAD][row % QUAD]);
                }
            }
        }
    }
    for (token, sums) in sums.iter().enumerate() {
        for (quad, &sums) in sums[..rows / QUAD].iter().enumerate() {
            add_lanes(simd, sums, totals.at_mut(token, quad * QUAD));
        }
    }
}
