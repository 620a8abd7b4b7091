//! Dot products with lanes along the columns.
//!
//! In both kernels a token and a row have one vector of sums, which takes the vectors of a *segment* of columns in order.
//! Its lanes are then added up, and that is added to the total.

use std::ops::Range;

use mie_simd::{CACHE_LINE_BYTES, Decode, Isa, STEP, Simd, Vector, dispatch, prefetch};

use super::packed::{Packed, Step};
use super::quad::{QUAD, Quad};
use super::steps::{Current, Room, Steps};
use crate::encoding::{Weight, dispatch_weight};
use crate::{Grid, pieces};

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

/// Room for the staged steps of a segment, and one more.
pub type SegmentRoom = Room<{ 2 * TILE_WEIGHTS / QUAD / STEP }>;

/// Adds a quad's products with each token to its `totals`. Weights go from memory to the multiplier without being stored
/// as f32. Says whether it lost a NaN.
pub fn dot_in_place(
    isa: Isa,
    quad: &Quad,
    tokens: &Packed,
    room: &mut SegmentRoom,
    totals: &mut [[f32; QUAD]],
) -> bool {
    #[inline(always)]
    fn one_tile<S: Decode, F: Weight, const T: usize>(
        simd: S,
        format: F,
        quad: &Quad,
        tokens: &[[Step; T]],
        totals: &mut [[f32; QUAD]],
    ) -> bool {
        let room = &mut <Room>::default();
        let mut steps = Steps::new(simd, format, quad, room);
        for own in pieces(0..steps.count(), segment::<S>() / STEP) {
            add_segment::<S, F, T, true, _>(simd, (&mut steps, own.start), &tokens[own], totals);
        }
        steps.lost_nan()
    }
    /// Later tiles find a segment staged, and in L1.
    #[inline(always)]
    fn several_tiles<S: Decode, F: Weight>(
        simd: S,
        format: F,
        quad: &Quad,
        tokens: &Packed,
        room: &mut SegmentRoom,
        totals: &mut [[f32; QUAD]],
    ) -> bool {
        let mut steps = Steps::new(simd, format, quad, room);
        for own in pieces(0..steps.count(), segment::<S>() / STEP) {
            for (first, size, tokens) in tokens.tiles(own.clone()) {
                let (steps, totals) = ((&mut steps, own.start), &mut totals[first..]);
                match (first, size) {
                    (0, _) => add_segment::<S, F, IN_PLACE_TOKENS, true, _>(simd, steps, tokens.as_chunks().0, totals),
                    (_, 1) => add_segment::<S, F, 1, false, _>(simd, steps, tokens.as_chunks().0, totals),
                    _ => add_segment::<S, F, IN_PLACE_TOKENS, false, _>(simd, steps, tokens.as_chunks().0, totals),
                }
            }
        }
        steps.lost_nan()
    }
    let (format, is_scaled, all) = (quad.format, quad.is_scaled(), tokens.values());
    match tokens.tokens() {
        1 => dispatch_weight!(isa, (format, is_scaled), one_tile(quad, all.as_chunks::<1>().0, totals)),
        IN_PLACE_TOKENS => {
            dispatch_weight!(isa, (format, is_scaled), one_tile(quad, all.as_chunks::<IN_PLACE_TOKENS>().0, totals))
        }
        _ => dispatch_weight!(isa, (format, is_scaled), several_tiles(quad, tokens, room, totals)),
    }
}

/// The steps from `first` on, for one tile of tokens.
#[inline(always)]
fn add_segment<S: Decode, F: Weight, const T: usize, const IS_NEW: bool, const RING: usize>(
    simd: S,
    (steps, first): (&mut Steps<S, F, RING>, usize),
    tokens: &[[Step; T]],
    totals: &mut [[f32; QUAD]],
) {
    let mut sums = [[simd.splat(0.0); QUAD]; T];
    for (step, tokens) in (first..steps.count()).zip(tokens) {
        add_step(simd, steps.take::<IS_NEW>(step), tokens, &mut sums);
    }
    for (totals, sums) in totals[..T].iter_mut().zip(sums) {
        add_lanes(simd, sums, totals);
    }
}

#[inline(always)]
fn add_step<S: Decode, F: Weight, const T: usize>(
    simd: S,
    current: Current<S, F>,
    tokens: &[Step; T],
    sums: &mut [[S::V; QUAD]; T],
) {
    // Taking rows in turn hides their latency, but decoding nibbles takes registers for each.
    let together = match (size_of::<F::Step>() < STEP, T) {
        (true, 1) if F::LOOKS_UP => 2,
        (true, 2..) => 1,
        _ => QUAD,
    };
    // Unsettled sums get spilled. But the vectors of a step of nibbles or bf16 share work, which settling would undo.
    let (vectors, is_shared) = (STEP / S::LANES, together < QUAD || size_of::<F::Step>() > STEP);
    for first in (0..QUAD / together).map(|group| group * together) {
        for at in 0..vectors {
            for row in first..first + together {
                let weights = current.vector(row, at);
                for (sums, token) in sums.iter_mut().zip(tokens) {
                    sums[row] = weights.mul_add(simd.load(&token[at * S::LANES..]), sums[row]);
                }
            }
            for sums in sums.iter_mut().filter(|_| !is_shared || at + 1 == vectors) {
                for sum in &mut sums[first..first + together] {
                    *sum = sum.settled();
                }
            }
        }
    }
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
