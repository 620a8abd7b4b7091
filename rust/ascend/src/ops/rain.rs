//! Block-sparse attention from lists of key blocks.

use mie_core::ops::rain::Rain;
use mie_core::{DType, Result};

use super::qkv::{lengths, list};
use crate::entry::{Launch, Scalar};
use crate::limit::{self};
use crate::plan::{Plan, strided};
use crate::refusal::limit;
use crate::target::Target;
use crate::view::View;

pub(super) fn plan(plan: &mut Plan, problem: &Rain, outputs: &[View], target: &Target) -> Result<()> {
    let (args, qkv, group) = (&problem.args, &problem.qkv, problem.qkv.group);
    limit::half_precision(&args.query)?;
    limit::block_sparse(&qkv.queries, "blockshape", args.blockshape[1], target.chip)?;
    limit!(
        group.is_power_of_two() && group < 128,
        "query has {group} heads for each of key, but Ascend needs a power of two up to 64"
    );
    // The kernel skips rows whose list is empty, and has no second output.
    plan.zero(&outputs[..1]);
    plan.fill(outputs[1], Scalar::NAN);
    if args.key.is_empty() || args.select_idx.is_empty() {
        return Ok(());
    }
    let [query_lengths, key_lengths] = lengths(qkv)?;
    let launch = Launch::Rain {
        query: strided(&args.query)?,
        key: strided(&args.key)?,
        value: strided(&args.value)?,
        lists: plan.convert(&args.select_idx, DType::I64)?,
        counts: plan.convert(&args.select_num_idx, DType::I64)?,
        block_shape: list(args.blockshape)?,
        query_lengths,
        key_lengths,
        query_layout: qkv.layout.c_name(),
        key_layout: qkv.layout.c_name(),
        key_heads: args.head_num,
        scale: args.scale,
        // There is no 16-bit softmax for bf16.
        inner_precise: if args.query.dtype() == DType::F16 { args.inner_precise } else { 0 },
        out: outputs[0],
    };
    plan.push(launch);
    Ok(())
}
