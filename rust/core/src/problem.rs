//! A validated call of any operator.

use crate::{OutputSpec, ops};

macro_rules! problems {
    ($($module:ident::$problem:ident,)+) => {
        /// A call whose shapes, dtypes and attributes have been checked.
        #[derive(Debug, Clone)]
        #[expect(clippy::large_enum_variant, reason = "one lives on the stack per call")]
        pub enum Problem<'a> {
            $($problem(ops::$module::$problem<'a>),)+
        }

        impl Problem<'_> {
            pub fn outputs(&self) -> Vec<OutputSpec> {
                match self {
                    $(Self::$problem(problem) => problem.outputs(),)+
                }
            }
        }
    };
}

problems! {
    indexer::Indexer,
    indexer_grad::IndexerGrad,
    window::Window,
    sparse_flash::SparseFlash,
    laser::Laser,
    laser_preprocess::LaserPreprocess,
    rain::Rain,
    estimate::Estimate,
    ada_block_sparse::AdaBlockSparse,
    block_sparse::BlockSparse,
    norm::Norm,
    hstu::Hstu,
    cache_write::CacheWrite,
    rotary::Rotary,
    compressor::Compressor,
    attention::Attention,
    sparse_flash_grad::SparseFlashGrad,
    sparse_mla_grad::WindowGrad,
    block_sparse_grad::BlockSparseGrad,
    kl_loss::KlLoss,
    attention_grad::AttentionGrad,
    linear::Linear,
    experts::Experts,
    hyper_connection::HyperConnection,
    mla_process::MlaProcess,
    top_k_top_p::TopKTopP,
}
