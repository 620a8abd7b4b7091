//! `linear`. The vendor multiplies by `[K, N]`, so a weight goes in as a transposed view of the caller's memory.

use mie_core::ops::linear::Linear;
use mie_core::{DType, Result, Tensor, WeightFormat};

use super::weights::{self, MX_GROUP};
use crate::chip::Chip;
use crate::entry::{Launch, Quantised, Scalar};
use crate::plan::{Plan, strided};
use crate::refusal::limit;
use crate::view::View;

pub(super) fn plan(plan: &mut Plan, problem: &Linear, out: View, chip: Chip) -> Result<()> {
    let (args, is_batched) = (&problem.args, problem.args.weight.rank() == 3);
    let (tokens, count, width) = (problem.tokens, problem.weights.count(), problem.width);
    let out = if is_batched { out.reshape(&[tokens, count, width]) } else { out.reshape(&[tokens, width]) };
    if args.x.is_empty() {
        match &args.bias {
            Some(bias) => plan.copy(strided(bias)?.repeated(0, tokens), out),
            None => plan.zero(&[out]),
        }
        return Ok(());
    }
    match &problem.weights.scales {
        Some(scales) => quantised(plan, problem, scales, out, chip),
        None => float(plan, problem, out, chip),
    }
}

/// `out` is `[T, N]` or `[T, G, N]`.
fn float(plan: &mut Plan, problem: &Linear, out: View, chip: Chip) -> Result<()> {
    let (args, last) = (&problem.args, out.shape.len() - 1);
    weights::check(&problem.weights, &args.x, chip)?;
    let x = if args.x.rank() == out.shape.len() {
        strided(&args.x)?
    } else {
        plan.contiguous(&args.x)?.reshape(&out.shape.with(last, args.x.last_size()))
    };
    let weight = strided(&args.weight)?;
    let weight = if args.transposed { weight } else { weight.transposed(last - 1, last) };
    let bias = weights::bias(plan, args.bias, x.dtype)?;
    if args.weight.rank() == 2 {
        plan.push(bias.map_or(Launch::Matmul { x, weight, out }, |bias| Launch::Addmm { bias, x, weight, out }));
        return Ok(());
    }
    // The vendor has the axis of matrices first.
    let by_matrix = plan.scratch(out.dtype, &out.transposed(0, 1).shape);
    plan.push(Launch::Matmul { x: x.transposed(0, 1), weight, out: by_matrix });
    let first = by_matrix.transposed(0, 1);
    match bias {
        Some(second) => plan.push(Launch::Add { first, second, second_times: Scalar::Int(1), target: out }),
        None => plan.copy(first, out),
    }
    Ok(())
}

fn quantised(plan: &mut Plan, problem: &Linear, scales: &Tensor, out: View, chip: Chip) -> Result<()> {
    let (args, stored) = (&problem.args, &problem.weights);
    let (format, rows, columns) = (stored.format, stored.rows, stored.columns);
    limit!(
        args.weight.rank() == 2,
        "weight is a stack of {format} matrices, but Ascend stacks only floats: dequantise it, or call for each matrix"
    );
    limit!(
        !args.transposed,
        "transposed is true, as in a backward pass, but Ascend has no such product with {format}: dequantise weight"
    );
    weights::check(stored, &args.x, chip)?;
    weights::check_length(stored, rows, "rows", chip)?;
    weights::check_length(stored, columns, "columns", chip)?;

    let x = plan.contiguous(&args.x)?.reshape(&[problem.tokens, columns]);
    let bias_dtype = if format == WeightFormat::Int8 { weights::wide_bias(&args.x) } else { x.dtype };
    let bias = weights::bias(plan, args.bias, bias_dtype)?;
    let values =
        View::contiguous(View::of(&args.weight).storage, args.weight.dtype(), &[rows, columns]).transposed(0, 1);
    let (scales, across) = (strided(scales)?, scales.size(2));
    let by_group = |by_row: View| by_row.reshape(&[rows, across]).transposed(0, 1);
    let (weight, scale, group) = if format == WeightFormat::Mxfp4 {
        // The small operators know e8m0 only as bytes.
        let bytes = weights::scales_by_row(plan, stored, View { dtype: DType::U8, ..scales }, DType::U8);
        (Quantised::Nibbles(values), View { dtype: DType::E8M0, ..by_group(bytes) }, MX_GROUP as i32)
    } else if format == WeightFormat::Int8 && scales.shape.elements() == 1 {
        (Quantised::Bytes(values), plan.stage(scales, x.dtype).reshape(&[1]), 0)
    } else {
        let by_row = weights::scales_by_row(plan, stored, scales, x.dtype);
        let (scale, group) =
            if across == 1 { (by_row.reshape(&[rows]), 0) } else { (by_group(by_row), 1 << stored.shifts[1]) };
        (Quantised::Bytes(values), scale, group)
    };
    plan.push(Launch::QuantMatmul { x, weight, scale, bias, group, out });
    Ok(())
}
