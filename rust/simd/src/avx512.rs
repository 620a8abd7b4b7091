//! AVX-512 as Skylake-X has it (F, BW, DQ and VL): 32 registers of 16 lanes. With `PAIRS`, its bf16 dot product too.

mod decode;

use std::arch::x86_64::*;
use std::mem::transmute;

use crate::{IntegerDot, Simd, Slot, Vector, arithmetic, interleave_bf16, intrinsics, store_each_bf16};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Avx512<const PAIRS: bool = false>(());

impl<const PAIRS: bool> Avx512<PAIRS> {
    pub fn detect() -> Option<Self> {
        // Code compiled for AVX-512 may use everything that AVX2's does.
        let supported = crate::Avx2::detect().is_some()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!PAIRS || is_x86_feature_detected!("avx512bf16"));
        supported.then_some(Self(()))
    }
}

#[derive(Clone, Copy)]
pub struct F32x16(__m512);

/// `vdpbf16ps` with no memory operand, for the tests: Bochs 3.0 scales that operand's 8-bit offset by 4, and not by 64.
#[inline]
#[target_feature(enable = "avx512f,avx512bf16")]
fn dot_in_registers(left: __m512, right: __m512, mut sum: __m512) -> __m512 {
    // SAFETY: it touches only the named registers.
    unsafe {
        std::arch::asm!(
            "vdpbf16ps {}, {}, {}",
            inout(zmm_reg) sum,
            in(zmm_reg) left,
            in(zmm_reg) right,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

impl<const PAIRS: bool> crate::Sealed for Avx512<PAIRS> {}

impl<const PAIRS: bool> Simd for Avx512<PAIRS> {
    type V = F32x16;
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;
    const PAIRS: bool = PAIRS;

    intrinsics! {
        fn splat(self, value: f32) -> F32x16 { F32x16(_mm512_set1_ps(value)) }
        fn load(self, values: &[f32]) -> F32x16 { F32x16(_mm512_loadu_ps(values[..16].as_ptr())) }
        fn load_f16(self, bits: &[u16]) -> F32x16 {
            F32x16(_mm512_cvtph_ps(_mm256_loadu_si256(bits[..16].as_ptr().cast())))
        }
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn with_avx512<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        fn with_pairs<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: the token proves the features.
        unsafe { if PAIRS { with_pairs(kernel) } else { with_avx512(kernel) } }
    }

    #[inline(always)]
    fn load_bf16(self, bits: &[u16]) -> F32x16 {
        // SAFETY: the token proves the features, and the slicing proves the length.
        unsafe {
            let words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(bits[..16].as_ptr().cast()));
            F32x16(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(words)))
        }
    }

    #[inline(always)]
    fn load_split_bf16(self, bits: &[u16]) -> [F32x16; 2] {
        // SAFETY: the token proves the features, and the slicing proves the length.
        unsafe {
            let pairs = _mm512_loadu_si512(bits[..32].as_ptr().cast());
            let (even, odd) = (_mm512_slli_epi32::<16>(pairs), _mm512_and_si512(pairs, _mm512_set1_epi32(!0xffff)));
            [F32x16(_mm512_castsi512_ps(even)), F32x16(_mm512_castsi512_ps(odd))]
        }
    }

    #[inline(always)]
    fn load_f8(self, bits: &[u8]) -> [F32x16; 2] {
        // SAFETY: the token proves the features, and the slicing proves the length.
        unsafe {
            let fields = _mm512_slli_epi16::<7>(_mm512_cvtepi8_epi16(_mm256_loadu_si256(bits[..32].as_ptr().cast())));
            let carry = _mm512_and_si512(_mm512_add_epi16(fields, _mm512_set1_epi16(0x80)), _mm512_set1_epi16(0x4000));
            let halves = _mm512_xor_si512(fields, carry);
            [
                F32x16(_mm512_cvtph_ps(_mm512_castsi512_si256(halves))),
                F32x16(_mm512_cvtph_ps(_mm512_extracti64x4_epi64::<1>(halves))),
            ]
        }
    }

    #[inline(always)]
    fn sum_each(self, vector: impl Fn(usize) -> F32x16) -> F32x16 {
        let a = sum_quarters([vector(0), vector(1), vector(2), vector(3)]);
        let b = sum_quarters([vector(4), vector(5), vector(6), vector(7)]);
        let c = sum_quarters([vector(8), vector(9), vector(10), vector(11)]);
        let d = sum_quarters([vector(12), vector(13), vector(14), vector(15)]);
        // SAFETY: the token proves the features.
        unsafe {
            let ab = _mm512_add_ps(_mm512_shuffle_f32x4::<0x88>(a, b), _mm512_shuffle_f32x4::<0xdd>(a, b));
            let cd = _mm512_add_ps(_mm512_shuffle_f32x4::<0x88>(c, d), _mm512_shuffle_f32x4::<0xdd>(c, d));
            F32x16(_mm512_add_ps(_mm512_shuffle_f32x4::<0x88>(ab, cd), _mm512_shuffle_f32x4::<0xdd>(ab, cd)))
        }
    }

    #[inline(always)]
    fn dot_step(self, left: F32x16, right: F32x16, sum: F32x16) -> F32x16 {
        if !PAIRS {
            return left.mul_add(right, sum);
        }
        if cfg!(debug_assertions) {
            // SAFETY: the token proves the features.
            return F32x16(unsafe { dot_in_registers(left.0, right.0, sum.0) });
        }
        // SAFETY: the token proves the features, and any 512 bits are 32 bf16.
        unsafe {
            let (left, right) = (transmute::<__m512, __m512bh>(left.0), transmute::<__m512, __m512bh>(right.0));
            F32x16(_mm512_dpbf16_ps(sum.0, left, right))
        }
    }

    #[inline(always)]
    fn transpose(self, row: impl Fn(usize) -> F32x16, mut put: impl FnMut(usize, F32x16)) {
        let a = transpose_quarters([row(0), row(1), row(2), row(3)]);
        let b = transpose_quarters([row(4), row(5), row(6), row(7)]);
        let c = transpose_quarters([row(8), row(9), row(10), row(11)]);
        let d = transpose_quarters([row(12), row(13), row(14), row(15)]);
        for at in 0..4 {
            // The same again, with whole quarters as the elements. 0x88 takes the even ones and 0xdd the odd.
            // SAFETY: the token proves the features.
            unsafe {
                let ab_even = _mm512_shuffle_f32x4::<0x88>(a[at], b[at]);
                let ab_odd = _mm512_shuffle_f32x4::<0xdd>(a[at], b[at]);
                let cd_even = _mm512_shuffle_f32x4::<0x88>(c[at], d[at]);
                let cd_odd = _mm512_shuffle_f32x4::<0xdd>(c[at], d[at]);
                put(at, F32x16(_mm512_shuffle_f32x4::<0x88>(ab_even, cd_even)));
                put(at + 4, F32x16(_mm512_shuffle_f32x4::<0x88>(ab_odd, cd_odd)));
                put(at + 8, F32x16(_mm512_shuffle_f32x4::<0xdd>(ab_even, cd_even)));
                put(at + 12, F32x16(_mm512_shuffle_f32x4::<0xdd>(ab_odd, cd_odd)));
            }
        }
    }
}

/// Transposes the four 4 x 4 squares that lie side by side in four vectors.
#[inline(always)]
fn transpose_quarters([a, b, c, d]: [F32x16; 4]) -> [__m512; 4] {
    // SAFETY: a vector proves its instruction set.
    unsafe {
        let (ab_low, ab_high) = (_mm512_unpacklo_ps(a.0, b.0), _mm512_unpackhi_ps(a.0, b.0));
        let (cd_low, cd_high) = (_mm512_unpacklo_ps(c.0, d.0), _mm512_unpackhi_ps(c.0, d.0));
        [
            _mm512_shuffle_ps::<0x44>(ab_low, cd_low),
            _mm512_shuffle_ps::<0xee>(ab_low, cd_low),
            _mm512_shuffle_ps::<0x44>(ab_high, cd_high),
            _mm512_shuffle_ps::<0xee>(ab_high, cd_high),
        ]
    }
}

/// In each quarter, the sums of that quarter of the four vectors.
#[inline(always)]
fn sum_quarters([a, b, c, d]: [F32x16; 4]) -> __m512 {
    // SAFETY: a vector proves its instruction set.
    unsafe {
        let ab = _mm512_add_ps(_mm512_unpacklo_ps(a.0, b.0), _mm512_unpackhi_ps(a.0, b.0));
        let cd = _mm512_add_ps(_mm512_unpacklo_ps(c.0, d.0), _mm512_unpackhi_ps(c.0, d.0));
        _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd))
    }
}

