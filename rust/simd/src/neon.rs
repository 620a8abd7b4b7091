//! NEON, as every 64-bit Arm CPU has it: 32 registers of 4 lanes.

mod decode;

use std::arch::aarch64::*;
// For f16 vectors, whose `vreinterpret` asks for a later CPU feature and so stays a call. Any bits are valid in both.
use std::mem::transmute;

use crate::{IntegerDot, Simd, Slot, Vector, arithmetic, intrinsics};

/// The bit that stands for each lane in a mask.
const LANE_BITS: [u32; 4] = [1, 2, 4, 8];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

#[derive(Clone, Copy)]
pub struct F32x4(float32x4_t);

impl crate::Sealed for Neon {}

impl Simd for Neon {
    type V = F32x4;
    const LANES: usize = 4;
    const TILE_VECTORS: usize = 4;

    intrinsics! {
        fn splat(self, value: f32) -> F32x4 { F32x4(vdupq_n_f32(value)) }
        fn load(self, values: &[f32]) -> F32x4 { F32x4(vld1q_f32(values[..4].as_ptr())) }
        fn load_bf16(self, bits: &[u16]) -> F32x4 {
            F32x4(vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(bits[..4].as_ptr()))))
        }
        fn load_f16(self, bits: &[u16]) -> F32x4 {
            F32x4(vcvt_f32_f16(transmute::<uint16x4_t, float16x4_t>(vld1_u16(bits[..4].as_ptr()))))
        }
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        // A function of its own, as on x86, so that the caller's values do not compete with a tile for registers.
        #[inline(never)]
        #[target_feature(enable = "neon")]
        fn with_neon<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: the token proves the features.
        unsafe { with_neon(kernel) }
    }

    #[inline(always)]
    fn load_split_bf16(self, bits: &[u16]) -> [F32x4; 2] {
        // SAFETY: the token proves the features, and the slicing proves the length.
        unsafe {
            let pairs = vreinterpretq_u32_u16(vld1q_u16(bits[..8].as_ptr()));
            let (even, odd) = (vshlq_n_u32::<16>(pairs), vandq_u32(pairs, vdupq_n_u32(!0xffff)));
            [F32x4(vreinterpretq_f32_u32(even)), F32x4(vreinterpretq_f32_u32(odd))]
        }
    }

    #[inline(always)]
    fn load_f8(self, bits: &[u8]) -> [F32x4; 2] {
        // SAFETY: the token proves the features, and the slicing proves the length.
        unsafe {
            let fields = vshll_n_s8::<7>(vld1_s8(bits[..8].as_ptr().cast()));
            let halves = veorq_s16(fields, vandq_s16(vaddq_s16(fields, vdupq_n_s16(0x80)), vdupq_n_s16(0x4000)));
            let [low, high] = transmute::<int16x8_t, [float16x4_t; 2]>(halves);
            [F32x4(vcvt_f32_f16(low)), F32x4(vcvt_f32_f16(high))]
        }
    }

    #[inline(always)]
    fn sum_each(self, vector: impl Fn(usize) -> F32x4) -> F32x4 {
        // SAFETY: the token proves the features.
        unsafe { F32x4(vpaddq_f32(vpaddq_f32(vector(0).0, vector(1).0), vpaddq_f32(vector(2).0, vector(3).0))) }
    }

    #[inline(always)]
    fn transpose(self, row: impl Fn(usize) -> F32x4, mut put: impl FnMut(usize, F32x4)) {
        let [a, b, c, d] = [row(0).0, row(1).0, row(2).0, row(3).0];
        // SAFETY: the token proves the features.
        unsafe {
            let (ac_low, ac_high) = (vzip1q_f32(a, c), vzip2q_f32(a, c));
            let (bd_low, bd_high) = (vzip1q_f32(b, d), vzip2q_f32(b, d));
            put(0, F32x4(vzip1q_f32(ac_low, bd_low)));
            put(1, F32x4(vzip2q_f32(ac_low, bd_low)));
            put(2, F32x4(vzip1q_f32(ac_high, bd_high)));
            put(3, F32x4(vzip2q_f32(ac_high, bd_high)));
        }
    }
}

arithmetic!(F32x4: Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);

