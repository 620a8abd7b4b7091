//! Walks along a quad whose format is known, and gives its weights as vectors.

use std::array::from_fn;

use bytemuck::{Zeroable, cast_slice};
use mie_simd::{CACHE_LINE_BYTES, Decode, Halves, Isa, MAX_LANES, STEP, Vector, inlined, prefetch_near};

use super::Part;
use super::quad::{QUAD, Quad, Reader};
use crate::Grid;
use crate::encoding::{Weight, dispatch_weight};

/// A ring of staged steps, whose length is a power of two. The next is staged while one is in hand, so that no load waits
/// for its store.
pub type Room<const STEPS: usize = 2> = [[Halves; QUAD]; STEPS];

pub struct Steps<'a, S: Decode, F: Weight, const RING: usize> {
    simd: S,
    count: usize,
    rows: [&'a [F::Step]; QUAD],
    scales: [&'a [F::Scale]; QUAD],
    skipped: usize,
    shift: u32,
    ahead: isize,
    room: &'a mut Room<RING>,
    lost: S::V,
}

/// One step of each row.
pub struct Current<'a, S, F: Weight> {
    simd: S,
    steps: [&'a F::Step; QUAD],
    staged: &'a [Halves; QUAD],
    scales: [F::Scale; QUAD],
}

impl<'a, S: Decode, F: Weight, const RING: usize> Steps<'a, S, F, RING> {
    #[inline(always)]
    pub fn new(simd: S, _: F, quad: &Quad<'a>, room: &'a mut Room<RING>) -> Self {
        let (&Quad { skipped, shift, ahead, .. }, count) = (quad, quad.rows[0].len() / size_of::<F::Step>());
        assert!(count > 0 && shift < 32 && skipped < 1 << shift);
        let (mut rows, mut scales, mut lost) = ([&[][..]; QUAD], [&[][..]; QUAD], simd.splat(0.0));
        for at in 0..QUAD {
            rows[at] = &cast_slice(quad.rows[at])[..count];
            if size_of::<F::Scale>() > 0 {
                scales[at] = &cast_slice(quad.scales[at])[..=(skipped + count - 1) >> shift];
            }
            F::stage(simd, &rows[at][0], &mut room[0][at], &mut lost);
        }
        Self { simd, count, rows, scales, skipped, shift, ahead, room, lost }
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.count
    }

    /// New steps must be taken in order. An earlier one may be taken again while it is in the ring.
    #[inline(always)]
    pub fn take<const IS_NEW: bool>(&mut self, step: usize) -> Current<'_, S, F> {
        assert!(step < self.count);
        let (next, block) = ((step + 1).min(self.count - 1), (self.skipped + step) >> self.shift);
        let (mut steps, mut scales) = ([&self.rows[0][0]; QUAD], [F::Scale::zeroed(); QUAD]);
        for row in 0..QUAD {
            // SAFETY: `new` cut every row to `count` steps, and any scales to the last step's block.
            unsafe {
                if IS_NEW {
                    let staged = &mut self.room[(step + 1) % RING][row];
                    F::stage(self.simd, self.rows[row].get_unchecked(next), staged, &mut self.lost);
                }
                steps[row] = self.rows[row].get_unchecked(step);
                if size_of::<F::Scale>() > 0 {
                    scales[row] = *self.scales[row].get_unchecked(block);
                }
            }
            for line in (0..usize::from(IS_NEW) * size_of::<F::Step>()).step_by(CACHE_LINE_BYTES) {
                prefetch_near((&raw const *steps[row]).addr().wrapping_add_signed(self.ahead).wrapping_add(line));
            }
        }
        Current { simd: self.simd, steps, staged: &self.room[step % RING], scales }
    }

    /// Whether a NaN has been decoded as a number.
    #[inline(always)]
    pub fn lost_nan(&self) -> bool {
        let mut lanes = [0.0; MAX_LANES];
        self.lost.store(&mut lanes);
        cast_slice::<f32, u8>(&lanes[..S::LANES]).iter().fold(false, |any, &byte| any | (byte == u8::MAX))
    }
}

impl<S: Decode, F: Weight> Current<'_, S, F> {
    #[inline(always)]
    pub fn vector(&self, row: usize, at: usize) -> S::V {
        F::vector(self.simd, self.steps[row], &self.staged[row], self.scales[row], at)
    }
}

/// Fills `count` rows of `out`, in whole quads, from a part whose last row repeats. Says whether it lost a NaN.
#[inline]
pub fn decode_rows(isa: Isa, reader: &mut Reader, part: Part, count: usize, ahead: isize, out: &mut Grid) -> bool {
    let ((weights, rows, columns), mut lost) = (part, false);
    for first in (0..count).step_by(QUAD) {
        let own = (from_fn(|at| (rows.start + first + at).min(rows.end - 1)), columns.clone());
        lost |= decode(isa, &reader.quad(weights, own, ahead, false), &mut out.from(first, 0));
    }
    lost
}

/// Decodes a quad into the first four rows of `out`.
fn decode(isa: Isa, quad: &Quad, out: &mut Grid) -> bool {
    #[inline(always)]
    fn decode_as<S: Decode, F: Weight>(simd: S, format: F, quad: &Quad, out: &mut Grid) -> bool {
        let room = &mut <Room>::default();
        let (mut steps, mut rows) = (Steps::new(simd, format, quad, room), out.data.chunks_mut(out.pitch));
        let mut rows: [&mut [[f32; STEP]]; QUAD] =
            from_fn(inlined!(|_| &mut rows.next().expect("four rows").as_chunks_mut().0[..steps.count()]));
        for step in 0..steps.count() {
            let current = steps.take::<true>(step);
            for (row, out) in rows.iter_mut().enumerate() {
                // A store between two vectors would keep them from sharing their work.
                let mut decoded = [0.0; STEP];
                for at in 0..STEP / S::LANES {
                    current.vector(row, at).store(&mut decoded[at * S::LANES..]);
                }
                out[step] = decoded;
            }
        }
        steps.lost_nan()
    }
    dispatch_weight!(isa, (quad.format, quad.is_scaled()), decode_as(quad, out))
}
