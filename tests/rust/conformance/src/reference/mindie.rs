//! The operators of MindIE-LLM's server.

use super::cache_write::turn;
use crate::DType::{self, F16, F32, I8, I32, I64};
use crate::approx::{Approx, ROUNDING, UNDERFLOW, accumulate};
use crate::dtype::{FLOATS, INDICES};
use crate::expected::{Answer, Expected};
use crate::{Array, Case};

fn floats(case: &Case, name: &str, shape: &[usize]) -> Vec<f64> {
    case.tensor(name).of(FLOATS).shaped(shape).values()
}

fn repeated(vector: &Array, columns: usize) -> f64 {
    let ([length], values) = (vector.sizes(), vector.values());
    assert!([1, columns].contains(&length) && values.iter().all(|value| value.to_bits() == values[0].to_bits()));
    values[0]
}

fn table(case: &Case, name: &str, tokens: usize) -> Vec<f64> {
    let table = case.tensor(name).of(FLOATS);
    let leading = table.shape().strip_suffix(&[64]).expect("a table has 64 columns");
    assert!(leading.contains(&tokens) && leading.iter().filter(|&&size| size != 1).count() == usize::from(tokens != 1));
    table.values()
}

fn is_tame(row: &[Approx]) -> bool {
    row.iter().all(|entry| entry.value.abs() + entry.error < 1e18)
}

fn normalised(row: &[Approx], gamma: &[f64]) -> Vec<Approx> {
    let mean = row.iter().map(|&entry| entry * entry).sum::<Approx>().rounded(row.len()) * (1.0 / row.len() as f64);
    let [low, high] = mean.ends().map(|end| (end.max(0.0) + 1e-6).powf(-0.5));
    row.iter().zip(gamma).map(|(&entry, &gain)| entry * Approx::between(low, high).rounded(2) * gain).collect()
}

struct Projection {
    gamma: Vec<f64>,
    beta: Vec<f64>,
    /// Row by row.
    weight: Vec<f64>,
    descale: Vec<f64>,
    /// The scale, the offset and the biases.
    calibration: Option<(f64, f64, Vec<f64>)>,
}

impl Projection {
    fn new(case: &Case, (number, weight): (usize, &str), [rows, columns]: [usize; 2]) -> Self {
        let (name, weight) = (|name| format!("{name}{number}"), case.tensor(weight).of(&[I8]));
        let weight = if weight.shape() == [rows, columns] {
            weight.values()
        } else {
            assert_eq!(weight.shaped(&[1, columns / 32, rows, 32]).shape()[1] * 32, columns);
            (0..rows).flat_map(|row| (0..columns / 32).flat_map(move |step| weight.row(&[0, step, row]))).collect()
        };
        let descale = case.tensor(&name("descale")).of(&[F32, I64]).shaped(&[rows]);
        let decode = |value: f64| if descale.dtype == I64 { F32.decode(value as i64 as u64) } else { value };
        let calibration = match &*case.text("quant_mode_opt").to_lowercase() {
            "per_tensor_quant_asymm" => Some((
                repeated(case.tensor(&name("quant_scale")).of(FLOATS), columns),
                repeated(case.tensor(&name("quant_offset")).of(&[I8]), columns),
                case.tensor(&name("bias")).of(&[I32]).shaped(&[rows]).values(),
            )),
            "per_token_quant_symm" => None,
            other => panic!("{other} is no mode"),
        };
        let [gamma, beta] = ["gamma", "beta"].map(|vector| floats(case, &name(vector), &[columns]));
        Self { gamma, beta, weight, descale: descale.values().into_iter().map(decode).collect(), calibration }
    }

    /// A code that is in doubt widens the bounds. `None` if a value is too wild for any.
    fn apply(&self, row: &[Approx], dtype: DType) -> Option<Vec<Approx>> {
        let shifted = normalised(row, &self.gamma).into_iter().zip(&self.beta);
        let row: Vec<_> = shifted.map(|(entry, &beta)| entry + Approx::exact(beta)).collect();
        let largest = |side: f64| row.iter().map(|entry| entry.value.abs() + side * entry.error).fold(0.0, f64::max);
        let step = Approx::between(largest(-1.0), largest(1.0)) * (1.0 / 127.0);
        let (inverse, offset, factor) = match self.calibration {
            Some((scale, offset, _)) => (Approx::exact(scale.recip()), offset, Approx::exact(1.0)),
            None => (if step.value == 0.0 { step } else { step.recip() }, 0.0, step),
        };
        let scaled: Vec<_> = row.iter().map(|&entry| entry * inverse + Approx::exact(offset)).collect();
        let code = |entry: &Approx| {
            let [low, high] = entry.ends().map(|end| F16.round(end).clamp(-128.0, 127.0).round_ties_even());
            Approx::between(low, high)
        };
        let codes: Vec<_> = scaled.iter().map(code).collect();
        let result = |(at, weights): (usize, &[f64])| {
            let mut sum = Approx::exact(self.calibration.as_ref().map_or(0.0, |(.., biases)| biases[at]));
            for (code, weight) in codes.iter().zip(weights) {
                (sum.value, sum.error) = (sum.value + code.value * weight, sum.error + code.error * weight.abs());
            }
            let product = sum.rounded(1) * self.descale[at] * factor;
            Approx { error: product.error + UNDERFLOW, ..product }.stored_as(dtype)
        };
        let results: Vec<_> = self.weight.chunks(row.len()).enumerate().map(result).collect();
        (is_tame(&scaled) && is_tame(&results)).then_some(results)
    }
}

