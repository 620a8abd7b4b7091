//! Functions built from vector operations, and so the same on every instruction set.

use crate::Vector;

/// Below this, e^x is not a normal f32.
const EXP_UNDERFLOW: f32 = -87.3;
/// Adding 1.5 * 2^23 rounds to an integer in the low bits; 127 more makes that a biased exponent.
const ROUND_TO_EXPONENT: f32 = 12_582_912.0 + 127.0;
/// ln 2 in two parts. The first has 9 bits, so its product with an exponent is exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = -2.121_944_4e-4;
/// The minimax fit of (e^r - 1) / r for |r| <= ln 2 / 2, highest power first.
const EXP_COEFFICIENTS: [f32; 5] = [0.008290307, 0.041897975, 0.16667637, 0.4999915, 0.9999997];

/// e^x for x <= 0, within 3 units in the last place. 0 gives exactly 1, underflow gives 0, and NaN stays.
#[inline(always)]
pub fn exp<V: Vector>(x: V) -> V {
    // x = n ln 2 + r
    let shifted = x.mul_add(x.constant(std::f32::consts::LOG2_E), x.constant(ROUND_TO_EXPONENT));
    let n = shifted - x.constant(ROUND_TO_EXPONENT);
    let r = n.mul_add(x.constant(-LN_2_LOW), n.mul_add(x.constant(-LN_2_HIGH), x));
    let mut series = x.constant(EXP_COEFFICIENTS[0]);
    for &coefficient in &EXP_COEFFICIENTS[1..] {
        series = series.mul_add(r, x.constant(coefficient));
    }
    let result = series.mul_add(r, x.constant(1.0)) * shifted.low_bits_to_exponent();
    x.if_less(x.constant(EXP_UNDERFLOW), x.constant(0.0), result)
}

/// `sigmoid(x)` and `1 - sigmoid(x)`, neither by cancellation.
#[inline(always)]
pub fn sigmoid<V: Vector>(x: V) -> (V, V) {
    let (zero, one) = (x.constant(0.0), x.constant(1.0));
    let small = exp(zero - x.abs());
    let upper = one / (one + small);
    let lower = small * upper;
    (x.if_less(zero, lower, upper), x.if_less(zero, upper, lower))
}
