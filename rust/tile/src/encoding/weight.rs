//! What a format of weights must say, and the choice of one at run time.

use bytemuck::Pod;
use mie_simd::{Decode, Halves, STEP};

/// A format of weights, which are decoded a [`STEP`] at a time.
pub trait Weight: Copy + 'static {
    type Step: Pod;
    /// `()`, an f32, or the byte of an e8m0.
    type Scale: Pod;
    /// Whether decoding holds a table in registers.
    const LOOKS_UP: bool = false;

    /// The order of [`Self::vector`], as [`Decode`] counts it.
    #[inline(always)]
    fn ways<S: Decode>() -> usize {
        1
    }

    /// Work that is done a step ahead, as in [`Decode::stage_f8`].
    #[inline(always)]
    fn stage<S: Decode>(_simd: S, _step: &Self::Step, _staged: &mut Halves, _lost: &mut S::V) {}

    /// One vector of a step, times its scale.
    fn vector<S: Decode>(simd: S, step: &Self::Step, staged: &Halves, scale: Self::Scale, at: usize) -> S::V;
}

/// A format whose scales are applied elsewhere, or not at all.
#[derive(Clone, Copy)]
pub struct Bare<F>(pub F);

impl<F: Weight<Scale = f32>> Weight for Bare<F> {
    type Step = F::Step;
    type Scale = ();

    #[inline(always)]
    fn ways<S: Decode>() -> usize {
        F::ways::<S>()
    }

    #[inline(always)]
    fn stage<S: Decode>(simd: S, step: &F::Step, staged: &mut Halves, lost: &mut S::V) {
        F::stage(simd, step, staged, lost);
    }

    /// The compiler drops a multiplication by 1.
    #[inline(always)]
    fn vector<S: Decode>(simd: S, step: &F::Step, staged: &Halves, (): (), at: usize) -> S::V {
        F::vector(simd, step, staged, 1.0, at)
    }
}

/// The column of a step that lies at `place` in the order of `F`.
#[inline(always)]
pub fn column_at<S: Decode, F: Weight>(place: usize) -> usize {
    const { assert!(STEP.is_multiple_of(2 * S::LANES)) };
    let (within, pile) = (place % (2 * S::LANES), 2 * S::LANES / F::ways::<S>());
    place - within + within % pile * F::ways::<S>() + within / pile
}

/// `dispatch!` for a kernel whose second argument is the [`Weight`] of a `WeightFormat`, with its scales or without.
macro_rules! dispatch_weight {
    ($isa:expr, ($format:expr, $is_scaled:expr), $kernel:ident($($argument:expr),* $(,)?)) => {{
        use mie_core::WeightFormat;
        use $crate::encoding::{Bare, Bf16, E4m3, F16, F32, Int4, Int8, Mxfp4};
        match $format {
            WeightFormat::Bf16 => mie_simd::dispatch!($isa, $kernel(Bf16, $($argument),*)),
            WeightFormat::F16 => mie_simd::dispatch!($isa, $kernel(F16, $($argument),*)),
            WeightFormat::F32 => mie_simd::dispatch!($isa, $kernel(F32 {}, $($argument),*)),
            WeightFormat::E4m3 if !$is_scaled => mie_simd::dispatch!($isa, $kernel(Bare(E4m3), $($argument),*)),
            WeightFormat::Int8 if !$is_scaled => mie_simd::dispatch!($isa, $kernel(Bare(Int8), $($argument),*)),
            WeightFormat::E4m3 => mie_simd::dispatch!($isa, $kernel(E4m3, $($argument),*)),
            WeightFormat::Int8 => mie_simd::dispatch!($isa, $kernel(Int8, $($argument),*)),
            WeightFormat::Mxfp4 => mie_simd::dispatch!($isa, $kernel(Mxfp4, $($argument),*)),
            WeightFormat::Int4 => mie_simd::dispatch!($isa, $kernel(Int4, $($argument),*)),
        }
    }};
}
pub(crate) use dispatch_weight;
