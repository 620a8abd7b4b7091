//! One module per operator, or per pair that shares its arguments.
//!
//! `Args` holds the arguments as the caller gave them, under the names of the torch schema. The problem keeps them in
//! `args`, beside views in the kernels' `[items, tokens, heads, size]` order.

pub mod ada_block_sparse;
pub mod attention;
pub mod attention_grad;
pub mod block_sparse;
pub mod block_sparse_grad;
pub mod cache_write;
pub mod compressor;
pub mod estimate;
pub mod experts;
mod history;
pub mod hstu;
pub mod hyper_connection;
mod index_list;
pub mod indexer;
pub mod indexer_grad;
pub mod kl_loss;
pub mod laser;
pub mod laser_preprocess;
pub mod linear;
pub mod mla_process;
pub mod norm;
pub mod qkv;
pub mod rain;
pub mod rotary;
mod saved;
pub mod sparse_flash;
pub mod sparse_flash_grad;
pub mod sparse_mla;
pub mod sparse_mla_grad;
pub mod top_k_top_p;
pub mod window;
mod window_mask;

pub use index_list::IndexList;
pub use saved::Saved;
