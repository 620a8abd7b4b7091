//! RoPE on rows of f32, and `npu_rotary_mul`. Nothing here is fused, so every instruction set gives the same bits.

use mie_core::ops::rotary::{Rotary, RotaryMode, Rotation};
use mie_core::{Output, Result};
use mie_simd::{Isa, Simd, Vector, dispatch};
use mie_tile::{Arena, Grid, Scratch};

use super::batches::{COST_PER_ELEMENT, MAX_ROWS, each_batch, reserve, squeezed};
use crate::machine::Machine;

/// Elements of a fixed array, which the compiler turns into vectors.
const RUN: usize = 16;

/// Turns neighbours.
#[inline(always)]
fn turn_pairs<const N: usize>(x: &mut [f32], cos: &[f32], sin: &[f32]) {
    for ((x, &cos), &sin) in x.as_chunks_mut::<N>().0.iter_mut().zip(cos.as_chunks::<N>().0).zip(sin.as_chunks::<N>().0)
    {
        let (u, mut turned) = (*x, [0.0; N]);
        for (at, turned) in turned.iter_mut().enumerate() {
            *turned = u[at] * cos[at] + [-1.0, 1.0][at % 2] * u[at ^ 1] * sin[at];
        }
        *x = turned;
        // Or the compiler would run its lanes across the runs, with gathers.
        std::hint::black_box(());
    }
}

/// Turns each channel of the first half with its like in the second. All six have one length.
#[inline(always)]
fn turn_halves<S: Simd>(simd: S, [low, high]: [&mut [f32]; 2], cos: [&[f32]; 2], sin: [&[f32]; 2]) {
    let (half, whole) = (low.len(), low.len() - low.len() % S::LANES);
    let (high, cos, sin) = (&mut high[..half], [&cos[0][..half], &cos[1][..half]], [&sin[0][..half], &sin[1][..half]]);
    for at in (0..whole).step_by(S::LANES) {
        let (a, b) = (simd.load(&low[at..]), simd.load(&high[at..]));
        (a * simd.load(&cos[0][at..]) - b * simd.load(&sin[0][at..])).store(&mut low[at..]);
        (b * simd.load(&cos[1][at..]) + a * simd.load(&sin[1][at..])).store(&mut high[at..]);
    }
    for at in whole..half {
        let (a, b) = (low[at], high[at]);
        (low[at], high[at]) = (a * cos[0][at] - b * sin[0][at], b * cos[1][at] + a * sin[1][at]);
    }
}

pub struct Rotator<'a> {
    isa: Isa,
    rotation: &'a Rotation<'a>,
    tables: [Grid<'a>; 2],
    /// One row, reordered.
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
        fn turn<S: Simd>(simd: S, rotator: &mut Rotator, steps: [usize; 2], count: usize, rows: &mut Grid) {
            let (mode, size, u) = (rotator.rotation.mode, rotator.source.len(), &mut *rotator.source);
            for row in 0..count {
                let (cos, sin) = (rotator.tables[0].at(row * steps[0], 0), rotator.tables[1].at(row * steps[1], 0));
                let x = &mut rows.at_mut(row, 0)[..size];
                if mode == RotaryMode::Interleave {
                    let whole = size - size % RUN;
                    turn_pairs::<RUN>(x, cos, sin);
                    turn_pairs::<2>(&mut x[whole..], &cos[whole..], &sin[whole..]);
                    continue;
                }
                if mode == RotaryMode::InterleaveHalf {
                    let (evens, odds) = u.split_at_mut(size / 2);
                    evens
                        .iter_mut()
                        .zip(odds)
                        .zip(x.as_chunks().0)
                        .for_each(|((even, odd), &pair)| [*even, *odd] = pair);
                    x.copy_from_slice(u);
                }
                turn_halves(
                    simd,
                    x.split_at_mut(size / 2).into(),
                    cos.split_at(size / 2).into(),
                    sin.split_at(size / 2).into(),
                );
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

#[inline]
pub fn squeezed_rotation<'a>(rotation: &Rotation<'a>) -> Rotation<'a> {
    Rotation { mode: rotation.mode, tables: [squeezed(rotation.tables[0]), squeezed(rotation.tables[1])] }
}

pub fn rotary(problem: &Rotary, outputs: &[Output], Machine { isa, threads, .. }: Machine) -> Result<()> {
    let (x, rotation, out) = (&squeezed(problem.args.input), &squeezed_rotation(&problem.rotation), outputs[0].flat());
    if x.is_empty() {
        return Ok(());
    }
    let (scratch, size) = (&mut Scratch::take(threads), x.last_size());
    let workers = threads.workers_for(out.columns() as f64 * COST_PER_ELEMENT);
    let mut workers = reserve(scratch, workers, x, |arena| Rotator::new(arena, isa, rotation))?;
    each_batch((isa, threads), x, &mut workers, |rotator, lines, rows| {
        rotator.turn(lines.start, lines.len(), rows);
        rows.store(isa, out.slice_columns(lines.start * size..lines.end * size).wrapped(size));
    });
    Ok(())
}
