//! The backward pass of softmax attention: one kernel (`slopes`) over the keys that the forward's descriptions list.
//! Lists of keys run on [`crate::owners`], and blocks on [`crate::waves`].

mod blocks;
mod lists;
mod scorer;
mod slopes;
mod sparse_flash;
mod target;
mod window;

pub use blocks::block_sparse_grad;
pub use sparse_flash::sparse_flash_grad;
pub use target::Target;
pub use window::window_grad;
