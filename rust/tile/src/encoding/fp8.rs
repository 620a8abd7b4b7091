//! `float8_e4m3fn`.

use mie_core::DType;
use mie_simd::{Decode, F8_SHORTFALL, Halves, STEP, Simd, Vector};

use super::Weight;
use super::element::Element;
use super::floats::F16;
use super::quantised::Quantised;
use super::steps::by_steps;

#[derive(Clone, Copy)]
pub struct E4m3;

/// e4m3 in the bits of f16, for keys whose scales come after their products.
#[derive(Clone, Copy)]
pub struct Staged;

impl Element for Staged {
    type Bits = u16;
    const DTYPE: DType = DType::F16;
    const SHORTFALL: f32 = F8_SHORTFALL;
    const FETCHED: usize = 1;

    #[inline(always)]
    fn load<S: Simd>(simd: S, step: &[u16]) -> [S::V; 2] {
        F16::load(simd, step)
    }
}

impl Staged {
    /// The first half of [`Simd::load_f8`].
    #[inline(always)]
    pub fn bits(byte: u8) -> u16 {
        let fields = (i16::from(byte.cast_signed()) << 7).cast_unsigned();
        fields ^ fields.wrapping_add(0x80) & 0x4000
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

/// The weights come out [`F8_SHORTFALL`] times too small, since that factor could make a scale overflow.
impl Weight for E4m3 {
    type Step = [u8; STEP];
    type Scale = f32;

    #[inline(always)]
    fn ways<S: Decode>() -> usize {
        S::F8_WAYS
    }

    #[inline(always)]
    fn stage<S: Decode>(simd: S, step: &Self::Step, staged: &mut Halves, lost: &mut S::V) {
        simd.stage_f8(step, staged, lost);
    }

    #[inline(always)]
    fn vector<S: Decode>(simd: S, step: &Self::Step, staged: &Halves, scale: f32, at: usize) -> S::V {
        simd.f8_vector(step, staged, at) * simd.splat(scale)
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
