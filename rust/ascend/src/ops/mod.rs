//! One planner per operator. Each checks the vendor kernel's limits, then lists its launches.

mod ada_block_sparse;
mod attention_grad;
mod block_sparse;
mod cache_write;
mod estimate;
mod experts;
mod hstu;
mod indexer;
mod indexer_grad;
mod kl_loss;
mod laser;
mod laser_preprocess;
mod linear;
mod lists;
mod mindie;
mod norm;
mod qkv;
mod quant_indexer;
mod rain;
mod sparse_flash;
#[cfg(test)]
mod tests;
mod versions;
mod visible;
mod weights;
mod window;

use mie_core::{Operator, Output, Problem, Result};

use crate::entry::Entry;
use crate::indexer_build::IndexerBuild;
use crate::plan::Plan;
use crate::target::Target;
use crate::view::View;

pub(crate) fn plan(problem: &Problem, outputs: &[Output], target: &Target) -> Result<Plan> {
    let mut plan = Plan::default();
    if outputs.iter().all(Output::is_empty) {
        return Ok(plan);
    }
    let views: Vec<View> = outputs.iter().map(View::of).collect();
    match problem {
        Problem::Indexer(problem) if problem.batch.keys.scale.is_some() => {
            quant_indexer::plan(&mut plan, problem, &views, target)
        }
        Problem::Indexer(problem) => indexer::plan(&mut plan, problem, &views, target),
        Problem::IndexerGrad(problem) => indexer_grad::plan(&mut plan, problem, &views, target),
        Problem::Window(problem) => window::plan(&mut plan, problem, views[0], target),
        Problem::SparseFlash(problem) => sparse_flash::plan(&mut plan, problem, &views, target),
        Problem::Laser(problem) => laser::plan(&mut plan, problem, &views),
        Problem::LaserPreprocess(problem) => laser_preprocess::plan(&mut plan, problem, &views, target),
        Problem::Rain(problem) => rain::plan(&mut plan, problem, &views, target),
        Problem::Estimate(problem) => estimate::plan(&mut plan, problem, &views),
        Problem::AdaBlockSparse(problem) => ada_block_sparse::plan(&mut plan, problem, outputs[0]),
        Problem::BlockSparse(problem) => block_sparse::plan(&mut plan, problem, &views, target),
        Problem::Norm(problem) => norm::plan(&mut plan, problem, &views, target),
        Problem::CacheWrite(problem) => cache_write::cache_write(&mut plan, problem),
        Problem::Rotary(problem) => cache_write::rotary(&mut plan, problem, views[0], target.chip),
        Problem::Compressor(problem) => cache_write::compressor(&mut plan, problem, views[0], target),
        Problem::SparseFlashGrad(problem) => attention_grad::sparse_flash(&mut plan, problem, &views, target.chip),
        Problem::BlockSparseGrad(problem) => attention_grad::block_sparse(&mut plan, problem, &views, target),
        Problem::WindowGrad(_) => Err(attention_grad::no_window_gradient()),
        Problem::KlLoss(problem) => kl_loss::plan(&mut plan, problem, &views, target.chip),
        Problem::Attention(_) | Problem::AttentionGrad(_) => Err(no_dense_attention()),
        Problem::Linear(problem) => linear::plan(&mut plan, problem, views[0], target.chip),
        Problem::Experts(problem) => experts::plan(&mut plan, problem, views[0], target),
        Problem::HyperConnection(_) => Err(no_hyper_connection()),
        Problem::MlaProcess(problem) => mindie::mla_process(&mut plan, problem, &views),
        Problem::TopKTopP(problem) => mindie::top_k_top_p(&mut plan, problem),
        Problem::Hstu(problem) => hstu::plan(&mut plan, problem, &views),
    }?;
    plan.kernel().map_or(Ok(()), |entry| entry.expect_chip(target.chip))?;
    Ok(plan)
}

