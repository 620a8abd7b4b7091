//! Fills in a valid call of each operator.

mod cache;
mod deepseek;
mod diffusion;
mod hstu;
mod hyper_connection;
mod mindie;
mod norm;
mod training;
pub mod weights;

pub use cache::{cache_write, compressor, rotary};
pub use deepseek::{indexer, indexer_grad, sparse_flash, sparse_mla, window};
pub use diffusion::{ada_block_sparse, attention, block_sparse, estimate, laser, laser_preprocess, rain};
pub use hstu::hstu;
pub use hyper_connection::hyper_connection;
pub use mindie::{mla_process, top_k_top_p};
pub use norm::{adaln, layernorm, rms_norm};
pub use training::{attention_grad, block_sparse_grad, kl_loss, sparse_flash_grad, sparse_mla_grad};
pub use weights::{experts, linear};

use crate::draw::Draw;

/// `[B + 1]` running totals from 0.
fn offsets(lengths: &[usize]) -> Vec<usize> {
    (0..=lengths.len()).map(|end| lengths[..end].iter().sum()).collect()
}

/// The rows of a packed tensor, often with padding, but never so much that its totals could be read as lengths.
fn packed_rows(draw: &mut Draw, lengths: &[usize]) -> usize {
    let (used, as_lengths): (usize, usize) = (lengths.iter().sum(), offsets(lengths).iter().sum());
    let rows = used + draw.pick(&[0, 0, 1, 2]);
    if as_lengths > used { rows.min(as_lengths - 1) } else { rows }
}
