//! The indexer's KL loss, sparse and dense.

use mie_ops::MIE_LAYOUT_TND;

use super::attention_grad::{Watch, statistic, whole_query};
use super::indexer::{relu, weights};
use super::paged_attention::{listed_keys, skips_holes};
use super::sequences::{Batch, Fetched, causal_keys};
use super::softmax::Softmax;
use crate::approx::{Approx, accumulate, dot};
use crate::array::Geometry;
use crate::expected::{Answer, Expected};
use crate::{Array, Case, DType};

const ZERO: Approx = Approx { value: 0.0, error: 0.0 };

/// The call of `operator` on two of the tensors, and their batch.
fn batch_of(case: &Case, operator: &str, [query, key, key_lengths]: [&str; 3]) -> (Case, Batch) {
    let (mut call, layout) = (case.as_call_of(operator), case.int("layout"));
    for (name, list) in [("actual_seq_lengths_query", "actual_seq_qlen"), (key_lengths, "actual_seq_klen")] {
        let lengths: Vec<_> = case.sizes(list).into_iter().map(|len| len as f64).collect();
        let is_given = !lengths.is_empty() || layout == MIE_LAYOUT_TND;
        call.set(name, is_given.then(|| Array::new(DType::I64, &[lengths.len()], &lengths)));
    }
    call.set("query", case.tensor(query).clone()).set("key", case.tensor(key).clone()).set("layout_query", layout);
    let batch = Batch::deepseek(&call, ["layout_query", "layout_query", key_lengths]);
    (call, batch)
}

/// `p * ln(p)`, which is 0 at 0, and least at 1 / e.
fn times_own_log(p: Approx) -> Approx {
    let [low, high] = p.ends().map(|end| end.max(f64::MIN_POSITIVE));
    let [low, high, least] = [low, high, (-1f64).exp().clamp(low, high)].map(|p| p * p.ln());
    Approx::between(least, low.max(high))
}

/// The heads' weights, summed and then divided by their total, or `None` if there is no weight. Each head has its
/// scores, and perhaps the statistics of a softmax over more than those.
fn target(heads: &[(Vec<Approx>, Option<[f64; 2]>)], watch: &Watch) -> Option<Vec<Approx>> {
    // Only proportions count, so the weights are taken relative to the largest.
    let log_of_largest = |(scores, statistics): &(Vec<Approx>, Option<[f64; 2]>)| match *statistics {
        None => Some(0.0),
        Some([f64::NEG_INFINITY, _] | [_, 0.0]) => None,
        Some([max, sum]) => {
            let top = scores.iter().map(|score| score.value).fold(f64::MIN, f64::max);
            Some(watch.check(Approx::exact(top - max - sum.ln())).value)
        }
    };
    let level = heads.iter().filter_map(log_of_largest).reduce(f64::max)?;
    let mut sums = vec![ZERO; heads[0].0.len()];
    for (scores, statistics) in heads {
        let shares = match *statistics {
            Some([max, sum]) => {
                scores.iter().map(|&score| watch.weight(score, [max + level, sum]).rounded(32)).collect()
            }
            None => Softmax::new(scores, None).weights,
        };
        sums.chunks_mut(1).zip(shares).for_each(|(sum, share)| accumulate(sum, share, &[1.0], heads.len()));
    }
    let inverse = watch.check(sums.iter().copied().sum::<Approx>().recip());
    Some(sums.into_iter().map(|sum| sum * inverse).collect())
}

