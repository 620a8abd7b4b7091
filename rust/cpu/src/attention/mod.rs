//! Softmax attention over *some* keys: one loop, and a thin description of each operator.
//!
//! A description divides the queries into groups whose rows visit the same keys (the tokens of a block, or the heads of
//! a token) and lists those keys as runs of adjacent rows. The loop knows nothing of layouts, pages or sparsity.

mod backward;
mod engine;
mod ops;

pub use backward::{Target, attention_grad, block_sparse_grad, sparse_flash_grad, window_grad};
pub use ops::ada_block_sparse::ada_block_sparse;
pub use ops::block_sparse::block_sparse;
pub use ops::dense::{attention, laser};
pub use ops::picks::sparse_flash;
pub use ops::rain::rain;
pub use ops::window::window;
