//! The block estimate. It always runs on BNSD, the one layout that the kernel reads correctly with several heads.

use mie_core::Result;
use mie_core::ops::estimate::Estimate;

use super::qkv::{has_idle_rows, head_major, list};
use crate::entry::Launch;
use crate::limit::{self};
use crate::plan::Plan;
use crate::refusal::limit;
use crate::view::View;

/// `row_sparse` caps rows of at least this many blocks.
const SHORTEST_CAPPED_ROW: usize = 10;

pub(super) fn plan(plan: &mut Plan, problem: &Estimate, outputs: &[View]) -> Result<()> {
    let (args, qkv) = (&problem.args, &problem.qkv);
    check(problem)?;
    if has_idle_rows(qkv) {
        plan.zero(outputs);
    }
    if args.key.is_empty() {
        return Ok(());
    }
    let launch = Launch::Estimate {
        query: head_major(plan, &qkv.queries)?,
        key: head_major(plan, &qkv.keys)?,
        query_lengths: list(args.actual_seq_lengths)?,
        key_lengths: list(args.actual_seq_lengths_kv)?,
        stride: args.stride,
        block: args.sparse_size,
        heads: args.num_heads,
        key_heads: args.num_key_value_heads,
        scale: args.scale_value,
        threshold: args.threshold,
        causal: args.causal,
        keep_sink: args.keep_sink,
        keep_recent: args.keep_recent,
        row_sparse: args.row_sparse,
        mask: outputs[0],
        counts: outputs[1],
    };
    plan.push(launch);
    Ok(())
}

fn check(problem: &Estimate) -> Result<()> {
    let Estimate { args, qkv, stride, block, row_sparse, .. } = problem;
    limit::half_precision(&args.query)?;
    limit!(*block == 128, "sparse_size is {block}, but Ascend needs 128");
    limit!(*stride == 8, "stride is {stride}, but Ascend needs 8");
    limit::at_most(&qkv.keys, 1, "sequence length", 131_072)?;
    // A cap of no blocks makes the kernel read out of bounds.
    for sequence in &qkv.sequences {
        let longest_row = sequence.key.len.div_ceil(*block);
        let blocks = if args.causal { longest_row.min(SHORTEST_CAPPED_ROW) } else { longest_row };
        limit!(
            blocks < SHORTEST_CAPPED_ROW || blocks as f32 * row_sparse >= 1.0,
            "row_sparse is {row_sparse}, but Ascend needs it to keep at least one block of a row of {blocks}"
        );
    }
    Ok(())
}
