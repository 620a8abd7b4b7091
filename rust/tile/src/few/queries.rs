//! The products for few query rows per key: lanes run along the head size, and keys and values are read where they lie.
//!
//! Rows go in *blocks* of 1, 4 or 8. A block's scores are `[keys, block]`, so a vector holds several keys. A score is
//! the same whichever rows and keys share its tile.

use std::ops::Range;
use std::{ptr, slice};

use mie_core::{DType, Matrix, Stacked, Write};
use mie_simd::{CACHE_LINE_BYTES, Isa, MAX_LANES, Simd, Vector, inlined, prefetch_near};

use super::element::{DECODED, Decoded, E4m3, Element, dispatch_element, fetch_step, readable};
use super::lines::ROWS_AT_ONCE;
use super::{Fetch, Grid, Lines};
use crate::scratch::Arena;

pub const MAX_BLOCK: usize = 8;

/// The most rows in a block: they take two registers each, beside the operands.
pub fn largest_block(isa: Isa) -> usize {
    if isa.lanes() == MAX_LANES { MAX_BLOCK } else { 4 }
}

/// The block that wastes least on this many rows.
pub fn block_for(isa: Isa, rows: usize) -> usize {
    match rows {
        1 => 1,
        _ if (1..=4).contains(&(rows % MAX_BLOCK)) => 4,
        _ => largest_block(isa),
    }
}

/// The block as a constant.
#[derive(Clone, Copy)]
struct Block<const ROWS: usize>;

macro_rules! dispatch_block {
    ($isa:expr, $dtype:expr, $block:expr, $kernel:ident($($argument:expr),*)) => {
        match $block {
            1 => dispatch_block!(@ $isa, $dtype, $kernel(Block::<1>, $($argument),*)),
            4 => dispatch_block!(@ $isa, $dtype, $kernel(Block::<4>, $($argument),*)),
            _ => dispatch_block!(@ $isa, $dtype, $kernel(Block::<MAX_BLOCK>, $($argument),*)),
        }
    };
    (@ $isa:expr, $dtype:expr, $kernel:ident($($argument:expr),*)) => {
        match $dtype {
            DECODED => mie_simd::dispatch!($isa, $kernel(Decoded {}, $($argument),*)),
            DType::F8E4M3 => mie_simd::dispatch!($isa, $kernel(E4m3, $($argument),*)),
            dtype => dispatch_element!($isa, dtype, $kernel($($argument),*)),
        }
    };
}

/// # Safety
/// `address` leads to more than `step` steps.
#[inline(always)]
unsafe fn read<S: Simd, E: Element>(simd: S, address: usize, step: usize) -> [S::V; 2] {
    let first = ptr::with_exposed_provenance::<E::Bits>(address);
    // SAFETY: the caller's promise.
    E::load(simd, unsafe { slice::from_raw_parts(first.add(step * 2 * S::LANES), 2 * S::LANES) })
}

/// Whether two steps share a cache line. The even one then fetches it from memory, and the odd one from L2.
const fn shares_line<S: Simd, E: Element>() -> bool {
    2 * S::LANES * E::FETCHED < CACHE_LINE_BYTES
}

#[inline(always)]
fn fetch<S: Simd, E: Element>(address: usize, step: usize, is_odd: bool) {
    if !(is_odd && shares_line::<S, E>()) {
        fetch_step::<S, E>(address + step * 2 * S::LANES * E::FETCHED);
    }
}

/// For the next tile. A single row has too little arithmetic to hide it behind.
#[inline(always)]
fn fetch_near<S: Simd, E: Element, const R: usize>(address: usize, step: usize, is_odd: bool) {
    if R > 1 && (is_odd || !shares_line::<S, E>()) {
        prefetch_near(address + step * 2 * S::LANES * size_of::<E::Bits>());
    }
}

/// Calls `work(step, is_odd)`, unrolled so that `is_odd` is a constant where it matters.
#[inline(always)]
fn each_step<S: Simd, E: Element>(steps: usize, mut work: impl FnMut(usize, bool)) {
    let pairs = if shares_line::<S, E>() { steps / 2 } else { 0 };
    for pair in 0..pairs {
        work(2 * pair, false);
        work(2 * pair + 1, true);
    }
    for step in 2 * pairs..steps {
        work(step, false);
    }
}

