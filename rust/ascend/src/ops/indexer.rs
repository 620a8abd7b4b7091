//! The lightning indexer, in CANN's two versions and the two packages that share the first one's name.

use mie_core::ops::indexer::{Indexer, Results};
use mie_core::{Batch, DType, Layout, Result, Tensor};

use super::versions::versions;
use crate::chip::Chip;
use crate::entry::{Entry, Scalar};
use crate::guess::Guess;
use crate::indexer_build::IndexerBuild;
use crate::limit::{self, longest};
use crate::plan::{Plan, strided};
use crate::refusal::limit;
use crate::target::{Release, Target};
use crate::view::View;

pub(super) fn plan(plan: &mut Plan, problem: &Indexer, outputs: &[View], target: &Target) -> Result<()> {
    let (args, batch) = (&problem.args, &problem.batch);
    let (indices, values) = (outputs[0], outputs.get(1).copied().unwrap_or(View::empty(args.query.dtype())));
    let entry = choose(problem, target)?;
    if batch.size == 0 || args.key.is_empty() || batch.keys.capacity() == 0 {
        select_nothing(plan, indices, values);
        return Ok(());
    }
    let (query, key) = (plan.contiguous(&args.query)?, plan.contiguous(&args.key)?);
    let table = plan.convert_optional(args.block_table, DType::I32)?;
    if entry == Entry::IndexerV2 {
        let weights = weights(plan, &args.weights, &args.query, DType::F32)?;
        return plan_v2(plan, problem, [query, key, weights], None, table, [indices, values], target);
    }

    let weights = weights(plan, &args.weights, &args.query, args.weights.dtype())?;
    let query_lengths = plan.convert_optional(args.actual_seq_lengths_query, DType::I32)?;
    let mut key_lengths = plan.convert_optional(args.actual_seq_lengths_key, DType::I32)?;
    let (ratio, return_values) = (ratio(problem), problem.returns_values());
    if ratio > 1 {
        key_lengths = uncompressed_lengths(plan, problem, key_lengths)?;
    }
    if args.layout_query == Layout::Tnd {
        select_nothing(plan, indices, values);
    }
    let (query_layout, key_layout) = (args.layout_query.c_name(), args.layout_key.c_name());
    let (count, mode) = (args.sparse_count, args.sparse_mode);
    let launch = versions!(
        entry,
        [query, key, weights, query_lengths, key_lengths, table, query_layout, key_layout, count, mode, indices],
        Indexer { return_values, values },
        MindieIndexer {},
        // This kernel always gets room for its values.
        MindspeedIndexer {
            ratio,
            return_values,
            values: if return_values { values } else { plan.scratch(query.dtype, &indices.shape) }
        }
    );
    plan.push(launch);
    Ok(())
}

/// Without the causal mask every stored key is visible, however many tokens it covers.
pub(super) fn ratio(problem: &Indexer) -> i64 {
    if problem.causal { problem.args.cmp_ratio } else { 1 }
}

/// Packed rows past the last sequence are not written by any of the kernels.
pub(super) fn select_nothing(plan: &mut Plan, indices: View, values: View) {
    plan.fill(indices, Scalar::Int(-1));
    plan.fill(values, Scalar::Float(f64::NEG_INFINITY));
}

/// The limits of every indexer kernel, forward and backward.
pub(super) fn check_batch(batch: &Batch, ratio: i64) -> Result<()> {
    if batch.keys.scale.is_none() {
        limit::half_precision(&batch.queries)?;
    }
    limit::exactly(&batch.queries, 3, "head size", 128)?;
    limit::at_most(&batch.queries, 2, "head count", 64)?;
    limit::exactly(&batch.keys.rows, 2, "head count", 1)?;
    limit!(ratio <= 128, "cmp_ratio is {ratio}, but Ascend needs at most 128");
    batch.keys.table.map_or(Ok(()), |_| limit::page_size(&batch.keys.rows))
}

/// The further limit of the two packages.
pub(super) fn check_for_package(batch: &Batch) -> Result<()> {
    limit::size(&batch.queries, 2, "head count", "64 with this MIE_OPS_ASCEND_INDEXER", |heads| heads == 64)
}

