//! What the CPU's operators are made of: the products, the stored formats that they read, scratch and threads.
//! All of the backend's unsafe code is here or below, behind safe interfaces.
//!
//! `many` is the register tile. Where query rows are too few to fill its lanes, `few` has the products.
//! `weights` multiplies tokens with a checkpoint's weights.

mod column;
mod encoding;
mod few;
mod grid;
mod lookahead;
mod many;
mod pieces;
mod rows;
mod runtime;
mod sums;
#[cfg(test)]
mod tests;
mod weights;

pub use column::BUNDLE;
pub use encoding::{
    Bf16, Encoding, F16, F32, Float, MAX_STEP, narrow_row, round_row, round_step, store_affine, widen_as,
};
pub use few::{Ahead, Decodable, FewQueries, FewSums, Lines, MAX_BLOCK, ROWS_AT_ONCE, block_for, largest_block};
pub use grid::Grid;
pub use lookahead::{Lookahead, prefetch_row, prefetch_rows};
pub use many::{
    Combine, Integers, Packing, Panels, Product, Stack, Transposer, Weights, add_weighted_relu, multiply,
    multiply_masked,
};
pub use pieces::pieces;
pub use rows::{Picked, Rows};
pub use runtime::{Arena, Deferred, Scratch, Task, Threads, claim};
pub use sums::add_row_sums;
pub use weights::{Codes, ExactProduct, TOKENS_AT_ONCE, Tokens, TransposedProduct, WeightProduct};

/// Bytes of packed operands that a work item keeps hot: half of the smallest L2 cache in common servers.
pub const HOT_BYTES: usize = 256 << 10;
/// Bytes in a tile of queries. They are read in order, so they can stream from beyond L2, and a taller tile widens keys
/// less often.
pub const STREAMED_BYTES: usize = 2 * HOT_BYTES;
