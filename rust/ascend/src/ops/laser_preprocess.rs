//! The transposition and padding before laser attention.

use mie_core::ops::laser_preprocess::LaserPreprocess;
use mie_core::{DType, Result};

use super::versions::versions;
use crate::entry::Entry;
use crate::limit::{self};
use crate::plan::Plan;
use crate::refusal::limit;
use crate::target::Target;
use crate::view::View;

pub(super) fn plan(plan: &mut Plan, problem: &LaserPreprocess, outputs: &[View], target: &Target) -> Result<()> {
    let args = &problem.args;
    limit::half_precision(&args.query)?;
    limit::exactly(&args.query, 3, "head size", 128)?;
    // A token's heads must fit a core's buffer, and the distance between heads 32 bits. Only later releases check.
    limit::at_most(&args.query, 2, "head count", if args.query.dtype() == DType::Bf16 { 244 } else { 734 })?;
    let longest = outputs.iter().map(|output| output.shape[2]).max().unwrap_or(0);
    limit!(longest <= 1 << 24, "align_len pads a sequence to {longest} tokens, but Ascend needs at most 2^24");
    for input in &problem.inputs {
        // The kernel takes the dtype and the head count of all three from the query.
        limit::same_dtype(input, &args.query)?;
        limit::exactly(input, 2, "head count", args.query.size(2))?;
        limit::size(input, 1, "sequence length", "at least 1", |len| len > 0)?;
    }
    let (query, key, value) =
        (plan.contiguous(&args.query)?, plan.contiguous(&args.key)?, plan.contiguous(&args.value)?);
    let (align, out_query, out_key, out_value) = (args.align_len, outputs[0], outputs[1], outputs[2]);
    plan.push(versions!(
        target.first_installed(&[Entry::LaserPreprocess, Entry::LaterLaserPreprocess]),
        [query, key, value, align, out_query, out_key, out_value],
        LaserPreprocess {},
        LaterLaserPreprocess {}
    ));
    Ok(())
}
