//! The lightning indexer and its gradient.

use std::cmp::Ordering;

use super::sequences::{Batch, Fetched, Span, causal_keys, counts};
use super::{all_finite, ending_in};
use crate::approx::{Approx, accumulate, dot};
use crate::dtype::{FLOATS, INDICES, QUANTISED};
use crate::expected::{Answer, Expected};
use crate::stored::{Stored, by_tile};
use crate::{Array, Case, DType};

/// The weights as `[items, tokens, heads, 1]`.
pub fn weights(case: &Case, layout: i64) -> Array {
    let query = case.tensor("query");
    let dtypes = if case.tensor("key").dtype.size() == 1 { FLOATS } else { &[query.dtype, DType::F32] };
    let (given, rank) = (case.tensor("weights").of(dtypes), query.shape().len());
    let full = if given.shape().len() < rank { given.with_axis(rank - 1) } else { given.clone() };
    full.shaped(&ending_in(query.shape(), &[1])).as_bsnd(layout, 0)
}

pub fn relu(product: Approx) -> Approx {
    if product.value < 0.0 { Approx { value: 0.0, ..product } } else { product }
}

/// NaN ranks above everything, and -0 equals +0.
fn better_first(left: f64, right: f64) -> Ordering {
    right.partial_cmp(&left).unwrap_or_else(|| right.is_nan().cmp(&left.is_nan()))
}

/// The scores of one query, against which its picks are judged.
struct Ranking {
    /// Where the picks begin in the output.
    position: usize,
    scores: Vec<f64>,
    best: Vec<usize>,
    error: f64,
}

impl Ranking {
    /// Exact scores allow one answer. Otherwise a pick may be any key whose score is too close to tell apart.
    fn assert_allows(&self, indices: &[f64]) {
        let mut taken = vec![false; self.scores.len()];
        for (slot, (&best, &got)) in self.best.iter().zip(&indices[self.position..]).enumerate() {
            let (pick, at) = (got as usize, self.position + slot);
            assert!(got >= 0.0 && pick < taken.len() && !taken[pick], "index {at} is {got}: hidden or repeated");
            taken[pick] = true;
            let near = self.error > 0.0 && (self.scores[pick] - self.scores[best]).abs() <= 2.0 * self.error;
            assert!(pick == best || near || self.error.is_infinite(), "index {at} is {pick}, but should be {best}");
        }
    }
}

pub fn indexer(case: &Case) -> Answer {
    let batch = Batch::deepseek(case, ["layout_query", "layout_key", "actual_seq_lengths_key"]);
    let (weights, with_values) = (weights(case, batch.layout), case.has("return_value"));
    let top_k = case.positive(if with_values { "sparse_count" } else { "selected_count" });
    let ratio = if with_values { case.positive("cmp_ratio") } else { 1 };
    let implied = |(query, key): &(Span, Span)| {
        let rest = if case.int("sparse_mode") == 3 && query.len > 1 { query.len % ratio } else { 0 };
        assert!(rest == 0 || key.len * ratio + rest == query.len, "only a whole prompt implies its residual");
        rest
    };
    let residuals = case.optional("cmp_residual").map_or_else(|| batch.sequences.iter().map(implied).collect(), counts);
    assert!(residuals.len() == batch.sequences.len() && residuals.iter().all(|&residual| residual < ratio));
    let (stored, given) = (&batch.stored, case.tensor("query"));
    let scale =
        case.optional("query_dequant_scale").map(|scale| by_tile(scale, given.of(QUANTISED)).as_bsnd(batch.layout, 0));
    let queries = Stored { scale, is_wild: stored.is_wild.clone(), ..Stored::plain(batch.queries.clone()) };
    assert!([stored, &queries].iter().all(|side| side.parts()[1].0 <= 1));
    let exact =
        !stored.is_quantised() && [&batch.queries, &batch.keys, &weights].into_iter().all(Array::holds_small_integers);

    let shape = ending_in(case.tensor("query").shape(), &[batch.key_heads, top_k]);
    let mut indices = Expected::filled(DType::I32, &shape, -1.0).in_layout(batch.layout, 0);
    let mut values =
        Expected::filled(if stored.is_quantised() { DType::F32 } else { given.dtype }, &shape, f64::NEG_INFINITY)
            .in_layout(batch.layout, 0);
    let mut rankings = Vec::new();
    for ((query, key), residual) in batch.sequences.iter().zip(residuals).filter(|((query, _), _)| query.len > 0) {
        key.assert_ends_in_own_page(&batch.keys);
        for key_head in 0..batch.key_heads {
            let (keys, scales): (Vec<_>, Vec<_>) = (0..key.len)
                .map(|at| key.index(at, key_head))
                .map(|at| (stored.codes(&at), stored.scales(&at)))
                .unzip();
            for token in 0..query.len {
                let causal = causal_keys(token, query.len, key.len * ratio + residual) / ratio;
                let mut scores = vec![Approx::exact(0.0); if case.int("sparse_mode") == 3 { causal } else { key.len }];
                for index in batch.heads_of(key_head).map(|head| query.index(token, head)) {
                    let (row, weight) = (
                        queries.codes(&index),
                        [weights.row(&index)[0] * queries.scales(&index).iter().product::<f64>()],
                    );
                    for (at, score) in scores.iter_mut().enumerate() {
                        accumulate(std::slice::from_mut(score), relu(dot(&row, &keys[at])), &weight, batch.group);
                    }
                }
                for (score, scale) in scores.iter_mut().zip(&scales).filter(|_| stored.is_quantised()) {
                    *score = score.rounded(1) * scale[0];
                }
                let bound = |score: &Approx| {
                    if score.error.is_nan() && !score.value.is_nan() { f64::INFINITY } else { score.error }
                };
                let error = if exact { 0.0 } else { scores.iter().map(bound).fold(0.0, f64::max) };
                let scores: Vec<f64> = scores.iter().map(|score| score.value).collect();
                let mut best: Vec<usize> = (0..scores.len()).collect();
                best.sort_by(|&left, &right| better_first(scores[left], scores[right]));
                best.truncate(top_k);

                let index = query.index(token, key_head);
                indices.row(&index, best.len()).fill(Approx::ANY);
                values.put(&index, &best.iter().map(|&at| Approx { value: scores[at], error }).collect::<Vec<_>>());
                rankings.push(Ranking { position: indices.view.position(&index), scores, best, error });
            }
        }
    }
    let mut outputs = vec![indices];
    outputs.extend(with_values.then(|| values.only_if(case.flag("return_value"))));
    let rule = move |outputs: &[Vec<f64>]| rankings.iter().for_each(|ranking| ranking.assert_allows(&outputs[0]));
    Answer { outputs, rule: Some(Box::new(rule)) }.open_if(stored.is_wild.get())
}

