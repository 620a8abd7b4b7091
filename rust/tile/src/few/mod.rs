//! The products for few query rows per key: lanes run along the head size, and keys and values are read where they lie.
//!
//! Rows go in *blocks* of 1, 4 or 8. A block's scores are `[keys, block]`, so a vector holds several keys. A score is
//! the same whichever rows and keys share its tile.

mod ahead;
mod block;
mod lines;
mod queries;
mod sums;

pub use ahead::Ahead;
pub use block::{MAX_BLOCK, block_for, largest_block};
pub use lines::{Decodable, Lines, ROWS_AT_ONCE};
pub use queries::FewQueries;
pub use sums::FewSums;
