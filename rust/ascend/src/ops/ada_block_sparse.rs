//! Attention over the estimated blocks. It always runs on BNSD: in the other layouts the kernel zeroes the wrong rows
//! for a count of 0.

use mie_core::ops::ada_block_sparse::AdaBlockSparse;
use mie_core::{DType, Output, Result, Tensor};

use super::qkv::{has_idle_rows, head_major, list};
use crate::entry::Launch;
use crate::limit::{self};
use crate::plan::Plan;
use crate::refusal::limit;
use crate::view::View;

/// Query heads for one key head. A larger group is split between copies of its key head.
const LARGEST_GROUP: usize = 64;

pub(super) fn plan(plan: &mut Plan, problem: &AdaBlockSparse, output: Output) -> Result<()> {
    let (args, qkv) = (&problem.args, &problem.qkv);
    limit::half_precision(&args.query)?;
    limit!(args.sparse_size == 128, "sparse_size is {}, but Ascend needs 128", args.sparse_size);
    limit::at_most(&qkv.queries, 0, "batch size", 65_536)?;
    limit::at_most(&qkv.queries, 2, "head count", 256)?;
    limit::at_most(&qkv.queries, 3, "head size", 240)?;
    if args.key.is_empty() {
        plan.zero(&[View::of(&output)]);
        return Ok(());
    }

    let result = View::of(&qkv.layout.view(output, qkv.heads()).transpose(1, 2));
    // MindIE-SD 3.4 takes heads in multiples of 16. Zeros change no score.
    let given = result.shape[3];
    let size = given.next_multiple_of(16);
    let is_direct = result.is_contiguous() && size == given;
    let out = if is_direct { result } else { plan.scratch(result.dtype, &result.shape.with(3, size)) };
    if has_idle_rows(qkv) {
        plan.zero(&[out]);
    }
    let copies = (1..qkv.group).find(|&copies| qkv.group.is_multiple_of(copies) && qkv.group / copies <= LARGEST_GROUP);
    let copies = copies.unwrap_or(qkv.group);
    let mut widened = |view: &Tensor, copies| -> Result<View> {
        let heads = repeat_heads(plan, view, copies)?;
        Ok(plan.pad(heads, heads.dtype, (3, size), 0))
    };
    let launch = Launch::AdaBlockSparse {
        query: widened(&qkv.queries, 1)?,
        key: widened(&qkv.keys, copies)?,
        value: widened(&qkv.values, copies)?,
        query_lengths: list(args.actual_seq_lengths)?,
        key_lengths: list(args.actual_seq_lengths_kv)?,
        mask: plan.flags(&args.sparse_mask)?,
        counts: plan.convert(&args.sparse_count_table, DType::I32)?,
        heads: args.num_heads,
        scale: args.scale_value,
        pre_tokens: args.pre_tokens,
        next_tokens: args.next_tokens,
        key_heads: args.num_key_value_heads * copies as i64,
        block: args.sparse_size,
        causal: args.causal,
        out,
    };
    plan.push(launch);
    if !is_direct {
        plan.copy(out.first(3, given), result);
    }
    Ok(())
}

/// [`head_major`] with `copies` of each head in a row.
fn repeat_heads(plan: &mut Plan, view: &Tensor, copies: usize) -> Result<View> {
    if copies == 1 {
        return head_major(plan, view);
    }
    let [items, tokens, heads, size] = [0, 1, 2, 3].map(|axis| view.size(axis));
    let repeated = view.transpose(1, 2).unsqueeze(2).broadcast_to(&[items, heads, copies, tokens, size]);
    let repeated = plan.contiguous(&repeated.expect("an axis of 1 broadcasts"))?;
    Ok(repeated.reshape(&[items, heads * copies, tokens, size]))
}
