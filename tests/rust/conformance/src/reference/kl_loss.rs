//! The indexer's KL loss, sparse and dense.

use mie_ops::MIE_LAYOUT_TND;

use super::attention_grad::{Watch, statistic, whole_query};
use super::indexer::{relu, weights};
use super::paged_attention::{listed_keys, skips_holes};
use super::sequences::{Batch, Fetched, causal_keys};
use super::softmax::Softmax;
use crate::approx::{Approx, ROUNDING, accumulate, dot};
use crate::array::Geometry;
use crate::expected::{Answer, Expected};
use crate::{Array, Case, DType};

const FLOOR: f64 = 1e-8;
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

fn floored_log(share: Approx) -> Approx {
    let [low, high] = [-1.0, 1.0].map(|side| (share.value + side * share.error).max(FLOOR).ln());
    let log = Approx::between(low, high);
    Approx { error: log.error + 4.0 * ROUNDING, ..log }.rounded(2)
}

/// Divides shares by their sum, unless that is 0.
fn normalised(shares: Vec<Approx>, watch: &Watch) -> Vec<Approx> {
    let [sum, error] =
        [|share: &Approx| share.value, |share: &Approx| share.error].map(|part| shares.iter().map(part).sum::<f64>());
    if sum == 0.0 {
        return shares;
    }
    let inverse = watch.check(Approx::between(1.0 / (sum + error), 1.0 / (sum - error).max(0.0)));
    shares.into_iter().map(|share| share * inverse).collect()
}

pub fn kl_loss(case: &Case) -> Answer {
    let (_, attention) = batch_of(case, "npu_sparse_flash_attention", ["query", "key", "actual_seq_lengths_kv"]);
    let (indexer_call, indexer) =
        batch_of(case, "lightning_indexer", ["query_index", "key_index", "actual_seq_lengths_key"]);
    let (layout, size, scale, watch) = (indexer.layout, indexer.size, case.finite("scale_value"), Watch::default());
    let (weights, lists) =
        (weights(&indexer_call, layout), case.optional("sparse_indices").map(|lists| lists.as_bsnd(layout, 0)));
    assert_eq!(indexer.key_heads, 1);
    let [mut dq, mut dk] =
        ["query_index", "key_index"].map(|name| Expected::zeros_like(case.tensor(name)).in_layout(layout, 0));
    let (mut dw, mut loss) = (Expected::zeros_like(case.tensor("weights")), Expected::filled(DType::F32, &[1], 0.0));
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
            let mut target = vec![ZERO; listed.len()];
            for head in 0..attention.heads {
                let (index, key_head) = (query.index(token, head), head / attention.group);
                let row = whole_query(case, &attention, &index);
                let score = |&at: &usize| {
                    let key_row = fetched[1 + key_head].get(at, || attention.stored.row(&key.index(at, key_head)));
                    watch.check(dot(&row, &key_row) * scale)
                };
                let scores: Vec<_> = listed.iter().map(score).collect();
                let mut shares = Softmax::new(&scores, None).weights;
                if case.optional("softmax_max").is_some() {
                    let statistics =
                        ["softmax_max", "softmax_sum"].map(|name| statistic(case, name, &attention, index));
                    shares = scores.iter().map(|&score| watch.weight(score, statistics).rounded(32)).collect();
                }
                for (sum, share) in target.chunks_mut(1).zip(shares) {
                    accumulate(sum, share, &[1.0 / attention.heads as f64], attention.heads);
                }
            }
            if case.optional("sinks").is_some() {
                target = normalised(target, &watch);
            }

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
            for (slot, (y, p)) in Softmax::new(&scores, None).weights.into_iter().zip(target).enumerate() {
                let (dy, terms) = (y + p * -1.0, indexer.heads + query.len + listed.len());
                accumulate(loss.row(&[0], 1), p * (floored_log(p) + floored_log(y) * -1.0), &[1.0], 0);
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
