//! Attention over the indexer's picks.

use mie_core::ops::sparse_flash::SparseFlash;
use mie_core::{DType, Format, Layout, Result, Tensor};

use super::lists::{EmptySlot, Lists, Reading};
use super::versions::versions;
use super::visible::{NO_KEYS, Sequences};
use crate::chip::Chip;
use crate::entry::Entry;
use crate::limit::{self};
use crate::plan::{Plan, in_place, strided};
use crate::refusal::limit;
use crate::target::Target;
use crate::view::View;

const ROPE_SIZE: usize = 64;

pub(super) fn plan(plan: &mut Plan, problem: &SparseFlash, outputs: &[View], target: &Target) -> Result<()> {
    let (args, batch, statistics) = (&problem.args, &problem.batch, problem.args.return_softmax_lse);
    check(problem, target.chip)?;
    let has_keys = batch.size > 0 && !args.key.is_empty() && batch.keys.capacity() > 0;
    let is_idle = !has_keys || args.sparse_indices.is_empty();
    // Packed rows past the last sequence are not written.
    if is_idle || args.layout_query == Layout::Tnd {
        plan.zero(outputs);
    }
    if is_idle {
        limit!(
            !(has_keys && statistics && args.sinks.is_some()),
            "sparse_indices has a top-k of 0, but Ascend needs at least 1 for the statistics of sinks"
        );
        return Ok(());
    }

    let table = plan.convert_optional(args.block_table, DType::I32)?;
    let query_lengths = plan.convert_optional(args.actual_seq_lengths_query, DType::I32)?;
    let key_lengths = plan.convert_optional(args.actual_seq_lengths_kv, DType::I32)?;
    let empty_slot = if target.chip == Chip::A5 { EmptySlot::Stale } else { EmptySlot::Masked };
    let lists = lists(plan, problem, [query_lengths, key_lengths], empty_slot)?;
    let (indices, sinks) = (lists.indices, plan.convert_optional(args.sinks, DType::F32)?);
    let (max, sum) = (outputs[1], outputs[2]);
    let (scale, block, mode, out) = (args.scale_value, args.sparse_block_size, args.sparse_mode, outputs[0]);
    let (query_layout, key_layout) = (args.layout_query.c_name(), args.layout_kv.c_name());
    if let (Some(_), Some(rope)) = (problem.format, &args.query_rope) {
        let (key, last) = (in_place(&args.key, table.is_some() && target.chip == Chip::A5)?, args.query.rank() - 1);
        let (query, value) =
            (plan.scratch(rope.dtype(), &args.query.shape().with(last, out.shape[last] + ROPE_SIZE)), key);
        plan.copy(strided(&args.query)?, query.first(last, out.shape[last]));
        plan.copy(strided(rope)?, query.from(last, out.shape[last]));
        let forms = [Entry::QuantSparseFlash, Entry::VllmQuantSparseFlash];
        plan.push(versions!(
            if sinks.is_some() { Entry::QuantSparseFlashV2 } else { target.first_installed(&forms) },
            [
                query,
                key,
                value,
                indices,
                table,
                query_lengths,
                key_lengths,
                scale,
                block,
                query_layout,
                key_layout,
                mode,
                out
            ],
            QuantSparseFlash {},
            VllmQuantSparseFlash { max, sum },
            QuantSparseFlashV2 { sinks }
        ));
        lists.finish(plan, outputs, &[]);
        return Ok(());
    }

    let (query, key) = (plan.contiguous(&args.query)?, plan.contiguous(&args.key)?);
    let (query_rope, key_rope) =
        (rope_or_zeros(plan, args.query_rope, query)?, rope_or_zeros(plan, args.key_rope, key)?);
    let value = key;
    let candidates = [Entry::SparseFlash, Entry::SparseFlashV2];
    plan.push(versions!(
        if sinks.is_some() { Entry::SparseFlashV2 } else { target.first_installed(&candidates) },
        [
            query,
            key,
            value,
            indices,
            table,
            query_lengths,
            key_lengths,
            query_rope,
            key_rope,
            scale,
            block,
            query_layout,
            key_layout,
            mode,
            statistics,
            out,
            max,
            sum
        ],
        SparseFlash {},
        SparseFlashV2 { sinks }
    ));
    lists.finish(plan, outputs, &[]);
    Ok(())
}