/// Blocks of scaled queries, each `[steps, 2, block, lanes]`. Their depth has two parts, the second for a rope.
pub struct FewQueries<'a> {
    isa: Isa,
    block: usize,
    sources: [Lines<'a>; 2],
    packed: &'a mut [f32],
}

impl<'a> FewQueries<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa, dtype: DType, rows: usize, sizes: [usize; 2]) -> Self {
        let dtype = if dtype == DType::F8E4M3 { DECODED } else { dtype };
        let sources = sizes.map(|size| Lines::new(arena, isa, dtype, [rows, size]));
        let depth = (sources[0].steps() + sources[1].steps()) * 2 * isa.lanes();
        Self { isa, block: 1, sources, packed: arena.slice(&[rows.next_multiple_of(largest_block(isa)), depth]) }
    }

    /// Packs queries and their rope. Zeros complete the last block.
    pub fn load(&mut self, parts: [Option<Stacked<'a>>; 2], block: usize, scale: f32) {
        for (source, part) in self.sources.iter_mut().zip(parts) {
            source.clear();
            part.into_iter().flat_map(Stacked::pieces).for_each(|(_, rows)| source.push(rows));
        }
        self.pack(block, scale);
    }

    /// The same for rows from anywhere, which have neither rope nor scale.
    pub fn load_rows(&mut self, rows: impl Iterator<Item = Matrix<'a>>, block: usize) {
        self.sources.iter_mut().for_each(Lines::clear);
        rows.for_each(|rows| self.sources[0].push(rows));
        self.pack(block, 1.0);
    }

    fn pack(&mut self, block: usize, scale: f32) {
        #[inline(always)]
        fn pack<S: Simd, E: Element>(simd: S, _: E, queries: &mut FewQueries, scale: f32) {
            let (block, rows, zero) = (queries.block, queries.sources[0].len(), simd.splat(0.0));
            let mut packed = queries.packed.chunks_exact_mut(2 * block * S::LANES);
            for first in (0..rows).step_by(block) {
                for part in &queries.sources {
                    for (step, packed) in (0..part.steps()).zip(&mut packed) {
                        for (row, &address) in part.addresses()[first..first + block].iter().enumerate() {
                            // SAFETY: every address of a list has its steps.
                            let halves = unsafe { read::<S, E>(simd, address, step) };
                            for (half, vector) in halves.into_iter().enumerate() {
                                let scaled = if first + row < rows { vector * simd.splat(scale) } else { zero };
                                scaled.store(&mut packed[(half * block + row) * S::LANES..]);
                            }
                        }
                    }
                }
            }
        }
        self.block = block;
        dispatch_element!(self.isa, self.sources[0].dtype(), pack(self, scale));
    }

    /// Writes block `at`'s scores of the first `count` keys, and anything up to a whole `ROWS_AT_ONCE`.
    pub fn score(&self, at: usize, (keys, ahead): (&[Lines; 2], &[Fetch; 2]), count: usize, scores: &mut [f32]) {
        let (steps, is_split) =
            ([0, 1].map(|part| self.sources[part].steps()), |rows: &Lines| rows.dtype() == DType::Bf16);
        assert!(keys[0].dtype() == keys[1].dtype());
        assert!(
            (0..2).all(|part| keys[part].steps() == steps[part] && is_split(&keys[part]) == is_split(&self.sources[0]))
        );
        let size = (steps[0] + steps[1]) * 2 * self.block * self.isa.lanes();
        let range = 0..count.next_multiple_of(ROWS_AT_ONCE);
        let part = |part: usize| Part {
            steps: steps[part],
            rows: &keys[part].addresses()[range.clone()],
            ahead: &ahead[part].0[range.clone()],
        };
        let (queries, parts) = (&self.packed[at * size..][..size], [part(0), part(1)]);
        dispatch_block!(self.isa, keys[0].origin(), self.block, score(queries, &parts, scores));
    }
}

