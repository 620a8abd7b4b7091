//! `experts`: sort the picks by expert, two grouped products around the activation, and each token's weighted sum.

use mie_core::ops::experts::{Activation, Experts};
use mie_core::{DType, Error, Result, StoredWeights, Tensor, WeightFormat};

use super::versions::versions;
use super::weights::{self, CONVERT};
use crate::chip::Chip;
use crate::entry::{Entry, Launch, List, Scalar};
use crate::plan::{Plan, strided};
use crate::refusal::{limit, unsupported};
use crate::target::Target;
use crate::view::View;

const MOST_EXPERTS: usize = 1024;

pub(super) fn no_gradient() -> Error {
    unsupported!("it runs on the CPU only, as CANN has no such kernel; on Ascend, train through linear for each expert")
}

pub(super) fn plan(plan: &mut Plan, problem: &Experts, out: View, target: &Target) -> Result<()> {
    let args = &problem.args;
    if args.grad.is_some() {
        return Err(no_gradient());
    }
    let (count, has_no_width) = (problem.down.count(), problem.down.columns == 0);
    if args.topk_ids.is_empty() || count == 0 || (has_no_width && args.down_bias.is_none()) {
        plan.zero(&[out]);
    } else {
        check(problem, target.chip)?;
        weighted_sum(plan, problem, out, target)?;
    }
    if !args.topk_ids.is_empty() {
        // The CPU refuses an id that is neither -1 nor in the stack. The host cannot see one here.
        let (_, is_stray) = clamped(plan, strided(&args.topk_ids)?, -1, count);
        let has_stray = plan.any(is_stray);
        plan.fill_where(out, has_stray, Scalar::NAN);
    }
    Ok(())
}

/// The ids brought into `least..count`, and which were outside.
fn clamped(plan: &mut Plan, source: View, least: i64, count: usize) -> (View, View) {
    let (least, most) = (Scalar::Int(least), Scalar::Int(count as i64 - 1));
    let ids = plan.result(source.dtype, &source.shape, |target| Launch::Clamp { source, least, most, target });
    (ids, plan.result(DType::Bool, &source.shape, |target| Launch::Differs { first: source, second: ids, target }))
}

fn weighted_sum(plan: &mut Plan, problem: &Experts, out: View, target: &Target) -> Result<()> {
    let (args, count) = (&problem.args, problem.down.count());
    let (ids, weights) = picks(plan, problem)?;
    let (x, rows) = (plan.contiguous(&args.x)?, ids.shape.elements());
    // Pick j of token t becomes row places[t * P + j] of sorted, in which each expert has counts[e] rows in a run.
    let sorted = plan.scratch(x.dtype, &[rows, x.shape[1]]);
    let (places, counts) = (plan.scratch(DType::I32, &[rows]), plan.scratch(DType::I64, &[count]));
    let (sorted_scale, experts) = (plan.scratch(DType::F32, &[rows]), count as i64);
    let range = Some(vec![0, experts]);
    plan.push(Launch::Route { x, ids, rows: rows as i64, experts, range, sorted, places, counts, sorted_scale });

    let products = Products { tokens: &args.x, counts, target };
    let both = plan.scratch(x.dtype, &[rows, args.gate_up.size(1)]);
    products.push(plan, sorted, &problem.gate_up, args.gate_up_bias, both)?;
    let hidden = plan.scratch(x.dtype, &[rows, problem.down.columns]);
    plan.push(activation(problem, both, hidden));
    // The sorted tokens have been read, so the results take their place.
    products.push(plan, hidden, &problem.down, args.down_bias, sorted)?;

    if weights.dtype == x.dtype || x.dtype == DType::Bf16 || target.chip == Chip::A5 {
        plan.push(Launch::Combine { sorted, places, weights, out });
    } else {
        // A2 and A3 do not mix f32 weights with f16 rows, and f16 would not hold the weights.
        let (sorted, sums) = (plan.stage(sorted, DType::F32), plan.scratch(DType::F32, &out.shape));
        plan.push(Launch::Combine { sorted, places, weights, out: sums });
        plan.copy(sums, out);
    }
    Ok(())
}

