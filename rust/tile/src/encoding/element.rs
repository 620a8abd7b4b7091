//! The caller's floats, read and written where they lie, a *step* of two vectors at a time.
//!
//! A step of bf16 splits into its even and its odd elements, which takes no shuffle. Whatever meets it lane by lane is
//! kept in that order too.

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use mie_core::{DType, Matrix, Write};
use mie_simd::{CACHE_LINE_BYTES, F8_SHORTFALL, MAX_LANES, Simd, Vector, prefetch};

pub const MAX_STEP: usize = 2 * MAX_LANES;

/// Stands for the dtype of rows that have scales, or are of several kinds or parts, and so are all decoded to f32.
pub const DECODED: DType = DType::I8;

pub trait Element: Copy + 'static {
    type Bits: Pod;
    const IS_SPLIT: bool = false;
    /// How many times too small [`Self::load`] gives them.
    const SHORTFALL: f32 = 1.0;
    /// Bytes per element in the rows that are fetched ahead.
    const FETCHED: usize = size_of::<Self::Bits>();

    fn load<S: Simd>(simd: S, step: &[Self::Bits]) -> [S::V; 2];
    fn store<S: Simd>(vectors: [S::V; 2], step: &mut [Self::Bits]);

    /// Puts whole steps of f32 into the order of [`Self::load`].
    #[inline(always)]
    fn arrange<S: Simd>(values: &mut [f32]) {
        for step in values.chunks_exact_mut(2 * S::LANES).filter(|_| Self::IS_SPLIT) {
            let mut pairs = [[0.0; 2]; MAX_LANES];
            pairs[..S::LANES].copy_from_slice(cast_slice_mut(step));
            for lane in 0..S::LANES {
                [step[lane], step[S::LANES + lane]] = pairs[lane];
            }
        }
    }

    /// Writes one step as f32, in the caller's order.
    #[inline(always)]
    fn restore<S: Simd>([first, second]: [S::V; 2], step: &mut [f32]) {
        if !Self::IS_SPLIT {
            return F32::store::<S>([first, second], step);
        }
        let (mut even, mut odd) = ([0.0; MAX_LANES], [0.0; MAX_LANES]);
        first.store(&mut even);
        second.store(&mut odd);
        for (lane, pair) in cast_slice_mut(&mut step[..2 * S::LANES]).iter_mut().enumerate() {
            *pair = [even[lane], odd[lane]];
        }
    }
}

#[derive(Clone, Copy)]
pub struct Bf16;
#[derive(Clone, Copy)]
pub struct F16;
/// Only keys whose scales come after their products.
#[derive(Clone, Copy)]
pub struct E4m3;
#[derive(Clone, Copy)]
pub struct Single<const FETCHED: usize>;
pub type F32 = Single<4>;
/// Copies of quantised rows.
pub type Decoded = Single<1>;

impl Element for Bf16 {
    type Bits = u16;
    const IS_SPLIT: bool = true;

    #[inline(always)]
    fn load<S: Simd>(simd: S, step: &[u16]) -> [S::V; 2] {
        simd.load_split_bf16(step)
    }

    #[inline(always)]
    fn store<S: Simd>([even, odd]: [S::V; 2], step: &mut [u16]) {
        even.store_split_bf16(odd, step);
    }
}

impl Element for F16 {
    type Bits = u16;

    #[inline(always)]
    fn load<S: Simd>(simd: S, step: &[u16]) -> [S::V; 2] {
        [simd.load_f16(step), simd.load_f16(&step[S::LANES..])]
    }

    #[inline(always)]
    fn store<S: Simd>([first, second]: [S::V; 2], step: &mut [u16]) {
        first.store_f16(step);
        second.store_f16(&mut step[S::LANES..]);
    }
}

impl Element for E4m3 {
    type Bits = u8;
    const SHORTFALL: f32 = F8_SHORTFALL;

    #[inline(always)]
    fn load<S: Simd>(simd: S, step: &[u8]) -> [S::V; 2] {
        simd.load_f8(step)
    }

    fn store<S: Simd>(_: [S::V; 2], _: &mut [u8]) {
        unreachable!("keys are only read")
    }
}

impl<const FETCHED: usize> Element for Single<FETCHED> {
    type Bits = f32;
    const FETCHED: usize = FETCHED;

    #[inline(always)]
    fn load<S: Simd>(simd: S, step: &[f32]) -> [S::V; 2] {
        [simd.load(step), simd.load(&step[S::LANES..])]
    }

    #[inline(always)]
    fn store<S: Simd>([first, second]: [S::V; 2], step: &mut [f32]) {
        first.store(step);
        second.store(&mut step[S::LANES..]);
    }
}

#[inline(always)]
pub fn fetch_step<S: Simd, E: Element>(address: usize) {
    for line in (0..2 * S::LANES * E::FETCHED).step_by(CACHE_LINE_BYTES) {
        prefetch(address + line);
    }
}

/// Rounds each `compute(step)` into one dense row, which may end inside the last.
#[inline(always)]
pub fn store_steps<S: Simd, E: Element>(out: Matrix<Write>, mut compute: impl FnMut(usize) -> [S::V; 2]) {
    let ((first, bytes), step) = (out.row_extent(0), 2 * S::LANES);
    assert!(bytes == out.columns() * size_of::<E::Bits>() && out.dtype().size() == size_of::<E::Bits>());
    let (first, whole) = (first.cast_mut().cast::<E::Bits>(), out.columns() / step);
    for at in 0..whole {
        let vectors = compute(at);
        // SAFETY: the step lies in the row, which is for writing, and no other code runs while the slice lives.
        E::store::<S>(vectors, unsafe { std::slice::from_raw_parts_mut(first.add(at * step), step) });
    }
    if whole * step < out.columns() {
        let mut last = [E::Bits::zeroed(); MAX_STEP];
        E::store::<S>(compute(whole), &mut last);
        // SAFETY: these are the row's last elements.
        unsafe { first.add(whole * step).copy_from_nonoverlapping(last.as_ptr(), out.columns() % step) };
    }
}

/// The dtype in which rows of `dtype` are read.
pub fn readable(dtype: DType) -> DType {
    if dtype == DECODED { DType::F32 } else { dtype }
}

/// `dispatch!` for a kernel whose second argument is the [`Element`] of a float dtype.
macro_rules! dispatch_element {
    ($isa:expr, $dtype:expr, $kernel:ident($($argument:expr),* $(,)?)) => {
        match $dtype {
            mie_core::DType::Bf16 => mie_simd::dispatch!($isa, $kernel($crate::tile::element::Bf16, $($argument),*)),
            mie_core::DType::F16 => mie_simd::dispatch!($isa, $kernel($crate::tile::element::F16, $($argument),*)),
            _ => mie_simd::dispatch!($isa, $kernel($crate::tile::element::F32 {}, $($argument),*)),
        }
    };
}
pub(crate) use dispatch_element;
