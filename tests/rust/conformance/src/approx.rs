//! Float64 values that carry a bound on how far an f32 evaluation may stray, whatever its order of additions.
//!
//! Tolerances are derived this way for every element, from its own terms, instead of being chosen.

use std::iter::Sum;
use std::ops::{Add, Mul};

use crate::DType;

/// The relative error of one f32 rounding.
pub const ROUNDING: f64 = f32::EPSILON as f64 / 2.0;
/// Results below this may be flushed to zero.
pub const UNDERFLOW: f64 = 1e-36;

#[derive(Debug, Clone, Copy, Default)]
pub struct Approx {
    pub value: f64,
    pub error: f64,
}

impl Approx {
    /// Where the contract promises nothing.
    pub const ANY: Self = Self { value: 0.0, error: f64::INFINITY };

    /// NaN and nothing else, even if an input is infinite.
    pub const NAN: Self = Self { value: f64::NAN, error: 0.0 };

    pub fn exact(value: f64) -> Self {
        Self { value, error: 0.0 }
    }

    pub fn between(low: f64, high: f64) -> Self {
        Self { value: (low + high) / 2.0, error: (high - low).abs() / 2.0 }
    }

    /// The ends of the bound.
    pub fn ends(self) -> [f64; 2] {
        [self.value - self.error, self.value + self.error]
    }

    /// Of a value that is not negative.
    #[must_use]
    pub fn recip(self) -> Self {
        let [low, high] = self.ends();
        Self::between(high.recip(), low.max(0.0).recip())
    }

    /// After rounding to `dtype`, which mostly leaves no doubt.
    #[must_use]
    pub fn stored_as(self, dtype: DType) -> Self {
        Self::between(dtype.round(self.value - self.error), dtype.round(self.value + self.error))
    }

    /// After so many more roundings.
    #[must_use]
    pub fn rounded(self, times: usize) -> Self {
        Self { error: self.error + times as f64 * ROUNDING * (self.value.abs() + self.error), ..self }
    }
}

impl Add for Approx {
    type Output = Self;

    /// Either term may be rounded before the sum is.
    fn add(self, other: Self) -> Self {
        Self { value: self.value + other.value, error: self.rounded(2).error + other.rounded(2).error }
    }
}

impl Sum for Approx {
    /// In float64, and so without roundings.
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::default(), |sum, term| Self { value: sum.value + term.value, error: sum.error + term.error })
    }
}

impl Mul for Approx {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        let error = self.error * other.value.abs() + other.error * (self.value.abs() + self.error);
        Self { value: self.value * other.value, error }.rounded(1)
    }
}

impl Mul<f64> for Approx {
    type Output = Self;

    /// The factor is rounded to f32 too.
    fn mul(self, factor: f64) -> Self {
        self * Self::exact((factor as f32).into()).rounded(1)
    }
}

/// A scale may be folded into either side, which the four spare roundings allow for.
pub fn dot(left: &[f64], right: &[f64]) -> Approx {
    assert_eq!(left.len(), right.len());
    let (mut value, mut magnitude) = (0.0, 0.0);
    for at in 0..left.len() {
        value += left[at] * right[at];
        magnitude += (left[at] * right[at]).abs();
    }
    Approx { value, error: (left.len() + 4) as f64 * ROUNDING * magnitude }
}

/// `sums += weight * row`, as one of at most `terms` such steps.
pub fn accumulate(sums: &mut [Approx], weight: Approx, row: &[f64], terms: usize) {
    assert_eq!(sums.len(), row.len());
    let weight = weight.rounded(terms + 4);
    let may_vanish = weight.value.abs() <= weight.error + UNDERFLOW;
    for at in 0..row.len() {
        // A kernel may skip a weight that is zero in f32, or multiply NaN by it.
        if may_vanish && !row[at].is_finite() {
            sums[at].error = f64::INFINITY;
            continue;
        }
        sums[at].value += weight.value * row[at];
        sums[at].error += weight.error * row[at].abs();
    }
}
