//! The register tile that does every product, and the operands that it works on.
//!
//! The tile broadcasts elements of its left operand against vectors of its right. Operators put whatever is reused on
//! the right, transposed once into *panels* (grids as wide as the tile), so that each lane is one query or head. Keys
//! and values then need no transposing, reductions over keys never cross lanes, and no head size needs padding. Where
//! rows are too few to fill the lanes, `few` has the products.

mod column;
mod convert;
pub mod element;
mod few;
mod grid;
mod integers;
mod lines;
mod lookahead;
mod masked;
mod packing;
mod pairs;
mod product;
mod relu;
mod row_sums;
mod rows;
#[cfg(test)]
mod tests;
mod transpose;

use std::ops::Range;

pub use column::BUNDLE;
pub use convert::{narrow_row, round_row, widen_as};
pub use few::{FewQueries, FewSums, MAX_BLOCK, block_for, largest_block};
pub use grid::Grid;
pub use integers::Integers;
pub use lines::{Fetch, Lines, ROWS_AT_ONCE};
pub use lookahead::{Lookahead, prefetch_row, prefetch_rows};
pub use masked::{Weights, multiply_masked};
use packing::{Format, dispatch_tile};
pub use packing::{Packing, Panels};
pub use pairs::Stack;
pub use product::{Combine, Product, multiply};
pub use relu::add_weighted_relu;
pub use row_sums::add_row_sums;
pub use rows::{Picked, Rows};
pub use transpose::Transposer;

/// Bytes of packed operands that a work item keeps hot: half of the smallest L2 cache in common servers.
pub const HOT_BYTES: usize = 256 << 10;
/// Bytes in a tile of queries. They are read in order, so they can stream from beyond L2, and a taller tile widens keys
/// less often.
pub const STREAMED_BYTES: usize = 2 * HOT_BYTES;

/// Cuts `range` into pieces of `size`; the last may be shorter.
pub fn pieces(range: Range<usize>, size: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start.saturating_add(size)))
}
