//! Each operator in scalar float64, from its definition.
//!
//! A reference panics on a call that the contract forbids, so the library fails a test by accepting one. It reads only
//! what the result depends on, because all else is then poisoned.

mod attention;
mod attention_grad;
mod block_sparse;
mod cache_write;
mod compressor;
mod estimate;
mod experts;
mod hstu;
mod hyper_connection;
mod indexer;
mod kl_loss;
mod laser;
mod mindie;
mod norm;
mod paged_attention;
mod sequences;
mod softmax;
mod sparse_mla;
mod weights;

pub use attention::attention;
pub use attention_grad::{attention_grad, block_sparse_grad, sparse_flash_grad, sparse_mla_grad};
pub use block_sparse::{ada_block_sparse, block_sparse, rain};
pub use cache_write::{cache_write, rotary};
pub use compressor::compressor;
pub use estimate::estimate;
pub use experts::experts;
pub use hstu::hstu;
pub use hyper_connection::hyper_connection;
pub use indexer::{indexer, indexer_grad};
pub use kl_loss::kl_loss;
pub use laser::{laser, laser_preprocess};
pub use mindie::{mla_process, top_k_top_p};
pub use norm::{adaln, layernorm, rms_norm};
pub use paged_attention::{sparse_flash, window};
pub use sparse_mla::sparse_mla;
pub use weights::linear;

fn all_finite<'a>(rows: impl IntoIterator<Item = &'a Vec<f64>>) -> bool {
    rows.into_iter().flatten().all(|value| value.is_finite())
}

/// `shape` with its last sizes replaced.
pub fn ending_in(shape: &[usize], last: &[usize]) -> Vec<usize> {
    [&shape[..shape.len() - last.len()], last].concat()
}
