//! Softmax attention over *some* keys: one loop, and a thin description of each operator.
//!
//! A description divides the queries into groups whose rows visit the same keys (the tokens of a block, or the heads of
//! a token) and lists those keys as runs of adjacent rows. The loop knows nothing of layouts, pages or sparsity.

mod ada_block_sparse;
mod backward;
mod block_sparse;
mod blocks;
mod chunks;
mod dense;
mod description;
mod driver;
mod few;
mod masks;
mod plan;
mod rain;
mod rounded;
mod sparse_flash;
mod sums;
mod survey;
mod tiled;
mod window;
mod worker;

pub use ada_block_sparse::ada_block_sparse;
pub use backward::{Target, attention_grad, block_sparse_grad, sparse_flash_grad, window_grad};
pub use block_sparse::block_sparse;
pub use dense::{attention, laser};
pub use rain::rain;
pub use sparse_flash::sparse_flash;
pub use window::window;
