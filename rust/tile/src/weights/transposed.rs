//! `out[t, k] = sum over n of x[t, n] * W[n, k]`, with lanes along `k`.
//!
//! Many tokens use the register tile. Few follow its order: `n` ascends from zero in each block of the depth, and the
//! blocks are added in turn. Where a block's rows share their scales, those multiply its sums.

use std::array::from_fn;
use std::ops::Range;

use mie_core::WeightMatrix;
use mie_simd::{Decode, Isa, STEP, Vector};

use super::packed::Step;
use super::quad::{LONGEST_COPY, QUAD, Quad, Reader};
use super::steps::{Room, Steps, decode_rows};
use super::{Part, TOKENS_AT_ONCE, Tokens, has_tall_blocks, restore_nan, scale_steps, shortfall};
use crate::encoding::{Weight, column_at, dispatch_weight};
use crate::many::DEPTH_BLOCK;
use crate::{Arena, Combine, Grid, Lookahead, Product, multiply, pieces};

/// Up to this many tokens, decoding the weights for each is quicker than storing them.
const FEW: usize = 3;
/// Columns that are decoded together for the tile.
const PANEL: usize = 256;

/// A prefetch leads by two quads of rows.
fn ahead(weights: &WeightMatrix) -> isize {
    weights.values.row_step().wrapping_mul(2 * QUAD as isize)
}

/// The scratch of one worker's products.
pub struct TransposedProduct<'a> {
    isa: Isa,
    reader: Reader<'a>,
    /// One block of the depth: of the tokens, of the weights, and of their sums.
    tokens: Grid<'a>,
    decoded: Grid<'a>,
    sums: &'a mut [f32],
}

impl<'a> TransposedProduct<'a> {
    /// A product's first column is a multiple of this, and it may overwrite its result up to the next one past its last.
    pub const ALIGNMENT: usize = STEP;

    pub fn new(arena: &mut Arena<'a>, isa: Isa) -> Self {
        Self {
            isa,
            reader: Reader::new(arena, isa),
            tokens: Grid::new(arena, TOKENS_AT_ONCE, DEPTH_BLOCK),
            decoded: Grid::new(arena, DEPTH_BLOCK, PANEL),
            sums: arena.slice(&[TOKENS_AT_ONCE, PANEL + STEP / 2]),
        }
    }

    /// Gives each token a row of `out`: its products with `columns` of the weights.
    pub fn multiply(&mut self, tokens: Tokens, weights: &WeightMatrix, columns: Range<usize>, out: &mut Grid) {
        assert!(columns.start.is_multiple_of(STEP));
        let (depth, mut lost) = (weights.values.rows(), false);
        let sum_scales = weights.scales.filter(|_| has_tall_blocks(weights));
        let bare = &WeightMatrix { scales: weights.scales.filter(|_| sum_scales.is_none()), ..*weights };
        for token in (0..tokens.count).filter(|_| depth == 0) {
            out.at_mut(token, 0)[..columns.len()].fill(0.0);
        }
        for rows in pieces(0..depth, sum_scales.map_or(DEPTH_BLOCK, |_| DEPTH_BLOCK.min(1 << weights.shifts[0]))) {
            (0..tokens.count).for_each(|token| (tokens.load)(token, rows.clone(), &mut self.tokens.from(token, 0)));
            let is_few = tokens.count <= FEW && rows.len().is_multiple_of(QUAD);
            let (width, mut factors) = (if is_few { LONGEST_COPY } else { PANEL }, [1.0; LONGEST_COPY / STEP]);
            for own in pieces(columns.clone(), width) {
                if let Some(scales) = &sum_scales {
                    let block = rows.start >> weights.shifts[0];
                    scale_steps(&scales.slice_rows(block..block + 1), weights.shifts[1], own.clone(), &mut factors);
                }
                let (sums, part) =
                    (&mut Grid::over(self.sums).with_pitch(width + STEP / 2), (bare, rows.clone(), own.clone()));
                lost |= if is_few {
                    sum_in_place(self.isa, &mut self.reader, (&self.tokens, tokens.count), part, sums)
                } else {
                    let lost =
                        decode_rows(self.isa, &mut self.reader, part, rows.len(), ahead(weights), &mut self.decoded);
                    let sizes = [tokens.count, rows.len(), own.len().next_multiple_of(STEP)];
                    let operands = Product::new(&self.tokens, &self.decoded, sizes);
                    multiply(self.isa, operands, Combine::Overwrite, sums, &mut Lookahead::default());
                    lost
                };
                let (factors, out) =
                    (&factors[..own.len().div_ceil(STEP)], &mut out.from(0, own.start - columns.start));
                let block = Block {
                    sums,
                    tokens: tokens.count,
                    factors,
                    shortfall: shortfall(weights.format),
                    is_first: rows.start == 0,
                };
                dispatch_weight!(self.isa, (weights.format, true), join(&block, out));
            }
        }
        if lost {
            restore_nan(
                (weights, [0..depth, columns.clone()]),
                |_, column| column - columns.start,
                (out, tokens.count),
            );
        }
    }
}

