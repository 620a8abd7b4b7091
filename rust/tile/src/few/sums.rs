//! The second product: weighted sums of values.

use std::convert::identity;
use std::ops::Range;

use mie_core::{Stacked, Write};
use mie_simd::{Isa, MAX_LANES, Simd, Vector, dispatch, inlined};

use super::ahead::{Ahead, Pacer, STREAMS};
use super::block::{Block, MAX_BLOCK, dispatch_block, largest_block, read};
use super::lines::Lines;
use crate::encoding::{Bf16, Decoded, Element, Encoding, F16, F32, Float};
use crate::{Arena, Grid, dispatch_float};

/// Blocks of weighted sums of values, each `[steps, block, 2, lanes]`.
pub struct FewSums<'a> {
    isa: Isa,
    encoding: Encoding,
    steps: usize,
    block: usize,
    /// Blocks that have had values, which come in order. The others stand for zeros, whatever they hold.
    begun: usize,
    sums: &'a mut [f32],
}

impl<'a> FewSums<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa, encoding: Encoding, [rows, columns]: [usize; 2]) -> Self {
        let steps = columns.div_ceil(2 * isa.lanes());
        let sums = arena.slice(&[rows.next_multiple_of(largest_block(isa)), steps, 2 * isa.lanes()]);
        Self { isa, encoding, steps, block: 1, begun: 0, sums }
    }

    fn range(&self, at: usize) -> Range<usize> {
        let size = self.steps * self.block * 2 * self.isa.lanes();
        at * size..(at + 1) * size
    }

    /// Room for [`Self::store`].
    pub fn stage(arena: &mut Arena<'a>, isa: Isa, columns: usize) -> Grid<'a> {
        Grid::new(arena, MAX_BLOCK, columns.next_multiple_of(2 * isa.lanes()))
    }

    #[inline]
    pub fn block(&self) -> usize {
        self.block
    }

    #[inline]
    pub fn clear(&mut self, block: usize) {
        (self.block, self.begun) = (block, 0);
    }

    /// Multiplies block `at` by a factor for each row, and adds the values in `range` with `[keys, block]` weights.
    pub fn add(
        &mut self,
        at: usize,
        factors: &[f32],
        weights: &[f32],
        (values, ahead): (&Lines, Ahead),
        range: Range<usize>,
    ) {
        values.expect_isa(self.isa);
        assert!(values.steps() >= self.steps && values.encoding() == self.encoding);
        let part = (
            Values { steps: self.steps, rows: &values.listed()[range.clone()] },
            ahead.for_block(self.block).share(range, values.len()),
        );
        assert!(at <= self.begun);
        let (sums, factors) = (self.range(at), (at < self.begun).then_some(factors));
        self.begun = self.begun.max(at + 1);
        let (isa, block, sums) = (self.isa, self.block, &mut self.sums[sums]);
        match self.encoding {
            Encoding::Bf16 => dispatch_block!(isa, Bf16, block, add(factors, weights, part, sums)),
            Encoding::F16 => dispatch_block!(isa, F16, block, add(factors, weights, part, sums)),
            Encoding::F32 => dispatch_block!(isa, F32 {}, block, add(factors, weights, part, sums)),
            Encoding::Decoded => dispatch_block!(isa, Decoded {}, block, add(factors, weights, part, sums)),
            Encoding::E4m3 | Encoding::Staged => panic!("only keys are read as e4m3"),
        }
    }

    /// Replaces block `at` with `factors[0] * self + factors[1] * later`, with factors for each row.
    pub fn merge(&mut self, at: usize, factors: [&[f32]; 2], later: &FewSums) {
        #[inline(always)]
        fn merge<S: Simd>(simd: S, block: usize, factors: [&[f32]; 2], sums: &mut [f32], terms: &[f32]) {
            let step = 2 * S::LANES;
            for (sums, terms) in sums.chunks_exact_mut(block * step).zip(terms.chunks_exact(block * step)) {
                for (row, (sums, terms)) in sums.chunks_exact_mut(step).zip(terms.chunks_exact(step)).enumerate() {
                    let (old, new) = (simd.splat(factors[0][row]), simd.splat(factors[1][row]));
                    for (sum, term) in sums.chunks_exact_mut(S::LANES).zip(terms.chunks_exact(S::LANES)) {
                        simd.load(sum).mul_add(old, simd.load(term) * new).store(sum);
                    }
                }
            }
        }
        assert!(self.isa == later.isa && at < self.begun.min(later.begun));
        let range = self.range(at);
        dispatch!(self.isa, merge(self.block, factors, &mut self.sums[range.clone()], &later.sums[range]));
    }

    /// Rounds block `at`, over a divisor for each row, into `out`.
    pub fn store(&mut self, at: usize, divisors: &[f32], stage: &mut Grid, out: Stacked<Write>) {
        #[inline(always)]
        fn restore<S: Simd, E: Float>(simd: S, _: E, sums: &[f32], divisors: &[f32], stage: &mut Grid) {
            let width = 2 * S::LANES;
            for (step, sums) in sums.chunks_exact(divisors.len() * width).enumerate() {
                for (row, (sums, &divisor)) in sums.chunks_exact(width).zip(divisors).enumerate() {
                    let divisor = simd.splat(divisor);
                    let quotients = [simd.load(sums) / divisor, simd.load(&sums[S::LANES..]) / divisor];
                    E::restore::<S>(quotients, stage.at_mut(row, step * width));
                }
            }
        }
        let range = self.range(at);
        if at >= self.begun {
            self.sums[range.clone()].fill(0.0);
        }
        dispatch_float!(self.isa, self.encoding, restore(&self.sums[range], &divisors[..self.block], stage));
        out.pieces().for_each(|(row, out)| stage.from(row, 0).store(self.isa, out));
    }
}

