//! Functions built from vector operations, and so the same on every instruction set.

use std::ops::{Add, Div, Mul, Sub};

use crate::{Vector, inlined};

/// Here the power of two is 2^-127, whose exponent field is 0, so the result is exactly 0.
const EXP_UNDERFLOW: f32 = -88.0;
/// Here the exponent field is all ones, so the power is infinite.
const EXP_OVERFLOW: f32 = 89.0;
/// Adding 1.5 * 2^23 rounds to an integer in the low bits; 127 more makes that a biased exponent.
const ROUND_TO_EXPONENT: f32 = 12_582_912.0 + 127.0;
/// ln 2 in two parts. The first has 9 bits, so its product with an exponent is exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = -2.121_944_4e-4;
/// The minimax fit of (e^r - 1) / r for |r| <= ln 2 / 2, highest power first.
const EXP_COEFFICIENTS: [f32; 5] = [0.008290307, 0.041897975, 0.16667637, 0.4999915, 0.9999997];

/// Vectors worked on in step. One `exp` is a chain of some 50 cycles, and a core's scheduler is too small to overlap
/// enough of them unless they are interleaved in the code.
#[derive(Clone, Copy)]
pub struct Bundle<V, const N: usize>(pub [V; N]);

impl<V: Vector, const N: usize> Bundle<V, N> {
    #[inline(always)]
    fn each(mut self, vector: impl Fn(usize) -> V) -> Self {
        for (at, slot) in self.0.iter_mut().enumerate() {
            *slot = vector(at);
        }
        self
    }

    #[inline(always)]
    pub fn constant(self, value: f32) -> Self {
        Self([self.0[0].constant(value); N])
    }

    #[inline(always)]
    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        self.each(inlined!(|at| self.0[at].mul_add(factor.0[at], addend.0[at])))
    }

    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        self.each(inlined!(|at| self.0[at].max(other.0[at])))
    }

    /// e^x for x <= 0, within 3 units in the last place. 0 gives exactly 1, underflow gives 0, and NaN stays.
    #[inline(always)]
    pub fn exp(self) -> Self {
        let (series, power) = self.exp_factors();
        series * power
    }

    /// [`Self::exp`] for any x. It is infinite from 88.4 on.
    #[inline(always)]
    pub fn exp_of_any(self) -> Self {
        let limit = self.0[0].constant(EXP_OVERFLOW);
        self.each(inlined!(|at| limit.if_less(self.0[at], limit, self.0[at]))).exp()
    }

    /// e^r and 2^n, for x up to `EXP_OVERFLOW`.
    #[inline(always)]
    fn exp_factors(self) -> (Self, Self) {
        // x = n ln 2 + r
        let x = self.constant(EXP_UNDERFLOW).max(self);
        let shifted = x.mul_add(x.constant(std::f32::consts::LOG2_E), x.constant(ROUND_TO_EXPONENT));
        let n = shifted - x.constant(ROUND_TO_EXPONENT);
        let r = n.mul_add(x.constant(-LN_2_LOW), n.mul_add(x.constant(-LN_2_HIGH), x));
        let mut series = x.constant(EXP_COEFFICIENTS[0]);
        for &coefficient in &EXP_COEFFICIENTS[1..] {
            series = series.mul_add(r, x.constant(coefficient));
        }
        (series.mul_add(r, x.constant(1.0)), x.each(inlined!(|at| shifted.0[at].low_bits_to_exponent())))
    }

    /// Raises what lies where the sigmoid is 0 to the start of that stretch, so that -inf times its sigmoid is 0 too.
    #[inline(always)]
    pub fn above_sigmoid_floor(self) -> Self {
        self.constant(-EXP_OVERFLOW).max(self)
    }

    /// `1 + e^-x`, the reciprocal of the sigmoid, for x [above its floor](Self::above_sigmoid_floor). It overflows to
    /// infinity, which is right to divide by.
    #[inline(always)]
    pub fn sigmoid_divisor(self) -> Self {
        let (series, power) = (self.constant(0.0) - self).exp_factors();
        series.mul_add(power, self.constant(1.0))
    }

    /// `sigmoid(x)` and `1 - sigmoid(x)`, neither by cancellation.
    #[inline(always)]
    pub fn sigmoid(self) -> (Self, Self) {
        let (zero, one) = (self.constant(0.0), self.constant(1.0));
        let small = (zero - self.each(inlined!(|at| self.0[at].abs()))).exp();
        let upper = one / (one + small);
        let lower = small * upper;
        (self.if_negative(lower, upper), self.if_negative(upper, lower))
    }

    #[inline(always)]
    fn if_negative(self, then: Self, otherwise: Self) -> Self {
        self.each(inlined!(|at| self.0[at].if_less(self.0[at].constant(0.0), then.0[at], otherwise.0[at])))
    }
}

macro_rules! in_step {
    ($($trait:ident $method:ident),+) => {$(
        impl<V: Vector, const N: usize> $trait for Bundle<V, N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.each(inlined!(|at| self.0[at].$method(other.0[at])))
            }
        }
    )+};
}
in_step!(Add add, Sub sub, Mul mul, Div div);

/// [`Bundle::exp`] of one vector.
#[inline(always)]
pub fn exp<V: Vector>(x: V) -> V {
    Bundle([x]).exp().0[0]
}

/// The logarithm of 0, NaN or a positive normal number, within 2 units in the last place. It has no branch, so a loop
/// over it is vectorised.
#[inline(always)]
pub fn ln(x: f32) -> f32 {
    // x = m 2^n with m within a factor of root 2 from 1, and ln m = 2 atanh s.
    let n = x.to_bits().wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits()).cast_signed() >> 23;
    let m = f32::from_bits(x.to_bits().wrapping_sub((n << 23).cast_unsigned()));
    let (s, n) = ((m - 1.0) / (m + 1.0), n as f32);
    let square = s * s;
    let rest = square * (2.0 / 3.0 + square * (2.0 / 5.0 + square * (2.0 / 7.0 + square * (2.0 / 9.0))));
    let logarithm = n * LN_2_HIGH + ((m - 1.0) - (s * ((m - 1.0) - rest) - n * LN_2_LOW));
    if x == 0.0 {
        f32::NEG_INFINITY
    } else if x < f32::INFINITY {
        logarithm
    } else {
        x
    }
}
