//! V4's hyper-connection.

use super::all_finite;
use super::norm::root_mean_square;
use super::softmax::Softmax;
use crate::approx::{Approx, ROUNDING, accumulate, dot};
use crate::dtype::FLOATS;
use crate::expected::{Answer, Expected};
use crate::{Case, DType};

fn sigmoid(logit: Approx) -> Approx {
    let [low, high] = logit.rounded(4).ends().map(|end| 1.0 / (1.0 + (-end).exp()));
    Approx::between(low, high).rounded(16)
}

/// Bounds that were carried through would double at each pass. But a pass only scales rows or columns, so it adds no more
/// than twice the entries' own relative error, which its roundings raise.
fn sinkhorn(logits: &[Approx], count: usize, passes: usize, epsilon: f64) -> Vec<Approx> {
    let weights = logits.chunks(count).flat_map(|row| Softmax::new(row, None).weights);
    let start: Vec<_> = weights.map(|weight| weight + Approx::exact(epsilon)).collect();
    if start.iter().any(|entry| entry.value < 1e-30) {
        return vec![Approx::ANY; start.len()];
    }
    let mut comb: Vec<_> = start.iter().map(|entry| entry.value).collect();
    for pass in 0..passes {
        let line = |at: usize| if pass % 2 == 0 { at % count } else { at / count };
        let mut sums = vec![epsilon; count];
        comb.iter().enumerate().for_each(|(at, entry)| sums[line(at)] += entry);
        comb.iter_mut().enumerate().for_each(|(at, entry)| *entry /= sums[line(at)]);
    }
    let given = start.iter().map(|entry| entry.error / entry.value).fold(0.0, f64::max);
    let drift = 2.0 * (passes + 1) as f64 * (given + (passes + count + 2) as f64 * ROUNDING);
    comb.into_iter().map(|value| Approx { value, error: value * drift.exp_m1() }).collect()
}

pub fn hyper_connection(case: &Case) -> Answer {
    let [streams, weight, scale, bias] =
        ["streams", "weight", "scale", "bias"].map(|name| case.tensor(name).of(FLOATS));
    let ([tokens, count, hidden], is_head) = (streams.sizes(), weight.shape()[0] == streams.shape()[1]);
    let (rows, parts, kept) = if is_head { (count, 1, 0) } else { (count * (count + 2), 3, count) };
    let weight = weight.shaped(&[rows, count * hidden]).values();
    let (scale, bias) = (scale.shaped(&[parts]).values(), bias.shaped(&[rows]).values());
    let (passes, epsilon) = (2 * case.positive("iterations") - 1, f64::from(case.finite("epsilon") as f32));
    assert!(epsilon >= 0.0);
    let mut x = Expected::filled(streams.dtype, &[tokens, hidden], 0.0);
    let [mut post, mut comb] =
        [&[tokens, kept][..], &[tokens, kept, kept]].map(|s| Expected::filled(DType::F32, s, 0.0));
    let mut is_wild = !all_finite([&weight, &scale, &bias]);
    for (token, flat) in streams.values().chunks(count * hidden).enumerate() {
        let (_, factor) = root_mean_square(flat, flat, case.finite("norm_epsilon"));
        is_wild |= !(1e-30..1e30).contains(&factor.value);
        let logit = |(at, row)| dot(flat, row) * factor * scale[usize::min(at / count, 2)] + Approx::exact(bias[at]);
        let logits: Vec<_> = weight.chunks(flat.len()).enumerate().map(logit).collect();
        for (stream, &logit) in flat.chunks(hidden).zip(&logits) {
            accumulate(x.row(&[token], hidden), sigmoid(logit) + Approx::exact(epsilon), stream, count);
        }
        if !is_head {
            post.put(&[token], &logits[count..2 * count].iter().map(|&logit| sigmoid(logit) * 2.0).collect::<Vec<_>>());
            comb.put(&[token], &sinkhorn(&logits[2 * count..], count, passes, epsilon));
        }
    }
    Answer::from([x, post, comb]).open_if(is_wild)
}
