//! HSTU attention and its backward, on the v1 entry points. The v2 ones changed their arguments under the same names.

use mie_core::ops::hstu::Hstu;
use mie_core::{DType, Result};

use super::versions::versions;
use crate::entry::Entry;
use crate::limit::{self};
use crate::plan::Plan;
use crate::refusal::limit;
use crate::view::View;

/// The values of `maskType`.
const CAUSAL: i64 = 0;
const NO_MASK: i64 = 2;
const MASK_TENSOR: i64 = 3;

pub(super) fn plan(plan: &mut Plan, problem: &Hstu, outputs: &[View]) -> Result<()> {
    let args = &problem.args;
    check(problem)?;
    // Rows past the last offset are not written, nor is the bias's gradient where a pair is hidden.
    plan.zero(outputs);
    let (max_queries, max_keys) = (args.max_seqlen_q, args.max_seqlen_k);
    if problem.batch == 0 || args.q.is_empty() || args.k.is_empty() || max_queries == 0 || max_keys == 0 {
        return Ok(());
    }

    let (q, k, v) = (plan.contiguous(&args.q)?, plan.contiguous(&args.k)?, plan.contiguous(&args.v)?);
    let grad = plan.convert_optional(args.grad, q.dtype)?;
    let (mask, bias) = (plan.convert_optional(problem.mask, q.dtype)?, plan.convert_optional(problem.rab, q.dtype)?);
    // Offsets and counts may be int32 or int64, but must agree.
    let query_offsets = plan.contiguous(&args.seq_offset_q)?;
    let integer = query_offsets.dtype;
    let key_offsets = plan.convert(&args.seq_offset_k, integer)?;
    let mut counts =
        [plan.convert_optional(args.num_context, integer)?, plan.convert_optional(args.num_target, integer)?];
    let has_counts = counts.iter().any(Option::is_some);
    // The forward takes zeros for absent counts. The backward takes both or neither.
    if counts.contains(&None) && (has_counts || grad.is_none()) {
        let zeros = plan.zeros(integer, &[problem.batch]);
        counts = counts.map(|count| count.or(Some(zeros)));
    }
    let [context, targets] = counts;
    let target_group = if args.num_target.is_some() { args.target_group_size } else { has_counts.into() };
    let mask_type = if mask.is_some() {
        MASK_TENSOR
    } else if args.causal {
        CAUSAL
    } else {
        NO_MASK
    };
    // The kernel always writes the gradient of a bias.
    let dbias = bias
        .filter(|_| grad.is_some())
        .map(|bias| if problem.has_drab() { outputs[3] } else { plan.scratch(bias.dtype, &bias.shape) });
    let (scale, alpha) = (problem.scale, args.alpha);
    plan.push(versions!(
        if grad.is_some() { Entry::HstuBackward } else { Entry::Hstu },
        [
            q,
            k,
            v,
            mask,
            bias,
            query_offsets,
            key_offsets,
            context,
            targets,
            mask_type,
            max_queries,
            max_keys,
            scale,
            target_group,
            alpha
        ],
        Hstu { out: outputs[0] },
        HstuBackward {
            grad: grad.expect("the backward has a gradient"),
            dq: outputs[0],
            dk: outputs[1],
            dv: outputs[2],
            dbias,
        }
    ));
    Ok(())
}

fn check(problem: &Hstu) -> Result<()> {
    let args = &problem.args;
    limit::at_most(&args.q, 1, "head count", 16)?;
    for tensor in [&args.q, &args.v] {
        limit::size(tensor, 2, "head size", "a multiple of 16 up to 512", |size| {
            size.is_multiple_of(16) && size <= 512
        })?;
    }
    limit!(problem.batch <= 2048, "seq_offset_q has {} sequences, but Ascend needs at most 2048", problem.batch);
    for (name, length) in [("max_seqlen_q", args.max_seqlen_q), ("max_seqlen_k", args.max_seqlen_k)] {
        limit!(length <= 20_480, "{name} is {length}, but Ascend needs at most 20480");
    }
    for (name, value) in args.ranking() {
        limit!(value == 0, "{name} is {value}, but Ascend needs 0: its kernel does not rank positions");
    }
    if let Some(mask) = &args.mask {
        limit!(!args.causal, "mask is given and causal is true, but Ascend takes only one of them");
        if mask.dtype() != DType::Bool {
            limit::same_dtype(mask, &args.q)?;
        }
    }
    if let Some((given, full)) = args.rab.zip(problem.rab) {
        limit::same_dtype(&given, &args.q)?;
        let (shape, full) = (given.shape(), full.shape());
        limit!(
            args.grad.is_none() || !args.need_drab || shape == full || full.contains(&0),
            "rab has shape {shape:?}, but Ascend's backward needs it expanded to {full:?}"
        );
    }
    let group = args.target_group_size;
    limit!(
        args.grad.is_none() || args.num_target.is_none() || matches!(group, 1 | 3),
        "target_group_size is {group}, but Ascend's backward needs 1 or 3"
    );
    Ok(())
}
