//! Stored weights on NEON.

use std::arch::aarch64::*;
use std::mem::transmute;

use super::{F32x4, Neon};
use crate::decode::rough_e8m0;
use crate::{Decode, NibbleTable, STEP, Simd, intrinsics};

impl Decode for Neon {
    intrinsics! {
        fn load_i8(self, values: &[i8]) -> F32x4 {{
            let bytes = vreinterpret_s8_s32(vdup_n_s32(values[..4].as_ptr().cast::<i32>().read_unaligned()));
            F32x4(vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(bytes)))))
        }}
        fn sum_four(self, v: [F32x4; 4]) -> [f32; 4] {
            transmute::<float32x4_t, _>(vpaddq_f32(vpaddq_f32(v[0].0, v[1].0), vpaddq_f32(v[2].0, v[3].0)))
        }
    }

    #[inline(always)]
    fn nibble_vector(self, bytes: &[u8; STEP / 2], table: &NibbleTable, at: usize) -> F32x4 {
        let (codes, [low, high]) = (self.nibbles(bytes)[at % 2], &table.bytes);
        // SAFETY: the token proves the features, and the arrays prove the lengths.
        unsafe {
            let (low, high) = (vqtbl1q_u8(vld1q_u8(low.as_ptr()), codes), vqtbl1q_u8(vld1q_u8(high.as_ptr()), codes));
            let eight = vreinterpretq_u16_u8(if at < 4 { vzip1q_u8(low, high) } else { vzip2q_u8(low, high) });
            let four = if at % 4 < 2 { vshll_n_u16::<16>(vget_low_u16(eight)) } else { vshll_high_n_u16::<16>(eight) };
            F32x4(vreinterpretq_f32_u32(four))
        }
    }

    #[inline(always)]
    fn dot_nibbles(self, bytes: &[u8], table: &[u8; 16], [first, second]: [F32x4; 2]) -> F32x4 {
        let [low, high] = self.nibbles(bytes);
        // SAFETY: the token proves the features, and the array proves the length.
        unsafe {
            let table = vld1q_s8(table.as_ptr().cast());
            let (low, high) = (vqtbl1q_s8(table, low), vqtbl1q_s8(table, high));
            let (first, second) = (vreinterpretq_s8_f32(first.0), vreinterpretq_s8_f32(second.0));
            let front = vmull_s8(vget_low_s8(low), vget_low_s8(first));
            let front = vmlal_s8(front, vget_low_s8(high), vget_low_s8(second));
            let back = vmlal_high_s8(vmull_high_s8(low, first), high, second);
            F32x4(vcvtq_f32_s32(vpaddlq_s16(vpaddq_s16(front, back))))
        }
    }

    #[inline(always)]
    fn load_fourfold(self, values: &[f32]) -> F32x4 {
        self.splat(values[0])
    }

    #[inline(always)]
    fn load_fourfold_e8m0(self, bytes: &[u8]) -> F32x4 {
        self.splat(rough_e8m0(bytes[0]))
    }
}

impl Neon {
    intrinsics! {
        fn nibbles(self, bytes: &[u8]) -> [uint8x16_t; 2] {{
            let bytes = vld1q_u8(bytes[..16].as_ptr());
            [vandq_u8(bytes, vdupq_n_u8(15)), vshrq_n_u8::<4>(bytes)]
        }}
    }
}
