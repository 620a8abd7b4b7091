//! Laser attention.

use mie_core::ops::laser::{Laser, NO_PADDING};
use mie_core::{DType, Result};

use crate::entry::{Launch, Scalar};
use crate::limit::{self};
use crate::plan::Plan;
use crate::refusal::{limit, unsupported};
use crate::view::View;

pub(super) fn plan(plan: &mut Plan, problem: &Laser, outputs: &[View]) -> Result<()> {
    let (args, statistics, out) = (&problem.args, outputs[0], outputs[1]);
    check(problem)?;
    // The kernel never writes its first output, and zeros would pass for equal weights in a merge.
    plan.fill(statistics, Scalar::NAN);
    if args.key.is_empty() {
        plan.zero(&[out]);
        return Ok(());
    }
    let launch = Launch::Laser {
        query: plan.contiguous(&args.query)?,
        key: plan.contiguous(&args.key)?,
        value: plan.contiguous(&args.value)?,
        scale: args.scale_value,
        heads: args.head_num,
        pre_tokens: if problem.padding == 0 { NO_PADDING } else { args.pre_tokens },
        next_tokens: args.next_tokens,
        high_precision: args.is_high_precision,
        statistics,
        out,
    };
    plan.push(launch);
    Ok(())
}

/// The kernel checks none of this itself. `keep_prob` below 1 always comes with a `drop_mask`.
fn check(problem: &Laser) -> Result<()> {
    let (args, qkv, padding) = (&problem.args, &problem.qkv, problem.padding);
    if let Some(mask) = args.atten_mask.or(args.alibi_mask).or(args.drop_mask) {
        return Err(unsupported!("{} is given, but Ascend takes none: its kernel would ignore it", mask.name()));
    }
    let dtype = args.query.dtype();
    limit!(dtype == DType::F16, "query has dtype {dtype}, but Ascend needs float16, as la_preprocess gives");
    limit::exactly(&qkv.queries, 3, "head size", 128)?;
    for view in [&qkv.queries, &qkv.keys] {
        limit::size(view, 1, "sequence length", "a multiple of 256, as la_preprocess gives", |len| {
            len.is_multiple_of(256)
        })?;
    }
    limit!(padding <= 255, "pre_tokens is {padding}, but Ascend needs at most 255 padding keys");
    Ok(())
}
