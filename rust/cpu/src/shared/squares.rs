//! The sum of a row's squares, for a norm whose row is in scratch.

use mie_simd::{Isa, Simd, Vector, dispatch};

/// Values that are summed in f32 before the sum joins an f64 total.
const BLOCK: usize = 1024;

pub fn sum_of_squares(isa: Isa, values: &[f32]) -> f64 {
    #[inline(always)]
    fn in_f32<S: Simd>(simd: S, block: &[f32]) -> f32 {
        let (mut sums, runs) = ([simd.splat(0.0); 4], block.chunks_exact(4 * S::LANES));
        let rest: f32 = runs.remainder().iter().map(|value| value * value).sum();
        for run in runs {
            for (at, sum) in sums.iter_mut().enumerate() {
                let values = simd.load(&run[at * S::LANES..]);
                *sum = values.mul_add(values, *sum);
            }
        }
        ((sums[0] + sums[1]) + (sums[2] + sums[3])).sum() + rest
    }
    let of_block = |block: &[f32]| match dispatch!(isa, in_f32(block)) {
        sum @ 1e-30..=f32::MAX => f64::from(sum),
        // The squares may have overflowed or underflowed.
        _ => block.iter().map(|&value| f64::from(value) * f64::from(value)).sum(),
    };
    values.chunks(BLOCK).map(of_block).sum()
}