/// Addresses of rows that have at least `steps`.
#[derive(Clone, Copy)]
struct Values<'a> {
    steps: usize,
    rows: &'a [usize],
}

#[inline(always)]
fn add<S: Simd, E: Element, const R: usize>(
    simd: S,
    _: E,
    _: Block<R>,
    factors: Option<&[f32]>,
    weights: &[f32],
    (values, ahead): (Values, Ahead),
    sums: &mut [f32],
) {
    /// `STEPS` steps from `first` on.
    #[inline(always)]
    fn strip<S: Simd, E: Element, const R: usize, const STEPS: usize>(
        simd: S,
        (factors, weights): (Option<&[f32]>, &[f32]),
        (values, pacer): (Values, &mut Pacer),
        first: usize,
        out: &mut [f32],
    ) -> usize {
        assert!(first + STEPS <= values.steps);
        let out = &mut out[first * R * 2 * S::LANES..][..STEPS * R * 2 * S::LANES];
        let mut sums = [[[simd.splat(0.0); 2]; R]; STEPS];
        let mut add = identity(inlined!(|address: usize, weights: &[f32; R]| {
            for (step, sums) in sums.iter_mut().enumerate() {
                // SAFETY: the rows have that many steps.
                let [low, high] = unsafe { read::<S, E>(simd, address, first + step) };
                for (sums, &weight) in sums.iter_mut().zip(weights) {
                    let weight = simd.splat(weight);
                    *sums = [low.mul_add(weight, sums[0]), high.mul_add(weight, sums[1])];
                }
            }
        }));
        let (rows, weights) = (values.rows, &weights.as_chunks::<R>().0[..values.rows.len()]);
        let turns = rows.len() / STREAMS;
        for turn in 0..turns {
            for key in 0..STREAMS {
                let at = if R == 1 { turn + key * turns } else { turn * STREAMS + key };
                // SAFETY: `at` is below `STREAMS * turns`, and both have that many.
                unsafe { add(*rows.get_unchecked(at), weights.get_unchecked(at)) };
                if key < STEPS {
                    pacer.turn();
                }
            }
        }
        for at in turns * STREAMS..rows.len() {
            add(rows[at], &weights[at]);
        }
        // Loops with constant bounds and no branch, or the sums would live in memory.
        if let Some(factors) = factors {
            // Added last, so that small terms are not rounded against a long row's total one by one.
            for (at, sum) in sums.as_flattened_mut().as_flattened_mut().iter_mut().enumerate() {
                *sum = simd.load(&out[at * S::LANES..]).mul_add(simd.splat(factors[at / 2 % R]), *sum);
            }
        }
        for (at, sum) in sums.as_flattened().as_flattened().iter().enumerate() {
            sum.store(&mut out[at * S::LANES..]);
        }
        STEPS
    }
    if const { R == MAX_BLOCK && S::LANES < MAX_LANES } {
        unreachable!("larger than the largest block");
    }
    let (operands, mut step) = ((factors.map(|factors| &factors[..R]), &weights[..values.rows.len() * R]), 0);
    let (turns, turn_bytes) = (values.rows.len() / STREAMS * values.steps, STREAMS * 2 * S::LANES * E::FETCHED);
    let pacer = &mut Pacer::new(ahead, turns, turn_bytes, sums.as_ptr().addr());
    while step < values.steps {
        // As many sums as hide the latency and fit the registers.
        step += match values.steps - step {
            4.. if R == 1 => strip::<S, E, R, 4>(simd, operands, (values, pacer), step, sums),
            2.. if R <= S::TILE_VECTORS => strip::<S, E, R, 2>(simd, operands, (values, pacer), step, sums),
            _ => strip::<S, E, R, 1>(simd, operands, (values, pacer), step, sums),
        };
    }
}
