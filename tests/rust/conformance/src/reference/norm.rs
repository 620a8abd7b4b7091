//! The norms.

use super::ending_in;
use crate::approx::{Approx, ROUNDING};
use crate::array::Geometry;
use crate::dtype::FLOATS;
use crate::expected::{Answer, Expected};
use crate::{Array, Case, DType};

/// The normalised row, its mean and its reciprocal standard deviation.
fn normalise(row: &[f64], epsilon: f64) -> (Vec<Approx>, [Approx; 2]) {
    if row.is_empty() {
        return (Vec::new(), [0.0, f64::NAN].map(Approx::exact));
    }
    if row[0].is_finite() && row.iter().all(|&value| value == row[0]) {
        let rstd = Approx::exact(epsilon.powf(-0.5)).rounded(4);
        return (vec![Approx::exact(0.0); row.len()], [Approx::exact(row[0]), rstd]);
    }
    let (count, summing) = (row.len() as f64, (row.len() + 8) as f64 * ROUNDING);
    let mean = row.iter().sum::<f64>() / count;
    let variance = row.iter().map(|value| (value - mean) * (value - mean)).sum::<f64>() / count;
    // A stable kernel loses accuracy in proportion to the spread. The mean costs only its own rounding.
    let mean = Approx { value: mean, error: summing * variance.sqrt() }.rounded(2);
    let relative = summing + mean.error * mean.error / (variance + epsilon);
    let rstd = Approx { value: 1.0, error: relative } * (variance + epsilon).powf(-0.5);
    let centred = |value: &f64| Approx { value: value - mean.value, error: mean.error }.rounded(1);
    (row.iter().map(|value| centred(value) * rstd).collect(), [mean, rstd])
}

/// Two optional parameters that share the dtype of `x`, or f32.
fn pair<'a>(case: &'a Case, x: &Array, names: [&str; 2]) -> [Option<&'a Array>; 2] {
    let pair = names.map(|name| case.optional(name).map(|given| given.of(&[x.dtype, DType::F32])));
    assert!(pair[0].zip(pair[1]).is_none_or(|(first, second)| first.dtype == second.dtype));
    pair
}

/// `out`, `mean` and `rstd` over the axes from `first` on. `modulation` has an element for each of `x`.
fn norm(case: &Case, x: &Array, first: usize, epsilon: f64, modulation: Option<[Vec<f64>; 2]>) -> [Expected; 3] {
    assert!(epsilon as f32 >= 0.0 && x.shape().len() <= 8);
    let (lead, trailing) = x.of(FLOATS).shape().split_at(first);
    let [weight, bias] = pair(case, x, ["weight", "bias"]).map(|given| Some(given?.shaped(trailing)));
    let [weight, bias] = [weight, bias].map(|given| given.filter(|_| !x.geometry.is_empty()).map(Array::values));
    let (rows, width) = (lead.iter().product(), trailing.iter().product());
    let per_row = [lead, &vec![1; trailing.len()]].concat();
    let mut outputs = [x.shape(), &per_row, &per_row].map(|shape| Expected::filled(x.dtype, shape, 0.0));
    for (output, width) in outputs.iter_mut().zip([width, 1, 1]) {
        output.view = Geometry::contiguous(&[rows, width]);
    }
    let values = x.values();
    for row in 0..rows {
        let (mut normalised, statistics) = normalise(&values[row * width..][..width], epsilon.max(0.0));
        for (at, y) in normalised.iter_mut().enumerate() {
            let mut terms = [
                *y * weight.as_ref().map_or(1.0, |weight| weight[at]),
                Approx::exact(bias.as_ref().map_or(0.0, |bias| bias[at])),
            ];
            if let Some([scale, shift]) = &modulation {
                let gain = Approx::exact(1.0) + Approx::exact(scale[row * width + at]);
                terms = [terms[0] * gain, terms[1] * gain + Approx::exact(shift[row * width + at])];
            }
            *y = terms[0] + terms[1];
        }
        if width > 0 {
            outputs[0].put(&[row], &normalised);
        }
        outputs[1].put(&[row], &statistics[..1]);
        outputs[2].put(&[row], &statistics[1..]);
    }
    outputs
}

pub fn adaln(case: &Case) -> Answer {
    let (x, with_statistics) = (case.tensor("x"), case.operator.outputs == 3);
    let rank = x.shape().len();
    assert!(rank == 3 || rank >= 2 && !with_statistics);
    let modulation = pair(case, x, ["scale", "shift"]).map(|given| {
        let given = given.expect("the modulation is missing");
        let full = if given.shape().len() == rank - 1 { given.with_axis(rank - 2) } else { given.clone() };
        let (width, lead) = given.shape().split_last().expect("the modulation has no axis");
        assert!((full.shape().len() == rank || lead.iter().all(|&size| size == 1)) && width == &x.shape()[rank - 1]);
        full.broadcast(x.shape()).values()
    });
    if x.geometry.is_empty() && !with_statistics {
        return [Expected::zeros_like(x.of(FLOATS))].into();
    }
    let [out, mean, rstd] = norm(case, x, rank - 1, case.finite("epsilon"), Some(modulation));
    if with_statistics { [out, mean, rstd].into() } else { [out].into() }
}

pub fn layernorm(case: &Case) -> Answer {
    let (x, trailing) = (case.tensor("input"), case.sizes("normalized_shape"));
    assert!(!trailing.is_empty() && x.shape().ends_with(&trailing));
    assert!(case.one_of("impl_mode", &[0, 1, 2]) < 2 || case.tensors().all(|(_, tensor)| tensor.dtype == DType::F16));
    let first = x.shape().len() - trailing.len();
    let [out, mean, rstd] = norm(case, x, first, case.finite("eps"), None);
    let has_rows = !x.shape()[..first].contains(&0);
    [out, mean.only_if(has_rows), rstd.only_if(has_rows)].into()
}

/// The normalised row, and the factor that did it.
pub fn root_mean_square(row: &[f64], gamma: &[f64], epsilon: f64) -> (Vec<Approx>, Approx) {
    assert!(epsilon as f32 >= 0.0);
    let square = row.iter().map(|value| value * value).sum::<f64>() / row.len() as f64 + epsilon.max(0.0);
    let rstd = Approx { value: 1.0, error: (row.len() + 8) as f64 * ROUNDING } * square.powf(-0.5);
    // Zeros stay zeros, however small epsilon is.
    let is_zero = row.iter().all(|&value| value == 0.0);
    let scaled = |(&value, &gain): (&f64, &f64)| if is_zero { Approx::exact(0.0) * gain } else { rstd * value * gain };
    (row.iter().zip(gamma).map(scaled).collect(), rstd)
}

pub fn rms_norm(case: &Case) -> Answer {
    let (x, gamma) = (case.tensor("input").of(FLOATS), case.tensor("gamma").of(FLOATS));
    assert!(!gamma.shape().is_empty() && x.shape().ends_with(gamma.shape()));
    let per_row = ending_in(x.shape(), &vec![1; gamma.shape().len()]);
    let (mut out, mut rstd) = (Expected::zeros_like(x), Expected::filled(DType::F32, &per_row, f64::NAN));
    if !x.geometry.is_empty() {
        let (gamma, epsilon) = (gamma.values(), case.finite("epsilon"));
        let (rows, factors): (Vec<_>, Vec<_>) =
            x.values().chunks(gamma.len()).map(|row| root_mean_square(row, &gamma, epsilon)).unzip();
        out.put(&[], &rows.concat());
        rstd.put(&[], &factors);
    }
    [out, rstd].into()
}
