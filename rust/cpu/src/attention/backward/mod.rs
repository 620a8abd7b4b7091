//! The backward pass of softmax attention: one kernel (`slopes`) over the keys that the forward's descriptions list.
//! Lists of keys run on [`crate::shared::owners`], and tiles of tokens on [`crate::shared::waves`].

mod blocks;
mod deltas;
mod dense;
mod lists;
mod picks;
mod scorer;
mod slopes;
mod target;
mod tiles;
mod window;

pub use blocks::block_sparse_grad;
pub use dense::attention_grad;
pub use picks::sparse_flash_grad;
pub use target::Target;
pub use window::window_grad;