/// Addresses of rows that have at least `steps`, and as many addresses to fetch.
#[derive(Clone, Copy)]
struct Part<'a> {
    steps: usize,
    rows: &'a [usize],
    ahead: &'a [usize],
}

#[inline(always)]
fn score<S: Simd, E: Element, const R: usize>(
    simd: S,
    _: E,
    _: Block<R>,
    queries: &[f32],
    parts: &[Part; 2],
    scores: &mut [f32],
) {
    /// So that they stay in registers.
    #[inline(always)]
    fn copied(addresses: &[usize], count: usize) -> [usize; 4] {
        let mut copy = [0; 4];
        copy[..count].copy_from_slice(&addresses[..count]);
        copy
    }
    if R == MAX_BLOCK && S::LANES < MAX_LANES {
        unreachable!("larger than the largest block");
    }
    // Keys in a tile, and in the tiles that fill whole vectors of scores.
    let tile = if R == 1 { 4 } else { 4 * S::TILE_VECTORS / R };
    let (keys, size) = (tile.max(S::LANES / R), 2 * R * S::LANES);
    for (first, scores) in (0..parts[0].rows.len()).step_by(keys).zip(scores.chunks_exact_mut(keys * R)) {
        let mut sums = [simd.splat(0.0); MAX_LANES];
        for start in (0..keys).step_by(tile) {
            let mut rest = queries;
            for part in parts {
                let (at, next) = (first + start, (first + start + tile).min(part.rows.len() - tile));
                let (rows, ahead) = (copied(&part.rows[at..], tile), copied(&part.ahead[at..], tile));
                let later = copied(&part.rows[next..], tile);
                let own = rest.split_off(..part.steps * size).expect("queries as deep as the keys");
                each_step::<S, E>(
                    part.steps,
                    inlined!(|step, is_odd| {
                        // SAFETY: `own` has that many steps.
                        let queries = unsafe { own.get_unchecked(step * size..(step + 1) * size) };
                        let mut halves = [[simd.splat(0.0); 2]; 4];
                        for key in 0..tile {
                            // SAFETY: the part's rows have its steps.
                            halves[key] = unsafe { read::<S, E>(simd, rows[key], step) };
                            fetch::<S, E>(ahead[key], step, is_odd);
                            fetch_near::<S, E, R>(later[key], step, is_odd);
                        }
                        for half in 0..2 {
                            for row in 0..R {
                                let query = simd.load(&queries[(half * R + row) * S::LANES..]);
                                for key in 0..tile {
                                    let sum = &mut sums[(start + key) * R + row];
                                    *sum = halves[key][half].mul_add(query, *sum);
                                }
                            }
                        }
                    }),
                );
            }
        }
        for (at, scores) in scores.chunks_exact_mut(S::LANES).enumerate() {
            (simd.sum_each(inlined!(|lane| sums[at * S::LANES + lane])) * simd.splat(E::SHORTFALL)).store(scores);
        }
    }
}

/// Blocks of weighted sums of values, each `[steps, block, 2, lanes]`.
pub struct FewSums<'a> {
    isa: Isa,
    dtype: DType,
    steps: usize,
    pub block: usize,
    /// Blocks that have had values, which come in order. The others stand for zeros, whatever they hold.
    begun: usize,
    sums: &'a mut [f32],
}