/// The head counts of CANN's first version, forward and backward.
pub(super) fn first_version_takes(heads: usize, chip: Chip) -> bool {
    chip != Chip::A5 || matches!(heads, 8 | 16 | 24 | 32 | 64)
}

fn choose(problem: &Indexer, target: &Target) -> Result<Entry> {
    let (args, batch, count, ratio) = (&problem.args, &problem.batch, problem.top_k, ratio(problem));
    let build = target.indexer.clone()?;
    let count_name = if args.results == Results::Indices { "selected_count" } else { "sparse_count" };
    check_batch(batch, ratio)?;
    if build != IndexerBuild::Stock {
        check_for_package(batch)?;
        limit::same_dtype(&args.weights, &args.query)?;
        limit!(count <= 2048, "{count_name} is {count}, but the {} indexer needs at most 2048", build.name());
    }
    match build {
        IndexerBuild::Mindie => {
            limit!(ratio == 1, "cmp_ratio is {ratio}, but the mindie indexer needs 1");
            limit!(!problem.returns_values(), "return_value is true, but the mindie indexer returns no values");
            Ok(Entry::MindieIndexer)
        }
        IndexerBuild::Mindspeed => {
            limit!(
                ratio == 1 || args.layout_key != Layout::Tnd,
                "cmp_ratio is {ratio}, but with TND keys the mindspeed indexer takes no cmp_residual, and so needs 1"
            );
            Ok(Entry::MindspeedIndexer)
        }
        IndexerBuild::Stock => {
            let is_usual_count = count <= 2048 || count.is_multiple_of(1024);
            limit!(count <= 8192, "{count_name} is {count}, but Ascend needs at most 8192");
            limit!(
                is_usual_count || target.chip == Chip::A5,
                "{count_name} is {count}, but past 2048 {} needs a multiple of 1024",
                target.chip
            );
            let (given, has_plain_weights) = (args.weights.dtype(), args.weights.dtype() == args.query.dtype());
            if target.is_older(Entry::Indexer, Release::Cann9_0) {
                limit!(count <= 2048, "{count_name} is {count}, but CANN before 9.0 needs at most 2048");
                limit!(has_plain_weights, "weights has dtype {given}, but CANN before 9.0 needs that of query");
            }
            let fits_first = ratio == 1
                && is_usual_count
                && !(problem.returns_values() && args.block_table.is_some())
                && first_version_takes(batch.group, target.chip)
                && (has_plain_weights || target.chip != Chip::A5);
            Ok(if fits_first { target.first_installed(&[Entry::Indexer, Entry::IndexerV2]) } else { Entry::IndexerV2 })
        }
    }
}

/// The kernels reject a trailing axis of 1.
pub(super) fn weights(plan: &mut Plan, weights: &Tensor, query: &Tensor, dtype: DType) -> Result<View> {
    Ok(plan.convert(weights, dtype)?.reshape(&query.shape()[..query.rank() - 1]))
}

/// Of a causal call on compressed keys, or `None` for zeros. Lengths lie on the device, so only shapes can imply one.
fn residual(plan: &mut Plan, problem: &Indexer) -> Result<Option<View>> {
    let (args, batch) = (&problem.args, &problem.batch);
    if args.cmp_residual.is_some() || batch.queries.size(1) <= 1 {
        return plan.convert_optional(args.cmp_residual, DType::I32);
    }
    limit!(
        args.actual_seq_lengths_query.or(args.actual_seq_lengths_key).is_none(),
        "cmp_residual is missing, but Ascend needs it beside lengths when cmp_ratio is above 1: pass tokens % cmp_ratio"
    );
    let implied = problem.implied_residual([batch.queries.size(1), batch.keys.rows.size(1)])?;
    Ok((implied > 0).then(|| plan.filled(DType::I32, &[batch.size], implied as i64)))
}

