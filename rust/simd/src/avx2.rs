//! AVX2 with FMA and F16C: 16 registers of 8 lanes.

mod decode;

use std::arch::x86_64::*;

use crate::{IntegerDot, Simd, Slot, Vector, arithmetic, intrinsics, narrow_each_f8, store_each_bf16};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let supported =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        supported.then_some(Self(()))
    }
}

#[derive(Clone, Copy)]
pub struct F32x8(__m256);

impl crate::Sealed for Avx2 {}

impl Simd for Avx2 {
    type V = F32x8;
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;

    intrinsics! {
        fn splat(self, value: f32) -> F32x8 { F32x8(_mm256_set1_ps(value)) }
        fn load(self, values: &[f32]) -> F32x8 { F32x8(_mm256_loadu_ps(values[..8].as_ptr())) }
        fn load_f16(self, bits: &[u16]) -> F32x8 { F32x8(_mm256_cvtph_ps(_mm_loadu_si128(bits[..8].as_ptr().cast()))) }
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_avx2<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: the token proves the features.
        unsafe { with_avx2(kernel) }
    }

    #[inline(always)]
    fn load_bf16(self, bits: &[u16]) -> F32x8 {
        // SAFETY: the token proves the features, and the slicing proves the length.
        unsafe {
            // Both halves get all eight values; one in-lane shuffle then puts four of them in the high halves of words.
            let twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(bits[..8].as_ptr().cast()));
            let word = |at: i32| (2 * at + 1) << 24 | (2 * at) << 16 | 0x8080;
            let order = _mm256_setr_epi32(word(0), word(1), word(2), word(3), word(4), word(5), word(6), word(7));
            F32x8(_mm256_castsi256_ps(_mm256_shuffle_epi8(twice, order)))
        }
    }

    #[inline(always)]
    fn load_split_bf16(self, bits: &[u16]) -> [F32x8; 2] {
        // SAFETY: the token proves the features, and the slicing proves the length.
        unsafe {
            let pairs = _mm256_loadu_si256(bits[..16].as_ptr().cast());
            let (even, odd) = (_mm256_slli_epi32::<16>(pairs), _mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff)));
            [F32x8(_mm256_castsi256_ps(even)), F32x8(_mm256_castsi256_ps(odd))]
        }
    }

    #[inline(always)]
    fn load_f8(self, bits: &[u8]) -> [F32x8; 2] {
        // SAFETY: the token proves the features, and the slicing proves the length.
        unsafe {
            let fields = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(bits[..16].as_ptr().cast())));
            let carry = _mm256_and_si256(_mm256_add_epi16(fields, _mm256_set1_epi16(0x80)), _mm256_set1_epi16(0x4000));
            let halves = _mm256_xor_si256(fields, carry);
            [
                F32x8(_mm256_cvtph_ps(_mm256_castsi256_si128(halves))),
                F32x8(_mm256_cvtph_ps(_mm256_extracti128_si256::<1>(halves))),
            ]
        }
    }

    #[inline(always)]
    fn narrow_f8(self, values: &[f32], bits: &mut [u8]) {
        let ((steps, last), (outs, last_out)) = (values.as_chunks::<32>(), bits[..values.len()].as_chunks_mut::<32>());
        for (step, out) in steps.iter().zip(outs) {
            let [low, low_signs] = f8_codes(self.load(step), self.load(&step[8..]));
            let [high, high_signs] = f8_codes(self.load(&step[16..]), self.load(&step[24..]));
            // SAFETY: the token proves the features, and `out` has 32 bytes.
            unsafe {
                let signs = _mm256_and_si256(_mm256_packs_epi16(low_signs, high_signs), _mm256_set1_epi8(i8::MIN));
                let codes =
                    _mm256_or_si256(_mm256_min_epu8(_mm256_packus_epi16(low, high), _mm256_set1_epi8(126)), signs);
                let ordered = _mm256_permutevar8x32_epi32(codes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
                _mm256_storeu_si256(out.as_mut_ptr().cast(), ordered);
            }
        }
        narrow_each_f8(last, last_out);
    }

    #[inline(always)]
    fn sum_each(self, vector: impl Fn(usize) -> F32x8) -> F32x8 {
        // SAFETY: the token proves the features.
        unsafe {
            let a = _mm256_hadd_ps(_mm256_hadd_ps(vector(0).0, vector(1).0), _mm256_hadd_ps(vector(2).0, vector(3).0));
            let b = _mm256_hadd_ps(_mm256_hadd_ps(vector(4).0, vector(5).0), _mm256_hadd_ps(vector(6).0, vector(7).0));
            F32x8(_mm256_add_ps(_mm256_blend_ps::<0xf0>(a, b), _mm256_permute2f128_ps::<0x21>(a, b)))
        }
    }

    #[inline(always)]
    fn transpose(self, row: impl Fn(usize) -> F32x8, mut put: impl FnMut(usize, F32x8)) {
        let upper = transpose_halves([row(0), row(1), row(2), row(3)]);
        let lower = transpose_halves([row(4), row(5), row(6), row(7)]);
        for at in 0..4 {
            // SAFETY: the token proves the features.
            unsafe {
                put(at, F32x8(_mm256_permute2f128_ps::<0x20>(upper[at], lower[at])));
                put(at + 4, F32x8(_mm256_permute2f128_ps::<0x31>(upper[at], lower[at])));
            }
        }
    }
}

