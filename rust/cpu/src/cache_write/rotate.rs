//! RoPE and the Hadamard transform, on rows of f32. Nothing here is fused, so every instruction set gives the same bits.

use std::array::from_fn;

use mie_core::ops::rotary::{RotaryMode, Rotation};
use mie_simd::{Isa, Simd, dispatch, inlined};

use super::MAX_ROWS;
use crate::scratch::Arena;
use crate::tile::Grid;

/// Elements of a fixed array, which the compiler turns into vectors.
const RUN: usize = 16;

/// `out[i] = value(i, inputs)`, where `value` may look at either element of the pair that holds `i`.
#[inline(always)]
fn map<const N: usize>(out: &mut [f32], inputs: [&[f32]; N], value: impl Fn(usize, [&[f32]; N]) -> f32) {
    let (whole, last) = out.as_chunks_mut::<RUN>();
    for (at, out) in whole.iter_mut().enumerate() {
        let runs: [&[f32]; N] = from_fn(inlined!(|input| &inputs[input][at * RUN..][..RUN]));
        let mut results = [0.0; RUN];
        for (lane, result) in results.iter_mut().enumerate() {
            *result = value(lane, runs);
        }
        *out = results;
    }
    let rest = inputs.map(|input| &input[whole.len() * RUN..]);
    last.iter_mut().enumerate().for_each(|(lane, out)| *out = value(lane, rest));
}

pub struct Rotator<'a> {
    isa: Isa,
    rotation: &'a Rotation<'a>,
    tables: [Grid<'a>; 2],
    /// One row's `u`.
    source: &'a mut [f32],
}

impl<'a> Rotator<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa, rotation: &'a Rotation<'a>) -> Self {
        let size = rotation.tables[0].last_size();
        Self { isa, rotation, tables: [(); 2].map(|()| Grid::new(arena, MAX_ROWS, size)), source: arena.slice(&[size]) }
    }

    pub fn size(&self) -> usize {
        self.source.len()
    }

    /// Turns the leading columns of `count` rows, by the tables' lines from `first` on.
    pub fn turn(&mut self, first: usize, count: usize, rows: &mut Grid) {
        #[inline(always)]
        fn turn<S: Simd>(_: S, rotator: &mut Rotator, steps: [usize; 2], count: usize, rows: &mut Grid) {
            let (mode, size, u) = (rotator.rotation.mode, rotator.source.len(), &mut *rotator.source);
            for row in 0..count {
                let (cos, sin) = (rotator.tables[0].at(row * steps[0], 0), rotator.tables[1].at(row * steps[1], 0));
                let x = &mut rows.at_mut(row, 0)[..size];
                if mode == RotaryMode::InterleaveHalf {
                    let (evens, odds) = u.split_at_mut(size / 2);
                    evens
                        .iter_mut()
                        .zip(odds)
                        .zip(x.as_chunks().0)
                        .for_each(|((even, odd), &pair)| [*even, *odd] = pair);
                } else {
                    map(u, [x], inlined!(|at, [x]| x[at]));
                }
                if mode == RotaryMode::Interleave {
                    let signs = [-1.0, 1.0];
                    map(
                        x,
                        [u, cos, sin],
                        inlined!(|at, [u, cos, sin]| u[at] * cos[at] + signs[at % 2] * u[at ^ 1] * sin[at]),
                    );
                    continue;
                }
                let (half, (low, high)) = (size / 2, x.split_at_mut(size / 2));
                let (a, b) = u.split_at(half);
                map(low, [a, b, cos, sin], inlined!(|at, [a, b, cos, sin]| a[at] * cos[at] - b[at] * sin[at]));
                let (cos, sin) = (&cos[half..], &sin[half..]);
                map(high, [a, b, cos, sin], inlined!(|at, [a, b, cos, sin]| b[at] * cos[at] + a[at] * sin[at]));
            }
        }
        // The heads of a token share one row.
        let steps = [0, 1].map(|at| {
            let lines = self.rotation.tables[at].lines_from(first);
            let differ = count > 1 && lines.row_extent(0) != lines.row_extent(1);
            self.tables[at].load(self.isa, lines.slice_rows(0..if differ { count } else { 1 }));
            usize::from(differ)
        });
        dispatch!(self.isa, turn(self, steps, count, rows));
    }
}

/// The orthonormal transform of a row whose length is a power of two.
#[inline(always)]
pub fn hadamard(row: &mut [f32]) {
    #[inline(always)]
    fn within<const DISTANCE: usize>(run: [f32; RUN]) -> [f32; RUN] {
        let mut result = [0.0; RUN];
        for (at, result) in result.iter_mut().enumerate() {
            *result = run[at ^ DISTANCE] + run[at] * if at & DISTANCE == 0 { 1.0 } else { -1.0 };
        }
        result
    }
    let (size, factor) = (row.len(), (row.len() as f64).sqrt().recip() as f32);
    for run in row.as_chunks_mut().0 {
        *run = within::<8>(within::<4>(within::<2>(within::<1>(*run))));
    }
    let mut distance = if size < RUN { 1 } else { RUN };
    while distance < size {
        for block in row.chunks_exact_mut(2 * distance) {
            let (low, high) = block.split_at_mut(distance);
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
        distance *= 2;
    }
    row.iter_mut().for_each(|value| *value *= factor);
}
