//! The norms, whose kernels take strided tensors.

use mie_core::ops::norm::{AdalnArgs, Args, Norm};
use mie_core::{DType, Result, Tensor};

use super::versions::versions;
use crate::chip::Chip;
use crate::entry::{Entry, Launch, Scalar};
use crate::limit;
use crate::plan::{Plan, strided};
use crate::target::Target;
use crate::view::View;

pub(super) fn plan(plan: &mut Plan, problem: &Norm, outputs: &[View], target: &Target) -> Result<()> {
    if matches!(problem.args, Args::Rms) {
        return plan_rms(plan, problem, outputs[0], outputs[1]);
    }
    let (mut out, mut mean, mut rstd) = (outputs[0], outputs.get(1).copied(), outputs.get(2).copied());
    if let (0, Some(mean), Some(rstd)) = (problem.width(), mean, rstd) {
        plan.zero(&[mean]);
        plan.fill(rstd, Scalar::NAN);
        return Ok(());
    }
    let (mut x, epsilon) = (strided(&problem.x)?, problem.epsilon);
    let (weight, bias) =
        (problem.weight.as_ref().map(strided).transpose()?, problem.bias.as_ref().map(strided).transpose()?);
    let args = match &problem.args {
        Args::Adaln(args) => args,
        Args::Rms => unreachable!("planned above"),
        Args::Layernorm(args) => {
            let (normalized_shape, impl_mode) = (Some(args.normalized_shape.into()), args.impl_mode as i32);
            plan.push(Launch::Layernorm { x, normalized_shape, weight, bias, epsilon, out, mean, rstd, impl_mode });
            return Ok(());
        }
    };

    limit::same_dtype(&args.scale, &args.x)?;
    let [scale, shift] = problem.modulation.expect("adaln has a modulation");
    let tokens = args.x.rank() - 2;
    let is_per_token = |modulation: &Tensor| modulation.size(tokens) > 1 && modulation.strides()[tokens] != 0;
    let (scale, shift) = if is_per_token(&scale) || is_per_token(&shift) {
        // The kernels have one modulation for each sequence, so every token becomes a sequence.
        let (rows, width) = (problem.rows(), problem.width());
        (x, out) = (plan.contiguous(&args.x)?.reshape(&[rows, 1, width]), out.reshape(&[rows, 1, width]));
        [mean, rstd] = [mean, rstd].map(|statistic| statistic.map(|statistic| statistic.reshape(&[rows, 1, 1])));
        (plan.contiguous(&scale)?.reshape(&[rows, width]), plan.contiguous(&shift)?.reshape(&[rows, width]))
    } else {
        (strided(&scale.select(tokens, 0))?, strided(&shift.select(tokens, 0))?)
    };
    plan.push(versions!(
        choose(args, target),
        [x, scale, shift, weight, bias, epsilon, out],
        Adaln {},
        AdalnV2 { mean, rstd }
    ));
    Ok(())
}

fn plan_rms(plan: &mut Plan, problem: &Norm, out: View, rstd: View) -> Result<()> {
    let (x, gamma) = (&problem.x, problem.weight.expect("gamma is required"));
    if problem.width() == 0 {
        plan.fill(rstd, Scalar::NAN);
        return Ok(());
    }
    // The kernel takes x's dtype or f32, which holds any other exactly.
    let gamma = plan.convert(&gamma, if gamma.dtype() == x.dtype() { x.dtype() } else { DType::F32 })?;
    plan.push(Launch::RmsNorm { x: strided(x)?, gamma, epsilon: problem.epsilon, out, rstd });
    Ok(())
}

/// The first version has no statistics, no f32 parameters beside 16-bit rows, and no kernel for the 950.
fn choose(args: &AdalnArgs, target: &Target) -> Entry {
    let is_mixed = args.weight.or(args.bias).is_some_and(|parameter| parameter.dtype() != args.x.dtype());
    if args.statistics || is_mixed || target.chip == Chip::A5 {
        return Entry::AdalnV2;
    }
    target.first_installed(&[Entry::Adaln, Entry::AdalnV2])
}
