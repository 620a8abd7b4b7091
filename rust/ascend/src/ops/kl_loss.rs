//! The indexer's KL loss, as the vendor defines it.

use mie_core::ops::kl_loss::KlLoss;
use mie_core::{DType, Layout, Result, Sequence, Tensor};

use super::lists::{EmptySlot, Reading};
use super::qkv::list;
use super::sparse_flash::rope_or_zeros;
use super::versions::versions;
use crate::chip::Chip;
use crate::entry::{Entry, Launch};
use crate::limit::{self};
use crate::plan::Plan;
use crate::refusal::{limit, unsupported};
use crate::view::View;

pub(super) fn plan<'a>(plan: &mut Plan, problem: &KlLoss<'a>, outputs: &[View], chip: Chip) -> Result<()> {
    let (args, sequences) = (&problem.args, problem.spans()?);
    limit::rounded(args.unrounded)?;
    plan.zero(outputs);
    // The kernels compare the sizes of packed tensors, so those are cut to the rows in use.
    let is_packed = args.layout == Layout::Tnd;
    let [queries, keys] = [(args.query, args.actual_seq_qlen), (args.key, args.actual_seq_klen)]
        .map(|(rows, totals)| if is_packed { totals.last().map_or(0, |&total| total as usize) } else { rows.size(0) });
    if queries == 0
        || args.query.is_empty()
        || args.key.is_empty()
        || args.sparse_indices.is_some_and(|lists| lists.is_empty())
    {
        return Ok(());
    }
    check(problem, &sequences, chip)?;
    let Some((max, sum)) = args.softmax_max.zip(args.softmax_sum) else {
        return Err(unsupported!(
            "softmax_max and softmax_sum are missing, but Ascend needs the attention's statistics"
        ));
    };
    let of_queries = |tensor: Tensor<'a>| tensor.narrow(0, 0..queries);
    let of_keys = |tensor: Tensor<'a>| tensor.narrow(0, 0..keys);
    let statistic = |tensor: Tensor<'a>| tensor.narrow(is_packed.into(), 0..queries);
    let (max, sum) = (plan.contiguous(&statistic(max))?, plan.contiguous(&statistic(sum))?);
    let (query, key) = (plan.contiguous(&of_queries(args.query))?, plan.contiguous(&of_keys(args.key))?);
    let query_index = plan.contiguous(&of_queries(args.query_index))?;
    let key_index = plan.contiguous(&of_keys(args.key_index))?;
    let by_head = &query_index.shape[..query_index.shape.len() - 1];
    let weights = plan.contiguous(&of_queries(args.weights))?.reshape(by_head);
    let d_weights = outputs[2].first(0, queries).reshape(by_head);
    let query_rope = problem.query_rope.and(args.query_rope).map(of_queries);
    let key_rope = problem.query_rope.and(args.key_rope).map(of_keys);
    let (scale, layout) = (args.scale_value, args.layout.c_name());
    let (d_query, d_key, loss) = (outputs[0].first(0, queries), outputs[1].first(0, keys), outputs[3]);
    // As torch_npu does, absent lengths are empty for the sparse kernel and null for the dense ones.
    let lengths = |totals| match (args.layout, args.sparse_indices) {
        (Layout::Tnd, _) => list(totals),
        (_, lists) => Ok(lists.map(|_| Vec::new())),
    };
    let (query_lengths, key_lengths) = (lengths(args.actual_seq_qlen)?, lengths(args.actual_seq_klen)?);

    if let Some(given) = args.sparse_indices.map(of_queries) {
        let (query_rope, key_rope) = (rope_or_zeros(plan, query_rope, query)?, rope_or_zeros(plan, key_rope, key)?);
        let capacity = sequences.iter().map(|sequence| sequence.key.len).max().unwrap_or(0);
        let reading =
            Reading { given, skip_holes: args.skip_holes, capacity, block: 1, empty_slot: EmptySlot::Followed };
        let lists = reading.prepare(plan, |plan| visible(plan, &sequences))?;
        let (indices, sinks) = (lists.indices, plan.convert_optional(args.sinks, DType::F32)?);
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
        lists.finish(plan, &[d_query, d_weights], &[d_key, loss]);
        return Ok(());
    }
    let (query_rope, key_rope) =
        (plan.convert_optional(query_rope, query.dtype)?, plan.convert_optional(key_rope, query.dtype)?);
    let (index_max, index_sum) = match args.softmax_max_index.zip(args.softmax_sum_index) {
        Some((max, sum)) => (plan.contiguous(&statistic(max))?, plan.contiguous(&statistic(sum))?),
        None => {
            let shape: &[usize] = if is_packed { &[1, queries] } else { &[queries, 1, query.shape[1]] };
            let [max, sum] = [(); 2].map(|()| plan.zeros(DType::F32, shape));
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

/// How many keys each query sees. These lengths are on the host.
fn visible(plan: &mut Plan, sequences: &[Sequence]) -> View {
    let mut rest = plan.scratch(DType::I32, &[sequences.iter().map(|sequence| sequence.query.len).sum()]);
    let all = rest;
    for sequence in sequences.iter().filter(|sequence| sequence.query.len > 0) {
        plan.count_into(rest.first(0, sequence.query.len), sequence.causal_keys(0));
        rest = rest.from(0, sequence.query.len);
    }
    all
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
        Some(indices) => limit::trained_lists(indices).map(|()| (512, 1, [32 << 10, 1 << 20]))?,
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
    limit!(
        std::env::var_os("MIE_OPS_ASCEND_KL_LOSS").is_some_and(|choice| choice.eq_ignore_ascii_case("vendor")),
        "Ascend's kernel clips probabilities at 1e-8, which lowers the loss of a peaked indexer, and trusts the statistics \
         to be those of the listed keys alone: set MIE_OPS_ASCEND_KL_LOSS=vendor to accept that"
    );
    Ok(())
}