/// Transposes the two 4 x 4 squares that lie side by side in four vectors.
#[inline(always)]
fn transpose_halves([a, b, c, d]: [F32x8; 4]) -> [__m256; 4] {
    // SAFETY: a vector proves its instruction set.
    unsafe {
        let (ab_low, ab_high) = (_mm256_unpacklo_ps(a.0, b.0), _mm256_unpackhi_ps(a.0, b.0));
        let (cd_low, cd_high) = (_mm256_unpacklo_ps(c.0, d.0), _mm256_unpackhi_ps(c.0, d.0));
        [
            _mm256_shuffle_ps::<0x44>(ab_low, cd_low),
            _mm256_shuffle_ps::<0xee>(ab_low, cd_low),
            _mm256_shuffle_ps::<0x44>(ab_high, cd_high),
            _mm256_shuffle_ps::<0xee>(ab_high, cd_high),
        ]
    }
}

arithmetic!(F32x8: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

/// Rounds two vectors to bf16, which alternate in the result. Only a quiet NaN is sure to stay one.
#[inline(always)]
fn round_alternately(even: F32x8, odd: F32x8) -> __m256i {
    // SAFETY: a vector proves its instruction set.
    unsafe {
        let (a, b) = (_mm256_castps_si256(even.0), _mm256_castps_si256(odd.0));
        let low = _mm256_blend_epi16::<0xaa>(a, _mm256_slli_epi32::<16>(b));
        let high = _mm256_blend_epi16::<0xaa>(_mm256_srli_epi32::<16>(a), b);
        // The top bit is set past a tie, and at one if `high` is odd.
        let excess = _mm256_subs_epu16(low, _mm256_andnot_si256(high, _mm256_set1_epi16(1)));
        // A NaN of all ones must not carry: the saturation holds back a negative one, and the maximum a positive one.
        _mm256_max_epi16(_mm256_adds_epu16(high, _mm256_srli_epi16::<15>(excess)), high)
    }
}

/// The e4m3 codes of two vectors' sizes, which run on past 448, and words with their signs. Both are in the order of a pack.
#[inline(always)]
fn f8_codes(first: F32x8, second: F32x8) -> [__m256i; 2] {
    /// As in [`narrow_each_f8`]. The sum's high word holds the binade and its low word the steps, and one multiply-add
    /// joins them: 16 times the code, plus a constant.
    #[inline(always)]
    fn scaled_code(vector: F32x8) -> __m256i {
        // SAFETY: a vector proves its instruction set.
        unsafe {
            let exponent = _mm256_and_si256(_mm256_castps_si256(vector.0), _mm256_set1_epi32(0xff << 23));
            let binade = _mm256_castsi256_ps(_mm256_max_epi32(exponent, _mm256_set1_epi32(121 << 23)));
            let sum = _mm256_fmadd_ps(binade, _mm256_set1_ps(1_048_576.0), vector.abs().0);
            _mm256_madd_epi16(_mm256_castps_si256(sum), _mm256_set1_epi32(1 << 16 | 16))
        }
    }
    // SAFETY: a vector proves its instruction set.
    unsafe {
        let codes = _mm256_srli_epi16::<4>(_mm256_packs_epi32(scaled_code(first), scaled_code(second)));
        let signs = _mm256_packs_epi32(_mm256_castps_si256(first.0), _mm256_castps_si256(second.0));
        [_mm256_sub_epi16(codes, _mm256_set1_epi16((121 + 20) << 3)), signs]
    }
}

impl Vector for F32x8 {
    intrinsics! {
        fn store(self, values: &mut [f32]) { _mm256_storeu_ps(values[..8].as_mut_ptr(), self.0) }
        fn store_f16(self, bits: &mut [u16]) {
            _mm_storeu_si128(bits[..8].as_mut_ptr().cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0))
        }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: Self) -> Self { Self(_mm256_max_ps(self.0, other.0)) }
        fn abs(self) -> Self { Self(_mm256_andnot_ps(_mm256_set1_ps(-0.0), self.0)) }
        fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
            Self(_mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0)))
        }
        fn less_bits(self, other: Self) -> u16 {
            _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0)) as u16
        }
        fn low_bits_to_exponent(self) -> Self {
            Self(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))))
        }
    }

    #[inline(always)]
    fn constant(self, value: f32) -> Self {
        Avx2(()).splat(value)
    }

    #[inline(always)]
    fn settled(self) -> Self {
        #[inline]
        #[target_feature(enable = "avx")]
        fn settle(mut vector: __m256) -> __m256 {
            // SAFETY: there is no instruction.
            unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) vector, options(nostack, preserves_flags)) };
            vector
        }
        // SAFETY: a vector proves its instruction set.
        Self(unsafe { settle(self.0) })
    }

    #[inline(always)]
    fn store_bf16(self, bits: &mut [u16]) {
        // SAFETY: a vector proves its instruction set, and the slicing proves the length.
        unsafe {
            let words = _mm256_castps_si256(self.0);
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(words), _mm256_set1_epi32(1));
            let rounded = _mm256_add_epi32(_mm256_add_epi32(words, _mm256_set1_epi32(0x7fff)), odd);
            // All ones is a NaN too, and rounding could have carried one into infinity or zero.
            let nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, self.0));
            let high = _mm256_srli_epi32::<16>(_mm256_or_si256(rounded, nan));
            let packed = _mm_packus_epi32(_mm256_castsi256_si128(high), _mm256_extracti128_si256::<1>(high));
            _mm_storeu_si128(bits[..8].as_mut_ptr().cast(), packed);
        }
    }

    #[inline(always)]
    fn store_two_bf16(self, next: Self, bits: &mut [u16]) {
        // SAFETY: a vector proves its instruction set, and the slicing proves the length.
        unsafe {
            if _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, next.0)) != 0 {
                return store_each_bf16(self, next, bits);
            }
            let rounded = round_alternately(self, next);
            let evens_first =
                _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
            let ordered = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_shuffle_epi8(rounded, evens_first));
            _mm256_storeu_si256(bits[..16].as_mut_ptr().cast(), ordered);
        }
    }

    #[inline(always)]
    fn store_split_bf16(self, odd: Self, bits: &mut [u16]) {
        // SAFETY: a vector proves its instruction set, and the slicing proves the length.
        unsafe { _mm256_storeu_si256(bits[..16].as_mut_ptr().cast(), round_alternately(self, odd)) }
    }

    #[inline(always)]
    fn keep_lanes(self, bits: u16) -> Self {
        // SAFETY: a vector proves its instruction set.
        unsafe {
            let own_bit = _mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128);
            let keep = _mm256_cmpeq_epi32(_mm256_and_si256(_mm256_set1_epi16(bits as i16), own_bit), own_bit);
            Self(_mm256_and_ps(self.0, _mm256_castsi256_ps(keep)))
        }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        // SAFETY: a vector proves its instruction set.
        unsafe {
            let four = _mm_add_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }
}

