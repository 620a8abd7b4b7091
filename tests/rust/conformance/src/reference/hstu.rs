//! HSTU attention and its gradients.

use mie_ops::MIE_LAYOUT_TND;

use super::sequences::{Batch, Span, counts};
use super::{all_finite, ending_in};
use crate::approx::{Approx, ROUNDING, UNDERFLOW, accumulate, dot};
use crate::dtype::FLOATS;
use crate::expected::{Answer, Expected};
use crate::{Array, Case, DType};

/// SiLU and its derivative, whose own slopes are at most 1.1 and 0.5.
fn silu(x: Approx) -> [Approx; 2] {
    let (sigmoid, size) = (1.0 / (1.0 + (-x.value).exp()), x.value.abs());
    // The rounding of the exponent grows with x, and 1 - sigmoid may cancel.
    let own_error = ROUNDING * (12.0 + 2.0 * (-x.value).max(0.0)) * sigmoid + UNDERFLOW;
    [
        Approx { value: x.value * sigmoid, error: 1.1 * x.error + own_error * size },
        Approx { value: sigmoid * (1.0 + x.value * (1.0 - sigmoid)), error: 0.5 * x.error + own_error * (1.0 + size) },
    ]
}

/// Whether the causal, context and target rules let a query see a key.
fn sees([token, key]: [usize; 2], [queries, keys]: [usize; 2], [context, targets, group]: [usize; 3]) -> bool {
    let (position, history) = (keys as i64 - queries as i64 + token as i64, keys as i64 - targets as i64);
    let (key, group) = (key as i64, group as i64);
    if key < history {
        return key <= position || token < context;
    }
    key <= position && (key - history) / group == (position - history) / group
}

/// The same where positions are ranked.
fn sees_by_rank([token, key]: [usize; 2], [queries, keys]: [usize; 2], targets: usize, ranking: [i64; 3]) -> bool {
    let ([window, full, context], key) = (ranking.map(i128::from), key as i128);
    let (position, skip) = (keys as i128 - queries as i128 + token as i128, (context - 1).max(0));
    let last = keys as i128 - targets as i128 - skip;
    let rank = |at: i128| (at - skip).max(0).min(last);
    let distance = rank(position) - rank(key);
    let is_near = window == 0 || distance <= window || full > 0 && rank(position) >= last - full;
    (key == position || distance > 0) && is_near || context > 0 && rank(position) == 0 && rank(key) < last
}

