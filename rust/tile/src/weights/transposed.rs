//! `out[t, k] = sum over n of x[t, n] * W[n, k]`, with lanes along `k`.
//!
//! Many tokens use the register tile. Few follow its order: `n` ascends from zero in each block of the depth, and the
//! blocks are added in turn.

use std::array::from_fn;
use std::ops::Range;

use mie_core::WeightMatrix;
use mie_simd::{Decode, Isa, STEP, Vector};

use super::packed::Step;
use super::quad::{LONGEST_COPY, QUAD, Quad, Reader};
use super::steps::{Room, Steps, decode};
use super::{TOKENS_AT_ONCE, Tokens, complete};
use crate::encoding::{Weight, column_at, dispatch_weight};
use crate::many::DEPTH_BLOCK;
use crate::{Arena, Combine, Grid, Lookahead, Product, multiply, pieces};

/// Up to this many tokens, decoding the weights for each is quicker than storing them.
const FEW: usize = 3;
/// Columns that are decoded together for the tile.
const PANEL: usize = 256;
/// Rows by which a prefetch leads.
const AHEAD: isize = 2 * QUAD as isize;

/// The scratch of one worker's products.
pub struct TransposedProduct<'a> {
    isa: Isa,
    reader: Reader<'a>,
    /// One block of the depth: of the tokens, of the weights, and of few tokens' sums.
    tokens: Grid<'a>,
    decoded: Grid<'a>,
    sums: Grid<'a>,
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
            sums: Grid::new(arena, FEW, LONGEST_COPY),
        }
    }

    /// Gives each token a row of `out`: its products with `columns` of the weights.
    pub fn multiply(&mut self, tokens: Tokens, weights: &WeightMatrix, columns: Range<usize>, out: &mut Grid) {
        #[inline(always)]
        fn restore<S: Decode, F: Weight>(_: S, _: F, out: &mut Grid, [tokens, steps]: [usize; 2]) {
            for token in (0..tokens).filter(|_| F::ways::<S>() > 1) {
                for step in &mut out.at_mut(token, 0).as_chunks_mut::<STEP>().0[..steps] {
                    for (place, value) in { *step }.into_iter().enumerate() {
                        step[column_at::<S, F>(place)] = value;
                    }
                }
            }
        }
        assert!(columns.start.is_multiple_of(STEP));
        let (depth, steps, mut lost) = (weights.values.rows(), columns.len().div_ceil(STEP), false);
        (0..tokens.count).for_each(|token| out.at_mut(token, 0)[..steps * STEP].fill(0.0));
        for rows in pieces(0..depth, DEPTH_BLOCK) {
            (0..tokens.count).for_each(|token| (tokens.load)(token, rows.clone(), &mut self.tokens.from(token, 0)));
            let is_few = tokens.count <= FEW && rows.len().is_multiple_of(QUAD);
            for part in pieces(columns.clone(), if is_few { LONGEST_COPY } else { PANEL }) {
                let (out, part) = (&mut out.from(0, part.start - columns.start), [rows.clone(), part]);
                lost |= if is_few {
                    self.add_in_place(tokens.count, weights, part, out)
                } else {
                    self.add_decoded(tokens.count, weights, part, out)
                };
            }
        }
        dispatch_weight!(self.isa, (weights.format, true), restore(out, [tokens.count, steps]));
        let spoiled = |_, column| column - columns.start;
        complete((weights, [0..depth, columns.clone()]), lost, spoiled, (out, [tokens.count, columns.len()]));
    }

    fn add_in_place(
        &mut self,
        tokens: usize,
        weights: &WeightMatrix,
        [rows, columns]: [Range<usize>; 2],
        out: &mut Grid,
    ) -> bool {
        let (width, ahead, mut lost) =
            (columns.len().next_multiple_of(STEP), weights.values.row_step().wrapping_mul(AHEAD), false);
        (0..tokens).for_each(|token| self.sums.at_mut(token, 0)[..width].fill(0.0));
        for first in rows.clone().step_by(QUAD) {
            let quad = self.reader.quad(weights, (from_fn(|at| first + at), columns.clone()), ahead, false);
            for token in 0..tokens {
                let factors = *self.tokens.at(token, first - rows.start).first_chunk().expect("a whole quad");
                lost |= add_quad(self.isa, &quad, factors, self.sums.at_mut(token, 0).as_chunks_mut().0);
            }
        }
        out.add(self.isa, [tokens, width], &self.sums);
        lost
    }

    fn add_decoded(
        &mut self,
        tokens: usize,
        weights: &WeightMatrix,
        [rows, columns]: [Range<usize>; 2],
        out: &mut Grid,
    ) -> bool {
        let (ahead, mut lost) = (weights.values.row_step().wrapping_mul(AHEAD), false);
        for first in rows.clone().step_by(QUAD) {
            let own = (from_fn(|at| (first + at).min(rows.end - 1)), columns.clone());
            let quad = self.reader.quad(weights, own, ahead, false);
            lost |= decode(self.isa, &quad, &mut self.decoded.from(first - rows.start, 0));
        }
        let operands =
            Product::new(&self.tokens, &self.decoded, [tokens, rows.len(), columns.len().next_multiple_of(STEP)]);
        multiply(self.isa, operands, Combine::Add, out, &mut Lookahead::default());
        lost
    }
}

/// Adds each row of a quad, times its factor, to `sums`. Says whether it lost a NaN.
fn add_quad(isa: Isa, quad: &Quad, factors: [f32; QUAD], sums: &mut [Step]) -> bool {
    #[inline(always)]
    fn add<S: Decode, F: Weight>(simd: S, format: F, quad: &Quad, factors: [f32; QUAD], sums: &mut [Step]) -> bool {
        let room = &mut Room::default();
        let mut steps = Steps::new(simd, format, quad, room);
        for (step, sums) in sums[..steps.count()].iter_mut().enumerate() {
            let (current, mut held) = (steps.take(step), *sums);
            for (row, factor) in factors.into_iter().enumerate() {
                for (at, sum) in held.chunks_exact_mut(S::LANES).enumerate() {
                    simd.splat(factor).mul_add(current.vector(row, at), simd.load(sum)).store(sum);
                }
            }
            *sums = held;
        }
        steps.lost_nan()
    }
    dispatch_weight!(isa, (quad.format, true), add(quad, factors, sums))
}
