//! Fills in a valid call of each operator.

mod cache;
mod deepseek;
mod diffusion;
mod hstu;
mod norm;
mod training;

pub use cache::{cache_write, compressor, rotary};
pub use deepseek::{indexer, indexer_grad, sparse_flash, sparse_mla, window};
pub use diffusion::{ada_block_sparse, attention, block_sparse, estimate, laser, laser_preprocess, rain};
pub use hstu::hstu;
pub use norm::{adaln, layernorm, rms_norm};
pub use training::{block_sparse_grad, kl_loss, sparse_flash_grad, sparse_mla_grad};

/// `[B + 1]` running totals from 0.
fn offsets(lengths: &[usize]) -> Vec<usize> {
    (0..=lengths.len()).map(|end| lengths[..end].iter().sum()).collect()
}
