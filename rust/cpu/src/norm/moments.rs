//! A row's mean and deviation, stable for large means.

use mie_core::{Matrix, Row, Tensor};
use mie_simd::{Simd, Vector, inlined};

use super::load_row;
use crate::tile::widen_row;

/// Elements summed in f32 before the sum joins an f64 total.
const SUM_BLOCK: usize = 2048;
/// Independent sums, each a vector wide.
const CHAINS: usize = 4;
const MAX_PIVOTS: usize = 3;

/// A row normalises as `value * factor + rest`.
pub struct Moments {
    pub factor: f32,
    pub rest: f32,
    pub mean: f32,
    pub rstd: f32,
}

impl Moments {
    /// Leaves a row of `x` in `values`, less its pivot.
    ///
    /// Sums and squares about a pivot give the variance without cancellation if the pivot is near the mean. For most
    /// rows 0 is near enough. Otherwise the mean found becomes the next pivot, so a large mean costs the spread no
    /// precision, and a constant row ends as exactly 0.
    #[inline(always)]
    pub fn of<S: Simd>(simd: S, x: &Tensor, row: usize, values: &mut [f32], epsilon: f64) -> Self {
        let about_zero = load_and_sum(simd, x, row, values);
        let (share, mut pivot) = ((values.len() as f64).recip(), 0.0);
        for _ in 0..MAX_PIVOTS {
            let sums = if pivot == 0.0 { about_zero } else { sums(simd, values, pivot, |_| ()) };
            let [distance, square] = sums.map(|total| total * share);
            let (mean, variance) = ((f64::from(pivot) + distance) as f32, square - distance * distance);
            if 4.0 * distance * distance > variance {
                pivot = mean;
                continue;
            }
            if !(1e-30..f64::INFINITY).contains(&(variance + epsilon)) {
                break;
            }
            let rstd = (variance + epsilon).sqrt().recip();
            if pivot != 0.0 {
                values.iter_mut().for_each(|value| *value -= pivot);
            }
            return Self { factor: rstd as f32, rest: (-distance * rstd) as f32, mean, rstd: rstd as f32 };
        }
        Self::in_f64(values, epsilon)
    }

    /// For squares that overflow or underflow f32, and spreads near its resolution. Normalises `values` in place.
    #[cold]
    fn in_f64(values: &mut [f32], epsilon: f64) -> Self {
        let count = values.len() as f64;
        let mean = values.iter().map(|&value| f64::from(value)).sum::<f64>() / count;
        let variance = values.iter().map(|&value| (f64::from(value) - mean).powi(2)).sum::<f64>() / count;
        let rstd = (variance + epsilon).sqrt().recip();
        for value in values {
            *value = if variance == 0.0 { 0.0 } else { ((f64::from(*value) - mean) * rstd) as f32 };
        }
        Self { rest: 0.0, factor: 1.0, mean: mean as f32, rstd: rstd as f32 }
    }
}

/// Widens a row of `x` into `values`, and sums it and its squares while the loads are under way.
#[inline(always)]
fn load_and_sum<S: Simd>(simd: S, x: &Tensor, row: usize, values: &mut [f32]) -> [f64; 2] {
    #[inline(always)]
    fn widening<S: Simd>(
        simd: S,
        line: Matrix,
        bits: &[u16],
        load: impl Fn(&[u16]) -> S::V,
        values: &mut [f32],
    ) -> [f64; 2] {
        let step = CHAINS * S::LANES;
        let whole = values.len() - values.len() % step;
        if whole < values.len() {
            widen_row(simd, &line.slice_columns(whole..values.len()), 0, &mut values[whole..]);
        }
        let mut sources = bits.chunks_exact(step);
        sums(
            simd,
            values,
            0.0,
            inlined!(|values| {
                let source = sources.next().expect("as long as the values");
                for (bits, values) in source.chunks_exact(S::LANES).zip(values.chunks_exact_mut(S::LANES)) {
                    load(bits).store(values);
                }
            }),
        )
    }
    let line = x.line(row);
    match line.row(0) {
        Row::Bf16(bits) if bits.len() == values.len() => {
            widening(simd, line, bits, inlined!(|bits| simd.load_bf16(bits)), values)
        }
        Row::F16(bits) if bits.len() == values.len() => {
            widening(simd, line, bits, inlined!(|bits| simd.load_f16(bits)), values)
        }
        _ => {
            load_row(simd, x, row, values);
            sums(simd, values, 0.0, |_| ())
        }
    }
}

/// The sums of `value - pivot` and of its square. `fill` may write each whole step just before it is read.
#[inline(always)]
fn sums<S: Simd>(simd: S, values: &mut [f32], pivot: f32, mut fill: impl FnMut(&mut [f32])) -> [f64; 2] {
    let (pivots, mut totals) = (simd.splat(pivot), [0.0; 2]);
    for block in values.chunks_mut(SUM_BLOCK) {
        let mut chains = [[simd.splat(0.0); CHAINS]; 2];
        let mut steps = block.chunks_exact_mut(CHAINS * S::LANES);
        for step in &mut steps {
            fill(step);
            for at in 0..CHAINS {
                let distance = simd.load(&step[at * S::LANES..]) - pivots;
                chains[0][at] = chains[0][at] + distance;
                chains[1][at] = distance.mul_add(distance, chains[1][at]);
            }
        }
        for (total, [a, b, c, d]) in totals.iter_mut().zip(chains) {
            *total += f64::from(((a + b) + (c + d)).sum());
        }
        for distance in steps.into_remainder().iter().map(|value| value - pivot) {
            totals = [totals[0] + f64::from(distance), totals[1] + f64::from(distance * distance)];
        }
    }
    totals
}
