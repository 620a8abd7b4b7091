//! The caller's values, read and written where they lie, a *step* of two vectors at a time.

use bytemuck::Pod;
use mie_core::DType;
use mie_simd::{CACHE_LINE_BYTES, MAX_LANES, Simd, Vector, prefetch};

pub const MAX_STEP: usize = 2 * MAX_LANES;

/// A format that is read in place. It is not exported, so no other crate can add one.
pub trait Element: Copy + 'static {
    type Bits: Pod;
    const DTYPE: DType;
    /// How many times too small [`Self::load`] gives them.
    const SHORTFALL: f32 = 1.0;
    /// Whether both vectors of a step come from all of its bytes.
    const REORDERS: bool = false;
    /// Bytes per element in the rows that are fetched ahead.
    const FETCHED: usize = size_of::<Self::Bits>();

    fn load<S: Simd>(simd: S, step: &[Self::Bits]) -> [S::V; 2];
}

/// A format of activations, which are also written. Its `load` may reorder a step, and whatever meets that step lane by
/// lane is kept in the same order.
pub trait Float: Element {
    fn store<S: Simd>(vectors: [S::V; 2], step: &mut [Self::Bits]);

    /// Puts whole steps of f32 into the order of `load`.
    #[inline(always)]
    fn arrange<S: Simd>(_values: &mut [f32]) {}

    /// Writes one step as f32, in the caller's order.
    #[inline(always)]
    fn restore<S: Simd>(vectors: [S::V; 2], step: &mut [f32]) {
        store_step::<S>(vectors, step);
    }
}

#[inline(always)]
pub(super) fn store_step<S: Simd>([first, second]: [S::V; 2], step: &mut [f32]) {
    first.store(step);
    second.store(&mut step[S::LANES..]);
}

#[inline(always)]
pub fn fetch_step<S: Simd, E: Element>(address: usize) {
    for line in (0..2 * S::LANES * E::FETCHED).step_by(CACHE_LINE_BYTES) {
        prefetch(address + line);
    }
}