impl<'a> FewSums<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa, dtype: DType, [rows, columns]: [usize; 2]) -> Self {
        let steps = columns.div_ceil(2 * isa.lanes());
        let sums = arena.slice(&[rows.next_multiple_of(largest_block(isa)), steps, 2 * isa.lanes()]);
        Self { isa, dtype: readable(dtype), steps, block: 1, begun: 0, sums }
    }

    fn range(&self, at: usize) -> Range<usize> {
        let size = self.steps * self.block * 2 * self.isa.lanes();
        at * size..(at + 1) * size
    }

    /// Room for [`Self::store`].
    pub fn stage(arena: &mut Arena<'a>, isa: Isa, columns: usize) -> Grid<'a> {
        Grid::new(arena, MAX_BLOCK, columns.next_multiple_of(2 * isa.lanes()))
    }

    pub fn clear(&mut self, block: usize) {
        (self.block, self.begun) = (block, 0);
    }

    /// Multiplies block `at` by a factor for each row, and adds the values in `range` with `[keys, block]` weights.
    pub fn add(
        &mut self,
        at: usize,
        factors: &[f32],
        weights: &[f32],
        (values, ahead): (&Lines, &Fetch),
        range: Range<usize>,
    ) {
        assert!(values.steps() >= self.steps && values.dtype() == self.dtype && self.dtype != DType::F8E4M3);
        let part = Part { steps: self.steps, rows: &values.addresses()[range.clone()], ahead: &ahead.0[range] };
        assert!(at <= self.begun);
        let (sums, factors) = (self.range(at), (at < self.begun).then_some(factors));
        self.begun = self.begun.max(at + 1);
        dispatch_block!(self.isa, values.origin(), self.block, add(factors, weights, part, &mut self.sums[sums]));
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
        assert!(at < self.begun.min(later.begun));
        let range = self.range(at);
        mie_simd::dispatch!(self.isa, merge(self.block, factors, &mut self.sums[range.clone()], &later.sums[range]));
    }

    /// Rounds block `at`, over a divisor for each row, into `out`.
    pub fn store(&mut self, at: usize, divisors: &[f32], stage: &mut Grid, out: Stacked<Write>) {
        #[inline(always)]
        fn restore<S: Simd, E: Element>(simd: S, _: E, sums: &[f32], divisors: &[f32], stage: &mut Grid) {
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
        dispatch_element!(self.isa, self.dtype, restore(&self.sums[range], &divisors[..self.block], stage));
        out.pieces().for_each(|(row, out)| stage.from(row, 0).store(self.isa, out));
    }
}

#[inline(always)]
fn add<S: Simd, E: Element, const R: usize>(
    simd: S,
    _: E,
    _: Block<R>,
    factors: Option<&[f32]>,
    weights: &[f32],
    values: Part,
    sums: &mut [f32],
) {
    /// `STEPS` steps from `first` on, which `IS_ODD` or not.
    #[inline(always)]
    fn strip<S: Simd, E: Element, const R: usize, const STEPS: usize, const IS_ODD: bool>(
        simd: S,
        (factors, weights): (Option<&[f32]>, &[f32]),
        values: Part,
        first: usize,
        out: &mut [f32],
    ) -> usize {
        assert!(first + STEPS <= values.steps);
        let out = &mut out[first * R * 2 * S::LANES..][..STEPS * R * 2 * S::LANES];
        let mut sums = [[[simd.splat(0.0); 2]; R]; STEPS];
        for ((&address, &ahead), weights) in values.rows.iter().zip(values.ahead).zip(weights.as_chunks::<R>().0) {
            for (step, sums) in sums.iter_mut().enumerate() {
                // SAFETY: the part's rows have its steps.
                let [low, high] = unsafe { read::<S, E>(simd, address, first + step) };
                let is_odd = IS_ODD != (step % 2 == 1);
                fetch::<S, E>(ahead, first + step, is_odd);
                fetch_near::<S, E, R>(address, first + step + STEPS, is_odd);
                for (sums, &weight) in sums.iter_mut().zip(weights) {
                    let weight = simd.splat(weight);
                    *sums = [low.mul_add(weight, sums[0]), high.mul_add(weight, sums[1])];
                }
            }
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
    if R == MAX_BLOCK && S::LANES < MAX_LANES {
        unreachable!("larger than the largest block");
    }
    let (operands, mut step) = ((factors.map(|factors| &factors[..R]), &weights[..values.rows.len() * R]), 0);
    while step < values.steps {
        // As many sums as hide the latency and fit the registers.
        step += match values.steps - step {
            4.. if R == 1 => strip::<S, E, R, 4, false>(simd, operands, values, step, sums),
            2.. if R <= S::TILE_VECTORS => strip::<S, E, R, 2, false>(simd, operands, values, step, sums),
            _ if step % 2 == 1 && shares_line::<S, E>() => {
                strip::<S, E, R, 1, true>(simd, operands, values, step, sums)
            }
            _ => strip::<S, E, R, 1, false>(simd, operands, values, step, sums),
        };
    }
}
