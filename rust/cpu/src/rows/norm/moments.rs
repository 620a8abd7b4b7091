//! A row's mean and deviation, stable for large means.

use mie_simd::{Simd, Vector};
use mie_tile::{Float, MAX_STEP};

use super::source::Source;

/// Elements summed in f32 before the sum joins an f64 total.
const SUM_BLOCK: usize = 2048;
const MAX_PIVOTS: usize = 3;

#[derive(Clone, Copy, Default)]
pub struct Moments {
    pub mean: f64,
    pub rstd: f64,
    /// A value less this is small, and normalises as `value * rstd + rest` in f32. Without one, f32 will not do.
    pub pivot: Option<f32>,
    pub rest: f32,
}

impl Moments {
    /// Sums and squares about a pivot give the variance without cancellation if the pivot is near the mean. For most
    /// rows 0 is near enough. Otherwise the mean found becomes the next pivot, so a large mean costs the spread no
    /// precision, and a constant row ends as exactly 0.
    #[inline(always)]
    pub fn of<S: Simd, E: Float>(simd: S, source: &mut Source, at: usize, epsilon: f64) -> Self {
        let (mut totals, mut pivot) = (sums::<S, E>(simd, source, at, 0.0), 0.0);
        for _ in 0..MAX_PIVOTS {
            let [distance, square] = totals.map(|total| total * source.share);
            let distance = if source.is_centred { distance } else { 0.0 };
            let (mean, variance) = (f64::from(pivot) + distance, square - distance * distance);
            if 4.0 * distance * distance > variance {
                pivot = mean as f32;
                totals = sums::<S, E>(simd, source, at, pivot);
                continue;
            }
            if !(1e-30..f64::INFINITY).contains(&(variance + epsilon)) {
                break;
            }
            let rstd = (variance + epsilon).sqrt().recip();
            return Self { mean, rstd, pivot: Some(pivot), rest: (-distance * rstd) as f32 };
        }
        Self::in_f64::<S, E>(simd, source, at, epsilon)
    }

    /// For squares that overflow or underflow f32, and spreads near its resolution.
    #[cold]
    fn in_f64<S: Simd, E: Float>(simd: S, source: &mut Source, at: usize, epsilon: f64) -> Self {
        let (count, is_centred) = (source.width as f64, source.is_centred);
        let mut average = |term: &dyn Fn(f64) -> f64| {
            let mut total = 0.0;
            for columns in source.blocks() {
                let steps = source.block::<E>(at, &columns).chunks_exact(2 * S::LANES);
                for (step, first) in steps.zip(columns.clone().step_by(2 * S::LANES)) {
                    let mut values = [0.0; MAX_STEP];
                    E::restore::<S>(E::load(simd, step), &mut values);
                    let values = &values[..step.len().min(columns.end - first)];
                    total += values.iter().map(|&value| term(value.into())).sum::<f64>();
                }
            }
            total / count
        };
        let mean = if is_centred { average(&|value| value) } else { 0.0 };
        Self { mean, rstd: (average(&|value| (value - mean).powi(2)) + epsilon).sqrt().recip(), pivot: None, rest: 0.0 }
    }

    /// Normalises a vector of a row that has no pivot. A constant row gives 0 even if `rstd` is infinite.
    #[inline(always)]
    pub fn in_full_precision<S: Simd>(&self, simd: S, vector: S::V) -> S::V {
        let mut values = [0.0; MAX_STEP];
        vector.store(&mut values);
        for value in &mut values[..S::LANES] {
            let distance = f64::from(*value) - self.mean;
            *value =
                if distance == 0.0 && !self.rstd.is_nan() { distance as f32 } else { (distance * self.rstd) as f32 };
        }
        simd.load(&values)
    }
}

/// The sums of `value - pivot` and of its square.
#[inline(always)]
fn sums<S: Simd, E: Float>(simd: S, source: &mut Source, at: usize, pivot: f32) -> [f64; 2] {
    #[inline(always)]
    fn add<S: Simd>(values: [S::V; 2], pivots: [S::V; 2], chains: &mut [[S::V; 2]; 2]) {
        for half in 0..2 {
            let distance = values[half] - pivots[half];
            chains[half] = [chains[half][0] + distance, distance.mul_add(distance, chains[half][1])];
        }
    }
    let (step, pivots, mut totals) = (2 * S::LANES, [simd.splat(pivot); 2], [0.0; 2]);
    for columns in source.blocks() {
        let row = &source.block::<E>(at, &columns)[..columns.len().next_multiple_of(step)];
        let (whole, last) = row.split_at(columns.len() - columns.len() % step);
        for block in whole.chunks(SUM_BLOCK) {
            let mut chains = [[[simd.splat(0.0); 2]; 2]; 2];
            let mut pairs = block.chunks_exact(2 * step);
            for pair in &mut pairs {
                add::<S>(E::load(simd, pair), pivots, &mut chains[0]);
                add::<S>(E::load(simd, &pair[step..]), pivots, &mut chains[1]);
            }
            if !pairs.remainder().is_empty() {
                add::<S>(E::load(simd, pairs.remainder()), pivots, &mut chains[0]);
            }
            let [[a, b], [c, d]] = chains;
            for (which, total) in totals.iter_mut().enumerate() {
                *total += f64::from(((a[which] + b[which]) + (c[which] + d[which])).sum());
            }
        }
        if !last.is_empty() {
            let mut values = [0.0; MAX_STEP];
            E::restore::<S>(E::load(simd, last), &mut values);
            for distance in values[..columns.len() % step].iter().map(|value| value - pivot) {
                totals = [totals[0] + f64::from(distance), totals[1] + f64::from(distance * distance)];
            }
        }
    }
    totals
}