pub fn indexer_grad(case: &Case) -> Answer {
    let batch = Batch::deepseek(case, ["layout", "layout", "actual_seq_lengths_key"]);
    let (weights, query_shape, size) = (weights(case, batch.layout), case.tensor("query").shape(), batch.size);
    case.positive("cmp_ratio");
    let top_k = *case.tensor("sparse_indices").of(INDICES).shape().last().expect("the indices have an axis");
    let [indices, dy] =
        [case.tensor("sparse_indices"), case.tensor("dy").of(&[batch.keys.dtype, DType::F32])].map(|given| {
            let rank = given.shape().len();
            let full = if rank < query_shape.len() { given.with_axis(rank - 1) } else { given.clone() };
            full.shaped(&ending_in(query_shape, &[batch.key_heads, top_k])).as_bsnd(batch.layout, 0)
        });
    let exact = batch.queries.holds_small_integers() && batch.keys.holds_small_integers();

    let [mut dq, mut dk] =
        ["query", "key"].map(|name| Expected::zeros_like(case.tensor(name)).in_layout(batch.layout, 0));
    let mut dw = Expected::zeros_like(case.tensor("weights"));
    dw.view = crate::array::Geometry::contiguous(weights.shape());
    for (query, key) in &batch.sequences {
        for key_head in 0..batch.key_heads {
            let (mut keys, key_terms) = (Fetched::default(), query.len * batch.group * top_k.div_ceil(key.len.max(1)));
            for token in 0..query.len {
                let [item, row, _] = query.index(token, key_head);
                let listed = indices.row(&[item, row, key_head]).into_iter().enumerate();
                let picks = listed.filter(|&(_, pick)| pick >= 0.0).map(|(slot, pick)| {
                    let index = key.index(pick as usize, key_head);
                    (index, keys.get(pick as usize, || batch.keys.row(&index)), dy.at(&[item, row, key_head, slot]))
                });
                let picks: Vec<_> = picks.collect();
                for index in batch.heads_of(key_head).map(|head| [item, row, head]) {
                    let (query_row, weight) = (batch.queries.row(&index), weights.row(&index)[0]);
                    for (key_index, key_row, dy) in &picks {
                        let product = dot(&query_row, key_row);
                        let slope = Approx::exact(weight) * *dy;
                        accumulate(dw.row(&index, 1), relu(product), &[*dy], top_k);
                        if !all_finite([&query_row, key_row]) || !slope.value.is_finite() {
                            dq.allow_nan(&index, size);
                            dk.allow_nan(key_index, size);
                        }
                        // Within rounding of the kink, a kernel may fall on either side.
                        let gated = match product.value {
                            _ if weight == 0.0 || *dy == 0.0 => continue,
                            value if !exact && value.abs() < product.error => {
                                if slope.value.is_finite() {
                                    Approx::between(0.0, 1.0) * slope
                                } else {
                                    Approx::ANY
                                }
                            }
                            value if value > 0.0 => slope,
                            _ => continue,
                        };
                        accumulate(dq.row(&index, size), gated, key_row, top_k);
                        accumulate(dk.row(key_index, size), gated, &query_row, key_terms);
                    }
                }
            }
        }
    }
    [dq, dk, dw].into()
}
