//! `float8_e4m3fn`.

use mie_core::DType;
use mie_simd::{F8_SHORTFALL, Simd, Vector};

use super::element::Element;
use super::quantised::Quantised;
use super::steps::by_steps;

#[derive(Clone, Copy)]
pub struct E4m3;

/// Only for keys whose scales come after their products.
impl Element for E4m3 {
    type Bits = u8;
    const DTYPE: DType = DType::F8E4M3;
    const SHORTFALL: f32 = F8_SHORTFALL;

    #[inline(always)]
    fn load<S: Simd>(simd: S, step: &[u8]) -> [S::V; 2] {
        simd.load_f8(step)
    }
}

impl Quantised for E4m3 {
    type Bits = u8;
    const UNIT: f32 = F8_SHORTFALL;

    #[inline(always)]
    fn load_times<S: Simd>(simd: S, step: &[u8], factor: f32) -> [S::V; 2] {
        let ([first, second], factor) = (simd.load_f8(step), simd.splat(factor));
        [first * factor, second * factor]
    }
}

/// bf16 holds every value exactly.
#[inline(always)]
pub(super) fn widen_to_bf16<S: Simd>(simd: S, bits: &[u8], out: &mut [u16]) {
    by_steps!(2, [bits], out, |[from], to| {
        let [first, second] = E4m3::load_times(simd, from, E4m3::UNIT);
        first.store_two_bf16(second, to);
    });
}
