//! A row's mean and deviation, stable for large means.

use mie_simd::{Simd, Vector};
use mie_tile::{Float, MAX_STEP, pieces};

use super::source::Source;

/// Elements summed in f32 before the sum joins an f64 total.
pub const SUM_BLOCK: usize = 2048;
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
    /// precision, and a constant row ends as exactly 0. Those about 0 may be `known`.
    #[inline(always)]
    pub fn of<S: Simd, E: Float>(
        simd: S,
        source: &mut Source,
        at: usize,
        known: Option<[f64; 2]>,
        epsilon: f64,
    ) -> Self {
        let mut totals = if let Some(totals) = known { totals } else { sums::<S, E>(simd, source, at, 0.0) };
        let mut pivot = 0.0;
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

/// Adds a step to a sum, and to the squares of each of its vectors.
#[inline(always)]
pub fn add_step<V: Vector>([a, b]: [V; 2], [sum, first, second]: [V; 3]) -> [V; 3] {
    [sum + (a + b), a.mul_add(a, first), b.mul_add(b, second)]
}

/// The sums of `value - pivot` and of its square, over at most [`SUM_BLOCK`] columns.
pub struct BlockSums<S: Simd> {
    simd: S,
    pivot: f32,
    /// For the even and the odd steps.
    chains: [[S::V; 3]; 2],
}

impl<S: Simd> BlockSums<S> {
    #[inline(always)]
    pub fn new(simd: S, pivot: f32) -> Self {
        Self { simd, pivot, chains: [[simd.splat(0.0); 3]; 2] }
    }

    #[inline(always)]
    fn add<E: Float>(&mut self, chain: usize, step: &[E::Bits]) {
        let ([a, b], pivot) = (E::load(self.simd, step), self.simd.splat(self.pivot));
        self.chains[chain] = add_step([a - pivot, b - pivot], self.chains[chain]);
    }

    #[inline(always)]
    pub fn add_pair<E: Float>(&mut self, steps: &[E::Bits]) {
        self.add::<E>(0, steps);
        self.add::<E>(1, &steps[2 * S::LANES..]);
    }

    /// Adds what follows the last whole pair of steps in the first `columns` of `block`, and then all to `totals`.
    #[inline(always)]
    pub fn finish<E: Float>(mut self, block: &[E::Bits], columns: usize, totals: &mut [f64; 2]) {
        let (step, last) = (2 * S::LANES, columns % (2 * S::LANES));
        if columns % (2 * step) >= step {
            self.add::<E>(0, &block[columns - last - step..]);
        }
        let [a, b] = self.chains;
        totals[0] += f64::from((a[0] + b[0]).sum());
        totals[1] += f64::from(((a[1] + a[2]) + (b[1] + b[2])).sum());
        if last > 0 {
            let mut values = [0.0; MAX_STEP];
            E::restore::<S>(E::load(self.simd, &block[columns - last..]), &mut values);
            for distance in values[..last].iter().map(|value| value - self.pivot) {
                *totals = [totals[0] + f64::from(distance), totals[1] + f64::from(distance * distance)];
            }
        }
    }
}

#[inline(always)]
fn sums<S: Simd, E: Float>(simd: S, source: &mut Source, at: usize, pivot: f32) -> [f64; 2] {
    let mut totals = [0.0; 2];
    for columns in source.blocks() {
        let row = source.block::<E>(at, &columns);
        for part in pieces(0..columns.len(), SUM_BLOCK) {
            let mut sums = BlockSums::new(simd, pivot);
            for steps in row[part.clone()].chunks_exact(4 * S::LANES) {
                sums.add_pair::<E>(steps);
            }
            sums.finish::<E>(&row[part.start..], part.len(), &mut totals);
        }
    }
    totals
}
