//! int4 as compressed-tensors packs it: unsigned nibbles, less 8.

use mie_simd::{Decode, Halves, STEP};

use super::Weight;

#[derive(Clone, Copy)]
pub struct Int4;

impl Weight for Int4 {
    type Step = [u8; STEP / 2];
    type Scale = f32;

    #[inline(always)]
    fn ways<S: Decode>() -> usize {
        2
    }

    #[inline(always)]
    fn stage<S: Decode>(simd: S, step: &Self::Step, staged: &mut Halves, _: &mut S::V) {
        simd.stage_int4(step, staged);
    }

    #[inline(always)]
    fn vector<S: Decode>(simd: S, step: &Self::Step, staged: &Halves, scale: f32, at: usize) -> S::V {
        simd.int4_vector(step, staged, scale, at)
    }
}
