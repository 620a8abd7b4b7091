//! The transposition and padding before laser attention.

use mie_core::Result;
use mie_core::ops::laser_preprocess::LaserPreprocess;

use crate::entry::Launch;
use crate::limit;
use crate::plan::Plan;
use crate::view::View;

pub(super) fn plan(plan: &mut Plan, problem: &LaserPreprocess, outputs: &[View]) -> Result<()> {
    let args = &problem.args;
    limit::half_precision(&args.query)?;
    limit::exactly(&args.query, 3, "head size", 128)?;
    for input in &problem.inputs {
        // The kernel takes the dtype and the head count of all three from the query.
        limit::same_dtype(input, &args.query)?;
        limit::exactly(input, 2, "head count", args.query.size(2))?;
        limit::size(input, 1, "sequence length", "at least 1", |len| len > 0)?;
    }
    let launch = Launch::LaserPreprocess {
        query: plan.contiguous(&args.query)?,
        key: plan.contiguous(&args.key)?,
        value: plan.contiguous(&args.value)?,
        align: args.align_len,
        out_query: outputs[0],
        out_key: outputs[1],
        out_value: outputs[2],
    };
    plan.push(launch);
    Ok(())
}
