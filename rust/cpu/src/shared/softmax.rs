//! Online softmax down the rows of a panel, one query to a lane.
//!
//! The running *statistics* are two rows: the largest score so far, and the sum of `exp(score - largest)`.

use mie_core::DType;
use mie_simd::{Bundle, Isa, MAX_LANES, Simd, Vector, dispatch, exp, inlined, ln};
use mie_tile::{BUNDLE, Grid};

pub const MAX_ROW: usize = 0;
pub const SUM_ROW: usize = 1;
pub const STATISTICS_ROWS: usize = 2;

/// The most lanes of a panel, and one value for each.
pub const PANEL_LANES: usize = 4 * MAX_LANES;
pub type PerLane = [f32; PANEL_LANES];

/// Sets the statistics of no scores at all.
pub fn reset(statistics: &mut Grid) {
    statistics.panel(MAX_ROW, 1).fill(f32::NEG_INFINITY);
    statistics.panel(SUM_ROW, 1).fill(0.0);
}

/// What to subtract before `exp`. While every score is -inf, that is 0, so that the weights are 0 and not NaN.
#[inline(always)]
pub fn offset<V: Vector>(max: V) -> V {
    max.if_less(max.constant(f32::MIN), max.constant(0.0), max)
}

/// +inf as the largest finite score, so that a sink of +inf takes all the weight.
#[inline(always)]
fn capped<V: Vector>(score: V) -> V {
    score.constant(f32::MAX).if_less(score, score.constant(f32::MAX), score)
}

/// What brings weights that are relative to the largest score `from` to the largest score `to`.
#[inline(always)]
fn rescaling<V: Vector>(from: V, to: V) -> V {
    exp(capped(from) - offset(capped(to)))
}

/// What to divide weights by. If their sum is 0, that is 1, so that they stay 0.
#[inline(always)]
pub fn divisor<V: Vector>(sum: V) -> V {
    sum.if_less(sum.constant(f32::MIN_POSITIVE), sum.constant(1.0), sum)
}

/// [`divisor`] for each lane of a panel.
pub fn divisors(isa: Isa, sums: &[f32]) -> PerLane {
    #[inline(always)]
    fn each<S: Simd>(simd: S, sums: &[f32]) -> PerLane {
        let mut divisors = [0.0; _];
        for lane in (0..S::TILE_VECTORS).map(|vector| vector * S::LANES) {
            divisor(simd.load(&sums[lane..])).store(&mut divisors[lane..]);
        }
        divisors
    }
    dispatch!(isa, each(sums))
}

/// Replaces `keys` rows of scores with `exp(score - largest)` and takes them into the statistics. Gives the factors
/// that bring earlier weights to the new largest.
pub fn weigh(isa: Isa, scores: &mut Grid, sizes: [usize; 2], statistics: &mut Grid) -> PerLane {
    weigh_lanes(isa, scores, sizes, MAX_LANES, statistics)
}

/// [`weigh`] for `rows` rows of one vector, in which lanes `period` apart belong to one query. They get the same
/// largest, and each keeps its share of the sum.
pub fn weigh_interleaved(isa: Isa, scores: &mut Grid, rows: usize, period: usize, statistics: &mut Grid) -> PerLane {
    weigh_lanes(isa, scores, [rows, isa.lanes()], period, statistics)
}

