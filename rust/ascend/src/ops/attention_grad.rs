//! The backward passes of sparse flash and block-sparse attention. Neither kernel writes the rows that nothing reaches.

use mie_core::ops::block_sparse_grad::BlockSparseGrad;
use mie_core::ops::sparse_flash_grad::SparseFlashGrad;
use mie_core::{DType, Error, Layout, Result};

use super::block_sparse::block_tables;
use super::lists::EmptySlot;
use super::qkv::{lengths, list};
use crate::chip::Chip;
use crate::entry::{Launch, Scalar};
use crate::limit::{self};
use crate::plan::Plan;
use crate::refusal::{limit, unsupported};
use crate::target::Target;
use crate::view::View;

pub(super) fn sparse_flash(plan: &mut Plan, problem: &SparseFlashGrad, outputs: &[View], chip: Chip) -> Result<()> {
    let args = &problem.args;
    limit::constant_statistics(args.d_lse)?;
    plan.zero(outputs);
    if problem.forward.batch.size == 0 || args.key.is_empty() || args.sparse_indices.is_empty() {
        return Ok(());
    }
    check_sparse_flash(problem, chip)?;
    let (key, has_rope) = (plan.contiguous(&args.key)?, problem.forward.query_rope.is_some());
    let [query_rope, key_rope] = [args.query_rope, args.key_rope].map(|rope| rope.filter(|_| has_rope));
    // Only some releases take a null value, so the two gradients of a shared one are added afterwards.
    let [d_key, d_value] =
        [1, 2].map(|at| if args.value.is_some() { outputs[at] } else { plan.zeros(key.dtype, &key.shape) });
    let query_lengths = plan.convert_optional(args.actual_seq_qlen, DType::I32)?;
    let key_lengths = plan.convert_optional(args.actual_seq_kvlen, DType::I32)?;
    let lists = super::sparse_flash::lists(plan, &problem.forward, [query_lengths, key_lengths], EmptySlot::Followed)?;
    let launch = Launch::SparseFlashGrad {
        query: plan.contiguous(&args.query)?,
        key,
        value: key,
        indices: lists.indices,
        d_out: plan.contiguous(&args.d_out)?,
        out: plan.contiguous(&args.out)?,
        max: plan.contiguous(&args.softmax_max)?,
        sum: plan.contiguous(&args.softmax_sum)?,
        query_lengths,
        key_lengths,
        query_rope: plan.convert_optional(query_rope, key.dtype)?,
        key_rope: plan.convert_optional(key_rope, key.dtype)?,
        scale: args.scale_value,
        block: args.sparse_block_size,
        layout: args.layout.c_name(),
        mode: args.sparse_mode,
        d_query: outputs[0],
        d_key,
        d_value,
        d_query_rope: outputs[3],
        d_key_rope: outputs[4],
    };
    plan.push(launch);
    if args.value.is_none() {
        plan.push(Launch::Add { first: d_key, second: d_value, second_times: Scalar::Int(1), target: outputs[1] });
    }
    lists.finish(plan, &[outputs[0], outputs[3]], &[outputs[1], outputs[2], outputs[4]]);
    Ok(())
}

