//! The moments of the rows in hand. Narrow rows get theirs together, a row to a lane.

use mie_simd::{MAX_LANES, Simd, Vector, inlined};
use mie_tile::Float;

use super::moments::{Moments, add_step};
use super::source::{MAX_ROWS, Source};

/// Up to this width, the steps after a row's sums would take as long as the sums.
pub const NARROW: usize = 512;

/// A row normalises as `value * rstd + rest`, unless it is unusual. Without a mean `rest` is -0, which changes no bit.
#[repr(C, align(64))]
pub struct Batch {
    /// Each narrow row's sums and squares, before their lanes are added.
    totals: [[[f32; MAX_LANES]; 2]; MAX_LANES],
    pub mean: [f32; MAX_ROWS],
    pub rstd: [f32; MAX_ROWS],
    pub rest: [f32; MAX_ROWS],
    /// A bit for each row that needs a pivot or f64, and so its entry in `moments`.
    pub unusual: u64,
    pub moments: [Moments; MAX_ROWS],
}

impl Default for Batch {
    fn default() -> Self {
        let (zeros, moments) = ([0.0; MAX_ROWS], [Moments::default(); MAX_ROWS]);
        Self { totals: Default::default(), mean: zeros, rstd: zeros, rest: zeros, unusual: 0, moments }
    }
}

impl Batch {
    #[inline(always)]
    pub fn measure<S: Simd, E: Float>(&mut self, simd: S, source: &mut Source, rows: usize, epsilon: f64) {
        let mut left = u64::MAX >> (MAX_ROWS - rows);
        if source.width <= NARROW {
            for first in (0..rows).step_by(S::LANES) {
                left &= !(u64::from(self.measure_narrow::<S, E>(simd, source, [first, rows], epsilon as f32)) << first);
            }
        }
        self.unusual = 0;
        while left != 0 {
            self.measure_row::<S, E>(simd, source, left.trailing_zeros() as usize, None, epsilon);
            left &= left - 1;
        }
    }

    /// One more row, whose sums about 0 may be `known`.
    #[inline(always)]
    pub fn measure_row<S: Simd, E: Float>(
        &mut self,
        simd: S,
        source: &mut Source,
        at: usize,
        known: Option<[f64; 2]>,
        epsilon: f64,
    ) {
        let moments = Moments::of::<S, E>(simd, source, at, known, epsilon);
        (self.mean[at], self.rstd[at], self.rest[at]) = (moments.mean as f32, moments.rstd as f32, moments.rest);
        self.unusual |= u64::from(moments.pivot != Some(0.0)) << at;
        self.moments[at] = moments;
    }

    #[inline(always)]
    pub fn is_usual(&self, at: usize) -> bool {
        self.unusual >> at & 1 == 0
    }

    /// A vector of rows from `first` on. Gives a bit for each that [`Moments::of`] would also take about 0.
    #[inline(always)]
    fn measure_narrow<S: Simd, E: Float>(
        &mut self,
        simd: S,
        source: &Source,
        [first, rows]: [usize; 2],
        epsilon: f32,
    ) -> u16 {
        let (zero, totals) = (simd.splat(0.0), &mut self.totals);
        // Two rows at a time, as one alone would wait for its own sums.
        for (at, totals) in (first..rows).step_by(2).zip(totals[..S::LANES].as_chunks_mut::<2>().0) {
            let (one, other) = (source.row::<E>(at), source.row::<E>((at + 1).min(rows - 1)));
            let mut chains = [[zero; 3]; 2];
            // A padded row ends in zeros.
            for (one, other) in one.chunks_exact(2 * S::LANES).zip(other.chunks_exact(2 * S::LANES)) {
                chains = [add_step(E::load(simd, one), chains[0]), add_step(E::load(simd, other), chains[1])];
            }
            for (totals, [sum, even, odd]) in totals.iter_mut().zip(chains) {
                sum.store(&mut totals[0]);
                (even + odd).store(&mut totals[1]);
            }
        }
        let width = simd.splat(source.width as f32);
        let mean = simd.sum_each(inlined!(|lane| simd.load(&totals[lane][0]))) / width;
        let mean = if source.is_centred { mean } else { zero };
        let variance = mean.mul_add(zero - mean, simd.sum_each(inlined!(|lane| simd.load(&totals[lane][1]))) / width);
        let (spread, rstd) = (variance + simd.splat(epsilon), &mut self.rstd[first..][..S::LANES]);
        spread.store(rstd);
        rstd.iter_mut().for_each(|spread| *spread = spread.sqrt().recip());
        mean.store(&mut self.mean[first..]);
        (mean * (zero - simd.load(rstd))).store(&mut self.rest[first..]);
        (simd.splat(4.0) * mean * mean).less_bits(variance)
            & simd.splat(1e-30).less_bits(spread)
            & spread.less_bits(simd.splat(f32::INFINITY))
    }
}