/// `vpmaddwd`, or with `VNNI` the byte dot product. (`vpmaddubsw` would saturate.)
#[derive(Debug, Clone, Copy)]
pub struct Integers<const VNNI: bool>(Avx2);

impl Avx2 {
    pub(crate) fn integers(self) -> Integers<false> {
        Integers(self)
    }

    pub(crate) fn vnni(self) -> Option<Integers<true>> {
        is_x86_feature_detected!("avxvnni").then_some(Integers(self))
    }
}

impl<const VNNI: bool> IntegerDot for Integers<VNNI> {
    type Simd = Avx2;
    const SLOT: Slot = if VNNI { Slot::RaisedBytes } else { Slot::Words };

    #[inline(always)]
    fn simd(self) -> Avx2 {
        self.0
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: the token proves the features.
        if VNNI { unsafe { with_vnni(kernel) } } else { self.0.enter(kernel) }
    }

    intrinsics! {
        fn load_left(self, values: &[i8]) -> F32x8 {
            if VNNI {
                crate::integer::pack_left(self, values)
            } else {
                F32x8(_mm256_castsi256_ps(_mm256_cvtepi8_epi16(_mm_loadu_si128(values[..16].as_ptr().cast()))))
            }
        }
        fn step(self, left: F32x8, right: F32x8, sum: F32x8) -> F32x8 {{
            let (left, right) = (_mm256_castps_si256(left.0), _mm256_castps_si256(right.0));
            let sum = _mm256_castps_si256(sum.0);
            F32x8(_mm256_castsi256_ps(if VNNI {
                _mm256_dpbusd_avx_epi32(sum, left, right)
            } else {
                _mm256_add_epi32(sum, _mm256_madd_epi16(left, right))
            }))
        }}
        fn finish(self, sum: F32x8, excess: F32x8) -> F32x8 {
            F32x8(_mm256_cvtepi32_ps(_mm256_sub_epi32(_mm256_castps_si256(sum.0), _mm256_castps_si256(excess.0))))
        }
    }
}
