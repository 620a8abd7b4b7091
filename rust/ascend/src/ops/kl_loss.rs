//! The indexer's KL loss. The sparse kernel takes as filled every slot that the mask allows.

use mie_core::ops::kl_loss::KlLoss;
use mie_core::{DType, Layout, Result, Sequence};

use super::qkv::list;
use super::versions::versions;
use crate::chip::Chip;
use crate::entry::{Entry, Launch};
use crate::limit::{self};
use crate::plan::Plan;
use crate::refusal::{limit, unsupported};
use crate::view::View;

pub(super) fn plan(plan: &mut Plan, problem: &KlLoss, outputs: &[View], chip: Chip) -> Result<()> {
    let (args, sequences) = (&problem.args, problem.spans()?);
    limit::rounded(args.unrounded)?;
    plan.zero(outputs);
    if args.query.is_empty() || args.key.is_empty() || args.sparse_indices.is_some_and(|lists| lists.is_empty()) {
        return Ok(());
    }
    check(problem, &sequences, chip)?;
    let Some((max, sum)) = args.softmax_max.zip(args.softmax_sum) else {
        return Err(unsupported!(
            "softmax_max and softmax_sum are missing, but Ascend needs the attention's statistics"
        ));
    };
    let (max, sum) = (plan.contiguous(&max)?, plan.contiguous(&sum)?);
    let (query, key) = (plan.contiguous(&args.query)?, plan.contiguous(&args.key)?);
    let (query_index, key_index) = (plan.contiguous(&args.query_index)?, plan.contiguous(&args.key_index)?);
    let by_head = &args.query_index.shape()[..args.query_index.rank() - 1];
    let (weights, d_weights) = (plan.contiguous(&args.weights)?.reshape(by_head), outputs[2].reshape(by_head));
    let mut rope = |rope| plan.convert_optional(problem.query_rope.and(rope), query.dtype);
    let (query_rope, key_rope) = (rope(args.query_rope)?, rope(args.key_rope)?);
    let (scale, layout) = (args.scale_value, args.layout.c_name());
    let (d_query, d_key, loss) = (outputs[0], outputs[1], outputs[3]);
    // As torch_npu does, absent lengths are empty for the sparse kernel and null for the dense ones.
    let lengths = |totals| match (args.layout, args.sparse_indices) {
        (Layout::Tnd, _) => list(totals),
        (_, lists) => Ok(lists.map(|_| Vec::new())),
    };
    let (query_lengths, key_lengths) = (lengths(args.actual_seq_qlen)?, lengths(args.actual_seq_klen)?);

    if let Some(indices) = &args.sparse_indices {
        let (indices, sinks) = (plan.convert(indices, DType::I32)?, plan.convert_optional(args.sinks, DType::F32)?);
        plan.push(versions!(
            if sinks.is_some() { Entry::SparseLossV2 } else { Entry::SparseLoss },
            [
                query,
                key,
                query_index,
                key_index,
                weights,
                indices,
                max,
                sum,
                query_rope,
                key_rope,
                query_lengths,
                key_lengths,
                scale,
                layout,
                d_query,
                d_key,
                d_weights,
                loss
            ],
            SparseLoss {},
            SparseLossV2 { sinks }
        ));
        return Ok(());
    }
    let (index_max, index_sum) = match args.softmax_max_index.zip(args.softmax_sum_index) {
        Some((max, sum)) => (plan.contiguous(&max)?, plan.contiguous(&sum)?),
        None => {
            let shape = [problem.indexer.queries.size(0), 1, problem.indexer.queries.size(1)];
            let [max, sum] =
                [(); 2].map(|()| plan.zeros(DType::F32, &shape[usize::from(args.layout == Layout::Tnd)..]));
            let (query_lengths, key_lengths) = (lengths(args.actual_seq_qlen)?, lengths(args.actual_seq_klen)?);
            plan.push(Launch::IndexStatistics {
                query_index,
                key_index,
                weights,
                query_lengths,
                key_lengths,
                layout,
                max,
                sum,
            });
            (max, sum)
        }
    };
    plan.push(Launch::DenseLoss {
        query,
        key,
        query_index,
        key_index,
        weights,
        max,
        sum,
        index_max,
        index_sum,
        query_rope,
        key_rope,
        query_lengths,
        key_lengths,
        scale,
        layout,
        d_query,
        d_key,
        d_weights,
        loss,
    });
    Ok(())
}

fn check(problem: &KlLoss, sequences: &[Sequence], chip: Chip) -> Result<()> {
    let KlLoss { args, attention, indexer, .. } = problem;
    let (queries, keys) = (&attention.queries, &attention.keys.rows);
    limit::half_precision(&args.query)?;
    limit::same_dtype(&args.query_index, &args.query)?;
    limit!(args.sparse_mode == 3, "sparse_mode is {}, but Ascend needs 3", args.sparse_mode);
    limit::size(queries, 2, "head count", "32, 64 or 128", |heads| [32, 64, 128].contains(&heads))?;
    limit::size(&indexer.queries, 2, "head count", "8, 16, 32 or 64", |heads| [8, 16, 32, 64].contains(&heads))?;
    limit::exactly(&indexer.queries, 3, "head size", 128)?;
    problem.query_rope.iter().try_for_each(|rope| limit::exactly(rope, 3, "head size", 64))?;
    limit!(sequences.len() <= 256, "query has a batch size of {}, but Ascend needs at most 256", sequences.len());
    limit!(args.sinks.is_none() || chip == Chip::A5, "sinks is given, but {chip} takes none; Ascend 950 does");
    let (size, key_heads, longest) = match &problem.indices {
        Some(indices) => limit::trained_lists(indices, args.skip_holes).map(|()| (512, 1, [32 << 10, 1 << 20]))?,
        None => (128, queries.size(2), [128 << 10; 2]),
    };
    limit::exactly(queries, 3, "head size", size)?;
    limit::exactly(keys, 2, "head count", key_heads)?;
    for (at, Sequence { query, key }) in sequences.iter().enumerate() {
        let lengths = [query.len, key.len];
        limit!(
            query.len <= key.len.min(longest[0]) && key.len <= longest[1],
            "sequence {at} has {lengths:?} queries and keys, but Ascend needs at most {longest:?}, and no more queries than keys"
        );
        limit!(
            args.layout == Layout::Tnd || lengths == [queries.size(1), keys.size(1)],
            "actual_seq_qlen or actual_seq_klen leaves padding, but with layout BSND Ascend's loss takes no lengths"
        );
    }
    Ok(())
}