impl Vector for F32x4 {
    intrinsics! {
        fn store(self, values: &mut [f32]) { vst1q_f32(values[..4].as_mut_ptr(), self.0) }
        fn store_f16(self, bits: &mut [u16]) {
            vst1_u16(bits[..4].as_mut_ptr(), transmute::<float16x4_t, uint16x4_t>(vcvt_f16_f32(self.0)))
        }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(vfmaq_f32(addend.0, self.0, factor.0)) }
        fn max(self, other: Self) -> Self { Self(vmaxq_f32(self.0, other.0)) }
        fn abs(self) -> Self { Self(vabsq_f32(self.0)) }
        fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
            Self(vbslq_f32(vcltq_f32(self.0, other.0), then.0, otherwise.0))
        }
        fn low_bits_to_exponent(self) -> Self {
            Self(vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(self.0))))
        }
        fn sum(self) -> f32 { vpadds_f32(vadd_f32(vget_low_f32(self.0), vget_high_f32(self.0))) }
    }

    #[inline(always)]
    fn constant(self, value: f32) -> Self {
        Neon(()).splat(value)
    }

    #[inline(always)]
    fn store_bf16(self, bits: &mut [u16]) {
        // SAFETY: a vector proves its instruction set, and the slicing proves the length.
        unsafe {
            let words = vreinterpretq_u32_f32(self.0);
            let odd = vandq_u32(vshrq_n_u32::<16>(words), vdupq_n_u32(1));
            let rounded = vaddhn_u32(words, vaddq_u32(odd, vdupq_n_u32(0x7fff)));
            // A NaN becomes all ones, since rounding could carry it into infinity or zero.
            let number = vmovn_u32(vceqq_f32(self.0, self.0));
            vst1_u16(bits[..4].as_mut_ptr(), vorn_u16(rounded, number));
        }
    }

    #[inline(always)]
    fn less_bits(self, other: Self) -> u16 {
        // SAFETY: a vector proves its instruction set, and the array has four lanes.
        unsafe { vaddvq_u32(vandq_u32(vcltq_f32(self.0, other.0), vld1q_u32(LANE_BITS.as_ptr()))) as u16 }
    }

    #[inline(always)]
    fn keep_lanes(self, bits: u16) -> Self {
        // SAFETY: a vector proves its instruction set, and the array has four lanes.
        unsafe {
            let keep = vtstq_u32(vdupq_n_u32(bits.into()), vld1q_u32(LANE_BITS.as_ptr()));
            Self(vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(self.0), keep)))
        }
    }
}

/// Widening multiplies, or with `DOT` the byte dot product.
#[derive(Debug, Clone, Copy)]
pub struct Integers<const DOT: bool>(Neon);

impl Neon {
    pub(crate) fn integers(self) -> Integers<false> {
        Integers(self)
    }

    pub(crate) fn dot_product(self) -> Option<Integers<true>> {
        std::arch::is_aarch64_feature_detected!("dotprod").then_some(Integers(self))
    }
}

/// Its intrinsic is not stable.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot(left: float32x4_t, right: float32x4_t, mut sum: float32x4_t) -> float32x4_t {
    // SAFETY: it touches only the named registers.
    unsafe {
        std::arch::asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sum,
            in(vreg) left,
            in(vreg) right,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

impl<const DOT: bool> IntegerDot for Integers<DOT> {
    type Simd = Neon;
    const SLOT: Slot = if DOT { Slot::Bytes } else { Slot::Words };

    #[inline(always)]
    fn simd(self) -> Neon {
        self.0
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "neon,dotprod")]
        fn with_dot<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: the token proves the features.
        if DOT { unsafe { with_dot(kernel) } } else { self.0.enter(kernel) }
    }

    intrinsics! {
        fn step(self, left: F32x4, right: F32x4, sum: F32x4) -> F32x4 {
            if DOT {
                F32x4(sdot(left.0, right.0, sum.0))
            } else {
                let (left, right) = (vreinterpretq_s16_f32(left.0), vreinterpretq_s16_f32(right.0));
                // A product of two int8 fits 16 bits.
                F32x4(vreinterpretq_f32_s32(vpadalq_s16(vreinterpretq_s32_f32(sum.0), vmulq_s16(left, right))))
            }
        }
        fn finish(self, sum: F32x4, excess: F32x4) -> F32x4 {
            F32x4(vcvtq_f32_s32(vsubq_s32(vreinterpretq_s32_f32(sum.0), vreinterpretq_s32_f32(excess.0))))
        }
    }
}
