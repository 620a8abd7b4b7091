//! Stored weights on AVX2.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Avx2, F32x8};
use crate::{Decode, Halves, NibbleTable, STEP, Simd, Vector, intrinsics};

impl Decode for Avx2 {
    const F8_WAYS: usize = 2;
    const NIBBLE_WAYS: usize = 4;

    intrinsics! {
        fn load_i8(self, values: &[i8]) -> F32x8 {
            F32x8(_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(values[..8].as_ptr().cast()))))
        }
        fn load_fourfold(self, values: &[f32]) -> F32x8 {
            F32x8(_mm256_blend_ps::<0xf0>(_mm256_set1_ps(values[0]), _mm256_set1_ps(values[1])))
        }
        fn load_fourfold_e8m0(self, bytes: &[u8]) -> F32x8 {{
            let both = _mm256_set1_epi16(bytes[..2].as_ptr().cast::<i16>().read_unaligned());
            let ends = _mm256_set_m128i(_mm_set1_epi32(0x0180_8001), _mm_set1_epi32(0x0080_8000));
            F32x8(_mm256_castsi256_ps(_mm256_srli_epi32::<1>(_mm256_shuffle_epi8(both, ends))))
        }}
    }

    /// f16 converts twice as fast from memory as from a register. Noting a NaN takes two operations, and keeping it five.
    #[inline(always)]
    fn stage_f8(self, bits: &[u8; STEP], staged: &mut Halves, lost: &mut F32x8) {
        // SAFETY: the token proves the features, and the arrays prove the lengths.
        unsafe {
            let bytes = _mm256_loadu_si256(bits.as_ptr().cast());
            let negative = _mm256_or_si256(bytes, _mm256_set1_epi8(i8::MIN));
            lost.0 = _mm256_castsi256_ps(_mm256_max_epu8(_mm256_castps_si256(lost.0), negative));
            *lost = lost.settled();
            // One multiplication picks, extends and shifts the even bytes.
            let (even, odd) = (_mm256_maddubs_epi16(_mm256_set1_epi16(0x80), bytes), _mm256_srai_epi16::<1>(bytes));
            let fields = _mm256_set1_epi16(0xbf80_u16 as i16);
            _mm256_storeu_si256(staged.0.as_mut_ptr().cast(), _mm256_and_si256(even, fields));
            _mm256_storeu_si256(staged.0[STEP / 2..].as_mut_ptr().cast(), _mm256_and_si256(odd, fields));
        }
    }

    #[inline(always)]
    fn f8_vector(self, _: &[u8; STEP], staged: &Halves, at: usize) -> F32x8 {
        self.load_f16(&staged.0[at % 2 * STEP / 2 + at / 2 * 8..])
    }

    #[inline(always)]
    fn nibble_vector(self, bytes: &[u8; STEP / 2], table: &NibbleTable, at: usize) -> F32x8 {
        // SAFETY: the token proves the features.
        unsafe {
            let codes = self.nibbles(bytes);
            let low = _mm256_shuffle_epi8(self.twice(&table.bytes[0]), codes);
            let high = _mm256_shuffle_epi8(self.twice(&table.bytes[1]), codes);
            let pairs = if at < 2 { _mm256_unpacklo_epi8(low, high) } else { _mm256_unpackhi_epi8(low, high) };
            let split = [_mm256_slli_epi32::<16>(pairs), _mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff))];
            F32x8(_mm256_castsi256_ps(split[at % 2]))
        }
    }

    /// The high byte of an f16 holds each value. Widening that uses other units than the multiplications do.
    #[inline(always)]
    fn stage_int4(self, bytes: &[u8; STEP / 2], staged: &mut Halves) {
        const HIGH_BYTES: [u8; 16] =
            [0xc8, 0xc7, 0xc6, 0xc5, 0xc4, 0xc2, 0xc0, 0xbc, 0x00, 0x3c, 0x40, 0x42, 0x44, 0x45, 0x46, 0x47];
        // SAFETY: the token proves the features, and the array proves the length.
        unsafe {
            let (high, zero) =
                (_mm256_shuffle_epi8(self.twice(&HIGH_BYTES), self.nibbles(bytes)), _mm256_setzero_si256());
            _mm256_storeu_si256(staged.0.as_mut_ptr().cast(), _mm256_unpacklo_epi8(zero, high));
            _mm256_storeu_si256(staged.0[STEP / 2..].as_mut_ptr().cast(), _mm256_unpackhi_epi8(zero, high));
        }
    }

    #[inline(always)]
    fn int4_vector(self, _: &[u8; STEP / 2], staged: &Halves, scale: f32, at: usize) -> F32x8 {
        self.load_f16(&staged.0[at * 8..]) * self.splat(scale)
    }

    #[inline(always)]
    fn sum_four(self, [a, b, c, d]: [F32x8; 4]) -> [f32; 4] {
        // SAFETY: the token proves the features, and a vector of four is four f32.
        unsafe {
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a.0, b.0), _mm256_unpackhi_ps(a.0, b.0));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c.0, d.0), _mm256_unpackhi_ps(c.0, d.0));
            let halves = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
            transmute::<__m128, _>(_mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves)))
        }
    }

    #[inline(always)]
    fn dot_nibbles(self, bytes: &[u8], table: &[u8; 16], [first, second]: [F32x8; 2]) -> F32x8 {
        // SAFETY: the token proves the features, and the slicing proves the length.
        unsafe {
            let (bytes, nibble) = (_mm256_loadu_si256(bytes[..32].as_ptr().cast()), _mm256_set1_epi8(15));
            let low = _mm256_shuffle_epi8(self.twice(table), _mm256_and_si256(bytes, nibble));
            let high = _mm256_shuffle_epi8(self.twice(table), _mm256_and_si256(_mm256_srli_epi16::<4>(bytes), nibble));
            let words = _mm256_add_epi16(
                _mm256_maddubs_epi16(low, _mm256_castps_si256(first.0)),
                _mm256_maddubs_epi16(high, _mm256_castps_si256(second.0)),
            );
            F32x8(_mm256_cvtepi32_ps(_mm256_madd_epi16(words, _mm256_set1_epi16(1))))
        }
    }
}

impl Avx2 {
    /// A byte for each: the even columns in the lower half, and the odd ones in the upper.
    #[inline(always)]
    fn nibbles(self, bytes: &[u8; STEP / 2]) -> __m256i {
        // SAFETY: the token proves the features.
        unsafe {
            let shifted = _mm256_srlv_epi32(self.twice(bytes), _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4));
            _mm256_and_si256(shifted, _mm256_set1_epi8(15))
        }
    }

    intrinsics! {
        fn twice(self, bytes: &[u8; 16]) -> __m256i {
            _mm256_broadcastsi128_si256(_mm_loadu_si128(bytes.as_ptr().cast()))
        }
    }
}