pub fn hstu(case: &Case) -> Answer {
    let (q, k) = (case.tensor("q").of(FLOATS), case.tensor("k"));
    let [.., value_size] = case.tensor("v").of(&[q.dtype]).sizes::<3>();
    let out_shape = ending_in(q.shape(), &[value_size]);
    let view = |tensor: &Array| tensor.as_bsnd(MIE_LAYOUT_TND, 0);
    let spans = [(q, "seq_offset_q"), (k, "seq_offset_k")]
        .map(|(rows, name)| Span::from_offsets(&view(rows), case.tensor(name)));
    let batch = Batch::new(MIE_LAYOUT_TND, [view(q), view(k)], spans);
    let values = view(case.tensor("v").shaped(&ending_in(k.shape(), &[value_size])));
    let grad = case.has("grad").then(|| view(case.tensor("grad").of(&[q.dtype]).shaped(&out_shape)));

    let (items, causal, alpha) = (batch.sequences.len(), case.flag("causal"), case.finite("alpha"));
    let most = ["max_seqlen_q", "max_seqlen_k"].map(|name| usize::try_from(case.int(name)).expect("a length"));
    let scale = if case.finite("scale") == 0.0 { 1.0 / most[0] as f64 } else { case.finite("scale") };
    let [rab, mask] = ["rab", "mask"].map(|name| {
        let dense = case.optional(name)?;
        assert_eq!(dense.sizes::<4>()[2..], most);
        Some(dense.broadcast(&[items, batch.heads, most[0], most[1]]))
    });
    let [contexts, targets] = ["num_context", "num_target"].map(|name| {
        assert!(causal || case.optional(name).is_none());
        case.optional(name).map_or(vec![0; items], |given| counts(given.shaped(&[items])))
    });
    let target_group = case.positive("target_group_size");
    let ranking = ["max_attn_len", "min_full_attn_seq_len", "contextual_seq_len"].map(|name| case.int(name));
    let is_ranked = ranking != [0; 3];
    assert!(ranking.iter().all(|&count| count >= 0));
    assert!(!is_ranked || causal && target_group == 1 && case.optional("num_context").is_none());

    let zeros = |shape: &[usize]| Expected::filled(q.dtype, shape, 0.0).in_layout(MIE_LAYOUT_TND, 0);
    let mut out = zeros(&out_shape);
    let [mut dq, mut dk, mut dv] =
        [q, k, case.tensor("v")].map(|input| zeros(if grad.is_some() { input.shape() } else { &[0; 3] }));
    let given_rab = case.optional("rab").map(|rab| rab.of(&[q.dtype, DType::F32]));
    let absent = Expected::filled(given_rab.unwrap_or(q).dtype, &[0], 0.0);
    let need_drab = grad.is_some() && case.flag("need_drab");
    let given_rab = given_rab.filter(|_| need_drab);
    let mut drab = given_rab.map_or(absent, Expected::zeros_like);
    for (item, (query, key)) in batch.sequences.iter().enumerate() {
        assert!(query.len <= most[0] && key.len <= most[1]);
        assert!(targets[item] <= query.len.max(key.len) && contexts[item] <= query.len.saturating_sub(targets[item]));
        for head in 0..batch.heads {
            let key_head = head / batch.group;
            let (queries, keys, values) =
                (query.rows(&batch.queries, head), key.rows(&batch.keys, key_head), key.rows(&values, key_head));
            let grads = grad.as_ref().map_or(Vec::new(), |grad| query.rows(grad, head));
            let dense = |tensor: &Option<Array>, absent: f64| -> Vec<Vec<f64>> {
                let entry = |token, at| tensor.as_ref().map_or(absent, |tensor| tensor.at(&[item, head, token, at]));
                (0..query.len).map(|token| (0..key.len).map(|at| entry(token, at)).collect()).collect()
            };
            let (biases, factors) = (dense(&rab, 0.0), dense(&mask, 1.0));
            // The mask tensor multiplies, so NaN may pass its zeros. It may not pass the built-in rules.
            let may_leak = mask.is_some()
                && !all_finite([&queries, &keys, &values, &grads, &biases, &factors].into_iter().flatten());
            for (token, at) in (0..query.len).flat_map(|token| (0..key.len).map(move |at| (token, at))) {
                let (query_index, key_index) = (query.index(token, head), key.index(at, key_head));
                let rab_index = given_rab.map(|rab| [item % rab.shape()[0], head % rab.shape()[1], token, at]);
                if may_leak && grad.is_none() {
                    out.allow_nan(&query_index, value_size);
                } else if may_leak {
                    dq.allow_nan(&query_index, batch.size);
                    dk.allow_nan(&key_index, batch.size);
                    dv.allow_nan(&key_index, value_size);
                    rab_index.inspect(|index| drab.allow_nan(index, 1));
                }
                let is_seen = if is_ranked {
                    sees_by_rank([token, at], [query.len, key.len], targets[item], ranking)
                } else {
                    !causal || sees([token, at], [query.len, key.len], [contexts[item], targets[item], target_group])
                };
                if factors[token][at] == 0.0 || !is_seen {
                    continue;
                }
                let x = (dot(&queries[token], &keys[at]) + Approx::exact(biases[token][at])) * alpha;
                let [weight, slope] = silu(x).map(|part| part * scale * factors[token][at]);
                if grad.is_none() {
                    accumulate(out.row(&query_index, value_size), weight, &values[at], key.len);
                    continue;
                }
                let score_grad = dot(&grads[token], &values[at]) * slope * alpha;
                accumulate(dq.row(&query_index, batch.size), score_grad, &keys[at], key.len);
                accumulate(dk.row(&key_index, batch.size), score_grad, &queries[token], query.len * batch.group);
                accumulate(dv.row(&key_index, value_size), weight, &grads[token], query.len * batch.group);
                rab_index.inspect(|index| accumulate(drab.row(index, 1), score_grad, &[1.0], items * batch.heads));
            }
        }
    }
    if grad.is_some() { [dq, dk, dv, drab].into() } else { [out].into() }
}
