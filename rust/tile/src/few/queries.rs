//! The first product: scores.

use mie_core::Stacked;
use mie_simd::{Isa, MAX_LANES, Simd, Vector, inlined};

use super::block::{Block, MAX_BLOCK, Part, dispatch_block, each_step, fetch, fetch_near, largest_block, read};
use super::lines::{Fetch, Lines, ROWS_AT_ONCE};
use crate::encoding::{Bf16, Decoded, E4m3, Element, Encoding, F16, F32};
use crate::{Arena, dispatch_float};

/// Blocks of scaled queries, each `[steps, 2, block, lanes]`. Their depth has two parts, the second for a rope.
pub struct FewQueries<'a> {
    isa: Isa,
    block: usize,
    sources: [Lines<'a>; 2],
    packed: &'a mut [f32],
}

impl<'a> FewQueries<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa, encoding: Encoding, rows: usize, sizes: [usize; 2]) -> Self {
        let encoding = if encoding == Encoding::E4m3 { Encoding::Decoded } else { encoding };
        let sources = sizes.map(|size| Lines::new(arena, isa, encoding, [rows, size]));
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
        dispatch_float!(self.isa, self.sources[0].encoding(), pack(self, scale));
    }

    /// Writes block `at`'s scores of the first `count` keys, and anything up to a whole `ROWS_AT_ONCE`.
    pub fn score(&self, at: usize, (keys, ahead): (&[Lines; 2], &[Fetch; 2]), count: usize, scores: &mut [f32]) {
        let steps = self.sources.each_ref().map(Lines::steps);
        for (part, steps) in keys.iter().zip(steps) {
            part.expect_isa(self.isa);
            assert!(part.steps() == steps && part.encoding() == keys[0].encoding());
        }
        // Only bf16 reorders a step.
        assert!((keys[0].encoding() == Encoding::Bf16) == (self.sources[0].encoding() == Encoding::Bf16));
        let size = (steps[0] + steps[1]) * 2 * self.block * self.isa.lanes();
        let range = 0..count.next_multiple_of(ROWS_AT_ONCE);
        let part = |part: usize| Part {
            steps: steps[part],
            rows: &keys[part].addresses()[range.clone()],
            ahead: &ahead[part].0[range.clone()],
        };
        let (queries, parts) = (&self.packed[at * size..][..size], [part(0), part(1)]);
        let Self { isa, block, .. } = *self;
        match keys[0].encoding() {
            Encoding::Bf16 => dispatch_block!(isa, Bf16, block, score(queries, &parts, scores)),
            Encoding::F16 => dispatch_block!(isa, F16, block, score(queries, &parts, scores)),
            Encoding::F32 => dispatch_block!(isa, F32 {}, block, score(queries, &parts, scores)),
            Encoding::E4m3 => dispatch_block!(isa, E4m3, block, score(queries, &parts, scores)),
            Encoding::Decoded => dispatch_block!(isa, Decoded {}, block, score(queries, &parts, scores)),
        }
    }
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
    if const { R == MAX_BLOCK && S::LANES < MAX_LANES } {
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