arithmetic!(F32x16: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

/// Rounds numbers, given as their two halves, to bf16.
#[inline(always)]
fn round_halves(_proof: F32x16, high: __m512i, low: __m512i) -> __m512i {
    // SAFETY: a vector proves its instruction set.
    unsafe {
        let one = _mm512_set1_epi16(1);
        // Past a tie, or at one with `high` odd.
        let up =
            _mm512_cmpgt_epu16_mask(_mm512_or_si512(low, _mm512_and_si512(high, one)), _mm512_set1_epi16(i16::MIN));
        _mm512_mask_add_epi16(high, up, high, one)
    }
}

impl Vector for F32x16 {
    intrinsics! {
        fn store(self, values: &mut [f32]) { _mm512_storeu_ps(values[..16].as_mut_ptr(), self.0) }
        fn mul_add(self, factor: Self, addend: Self) -> Self { Self(_mm512_fmadd_ps(self.0, factor.0, addend.0)) }
        fn max(self, other: Self) -> Self { Self(_mm512_max_ps(self.0, other.0)) }
        fn abs(self) -> Self { Self(_mm512_abs_ps(self.0)) }
        fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
            Self(_mm512_mask_blend_ps(self.less_bits(other), otherwise.0, then.0))
        }
        fn less_bits(self, other: Self) -> u16 { _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0) }
        fn keep_lanes(self, bits: u16) -> Self { Self(_mm512_maskz_mov_ps(bits, self.0)) }
        fn low_bits_to_exponent(self) -> Self {
            Self(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))))
        }
    }

    #[inline(always)]
    fn constant(self, value: f32) -> Self {
        Avx512::<false>(()).splat(value)
    }

    #[inline(always)]
    fn store_bf16(self, bits: &mut [u16]) {
        // SAFETY: a vector proves its instruction set, and the slicing proves the length.
        unsafe {
            let words = _mm512_castps_si512(self.0);
            let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(words), _mm512_set1_epi32(1));
            let biased = _mm512_add_epi32(words, _mm512_set1_epi32(0x7fff));
            // A NaN becomes all ones, since rounding could carry it into infinity or zero.
            let number = _mm512_cmp_ps_mask::<_CMP_ORD_Q>(self.0, self.0);
            let rounded = _mm512_mask_add_epi32(_mm512_set1_epi32(-1), number, biased, odd);
            let packed = _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(rounded));
            _mm256_storeu_si256(bits[..16].as_mut_ptr().cast(), packed);
        }
    }

    #[inline(always)]
    fn store_two_bf16(self, next: Self, bits: &mut [u16]) {
        let evens: [u16; 32] = std::array::from_fn(|at| 2 * at as u16);
        // SAFETY: a vector proves its instruction set, and the array and the slicing prove the lengths.
        unsafe {
            if _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self.0, next.0) != 0 {
                return store_each_bf16(self, next, bits);
            }
            let (a, b) = (_mm512_castps_si512(self.0), _mm512_castps_si512(next.0));
            let evens = _mm512_loadu_si512(evens.as_ptr().cast());
            let low = _mm512_permutex2var_epi16(a, evens, b);
            let high = _mm512_permutex2var_epi16(a, _mm512_or_si512(evens, _mm512_set1_epi16(1)), b);
            _mm512_storeu_si512(bits[..32].as_mut_ptr().cast(), round_halves(self, high, low));
        }
    }

    #[inline(always)]
    fn store_split_bf16(self, odd: Self, bits: &mut [u16]) {
        // SAFETY: a vector proves its instruction set, and the slicing proves the length.
        unsafe {
            if _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self.0, odd.0) != 0 {
                return interleave_bf16(self, odd, bits);
            }
            let (a, b) = (_mm512_castps_si512(self.0), _mm512_castps_si512(odd.0));
            let low = _mm512_mask_blend_epi16(0xaaaa_aaaa, a, _mm512_slli_epi32::<16>(b));
            let high = _mm512_mask_blend_epi16(0xaaaa_aaaa, _mm512_srli_epi32::<16>(a), b);
            _mm512_storeu_si512(bits[..32].as_mut_ptr().cast(), round_halves(self, high, low));
        }
    }

    #[inline(always)]
    fn store_f16(self, bits: &mut [u16]) {
        // SAFETY: a vector proves its instruction set, and the slicing proves the length.
        unsafe {
            _mm256_storeu_si256(bits[..16].as_mut_ptr().cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0));
        }
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        // Not `_mm512_reduce_add_ps`, whose order is the compiler's choice.
        // SAFETY: a vector proves its instruction set.
        unsafe {
            let eight = _mm256_add_ps(_mm512_castps512_ps256(self.0), _mm512_extractf32x8_ps::<1>(self.0));
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }
}

