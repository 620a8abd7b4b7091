//! The first product: scores.

use std::convert::identity;
use std::hint::black_box;

use mie_core::Stacked;
use mie_simd::{CACHE_LINE_BYTES, Decode, Isa, MAX_LANES, Simd, Vector, inlined};

use super::ahead::{Ahead, STREAMS};
use super::block::{Block, MAX_BLOCK, dispatch_block, largest_block, read};
use super::lines::{Lines, ROWS_AT_ONCE};
use crate::encoding::{Bf16, Decoded, Element, Encoding, F16, F32, Staged, fetch_step};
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
    pub fn score(&self, at: usize, (keys, ahead): (&[Lines; 2], [Ahead; 2]), count: usize, scores: &mut [f32]) {
        let steps = self.sources.each_ref().map(Lines::steps);
        for (part, steps) in keys.iter().zip(steps) {
            part.expect_isa(self.isa);
            assert!(part.steps() == steps && part.encoding() == keys[0].encoding());
        }
        // Only bf16 reorders a step.
        assert!((keys[0].encoding() == Encoding::Bf16) == (self.sources[0].encoding() == Encoding::Bf16));
        let size = (steps[0] + steps[1]) * 2 * self.block * self.isa.lanes();
        let padded = count.next_multiple_of(ROWS_AT_ONCE);
        let part = |at: usize| Part {
            steps: steps[at],
            rows: &keys[at].addresses()[..padded],
            ahead: ahead[at].for_block(self.block).rows,
        };
        let scores = &mut scores[..padded * self.block];
        let (queries, parts) = (&self.packed[at * size..][..size], [part(0), part(1)]);
        let Self { isa, block, .. } = *self;
        match keys[0].encoding() {
            Encoding::Bf16 => dispatch_block!(isa, Bf16, block, score(queries, &parts, count, scores)),
            Encoding::F16 => dispatch_block!(isa, F16, block, score(queries, &parts, count, scores)),
            Encoding::F32 => dispatch_block!(isa, F32 {}, block, score(queries, &parts, count, scores)),
            Encoding::E4m3 => panic!("e4m3 is staged first"),
            Encoding::Staged => dispatch_block!(isa, Staged, block, score(queries, &parts, count, scores)),
            Encoding::Decoded => dispatch_block!(isa, Decoded {}, block, score(queries, &parts, count, scores)),
        }
    }
}

/// Addresses of rows that have at least `steps`, and addresses to fetch as far.
struct Part<'a> {
    steps: usize,
    rows: &'a [usize],
    ahead: &'a [usize],
}

#[inline(always)]
fn score<S: Decode, E: Element, const R: usize>(
    simd: S,
    _: E,
    _: Block<R>,
    queries: &[f32],
    parts: &[Part; 2],
    count: usize,
    scores: &mut [f32],
) {
    if const { R == MAX_BLOCK && S::LANES < MAX_LANES } {
        unreachable!("larger than the largest block");
    }
    // Keys in a tile. Eight sums would only just hide their latency, so 16 registers hold twelve.
    let tile = if R == 1 { STREAMS } else { (4 * S::TILE_VECTORS).max(12) / R };
    // With one register to spare, a step is read again for its second half. The optimiser must not know that.
    let again = if tile * R == 12 && E::REORDERS { black_box(0) } else { 0 };
    let (size, tiles) = (2 * R * S::LANES, count.div_ceil(tile));
    let steps_per_line = (CACHE_LINE_BYTES / (2 * S::LANES * E::FETCHED)).clamp(1, 2);
    assert!(queries.len() == (parts[0].steps + parts[1].steps) * size);
    for number in 0..tiles {
        let (first, apart) =
            if R == 1 { (number, tiles) } else { ((number * tile).min(parts[0].rows.len() - tile), 1) };
        let (mut sums, mut queries) = ([simd.splat(0.0); MAX_LANES], queries.chunks_exact(size));
        for part in parts {
            if part.steps == 0 {
                break;
            }
            let (own, mut rows, mut ahead) = (&part.rows[first..][..=(tile - 1) * apart], [0; STREAMS], [0; STREAMS]);
            for key in 0..tile {
                // Where there is nothing to fetch, a row stands for itself, which needs no branch.
                rows[key] = own[key * apart];
                ahead[key] = *part.ahead.get(number + key * tiles).unwrap_or(&rows[key]);
            }
            let mut add = identity(inlined!(|step: usize, fetches: bool| {
                // SAFETY: the queries are as deep as the parts.
                let queries = unsafe { queries.next().unwrap_unchecked() };
                for half in 0..2 {
                    let mut keys = [simd.splat(0.0); STREAMS];
                    for key in 0..tile {
                        // SAFETY: the part's rows have its steps, and `again` is 0.
                        keys[key] = unsafe { read::<S, E>(simd, rows[key], step + half * again) }[half];
                    }
                    for row in 0..R {
                        let query = simd.load(&queries[(half * R + row) * S::LANES..]);
                        for key in 0..tile {
                            sums[key * R + row] = keys[key].mul_add(query, sums[key * R + row]).settled();
                        }
                    }
                }
                for address in &ahead[..if fetches { tile } else { 0 }] {
                    fetch_step::<S, E>(address + step * 2 * S::LANES * E::FETCHED);
                }
            }));
            for line in 0..part.steps / steps_per_line {
                for at in 0..steps_per_line {
                    add(line * steps_per_line + at, at == 0);
                }
            }
            if part.steps % steps_per_line == 1 {
                add(part.steps - 1, true);
            }
        }
        for (at, &sums) in sums[..tile * R].as_chunks().0.iter().enumerate() {
            let totals = simd.sum_four(sums).map(|sum| sum * E::SHORTFALL);
            if R == 1 {
                (0..4).for_each(|key| scores[first + key * apart] = totals[key]);
            } else {
                scores[first * R + 4 * at..][..4].copy_from_slice(&totals);
            }
        }
    }
}