/// The prototypes call the ropes optional, but the kernels do not run without them.
pub(super) fn rope_or_zeros(plan: &mut Plan, given: Option<Tensor>, rows: View) -> Result<View> {
    match given {
        Some(given) => plan.contiguous(&given),
        None => Ok(plan.zeros(rows.dtype, &rows.shape.with(rows.shape.len() - 1, ROPE_SIZE))),
    }
}

/// `lengths` are those of the queries and the keys, as the kernel gets them.
pub(super) fn lists(
    plan: &mut Plan,
    problem: &SparseFlash,
    lengths: [Option<View>; 2],
    empty_slot: EmptySlot,
) -> Result<Lists> {
    let SparseFlash { args, batch, block, causal, .. } = *problem;
    let (given, skip_holes, capacity) = (args.sparse_indices, args.skip_holes, batch.keys.capacity());
    Reading { given, skip_holes, capacity, block, empty_slot }.prepare(plan, |plan| {
        Sequences::of(plan, &batch, [args.layout_query, args.layout_kv], lengths).visible(plan, causal, NO_KEYS)
    })
}

fn check_quantised(problem: &SparseFlash, chip: Chip) -> Result<()> {
    let (args, block) = (&problem.args, problem.block);
    limit!(
        problem.format == Some(Format::NpuMla),
        "kv_format is '{}', but Ascend reads quantised rows only as npu_mla",
        args.kv_format
    );
    limit!(!args.return_softmax_lse, "return_softmax_lse is true, but Ascend has no statistics for quantised keys");
    limit!(args.key.dtype() == DType::I8 || chip == Chip::A5, "key holds float8_e4m3fn, but {chip} needs int8");
    limit!(block <= 16, "sparse_block_size is {block}, but Ascend needs at most 16 for quantised keys");
    let fits = |heads: usize| heads.is_power_of_two() || heads == 48;
    limit::size(&problem.batch.queries, 2, "head count", "a power of two, or 48, for quantised keys", fits)
}

fn check(problem: &SparseFlash, chip: Chip) -> Result<()> {
    let (args, keys, block) = (&problem.args, &problem.batch.keys.rows, problem.args.sparse_block_size as usize);
    limit::latent_queries(&problem.batch.queries, chip)?;
    limit::exactly(keys, 2, "head count", 1)?;
    if problem.batch.keys.scale.or(problem.values.scale).is_some() {
        check_quantised(problem, chip)?;
    }
    limit!(
        args.value.is_some_and(|value| value.is_same_view(&args.key)) || problem.format.is_some(),
        "value is not the same tensor as key, but Ascend needs it to be: its kernel reads the values from key"
    );
    if let Some(query_rope) = &problem.query_rope {
        limit::exactly(query_rope, 3, "head size", ROPE_SIZE)?;
    }
    if chip == Chip::A5 {
        limit!(block == 1, "sparse_block_size is {block}, but {chip} needs 1");
    } else {
        limit!(
            block.is_power_of_two() && block <= 128,
            "sparse_block_size is {block}, but {chip} needs a power of two up to 128"
        );
        limit!(args.sinks.is_none(), "sinks is given, but {chip} takes none; Ascend 950 does");
    }
    if args.block_table.is_some() {
        limit::page_size(keys)?;
        limit::size(keys, 1, "block size", "a multiple of sparse_block_size", |size| size.is_multiple_of(block))?;
        limit!(!args.return_softmax_lse, "return_softmax_lse is true, but Ascend has no statistics for paged keys");
    }
    Ok(())
}
