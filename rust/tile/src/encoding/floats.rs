//! bf16, f16 and f32.

use std::convert::identity;
use std::slice;

use bytemuck::{Pod, cast_slice_mut};
use mie_core::{DType, Matrix};
use mie_simd::{Decode, Halves, MAX_LANES, STEP, Simd, Vector, inlined};

use super::Weight;
use super::element::{Element, Float, store_step};
use crate::{Grid, prefetch_row};

/// A step splits into its even and its odd elements, which takes no shuffle.
#[derive(Clone, Copy)]
pub struct Bf16;
#[derive(Clone, Copy)]
pub struct F16;
#[derive(Clone, Copy)]
pub struct Single<const FETCHED: usize>;
pub type F32 = Single<4>;
/// Copies of quantised rows.
pub type Decoded = Single<1>;

impl Element for Bf16 {
    type Bits = u16;
    const DTYPE: DType = DType::Bf16;
    const REORDERS: bool = true;

    #[inline(always)]
    fn load<S: Simd>(simd: S, step: &[u16]) -> [S::V; 2] {
        simd.load_split_bf16(step)
    }
}

impl Float for Bf16 {
    #[inline(always)]
    fn store<S: Simd>([even, odd]: [S::V; 2], step: &mut [u16]) {
        even.store_split_bf16(odd, step);
    }

    #[inline(always)]
    fn arrange<S: Simd>(values: &mut [f32]) {
        for step in values.chunks_exact_mut(2 * S::LANES) {
            let mut pairs = [[0.0; 2]; MAX_LANES];
            pairs[..S::LANES].copy_from_slice(cast_slice_mut(step));
            for lane in 0..S::LANES {
                [step[lane], step[S::LANES + lane]] = pairs[lane];
            }
        }
    }

    #[inline(always)]
    fn restore<S: Simd>([first, second]: [S::V; 2], step: &mut [f32]) {
        let (mut even, mut odd) = ([0.0; MAX_LANES], [0.0; MAX_LANES]);
        first.store(&mut even);
        second.store(&mut odd);
        for (lane, pair) in cast_slice_mut(&mut step[..2 * S::LANES]).iter_mut().enumerate() {
            *pair = [even[lane], odd[lane]];
        }
    }
}

impl Element for F16 {
    type Bits = u16;
    const DTYPE: DType = DType::F16;

    #[inline(always)]
    fn load<S: Simd>(simd: S, step: &[u16]) -> [S::V; 2] {
        [simd.load_f16(step), simd.load_f16(&step[S::LANES..])]
    }
}

impl Float for F16 {
    #[inline(always)]
    fn store<S: Simd>([first, second]: [S::V; 2], step: &mut [u16]) {
        first.store_f16(step);
        second.store_f16(&mut step[S::LANES..]);
    }
}

impl<const FETCHED: usize> Element for Single<FETCHED> {
    type Bits = f32;
    const DTYPE: DType = DType::F32;
    const FETCHED: usize = FETCHED;

    #[inline(always)]
    fn load<S: Simd>(simd: S, step: &[f32]) -> [S::V; 2] {
        [simd.load(step), simd.load(&step[S::LANES..])]
    }
}

impl Float for F32 {
    #[inline(always)]
    fn store<S: Simd>(vectors: [S::V; 2], step: &mut [f32]) {
        store_step::<S>(vectors, step);
    }
}

impl<E: Float> Weight for E {
    type Step = [E::Bits; STEP];
    type Scale = ();

    #[inline(always)]
    fn ways<S: Decode>() -> usize {
        if E::DTYPE == DType::Bf16 { 2 } else { 1 }
    }

    #[inline(always)]
    fn vector<S: Decode>(simd: S, step: &Self::Step, _: &Halves, (): (), at: usize) -> S::V {
        E::load(simd, &step[at / 2 * 2 * S::LANES..])[at % 2]
    }
}

/// Widens dense rows of at least a vector of `T`, and pads them, with all checks made once: they cost more
/// than a short row.
#[inline(always)]
pub(super) fn widen_rows<S: Simd, T: Pod>(
    simd: S,
    [source, ahead]: [Matrix; 2],
    grid: &mut Grid,
    load: impl Fn(&[T]) -> S::V,
) {
    const UNROLL: usize = 4;
    let (columns, pitch, Some(last)) = (source.columns(), grid.pitch, source.rows().checked_sub(1)) else { return };
    assert!(size_of::<T>() == source.dtype().size() && source.has_dense_rows() && columns >= S::LANES);
    let end = last.saturating_mul(pitch).saturating_add(columns);
    let room = grid.data.len().checked_sub(end).expect("a grid that holds the rows");
    let start = grid.data.as_ptr().addr() / size_of::<f32>();
    let padded = columns + ((start + columns).wrapping_neg() % S::LANES).min(room);
    // Short rows go several at a time, as one would spend longer on its loops than on its vectors.
    let is_short = columns.is_multiple_of(S::LANES) && padded == columns && columns <= 16 * S::LANES;
    let together = if is_short { source.rows() - source.rows() % UNROLL } else { 0 };
    for first in (0..together).step_by(UNROLL) {
        (first..first + UNROLL).for_each(|row| prefetch_row(&ahead, row));
        let (from, to) = (source.row_extent(first).0.cast::<T>(), grid.data.as_mut_ptr().wrapping_add(first * pitch));
        for at in (0..columns / S::LANES).map(|vector| vector * S::LANES) {
            for row in 0..UNROLL {
                // SAFETY: the vector lies in one of the source's dense rows, and the grid holds them all.
                unsafe {
                    let from = from.byte_offset(row as isize * source.row_step()).add(at);
                    load(slice::from_raw_parts(from, S::LANES))
                        .store(slice::from_raw_parts_mut(to.add(row * pitch + at), S::LANES));
                }
            }
        }
    }
    for row in together..source.rows() {
        prefetch_row(&ahead, row);
        let (from, to) = (source.row_extent(row).0.cast::<T>(), grid.data.as_mut_ptr().wrapping_add(row * pitch));
        // SAFETY: callers pass a vector that ends inside the padded row, and the grid holds the last such row.
        let vector = identity(inlined!(|at| unsafe { slice::from_raw_parts_mut(to.add(at), S::LANES) }));
        // SAFETY: callers pass a vector that ends inside the source's row, whose elements are adjacent.
        let read = identity(inlined!(|at| load(unsafe { slice::from_raw_parts(from.add(at), S::LANES) })));
        if padded > columns {
            simd.splat(0.0).store(vector(padded - S::LANES));
        }
        let mut at = 0;
        while at + UNROLL * S::LANES <= columns {
            for _ in 0..UNROLL {
                read(at).store(vector(at));
                at += S::LANES;
            }
        }
        while at + S::LANES < columns {
            read(at).store(vector(at));
            at += S::LANES;
        }
        if at < columns {
            read(columns - S::LANES).store(vector(columns - S::LANES));
        }
    }
}
