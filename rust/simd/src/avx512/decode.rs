//! Stored weights on AVX-512, where a table of 16 f32 is one register.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Avx512, F32x16, sum_quarters};
use crate::decode::INT4;
use crate::{Decode, Halves, NibbleTable, STEP, Simd, intrinsics};

impl Decode for Avx512 {
    intrinsics! {
        fn load_i8(self, values: &[i8]) -> F32x16 {
            F32x16(_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(values[..16].as_ptr().cast()))))
        }
        fn load_fourfold(self, values: &[f32]) -> F32x16 {
            F32x16(_mm512_permutexvar_ps(
                _mm512_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3),
                _mm512_castps128_ps512(_mm_loadu_ps(values[..4].as_ptr())),
            ))
        }
        fn load_fourfold_e8m0(self, bytes: &[u8]) -> F32x16 {{
            let all = _mm512_set1_epi32(bytes[..4].as_ptr().cast::<i32>().read_unaligned());
            let [a, b, c, d] = [0x0080_8000, 0x0180_8001, 0x0280_8002, 0x0380_8003];
            let ends = _mm512_setr_epi32(a, a, a, a, b, b, b, b, c, c, c, c, d, d, d, d);
            F32x16(_mm512_castsi512_ps(_mm512_srli_epi32::<1>(_mm512_shuffle_epi8(all, ends))))
        }}
    }

    #[inline(always)]
    fn nibble_vector(self, bytes: &[u8; STEP / 2], table: &NibbleTable, at: usize) -> F32x16 {
        look_up(bytes, self.load(&table.values), at)
    }

    #[inline(always)]
    fn int4_vector(self, bytes: &[u8; STEP / 2], _: &Halves, scale: f32, at: usize) -> F32x16 {
        look_up(bytes, self.load(&INT4.values) * self.splat(scale), at)
    }

    #[inline(always)]
    fn sum_four(self, vectors: [F32x16; 4]) -> [f32; 4] {
        let quarters = sum_quarters(vectors);
        // SAFETY: the token proves the features, and a vector of four is four f32.
        unsafe {
            let halves = _mm256_add_ps(_mm512_castps512_ps256(quarters), _mm512_extractf32x8_ps::<1>(quarters));
            transmute::<__m128, _>(_mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves)))
        }
    }

    #[inline(always)]
    fn dot_nibbles(self, bytes: &[u8], table: &[u8; 16], [first, second]: [F32x16; 2]) -> F32x16 {
        // SAFETY: the token proves the features, and the slicing and the array prove the lengths.
        unsafe {
            let (bytes, nibble) = (_mm512_loadu_si512(bytes[..64].as_ptr().cast()), _mm512_set1_epi8(15));
            let table = _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast()));
            let low = _mm512_shuffle_epi8(table, _mm512_and_si512(bytes, nibble));
            let high = _mm512_shuffle_epi8(table, _mm512_and_si512(_mm512_srli_epi16::<4>(bytes), nibble));
            let words = _mm512_add_epi16(
                _mm512_maddubs_epi16(low, _mm512_castps_si512(first.0)),
                _mm512_maddubs_epi16(high, _mm512_castps_si512(second.0)),
            );
            F32x16(_mm512_cvtepi32_ps(_mm512_madd_epi16(words, _mm512_set1_epi16(1))))
        }
    }
}

#[inline(always)]
fn look_up(bytes: &[u8; STEP / 2], table: F32x16, at: usize) -> F32x16 {
    // SAFETY: a vector proves its instruction set, and the array proves the length.
    unsafe {
        // The permutation reads only the low four bits of an index.
        let codes = _mm512_cvtepu8_epi32(_mm_loadu_si128(bytes.as_ptr().cast()));
        F32x16(_mm512_permutexvar_ps(if at == 0 { codes } else { _mm512_srli_epi32::<4>(codes) }, table.0))
    }
}