pub fn kl_loss(case: &Case) -> Answer {
    let (_, attention) = batch_of(case, "npu_sparse_flash_attention", ["query", "key", "actual_seq_lengths_kv"]);
    let (indexer_call, indexer) =
        batch_of(case, "lightning_indexer", ["query_index", "key_index", "actual_seq_lengths_key"]);
    let (layout, size, scale, watch) = (indexer.layout, indexer.size, case.finite("scale_value"), Watch::default());
    let (weights, lists) =
        (weights(&indexer_call, layout), case.optional("sparse_indices").map(|lists| lists.as_bsnd(layout, 0)));
    assert_eq!(indexer.key_heads, 1);
    let zeros = |name| Expected::filled(case.unless_unrounded(case.tensor(name).dtype), case.tensor(name).shape(), 0.0);
    let [mut dq, mut dk] = ["query_index", "key_index"].map(|name| zeros(name).in_layout(layout, 0));
    let (mut dw, mut loss) = (zeros("weights"), Expected::filled(DType::F32, &[1], 0.0));
    dw.view = Geometry::contiguous(weights.shape());
    for (query, key) in &indexer.sequences {
        let mut fetched: Vec<_> = (0..=attention.key_heads).map(|_| Fetched::default()).collect();
        for token in 0..query.len {
            let visible = if case.int("sparse_mode") == 3 { causal_keys(token, query.len, key.len) } else { key.len };
            let listed = match &lists {
                Some(lists) => listed_keys(skips_holes(case), lists, query.index(token, 0), 1, key.len, visible),
                None => (0..visible).collect(),
            };
            if listed.is_empty() {
                continue;
            }
            let teachers = (0..attention.heads).map(|head| {
                let (index, key_head) = (query.index(token, head), head / attention.group);
                let row = whole_query(case, &attention, &index);
                let score = |&at: &usize| {
                    let key_row = fetched[1 + key_head].get(at, || attention.stored.row(&key.index(at, key_head)));
                    watch.check(dot(&row, &key_row) * scale)
                };
                let statistics =
                    |_| ["softmax_max", "softmax_sum"].map(|name| statistic(case, name, &attention, index));
                (listed.iter().map(score).collect(), case.optional("softmax_max").map(statistics))
            });
            let target = target(&teachers.collect::<Vec<_>>(), &watch);

            let heads: Vec<_> = (0..indexer.heads).map(|head| query.index(token, head)).collect();
            let queries: Vec<_> =
                heads.iter().map(|index| (indexer.queries.row(index), weights.row(index)[0])).collect();
            let keys: Vec<_> =
                listed.iter().map(|&at| fetched[0].get(at, || indexer.keys.row(&key.index(at, 0)))).collect();
            let products: Vec<Vec<_>> =
                keys.iter().map(|key| queries.iter().map(|(row, _)| watch.check(dot(row, key))).collect()).collect();
            let mut scores = vec![ZERO; listed.len()];
            for (score, products) in scores.chunks_mut(1).zip(&products) {
                for (&product, (_, weight)) in products.iter().zip(&queries) {
                    accumulate(score, relu(product), &[*weight], indexer.heads);
                }
                watch.check(score[0]);
            }
            let Some(target) = target.filter(|_| !watch.0.get()) else { continue };
            let Softmax { weights: softmax, log_sum_exp, .. } = Softmax::new(&scores, None);
            for (slot, (y, p)) in softmax.into_iter().zip(target).enumerate() {
                let (dy, terms) = (y + p * -1.0, indexer.heads + query.len + listed.len());
                accumulate(loss.row(&[0], 1), times_own_log(p) + p * (log_sum_exp + scores[slot] * -1.0), &[1.0], 0);
                for ((index, (row, weight)), &product) in heads.iter().zip(&queries).zip(&products[slot]) {
                    accumulate(dw.row(index, 1), relu(product) * dy, &[1.0], terms);
                    // Within rounding of the kink, a kernel may fall on either side.
                    let gate = match product.value {
                        value if value.abs() < product.error => Approx::between(0.0, 1.0),
                        value => Approx::exact(f64::from(value > 0.0)),
                    };
                    accumulate(dq.row(index, size), gate * dy * *weight, &keys[slot], terms);
                    accumulate(dk.row(&key.index(listed[slot], 0), size), gate * dy * *weight, row, terms);
                }
            }
        }
    }
    Answer::from([dq, dk, dw, loss]).open_if(watch.0.get())
}
