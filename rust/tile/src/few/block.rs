//! What both products share: blocks of query rows, and reading and fetching steps of listed rows.

use std::{ptr, slice};

use mie_simd::{CACHE_LINE_BYTES, Isa, MAX_LANES, Simd, prefetch_near};

use crate::encoding::{Element, fetch_step};

pub const MAX_BLOCK: usize = 8;

/// The most rows in a block: they take two registers each, beside the operands.
#[inline]
pub fn largest_block(isa: Isa) -> usize {
    if isa.lanes() == MAX_LANES { MAX_BLOCK } else { 4 }
}

/// The block that wastes least on this many rows.
#[inline]
pub fn block_for(isa: Isa, rows: usize) -> usize {
    match rows {
        1 => 1,
        _ if (1..=4).contains(&(rows % MAX_BLOCK)) => 4,
        _ => largest_block(isa),
    }
}

/// The block as a constant.
#[derive(Clone, Copy)]
pub(super) struct Block<const ROWS: usize>;

/// `dispatch!` for a kernel whose second argument is `$element`, and whose third is a [`Block`].
macro_rules! dispatch_block {
    ($isa:expr, $element:expr, $block:expr, $kernel:ident($($argument:expr),*)) => {
        match $block {
            1 => mie_simd::dispatch!($isa, $kernel($element, Block::<1>, $($argument),*)),
            4 => mie_simd::dispatch!($isa, $kernel($element, Block::<4>, $($argument),*)),
            MAX_BLOCK => mie_simd::dispatch!($isa, $kernel($element, Block::<MAX_BLOCK>, $($argument),*)),
            rows => panic!("no block has {rows} rows"),
        }
    };
}
pub(super) use dispatch_block;

/// # Safety
/// `address` leads to more than `step` steps.
#[inline(always)]
pub(super) unsafe fn read<S: Simd, E: Element>(simd: S, address: usize, step: usize) -> [S::V; 2] {
    let first = ptr::with_exposed_provenance::<E::Bits>(address);
    // SAFETY: the caller's promise.
    E::load(simd, unsafe { slice::from_raw_parts(first.add(step * 2 * S::LANES), 2 * S::LANES) })
}

/// Whether two steps share a cache line. The even one then fetches it from memory, and the odd one from L2.
pub(super) const fn shares_line<S: Simd, E: Element>() -> bool {
    2 * S::LANES * E::FETCHED < CACHE_LINE_BYTES
}

#[inline(always)]
pub(super) fn fetch<S: Simd, E: Element>(address: usize, step: usize, is_odd: bool) {
    if !(is_odd && shares_line::<S, E>()) {
        fetch_step::<S, E>(address + step * 2 * S::LANES * E::FETCHED);
    }
}

/// For the next tile. A single row has too little arithmetic to hide it behind.
#[inline(always)]
pub(super) fn fetch_near<S: Simd, E: Element, const R: usize>(address: usize, step: usize, is_odd: bool) {
    if R > 1 && (is_odd || !shares_line::<S, E>()) {
        prefetch_near(address + step * 2 * S::LANES * size_of::<E::Bits>());
    }
}

/// Calls `work(step, is_odd)`, unrolled so that `is_odd` is a constant where it matters.
#[inline(always)]
pub(super) fn each_step<S: Simd, E: Element>(steps: usize, mut work: impl FnMut(usize, bool)) {
    let pairs = if shares_line::<S, E>() { steps / 2 } else { 0 };
    for pair in 0..pairs {
        work(2 * pair, false);
        work(2 * pair + 1, true);
    }
    for step in 2 * pairs..steps {
        work(step, false);
    }
}

/// Addresses of rows that have at least `steps`, and as many addresses to fetch.
#[derive(Clone, Copy)]
pub(super) struct Part<'a> {
    pub steps: usize,
    pub rows: &'a [usize],
    pub ahead: &'a [usize],
}