pub fn mla_process(case: &Case) -> Answer {
    let (input, wuk) = (case.tensor("input").of(FLOATS), case.tensor("wuk").of(FLOATS));
    let ([tokens, hidden], [heads, size, _], [rank]) = (input.sizes(), wuk.sizes(), case.tensor("gamma1").sizes());
    assert!(case.text("cache_mode_opt").eq_ignore_ascii_case("krope_ctkv"));
    let down = Projection::new(case, (0, "wdqkv"), [576 + rank, hidden]);
    let up = Projection::new(case, (1, "wuq"), [heads * (size + 64), rank]);
    let (wuk, gamma) = (floats(case, "wuk", &[heads, size, 512]), floats(case, "gamma2", &[512]));
    let [cos, sin] = ["cos", "sin"].map(|name| table(case, name, tokens));
    let ([blocks, page, ..], slots) = (case.tensor("kv_cache").sizes::<4>(), case.tensor("slotmapping").of(INDICES));
    let [mut latents, mut ropes] = [("kv_cache", 512), ("kv_cache_rope", 64)].map(|(name, width)| {
        Expected::unchanged(case.tensor(name).of(&[input.dtype]).shaped(&[blocks, page, 1, width]))
    });
    let [mut q_nope, mut q_rope] = [512, 64].map(|width| Expected::filled(input.dtype, &[tokens, heads, width], 0.0));
    assert!(slots.sizes::<1>()[0] <= tokens);
    for token in 0..tokens {
        let rope = |row: &[Approx]| turn("half", row, &cos[64 * token..], &sin[64 * token..]);
        let low = down.apply(&input.row(&[token]).into_iter().map(Approx::exact).collect::<Vec<_>>(), input.dtype);
        if token < slots.shape()[0] && slots.at(&[token]) != -1.0 {
            let index = [slots.count(&[token]) / page, slots.count(&[token]) % page];
            latents.put(&index, &low.as_ref().map_or(vec![Approx::ANY; 512], |low| normalised(&low[..512], &gamma)));
            ropes.put(&index, &low.as_ref().map_or(vec![Approx::ANY; 64], |low| rope(&low[512..576])));
        }
        let Some(queries) = low.and_then(|low| up.apply(&low[576..], input.dtype)) else {
            q_nope.row(&[token], heads * 512).fill(Approx::ANY);
            q_rope.row(&[token], heads * 64).fill(Approx::ANY);
            continue;
        };
        for (head, (query, matrix)) in queries.chunks(size + 64).zip(wuk.chunks(size * 512)).enumerate() {
            for (&entry, row) in query.iter().zip(matrix.chunks(512)) {
                accumulate(q_nope.row(&[token, head], 512), entry, row, size);
            }
            q_rope.put(&[token, head], &rope(&query[size..]));
        }
    }
    [q_nope, q_rope, latents, ropes].into()
}

/// The indices of a row from the smallest entry to the largest, and the least and the most of those that are dropped.
fn dropped(row: &[f64], k: Option<f64>, p: Option<f64>) -> (Vec<usize>, [usize; 2]) {
    let mut order: Vec<_> = (0..row.len()).collect();
    order.sort_by(|&a, &b| row[a].partial_cmp(&row[b]).unwrap_or_else(|| row[a].is_nan().cmp(&row[b].is_nan())));
    let k = k.filter(|&k| k >= 1.0 && k < row.len() as f64);
    let least = k.map_or(f64::NEG_INFINITY, |k| row[order[row.len() - k as usize]]);
    let (by_k, largest) = (row.iter().filter(|&&value| value < least).count(), row[order[row.len() - 1]]);
    let Some(p) = p.filter(|&p| p < 1.0 && largest.is_finite()) else { return (order, [by_k; 2]) };
    let weights: Vec<_> = order[by_k..].iter().map(|&at| (row[at] - largest).exp()).collect();
    // An exponent of up to 88 is rounded too, and a weight of exactly 1 is not.
    let is_exact = weights.iter().all(|&weight| weight == 0.0 || weight == 1.0);
    let (total, doubt) = (weights.iter().sum::<f64>(), if is_exact { 0.0 } else { 200.0 * ROUNDING });
    let counts = [1.0 - doubt, 1.0 + doubt].map(|side| {
        let mut sum = 0.0;
        let is_dropped = |&&weight: &&f64| {
            sum += weight;
            sum <= (1.0 - p) * total * side
        };
        by_k + weights[..weights.len() - 1].iter().take_while(is_dropped).count()
    });
    (order, counts)
}

pub fn top_k_top_p(case: &Case) -> Answer {
    let logits = case.tensor("logits").of(FLOATS);
    let [rows, size] = logits.sizes();
    let [p, k] = [("p", FLOATS), ("k", INDICES)].map(|(name, of)| Some(case.optional(name)?.of(of).shaped(&[rows])));
    assert!(p.or(k).is_some());
    let mut out = Expected::unchanged(case.tensor("out").of(&[logits.dtype]).shaped(&[rows, size]));
    for at in (0..rows).filter(|_| size > 0) {
        let row = logits.row(&[at]);
        let (order, [least, most]) = dropped(&row, k.map(|k| k.at(&[at])), p.map(|p| p.at(&[at])));
        for (rank, index) in order.into_iter().enumerate() {
            let value = Approx::exact(if rank < least { f64::NEG_INFINITY } else { row[index] });
            out.put(&[at, index], &[if (least..most).contains(&rank) { Approx::ANY } else { value }]);
        }
    }
    [out].into()
}