fn check_sparse_flash(SparseFlashGrad { args, forward, .. }: &SparseFlashGrad, chip: Chip) -> Result<()> {
    let (batch, block) = (&forward.batch, args.sparse_block_size);
    limit::latent_queries(&batch.queries, chip)?;
    let fits = |heads: usize| heads.is_power_of_two() || [3, 6, 12, 24, 48].contains(&heads);
    limit::size(&batch.queries, 2, "head count", "a power of two, or 3, 6, 12, 24 or 48", fits)?;
    limit::exactly(&batch.keys.rows, 2, "head count", 1)?;
    forward.query_rope.iter().try_for_each(|rope| limit::exactly(rope, 3, "head size", 64))?;
    [args.d_out, args.out].iter().try_for_each(|saved| limit::same_dtype(saved, &args.query))?;
    limit!(
        args.value.is_none_or(|value| value.is_same_view(&args.key)),
        "value is not the same tensor as key, but Ascend needs it to be, or to be absent"
    );
    limit::trained_lists(&forward.indices)?;
    let blocks: &[i64] = if chip == Chip::A5 { &[1] } else { &[1, 8, 16, 32, 64] };
    limit!(blocks.contains(&block), "sparse_block_size is {block}, but the gradient on {chip} needs one of {blocks:?}");
    limit!(batch.size <= 256, "query has a batch size of {}, but Ascend needs at most 256", batch.size);
    if args.layout != Layout::Tnd {
        if let Some(lengths) = args.actual_seq_qlen.or(args.actual_seq_kvlen) {
            return Err(unsupported!(
                "{} is given, but with layout BSND Ascend's gradient takes no lengths",
                lengths.name()
            ));
        }
        limit::at_most(&batch.queries, 1, "sequence length", 128 << 10)?;
        limit::at_most(&batch.keys.rows, 1, "sequence length", 1 << 20)?;
    }
    Ok(())
}

pub(super) fn block_sparse(
    plan: &mut Plan,
    problem: &BlockSparseGrad,
    outputs: &[View],
    target: &Target,
) -> Result<()> {
    let (args, qkv, chip) = (&problem.args, &problem.forward.qkv, target.chip);
    let block_shape = problem.forward.args.block_shape;
    limit::constant_statistics(args.d_lse)?;
    limit::half_precision(&args.query)?;
    limit::exactly(&qkv.queries, 3, "head size", 128)?;
    if chip == Chip::A5 {
        limit!(
            block_shape.iter().all(|size| size % 64 == 0),
            "block_shape is {block_shape:?}, but the gradient on {chip} needs multiples of 64"
        );
        limit!(!target.deterministic, "deterministic algorithms are asked for, but {chip} has none for this gradient");
    }
    limit::block_sparse(&qkv.queries, "block_shape", block_shape[1], chip)?;
    [args.d_out, args.attention_out].iter().try_for_each(|saved| limit::same_dtype(saved, &args.query))?;
    limit!(
        chip == Chip::A5 || qkv.group == 1,
        "query has {} heads for each of key, but the gradient on {chip} takes no grouped heads",
        qkv.group
    );
    let is_whole = qkv.layout != Layout::Tnd
        && qkv
            .sequences
            .iter()
            .all(|spans| [spans.query.len, spans.key.len] == [qkv.queries.size(1), qkv.keys.size(1)]);
    limit!(
        is_whole || qkv.layout == Layout::Tnd || chip != Chip::A5,
        "actual_seq_lengths or actual_seq_lengths_kv leaves padding, but the gradient on {chip} ignores them outside TND"
    );
    plan.zero(outputs);
    if args.query.is_empty() || args.key.is_empty() {
        return Ok(());
    }
    let [query_lengths, key_lengths] = if is_whole { [None, None] } else { lengths(qkv)? };
    let launch = Launch::BlockSparseGrad {
        d_out: plan.contiguous(&args.d_out)?,
        query: plan.contiguous(&args.query)?,
        key: plan.contiguous(&args.key)?,
        value: plan.contiguous(&args.value)?,
        out: plan.contiguous(&args.attention_out)?,
        lse: plan.contiguous(&args.softmax_lse)?,
        mask: View { dtype: DType::U8, ..block_tables(plan, &problem.forward)?.0 },
        block_shape: list(block_shape)?,
        query_lengths,
        key_lengths,
        query_layout: qkv.layout.c_name(),
        key_layout: qkv.layout.c_name(),
        key_heads: args.num_key_value_heads,
        scale: args.scale_value,
        dq: outputs[0],
        dk: outputs[1],
        dv: outputs[2],
    };
    plan.push(launch);
    Ok(())
}

pub(super) fn no_window_gradient() -> Error {
    unsupported!(
        "it runs on the CPU only: it takes unpaged keys and their softmax_lse, while on Ascend sparse_flash_mla takes \
         only paged keys and gives none"
    )
}