fn check(problem: &Experts, chip: Chip) -> Result<()> {
    let (args, count) = (&problem.args, problem.down.count());
    let (picks, rows) = (args.topk_ids.size(1), args.topk_ids.shape().elements());
    limit!(problem.down.columns > 0, "down has no columns, but Ascend adds down_bias only to a product: use the CPU");
    limit!(count <= MOST_EXPERTS, "gate_up has {count} experts, but Ascend takes at most 1024: split them over calls");
    limit!(picks <= count, "topk_ids has {picks} picks, but Ascend takes no more than the {count} experts: split them");
    limit!(i32::try_from(rows).is_ok(), "topk_ids has {rows} ids, but Ascend takes at most 2^31 - 1: split the tokens");
    for stored in [&problem.gate_up, &problem.down] {
        let name = stored.values.name();
        limit!(
            stored.format != WeightFormat::Mxfp4,
            "{name} is mxfp4, but Ascend's grouped product takes that only repacked: {CONVERT}"
        );
        weights::check(stored, &args.x, chip)?;
        if let Some(scales) = &stored.scales {
            let (scale, across) = (scales.name(), scales.size(2));
            limit!(across == 1, "{scale} has {across} columns, but Ascend's experts have one scale a row: {CONVERT}");
        }
        weights::check_length(stored, stored.columns, "columns", chip)?;
        if !stored.values.is_contiguous() {
            weights::check_length(stored, stored.values.size(1), "rows", chip)?;
        }
    }
    Ok(())
}

/// `[T, P]` ids in int32, and their weights in x's dtype or f32. The vendor's routing cannot skip a pick, and the host
/// cannot see one, so every id outside the stack becomes the nearest expert with a weight of 0.
fn picks(plan: &mut Plan, problem: &Experts) -> Result<(View, View)> {
    let (given, given_weights) = (strided(&problem.args.topk_ids)?, strided(&problem.args.topk_weights)?);
    let (ids, skipped) = clamped(plan, given, 0, problem.down.count());
    let dtype = if given_weights.dtype == problem.args.x.dtype() { given_weights.dtype } else { DType::F32 };
    let weights = plan.scratch(dtype, &given.shape);
    plan.copy(given_weights, weights);
    // Not a product with the mask: a skipped pick's weight may be NaN.
    plan.fill_where(weights, skipped, Scalar::Int(0));
    Ok((plan.stage(ids, DType::I32), weights))
}

fn activation(problem: &Experts, x: View, out: View) -> Launch {
    let limit = problem.limit.min(f32::MAX).into();
    match problem.activation {
        Activation::Silu if problem.limit.is_infinite() => Launch::Swiglu { x, out },
        Activation::Silu => Launch::ClippedSwiglu { x, alpha: 1.0, limit, bias: 0.0, interleaved: false, out },
        Activation::SwigluOai => Launch::ClippedSwiglu { x, alpha: 1.702, limit, bias: 1.0, interleaved: true, out },
    }
}

/// What the two grouped products share.
struct Products<'a> {
    tokens: &'a Tensor<'a>,
    counts: View,
    target: &'a Target<'a>,
}

impl Products<'_> {
    /// Each expert's run of rows in `x`, times its matrix.
    fn push(&self, plan: &mut Plan, x: View, stored: &StoredWeights, bias: Option<Tensor>, out: View) -> Result<()> {
        let (dtype, counts, by_row) = (x.dtype, self.counts, [stored.count(), out.shape[1]]);
        let scales = stored.scales.as_ref().map(strided).transpose()?;
        let weight_scale =
            scales.map(|scales| List(weights::scales_by_row(plan, stored, scales, dtype).reshape(&by_row)));
        let needs_offset = scales.is_some() && self.target.chip != Chip::A5;
        let weight_offset = needs_offset.then(|| List(plan.zeros(dtype, &by_row)));
        let bias = weights::bias(plan, bias, weights::wide_bias(self.tokens))?.map(List);
        let (x, weight, out) = (List(x), List(strided(&stored.values)?.transposed(1, 2)), List(out));
        plan.push(versions!(
            self.target.first_installed(&[Entry::GroupedV5, Entry::GroupedV4]),
            [x, weight, bias, weight_scale, weight_offset, counts, out],
            GroupedV4 {},
            GroupedV5 {}
        ));
        Ok(())
    }
}