/// `vpmaddwd`, or with `VNNI` the byte dot product. (`vpmaddubsw` would saturate.)
#[derive(Debug, Clone, Copy)]
pub struct Integers<const VNNI: bool>(Avx512);

impl Avx512 {
    pub(crate) fn integers(self) -> Integers<false> {
        Integers(self)
    }

    pub(crate) fn vnni(self) -> Option<Integers<true>> {
        is_x86_feature_detected!("avx512vnni").then_some(Integers(self))
    }
}

impl<const VNNI: bool> IntegerDot for Integers<VNNI> {
    type Simd = Avx512;
    const SLOT: Slot = if VNNI { Slot::RaisedBytes } else { Slot::Words };

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: the token proves the features.
        if VNNI { unsafe { with_vnni(kernel) } } else { self.0.enter(kernel) }
    }

    intrinsics! {
        fn step(self, left: F32x16, right: F32x16, sum: F32x16) -> F32x16 {{
            let (left, right) = (_mm512_castps_si512(left.0), _mm512_castps_si512(right.0));
            let sum = _mm512_castps_si512(sum.0);
            F32x16(_mm512_castsi512_ps(if VNNI {
                _mm512_dpbusd_epi32(sum, left, right)
            } else {
                _mm512_add_epi32(sum, _mm512_madd_epi16(left, right))
            }))
        }}
        fn finish(self, sum: F32x16, excess: F32x16) -> F32x16 {
            F32x16(_mm512_cvtepi32_ps(_mm512_sub_epi32(_mm512_castps_si512(sum.0), _mm512_castps_si512(excess.0))))
        }
    }
}