/// MindSpeed's kernel counts tokens where we count stored rows: `rows * ratio + residual`.
fn uncompressed_lengths(plan: &mut Plan, problem: &Indexer, rows: Option<View>) -> Result<Option<View>> {
    let shape = [problem.batch.size];
    let residual = residual(plan, problem)?;
    if rows.is_none() && residual.is_none() {
        return Ok(None);
    }
    let first = residual.unwrap_or_else(|| plan.zeros(DType::I32, &shape));
    let second = rows.unwrap_or_else(|| plan.filled(DType::I32, &shape, longest(problem.batch.keys.capacity())));
    Ok(Some(plan.add(first, problem.args.cmp_ratio, second)))
}

/// `[offsets, lengths]`: the second version takes a packed layout's running totals with a leading 0.
fn offsets_or_lengths(plan: &mut Plan, lengths: Option<Tensor>, layout: Layout) -> Result<[Option<View>; 2]> {
    let Some(totals) = lengths.filter(|_| layout == Layout::Tnd) else {
        return Ok([None, plan.convert_optional(lengths, DType::I32)?]);
    };
    let offsets = plan.zeros(DType::I32, &[totals.size(0) + 1]);
    plan.copy(strided(&totals)?, offsets.from(0, 1));
    Ok([Some(offsets), None])
}

/// The second version has a metadata call, and values in f32. With `scales`, of the query and the keys, they are in bf16.
pub(super) fn plan_v2(
    plan: &mut Plan,
    problem: &Indexer,
    [query, key, weights]: [View; 3],
    scales: Option<[View; 2]>,
    table: Option<View>,
    [indices, rounded]: [View; 2],
    target: &Target,
) -> Result<()> {
    let (args, batch, ratio) = (&problem.args, &problem.batch, ratio(problem));
    let [query_offsets, query_lengths] = offsets_or_lengths(plan, args.actual_seq_lengths_query, args.layout_query)?;
    let [key_offsets, key_lengths] = offsets_or_lengths(plan, args.actual_seq_lengths_key, args.layout_key)?;
    let residual = match ratio {
        1 => None,
        _ => Some(residual(plan, problem)?.unwrap_or_else(|| plan.zeros(DType::I32, &[batch.size]))),
    };
    let dtype = scales.map_or(DType::F32, |_| DType::Bf16);
    let values = if rounded.is_empty() { View::empty(dtype) } else { plan.scratch(dtype, &rounded.shape) };
    if args.layout_query == Layout::Tnd {
        select_nothing(plan, indices, values);
    }

    let metadata = plan.metadata(target, Guess::LargeIndexerMetadata);
    let query_layout = args.layout_query.c_name();
    let key_layout = if table.is_some() { c"PA_BBND" } else { args.layout_key.c_name() };
    let (count, mode, max_queries) = (args.sparse_count, args.sparse_mode, longest(batch.queries.size(1)));
    let (heads, head_size, max_keys) = (batch.group as i64, batch.head_size() as i64, longest(batch.keys.capacity()));
    let (return_values, quant_mode) = (problem.returns_values().into(), if key.dtype == DType::I8 { 2 } else { 1 });
    let ([query_scale, key_scale], batch) = (scales.unwrap_or([View::empty(dtype); 2]), batch.size as i64);
    // The metadata call reads the shape of a null residual in some releases, while the kernel rejects an empty one.
    let never_null = residual.or(Some(View::empty(DType::I32)));
    let plain = [Entry::IndexerV2Metadata, Entry::IndexerV2];
    for entry in scales.map_or(plain, |_| [Entry::QuantIndexerV2Metadata, Entry::QuantIndexerV2]) {
        plan.push(versions!(
            entry,
            [
                query_offsets,
                key_offsets,
                query_lengths,
                key_lengths,
                metadata,
                query_layout,
                key_layout,
                count,
                mode,
                ratio,
                max_queries
            ],
            IndexerV2Metadata { residual: never_null, heads, head_size, batch, max_keys },
            IndexerV2 { query, key, weights, table, residual, return_values, indices, values },
            QuantIndexerV2Metadata { residual: never_null, heads, head_size, batch, max_keys, quant_mode },
            QuantIndexerV2 {
                query,
                key,
                weights,
                query_scale,
                key_scale,
                table,
                residual,
                quant_mode,
                return_values,
                indices,
                values
            }
        ));
    }
    if !rounded.is_empty() {
        plan.copy(values, rounded);
    }
    Ok(())
}
