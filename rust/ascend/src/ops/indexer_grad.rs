//! The indexer's gradient.
//!
//! The kernels never look for -1 among the indices. They take as filled every slot that the mask allows, so calls in
//! which the mask would promise more than the forward pass selected are refused.

use mie_core::ops::indexer_grad::IndexerGrad;
use mie_core::{DType, Layout, Result};

use super::indexer;
use super::lists::Lists;
use super::versions::versions;
use super::visible::{ALL_KEYS, Sequences};
use crate::entry::Entry;
use crate::indexer_build::IndexerBuild;
use crate::limit::{self};
use crate::plan::{Plan, strided};
use crate::refusal::limit;
use crate::target::{Release, Target};
use crate::view::View;

const TOP_K: usize = 2048;
const LONGEST: usize = 128 * 1024;

pub(super) fn plan(plan: &mut Plan, problem: &IndexerGrad, outputs: &[View], target: &Target) -> Result<()> {
    let args = &problem.args;
    // Rows that select nothing and keys that nothing selects are not written.
    plan.zero(outputs);
    if problem.batch.size == 0 || args.key.is_empty() || args.sparse_indices.is_empty() {
        return Ok(());
    }
    let entry = choose(problem, target)?;
    // A head whose query and weight are zero adds nothing to any gradient.
    let (given, axis, dtype) = (problem.batch.group, args.query.rank() - 2, args.query.dtype());
    let is_taken = indexer::first_version_takes(given, target.chip) && !target.is_older(entry, Release::Later);
    let heads = (axis, if is_taken { given } else { 64 });
    let query = plan.pad(strided(&args.query)?, dtype, heads, 0);
    // The forward kernels take f32 weights, but this one does not.
    let weights =
        if args.weights.rank() == args.query.rank() { args.weights.select(axis + 1, 0) } else { args.weights };
    let weights = plan.pad(strided(&weights)?, dtype, heads, 0);
    let query_lengths = plan.convert_optional(args.actual_seq_lengths_query, DType::I32)?;
    let key_lengths = plan.convert_optional(args.actual_seq_lengths_key, DType::I32)?;
    let visible = visible(plan, problem, [query_lengths, key_lengths]);
    let (lists, dy) = Lists::weighted(plan, [args.sparse_indices, args.dy], visible)?;
    let (key, indices) = (plan.contiguous(&args.key)?, lists.indices);
    let (layout, mode, deterministic) = (args.layout.c_name(), args.sparse_mode, target.deterministic);

    let (dk, results) = (outputs[1], [outputs[0], outputs[2].reshape(&weights.shape.with(axis, given))]);
    let [dq, dweights] = [(results[0], query), (results[1], weights)].map(|(result, input)| {
        if (result.dtype, result.shape) == (dtype, input.shape) { result } else { plan.zeros(dtype, &input.shape) }
    });
    plan.push(versions!(
        entry,
        [query, key, dy, indices, weights, query_lengths, key_lengths, layout, mode, deterministic, dq, dk, dweights],
        IndexerGrad {},
        MindspeedIndexerGrad { ratio: args.cmp_ratio }
    ));
    for (written, result) in [dq, dweights].into_iter().zip(results).filter(|(written, result)| written != result) {
        plan.copy(written.first(axis, given), result);
    }
    lists.finish(plan, &results, &[dk]);
    Ok(())
}

/// The list of a row of padding counts as read, since nothing in it is lost.
fn visible(plan: &mut Plan, problem: &IndexerGrad, lengths: [Option<View>; 2]) -> View {
    let (args, is_causal) = (&problem.args, problem.args.sparse_mode == 3);
    let mut sequences = Sequences::of(plan, &problem.batch, [args.layout; 2], lengths);
    if args.cmp_ratio == 1 || !is_causal {
        return sequences.visible(plan, is_causal, ALL_KEYS);
    }
    sequences.keys = plan.add(sequences.keys, args.cmp_ratio - 1, sequences.keys);
    let tokens = sequences.visible(plan, true, ALL_KEYS);
    plan.divide(tokens, args.cmp_ratio)
}

fn choose(problem: &IndexerGrad, target: &Target) -> Result<Entry> {
    let (args, batch, ratio) = (&problem.args, &problem.batch, problem.args.cmp_ratio);
    indexer::check_batch(batch, ratio)?;
    let entry = if target.indexer.clone()? == IndexerBuild::Mindspeed {
        indexer::check_for_package(batch)?;
        Entry::MindspeedIndexerGrad
    } else {
        limit!(
            ratio == 1,
            "cmp_ratio is {ratio}, but CANN's gradient needs 1; MIE_OPS_ASCEND_INDEXER=mindspeed takes more"
        );
        Entry::IndexerGrad
    };
    if args.layout == Layout::Tnd {
        limit!(
            args.sparse_mode == 3,
            "sparse_mode is 0, but with layout TND Ascend needs 3: a sequence of under {TOP_K} keys would be overrun"
        );
    } else {
        let lengths = args.actual_seq_lengths_query.or(args.actual_seq_lengths_key).map(|lengths| lengths.name());
        limit!(
            lengths.is_none(),
            "{} is given, but with layout BSND Ascend's gradient takes no lengths",
            lengths.unwrap_or_default()
        );
        limit::at_most(&batch.queries, 1, "sequence length", LONGEST)?;
        limit::at_most(&batch.keys.rows, 1, "sequence length", LONGEST)?;
    }
    limit::same_dtype(&args.dy, &args.query)?;
    limit::exactly(&problem.indices, 3, "top-k", TOP_K)?;
    limit::size(&batch.keys.rows, 1, "sequence length", "at least 2048", |keys| keys >= TOP_K)?;
    limit!(batch.size <= 1024, "query has a batch size of {}, but Ascend needs at most 1024", batch.size);
    Ok(entry)
}