fn weigh_lanes(isa: Isa, scores: &mut Grid, sizes: [usize; 2], period: usize, statistics: &mut Grid) -> PerLane {
    #[inline(always)]
    fn weigh<S: Simd>(
        simd: S,
        scores: &mut Grid,
        [keys, lanes]: [usize; 2],
        period: usize,
        statistics: &mut Grid,
    ) -> PerLane {
        let mut rescale = [0.0; _];
        for lane in (0..lanes).step_by(S::LANES) {
            let old_max = simd.load(statistics.at(MAX_ROW, lane));
            let mut scores = scores.column(simd, lane, keys);
            let mut maxima = Bundle([old_max; BUNDLE]);
            for row in (0..keys).step_by(BUNDLE) {
                maxima = scores.load(row, f32::NEG_INFINITY).max(maxima);
            }
            let [a, b, c, d] = maxima.0;
            let (mut max, mut distance) = (a.max(b).max(c.max(d)), period);
            while distance < S::LANES {
                let mut twice = [0.0; 2 * MAX_LANES];
                max.store(&mut twice);
                max.store(&mut twice[S::LANES..]);
                (max, distance) = (max.max(simd.load(&twice[distance..])), 2 * distance);
            }
            if simd.splat(f32::MAX).less_bits(max) != 0 {
                // A score of +inf is an overflow, which must show.
                for row in 0..keys {
                    let score = scores.get(row, 0.0);
                    scores.set(row, simd.splat(f32::MAX).if_less(score, simd.splat(f32::NAN), score));
                }
            }
            let (offset, mut sum) = (offset(capped(max)), simd.splat(0.0));
            for row in (0..keys).step_by(BUNDLE) {
                let weights = (scores.load(row, f32::NEG_INFINITY) - Bundle([offset; BUNDLE])).exp();
                scores.store(row, weights);
                let [a, b, c, d] = weights.0;
                sum = sum + ((a + b) + (c + d));
            }
            let factor = rescaling(old_max, max);
            factor.store(&mut rescale[lane..]);
            max.store(statistics.at_mut(MAX_ROW, lane));
            simd.load(statistics.at(SUM_ROW, lane)).mul_add(factor, sum).store(statistics.at_mut(SUM_ROW, lane));
        }
        rescale
    }
    dispatch!(isa, weigh(scores, sizes, period, statistics))
}

/// `max + ln(sum)` for each lane.
pub fn log_sum_exp(isa: Isa, maxima: &[f32], sums: &[f32]) -> PerLane {
    #[inline(always)]
    fn add<S: Simd>(_: S, maxima: &[f32], sums: &[f32]) -> PerLane {
        let mut totals = [0.0; _];
        totals.iter_mut().zip(maxima).zip(sums).for_each(inlined!(|((total, max), &sum)| *total = max + ln(sum)));
        totals
    }
    dispatch!(isa, add(maxima, sums))
}

/// Divides `rows` rows by each lane's sum, and rounds them to `dtype`. A lane whose sum is 0 holds zeros, and keeps them.
pub fn normalise(isa: Isa, values: &mut Grid, [rows, lanes]: [usize; 2], sums: &[f32], dtype: DType) {
    #[inline(always)]
    fn normalise<S: Simd>(simd: S, values: &mut Grid, rows: usize, lanes: usize, sums: &[f32], dtype: DType) {
        for lane in (0..lanes).step_by(S::LANES) {
            let divisor = divisor(simd.load(&sums[lane..]));
            let (mut column, mut bits) = (values.column(simd, lane, rows), [0; MAX_LANES]);
            for row in 0..rows {
                let quotient = column.get(row, 0.0) / divisor;
                let rounded = match dtype {
                    DType::Bf16 => {
                        quotient.store_bf16(&mut bits);
                        simd.load_bf16(&bits)
                    }
                    DType::F16 => {
                        quotient.store_f16(&mut bits);
                        simd.load_f16(&bits)
                    }
                    _ => quotient,
                };
                column.set(row, rounded);
            }
        }
    }
    dispatch!(isa, normalise(values, rows, lanes, sums, dtype));
}

/// Joins the softmax of later keys to `total`. Both are statistics followed by `rows` rows of weighted sums. Gives
/// the factors of the two.
pub fn merge(isa: Isa, total: &mut Grid, [rows, lanes]: [usize; 2], later: &Grid) -> [PerLane; 2] {
    #[inline(always)]
    fn merge<S: Simd>(simd: S, total: &mut Grid, rows: usize, lanes: usize, later: &Grid) -> [PerLane; 2] {
        let mut factors = [[0.0; _]; 2];
        for lane in (0..lanes).step_by(S::LANES) {
            let (old_max, later_max) = (simd.load(total.at(MAX_ROW, lane)), simd.load(later.at(MAX_ROW, lane)));
            let max = later_max.max(old_max);
            let (old_factor, later_factor) = (rescaling(old_max, max), rescaling(later_max, max));
            // The pass takes in the row of maxima too, which is then set right.
            let rows = STATISTICS_ROWS + rows;
            for (sum, term) in total.vectors_mut::<S>(lane, rows).zip(later.vectors::<S>(lane, rows)) {
                simd.load(sum).mul_add(old_factor, simd.load(term) * later_factor).store(sum);
            }
            max.store(total.at_mut(MAX_ROW, lane));
            old_factor.store(&mut factors[0][lane..]);
            later_factor.store(&mut factors[1][lane..]);
        }
        factors
    }
    dispatch!(isa, merge(total, rows, lanes, later))
}