/// The sums of one block of the depth, in the order of their format, with a factor for each step.
struct Block<'b> {
    sums: &'b Grid<'b>,
    tokens: usize,
    factors: &'b [f32],
    shortfall: f32,
    is_first: bool,
}

/// Adds a block to those before it, in the stored order of columns.
#[inline(always)]
fn join<S: Decode, F: Weight>(simd: S, _: F, block: &Block, out: &mut Grid) {
    for token in 0..block.tokens {
        let sums = block.sums.at(token, 0).as_chunks::<STEP>().0.iter().zip(block.factors);
        for ((&sums, &factor), out) in
            sums.zip(&mut out.at_mut(token, 0).as_chunks_mut::<STEP>().0[..block.factors.len()])
        {
            let mut ordered = [0.0; STEP];
            for (place, sum) in sums.into_iter().enumerate() {
                ordered[column_at::<S, F>(place)] = sum;
            }
            for (sums, out) in ordered.chunks_exact(S::LANES).zip(out.chunks_exact_mut(S::LANES)) {
                let earlier = if block.is_first { simd.splat(0.0) } else { simd.load(out) };
                (simd.load(sums) * simd.splat(block.shortfall)).mul_add(simd.splat(factor), earlier).store(out);
            }
        }
    }
}

/// The part's rows are whole quads. Says whether it lost a NaN.
fn sum_in_place(isa: Isa, reader: &mut Reader, (tokens, count): (&Grid, usize), part: Part, sums: &mut Grid) -> bool {
    let ((weights, rows, columns), mut lost) = (part, false);
    (0..count).for_each(|token| sums.at_mut(token, 0)[..columns.len().next_multiple_of(STEP)].fill(0.0));
    for first in rows.clone().step_by(QUAD) {
        let quad = reader.quad(weights, (from_fn(|at| first + at), columns.clone()), ahead(weights), false);
        for token in 0..count {
            let factors = *tokens.at(token, first - rows.start).first_chunk().expect("a whole quad");
            lost |= add_quad(isa, &quad, factors, sums.at_mut(token, 0).as_chunks_mut().0);
        }
    }
    lost
}

/// Adds each row of a quad, times its factor, to `sums`. Says whether it lost a NaN.
fn add_quad(isa: Isa, quad: &Quad, factors: [f32; QUAD], sums: &mut [Step]) -> bool {
    #[inline(always)]
    fn add<S: Decode, F: Weight>(simd: S, format: F, quad: &Quad, factors: [f32; QUAD], sums: &mut [Step]) -> bool {
        let room = &mut <Room>::default();
        let mut steps = Steps::new(simd, format, quad, room);
        for (step, sums) in sums[..steps.count()].iter_mut().enumerate() {
            let (current, mut held) = (steps.take::<true>(step), *sums);
            for (row, factor) in factors.into_iter().enumerate() {
                for (at, sum) in held.chunks_exact_mut(S::LANES).enumerate() {
                    simd.splat(factor).mul_add(current.vector(row, at), simd.load(sum)).store(sum);
                }
            }
            *sums = held;
        }
        steps.lost_nan()
    }
    dispatch_weight!(isa, (quad.format, quad.is_scaled()), add(quad, factors, sums))
}
