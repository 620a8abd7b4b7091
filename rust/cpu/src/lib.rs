//! The CPU backend. Each operator checks its data, plans work items, reserves scratch, and only then writes.
//!
//! Operators are ordinary code. They call vector kernels, each compiled once per instruction set, on pieces that take
//! microseconds, so choosing the instruction set at every call costs nothing.

#![forbid(unsafe_code)]

mod attention;
mod compressor;
mod estimate;
mod hstu;
mod hyper_connection;
mod indexer;
mod machine;
mod mla_process;
mod rows;
mod shared;
mod slow_path;
mod weights;

use std::fmt;
use std::sync::OnceLock;

use machine::Machine;
pub use machine::Precision;
use mie_core::{Output, Problem, Result, invalid};
use mie_simd::DefaultModes;
pub use mie_simd::Isa;
pub use mie_tile::{Task, Threads};
pub use slow_path::slow_path;

/// The best instruction set that the CPU has and `MIE_OPS_MAX_ISA` allows. The variable is read once.
pub fn selected_isa() -> Result<Isa> {
    static SELECTED: OnceLock<Result<Isa>> = OnceLock::new();
    let select = || {
        let cap = std::env::var_os("MIE_OPS_MAX_ISA").unwrap_or_default().to_string_lossy().into_owned();
        Isa::best_up_to(Some(cap.as_str()).filter(|cap| !cap.is_empty()))
            .map_err(|names| invalid!("MIE_OPS_MAX_ISA is '{cap}', but must be one of {}", names.join(", ")))
    };
    SELECTED.get_or_init(select).clone()
}

/// What ran a call.
#[derive(Debug, Clone, Copy)]
pub struct Kernel {
    family: &'static str,
    isa: Isa,
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.family, self.isa.name())
    }
}

/// Runs a problem. `outputs` are contiguous host tensors that match `problem.outputs()`, then any written arguments.
///
/// Every plan gives an output element to one work item at a time, as [`mie_core::Tensor::from_raw`] requires.
pub fn run(problem: &Problem, outputs: &[Output], isa: Isa, precision: Precision, threads: &Threads) -> Result<Kernel> {
    let _modes = DefaultModes::enter();
    let machine = Machine { isa, precision, threads };
    let (family, result) = match problem {
        Problem::Indexer(problem) => ("score-select", indexer::forward(problem, outputs, machine)),
        Problem::IndexerGrad(problem) => ("score-gradient", indexer::backward(problem, outputs, machine)),
        Problem::Window(problem) => ("softmax-attention", attention::window(problem, outputs, machine)),
        Problem::SparseFlash(problem) => ("softmax-attention", attention::sparse_flash(problem, outputs, machine)),
        Problem::Attention(problem) => ("softmax-attention", attention::attention(problem, outputs, machine)),
        Problem::Laser(problem) => ("softmax-attention", attention::laser(problem, outputs, machine)),
        Problem::Rain(problem) => ("softmax-attention", attention::rain(problem, outputs, machine)),
        Problem::BlockSparse(problem) => ("softmax-attention", attention::block_sparse(problem, outputs, machine)),
        Problem::AdaBlockSparse(problem) => {
            ("softmax-attention", attention::ada_block_sparse(problem, outputs, machine))
        }
        Problem::SparseFlashGrad(problem) => {
            ("softmax-gradient", attention::sparse_flash_grad(problem, outputs, machine))
        }
        Problem::WindowGrad(problem) => ("softmax-gradient", attention::window_grad(problem, outputs, machine)),
        Problem::BlockSparseGrad(problem) => {
            ("softmax-gradient", attention::block_sparse_grad(problem, outputs, machine))
        }
        Problem::AttentionGrad(problem) => ("softmax-gradient", attention::attention_grad(problem, outputs, machine)),
        Problem::KlLoss(problem) => ("score-gradient", indexer::kl_loss(problem, outputs, machine)),
        Problem::Estimate(problem) => ("block-estimate", estimate::estimate(problem, outputs, machine)),
        Problem::Hstu(problem) => ("pointwise-attention", hstu::hstu(problem, outputs, machine)),
        Problem::Norm(problem) => ("row-pass", rows::norm(problem, outputs, machine)),
        Problem::CacheWrite(problem) => ("row-pass", rows::cache_write(problem, machine)),
        Problem::Rotary(problem) => ("row-pass", rows::rotary(problem, outputs, machine)),
        Problem::Compressor(problem) => ("gated-pool", compressor::compressor(problem, outputs, machine)),
        Problem::LaserPreprocess(problem) => ("row-pass", rows::laser_preprocess(problem, outputs, machine)),
        Problem::Linear(problem) => ("weight-product", weights::linear(problem, outputs, machine)),
        Problem::Experts(problem) => ("weight-product", weights::experts(problem, outputs, machine)),
        Problem::HyperConnection(problem) => {
            ("weight-product", hyper_connection::hyper_connection(problem, outputs, machine))
        }
        Problem::MlaProcess(problem) => ("integer-product", mla_process::mla_process(problem, outputs, machine)),
        Problem::TopKTopP(problem) => ("row-pass", rows::top_k_top_p(problem, machine)),
    };
    result.map(|()| Kernel { family, isa })
}
