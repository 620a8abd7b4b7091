//! The lightning indexer on quantised queries and keys, which has entry points of its own.

use mie_core::ops::indexer::Indexer;
use mie_core::{DType, Layout, Result, Tensor};

use super::indexer::{check_batch, first_version_takes, plan_v2, ratio, select_nothing, weights};
use crate::chip::Chip;
use crate::entry::Launch;
use crate::limit::{self};
use crate::plan::{Plan, in_place};
use crate::refusal::limit;
use crate::target::Target;
use crate::view::View;

pub(super) fn plan<'a>(plan: &mut Plan, problem: &Indexer<'a>, outputs: &[View], target: &Target) -> Result<()> {
    let (args, batch, [indices, values]) = (&problem.args, &problem.batch, [outputs[0], outputs[1]]);
    let (keys, key_scale) = (&batch.keys.rows, batch.keys.scale.expect("quantised keys have a scale"));
    let is_first_version = check(problem, target.chip)?;
    // Of the weights, and of both scales.
    let [weight_dtype, scale_dtype] = match (keys.dtype(), key_scale.dtype()) {
        (DType::I8, _) => [DType::F16; 2],
        (_, DType::F16) if is_first_version => [DType::F16; 2],
        _ => [if is_first_version { DType::Bf16 } else { DType::F32 }, DType::F32],
    };
    let needs = |tensor: &Tensor, wanted: DType, may_widen: bool| {
        let (name, dtype) = (tensor.name(), tensor.dtype());
        let is_exact = dtype == wanted || (may_widen && wanted == DType::F32 && DType::FLOATS.contains(&dtype));
        limit!(is_exact, "{name} has dtype {dtype}, but Ascend needs {wanted} beside these {} keys", keys.dtype());
        Ok(())
    };
    needs(&args.weights, weight_dtype, true)?;
    needs(&key_scale, scale_dtype, false)?;
    problem.query_scale.iter().try_for_each(|scale| needs(scale, scale_dtype, true))?;
    let own_layout = |view: Tensor<'a>| if args.layout_key == Layout::Tnd { view.select(0, 0) } else { view };
    let padded_pages = batch.keys.table.is_some() && (is_first_version || target.chip == Chip::A5);
    let (key, key_scale) =
        (in_place(&own_layout(*keys), padded_pages)?, in_place(&own_layout(key_scale.select(3, 0)), padded_pages)?);
    if batch.size == 0 || keys.is_empty() || batch.keys.capacity() == 0 {
        select_nothing(plan, indices, values);
        return Ok(());
    }

    let (query, table) = (plan.contiguous(&args.query)?, plan.convert_optional(args.block_table, DType::I32)?);
    let query_scale = match &problem.query_scale {
        Some(scale) => weights(plan, scale, &args.query, scale_dtype)?,
        None => plan.filled(scale_dtype, &query.shape[..query.shape.len() - 1], 1),
    };
    let weights = weights(plan, &args.weights, &args.query, weight_dtype)?;
    if !is_first_version {
        return plan_v2(
            plan,
            problem,
            [query, key, weights],
            Some([query_scale, key_scale]),
            table,
            [indices, values],
            target,
        );
    }
    let query_lengths = plan.convert_optional(args.actual_seq_lengths_query, DType::I32)?;
    let key_lengths = plan.convert_optional(args.actual_seq_lengths_key, DType::I32)?;
    if args.layout_query == Layout::Tnd {
        select_nothing(plan, indices, values);
    }
    let (query_layout, key_layout) = (args.layout_query.c_name(), args.layout_key.c_name());
    let (count, mode) = (args.sparse_count, args.sparse_mode);
    plan.push(Launch::QuantIndexer {
        query,
        key,
        weights,
        query_scale,
        key_scale,
        query_lengths,
        key_lengths,
        table,
        query_layout,
        key_layout,
        count,
        mode,
        indices,
    });
    Ok(())
}

/// Says whether the first version serves.
fn check(problem: &Indexer, chip: Chip) -> Result<bool> {
    let (batch, count, ratio) = (&problem.batch, problem.top_k, ratio(problem));
    limit::same_dtype(&batch.queries, &batch.keys.rows)?;
    check_batch(batch, ratio)?;
    limit!(batch.queries.dtype() == DType::I8 || chip == Chip::A5, "key holds float8_e4m3fn, but {chip} needs int8");
    let most = if chip == Chip::A5 { 8192 } else { 2048 };
    limit!(count <= most, "sparse_count is {count}, but {chip} needs at most {most} for quantised keys");
    if chip != Chip::A5 {
        limit!(!problem.returns_values(), "return_value is true, but {chip} returns no values for quantised keys");
        limit!(
            ratio == 1 || (ratio.count_ones() == 1 && batch.group == 64 && batch.keys.table.is_some()),
            "cmp_ratio is {ratio}, but {chip} needs 1, or a power of two with 64 heads and paged keys"
        );
    }
    Ok(ratio == 1 && count <= 2048 && !problem.returns_values() && first_version_takes(batch.group, chip))
}
