//! What both products share: blocks of query rows, and reading steps of listed rows.

use std::{ptr, slice};

use mie_simd::{Isa, MAX_LANES, Simd};

use crate::encoding::Element;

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