/// The ways in which an operator may run, the usual one first. Each lists the entry points that it needs.
pub(crate) fn variants(operator: Operator, indexer: Result<IndexerBuild>) -> Result<&'static [&'static [Entry]]> {
    Ok(match operator {
        Operator::NpuLightningIndexer | Operator::LightningIndexer => match indexer? {
            IndexerBuild::Stock if operator == Operator::LightningIndexer => &[
                &[Entry::Indexer],
                &[Entry::IndexerV2, Entry::IndexerV2Metadata],
                &[Entry::QuantIndexer],
                &[Entry::QuantIndexerV2, Entry::QuantIndexerV2Metadata],
            ],
            IndexerBuild::Stock => &[&[Entry::Indexer], &[Entry::IndexerV2, Entry::IndexerV2Metadata]],
            IndexerBuild::Mindie => &[&[Entry::MindieIndexer]],
            IndexerBuild::Mindspeed => &[&[Entry::MindspeedIndexer]],
        },
        Operator::LightningIndexerGrad => match indexer? {
            IndexerBuild::Stock | IndexerBuild::Mindie => &[&[Entry::IndexerGrad]],
            IndexerBuild::Mindspeed => &[&[Entry::MindspeedIndexerGrad]],
        },
        Operator::SlidingWindowAttention | Operator::SparseWindowAttention => {
            &[&[Entry::Window, Entry::WindowMetadata]]
        }
        Operator::NpuSparseFlashAttention => &[
            &[Entry::SparseFlash],
            &[Entry::SparseFlashV2],
            &[Entry::QuantSparseFlash],
            &[Entry::VllmQuantSparseFlash],
            &[Entry::QuantSparseFlashV2],
        ],
        Operator::SparseFlashMla => {
            &[&[Entry::Window, Entry::WindowMetadata], &[Entry::QuantWindow, Entry::QuantWindowMetadata]]
        }
        Operator::NormRopeCache => &[&[Entry::LatentWrite]],
        Operator::NpuRmsNorm => &[&[Entry::RmsNorm]],
        Operator::NpuRotaryMul => &[&[Entry::Rotary]],
        Operator::Compressor => &[&[Entry::Compressor], &[Entry::EarlyCompressor]],
        Operator::Attention | Operator::AttentionBackward => return Err(no_dense_attention()),
        Operator::NpuSparseFlashAttentionGrad => &[&[Entry::SparseFlashGrad]],
        Operator::NpuBlockSparseAttentionBackward => &[&[Entry::BlockSparseGrad]],
        Operator::SparseFlashMlaGrad => return Err(attention_grad::no_window_gradient()),
        Operator::SparseKlLoss => &[&[Entry::SparseLoss], &[Entry::SparseLossV2]],
        Operator::DenseKlLoss => &[&[Entry::DenseLoss, Entry::IndexStatistics]],
        Operator::Linear => &[&[Entry::Matmul], &[Entry::Addmm], &[Entry::QuantMatmul]],
        Operator::Experts => &[
            &[Entry::Route, Entry::GroupedV5, Entry::Swiglu, Entry::Combine],
            &[Entry::Route, Entry::GroupedV4, Entry::Swiglu, Entry::Combine],
            &[Entry::Route, Entry::GroupedV5, Entry::ClippedSwiglu, Entry::Combine],
            &[Entry::Route, Entry::GroupedV4, Entry::ClippedSwiglu, Entry::Combine],
        ],
        Operator::ExpertsBackward => return Err(experts::no_gradient()),
        Operator::HyperConnection => return Err(no_hyper_connection()),
        Operator::NpuMlaProcess => &[&[Entry::MlaPreprocess]],
        Operator::ApplyTopKTopP => &[&[Entry::TopKTopP]],
        Operator::La => &[&[Entry::Laser]],
        Operator::LaPreprocess => &[&[Entry::LaserPreprocess], &[Entry::LaterLaserPreprocess]],
        Operator::RainFusionAttention => &[&[Entry::Rain]],
        Operator::SparseBlockEstimate => &[&[Entry::Estimate]],
        Operator::AdaBlockSparseAttention => &[&[Entry::AdaBlockSparse]],
        Operator::BlockSparseAttention => &[&[Entry::BlockSparse], &[Entry::BlockSparseV2], &[Entry::BlockSparseV3]],
        Operator::Adaln => &[&[Entry::Adaln], &[Entry::AdalnV2]],
        Operator::AdalnV2 => &[&[Entry::AdalnV2]],
        Operator::Layernorm => &[&[Entry::Layernorm]],
        Operator::HstuAttention => &[&[Entry::Hstu]],
        Operator::HstuAttentionBackward => &[&[Entry::HstuBackward]],
    })
}

fn no_dense_attention() -> mie_core::Error {
    crate::refusal::unsupported!(
        "it runs on the CPU only; on Ascend, use torch_npu's scaled_dot_product_attention or npu_fusion_attention"
    )
}

fn no_hyper_connection() -> mie_core::Error {
    crate::refusal::unsupported!(
        "it runs on the CPU only, as it has no plan on CANN's kernels; on Ascend, keep the model's own PyTorch code"
    )
}
