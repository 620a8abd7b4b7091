//! The backward pass of softmax attention: one kernel (`slopes`) over the keys that the forward's descriptions list.
//! Lists of keys run on [`crate::owners`], and tiles of tokens on [`crate::waves`].

mod blocks;
mod deltas;
mod dense;
mod lists;
mod scorer;
mod slopes;
mod sparse_flash;
mod target;
mod tiles;
mod window;

pub use blocks::block_sparse_grad;
pub use dense::attention_grad;
pub use sparse_flash::sparse_flash_grad;
pub use target::Target;
pub use window::window_grad;
