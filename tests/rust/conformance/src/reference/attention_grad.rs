//! The backward passes of softmax attention. Inputs that are not finite, or weights beyond f32, leave an answer open.

use std::cell::Cell;

use mie_ops::MIE_LAYOUT_TND;

use super::block_sparse::Blocks;
use super::ending_in;
use super::paged_attention::{listed_keys, skips_holes};
use super::sequences::{Batch, Fetched, causal_keys};
use super::sparse_mla::Mla;
use crate::approx::{Approx, ROUNDING, UNDERFLOW, accumulate, dot};
use crate::dtype::FLOATS;
use crate::expected::{Answer, Expected};
use crate::{Array, Case, DType};

/// Notices values for which f32 gives no bound.
#[derive(Default)]
pub struct Watch(pub Cell<bool>);

impl Watch {
    pub fn check(&self, value: Approx) -> Approx {
        let is_tame = value.value.abs() < 1e15 && value.error < 1e15;
        self.0.set(self.0.get() || !is_tame);
        value
    }

    /// `exp(score - max) / sum`, or 0 for the statistics of no weight.
    pub fn weight(&self, score: Approx, [max, sum]: [f64; 2]) -> Approx {
        self.check(score);
        if max == f64::NEG_INFINITY || sum == 0.0 {
            return Approx::exact(0.0);
        }
        let (exponent, factor) =
            (score.value - self.check(Approx::exact(max)).value, self.check(Approx::exact(sum.recip())));
        let drift = score.error + ROUNDING * (10.0 + 2.0 * score.value.abs() + 4.0 * exponent.abs());
        self.check(Approx { value: exponent.exp(), error: exponent.exp() * drift.exp_m1() + UNDERFLOW }) * factor
    }
}

/// One query row of a backward pass.
struct Row<'a> {
    query: Vec<f64>,
    d_out: Vec<f64>,
    delta: Approx,
    statistics: [f64; 2],
    scale: f64,
    watch: &'a Watch,
}

impl<'a> Row<'a> {
    fn new(query: Vec<f64>, [d_out, out]: [Vec<f64>; 2], statistics: [f64; 2], scale: f64, watch: &'a Watch) -> Self {
        Self { query, delta: watch.check(dot(&d_out, &out)), d_out, statistics, scale, watch }
    }

    /// A key's weight, and the gradient of its product with the query.
    fn against(&self, key: &[f64], value: &[f64]) -> [Approx; 2] {
        let weight = self.watch.weight(dot(&self.query, key) * self.scale, self.statistics);
        [weight, weight * (self.watch.check(dot(&self.d_out, value)) + self.delta * -1.0) * self.scale]
    }
}

/// The gradient of a forward's output and that output, as `[items, tokens, heads, size]`.
fn saved(case: &Case, names: [&str; 2], query: &Array, size: usize, layout: i64) -> [Array; 2] {
    let shape = ending_in(query.shape(), &[size]);
    names.map(|name| case.tensor(name).of(&[query.dtype, DType::F32]).shaped(&shape).as_bsnd(layout, 0))
}

/// Zeros like an input, or `[0]` without it.
fn gradient(input: Option<&Array>, otherwise: DType, layout: i64) -> Expected {
    input.map_or(Expected::filled(otherwise, &[0], 0.0), |input| Expected::zeros_like(input).in_layout(layout, 0))
}

/// Reads the `[.., key heads, tokens, group]` statistics of a query row.
pub fn statistic(case: &Case, name: &str, batch: &Batch, [item, token, head]: [usize; 3]) -> f64 {
    let index = [item, head / batch.group, token, head % batch.group];
    case.tensor(name).of(&[DType::F32]).at(&index[usize::from(batch.layout == MIE_LAYOUT_TND)..])
}

/// A query row with its rope.
pub fn whole_query(case: &Case, batch: &Batch, index: &[usize; 3]) -> Vec<f64> {
    let rope = case.optional("query_rope").map(|rope| rope.as_bsnd(batch.layout, 0).row(index));
    [batch.queries.row(index), rope.unwrap_or_default()].concat()
}

pub fn sparse_flash_grad(case: &Case) -> Answer {
    let mut forward = case.as_call_of("npu_sparse_flash_attention");
    forward
        .set("layout_query", case.int("layout"))
        .set("actual_seq_lengths_query", case.optional("actual_seq_qlen").cloned())
        .set("actual_seq_lengths_kv", case.optional("actual_seq_kvlen").cloned());
    let batch = Batch::deepseek(&forward, ["layout_query", "layout_query", "actual_seq_lengths_kv"]);
    let (query, layout, size) = (case.tensor("query").of(FLOATS), batch.layout, batch.size);
    let values = case.optional("value").unwrap_or(case.tensor("key")).of(&[query.dtype]).as_bsnd(layout, 0);
    let (indices, value_size) = (case.tensor("sparse_indices").as_bsnd(layout, 0), values.shape()[3]);
    let (block, scale, watch) = (case.positive("sparse_block_size"), case.finite("scale_value"), Watch::default());
    let saved = saved(case, ["d_out", "out"], query, value_size, layout);
    let [mut dq, mut dk, mut dv, mut dq_rope, mut dk_rope] = ["query", "key", "value", "query_rope", "key_rope"]
        .map(|name| gradient(case.optional(name), query.dtype, layout));
    for ((query, key), key_head) in
        batch.sequences.iter().flat_map(|spans| (0..batch.key_heads).map(move |at| (spans, at)))
    {
        let (mut key_rows, mut value_rows) = (Fetched::default(), Fetched::default());
        for token in 0..query.len {
            let visible = if case.int("sparse_mode") == 3 { causal_keys(token, query.len, key.len) } else { key.len };
            let list = query.index(token, key_head % indices.shape()[2]);
            let listed = listed_keys(skips_holes(case), &indices, list, block, key.len, visible);
            let terms = 2 * batch.group + query.len + listed.len();
            for index in batch.heads_of(key_head).filter(|_| !listed.is_empty()).map(|head| query.index(token, head)) {
                let statistics = ["softmax_max", "softmax_sum"].map(|name| statistic(case, name, &batch, index));
                let saved = saved.each_ref().map(|view| view.row(&index));
                let row = Row::new(whole_query(case, &batch, &index), saved, statistics, scale, &watch);
                for &at in &listed {
                    let place = key.index(at, key_head);
                    let key_row = key_rows.get(at, || batch.stored.row(&place));
                    let [weight, slope] = row.against(&key_row, &value_rows.get(at, || values.row(&place)));
                    let value_sums = if case.optional("value").is_some() { &mut dv } else { &mut dk };
                    accumulate(value_sums.row(&place, value_size), weight, &row.d_out, terms);
                    for (own, theirs, columns) in
                        [(&mut dq, &mut dk, 0..size), (&mut dq_rope, &mut dk_rope, size..key_row.len())]
                    {
                        if !columns.is_empty() {
                            accumulate(own.row(&index, columns.len()), slope, &key_row[columns.clone()], terms);
                            accumulate(theirs.row(&place, columns.len()), slope, &row.query[columns], terms);
                        }
                    }
                }
            }
        }
    }
    Answer::from([dq, dk, dv, dq_rope, dk_rope]).open_if(watch.0.get())
}

pub fn sparse_mla_grad(case: &Case) -> Answer {
    let mut forward = case.as_call_of("sparse_flash_mla");
    if !case.flag("has_cmp_ratio") {
        forward.set("cmp_ratio", 1i64);
    }
    let (mla, query, watch) = (Mla::new(&forward), case.tensor("q"), Watch::default());
    let ([_, _, heads, size], layout) = (mla.queries.sizes(), mla.layout);
    let scale = if case.flag("has_softmax_scale") { case.finite("softmax_scale") } else { (size as f64).powf(-0.5) };
    let (saved, lse) =
        (saved(case, ["dout", "attn_out"], query, size, layout), case.tensor("softmax_lse").of(&[DType::F32]));
    let [mut dq, d_ori, d_cmp] =
        ["q", "ori_kv", "cmp_kv"].map(|name| gradient(case.optional(name), query.dtype, layout));
    let mut dsinks = case.optional("sinks").map_or(Expected::filled(DType::F32, &[0], 0.0), Expected::zeros_like);
    let mut caches = [d_ori, d_cmp];
    let mut means = ["ori_sparse_indices", "cmp_sparse_indices"].map(|name| match case.optional(name) {
        Some(lists) => Expected::filled(DType::F32, lists.shape(), 0.0).in_layout(layout, 0),
        None => Expected::filled(DType::F32, &[0], 0.0),
    });
    for (item, span) in mla.spans.iter().enumerate() {
        let mut fetched = [Fetched::default(), Fetched::default()];
        for token in 0..span.len {
            let sides: Vec<_> = mla.sides.iter().map(|side| mla.keys(&forward, side, [item, token])).collect();
            let terms = 2 * heads + span.len + sides.iter().map(Vec::len).sum::<usize>();
            for head in (0..heads).filter(|_| sides.iter().any(|keys| !keys.is_empty())) {
                let index = span.index(token, head);
                let statistics = [lse.at(&[index[0], 0, index[1], head][usize::from(layout == MIE_LAYOUT_TND)..]), 1.0];
                let saved = saved.each_ref().map(|view| view.row(&index));
                let row = Row::new(mla.queries.row(&index), saved, statistics, scale, &watch);
                if let Some(sinks) = &mla.sinks {
                    let weight = watch.weight(Approx::exact(sinks[head]), statistics);
                    accumulate(dsinks.row(&[head], 1), weight * row.delta, &[-1.0], 0);
                }
                for (number, (side, keys)) in mla.sides.iter().zip(&sides).enumerate() {
                    // The keys are those entries, in order, that are visible.
                    let mut slots = 0..;
                    for &at in keys {
                        let place = side.spans[item].index(at, 0);
                        let key_row = fetched[number].get(at, || side.stored.row(&place));
                        let [weight, slope] = row.against(&key_row, &key_row);
                        accumulate(dq.row(&index, size), slope, &key_row, terms);
                        accumulate(caches[number].row(&place, size), slope, &row.query, terms);
                        accumulate(caches[number].row(&place, size), weight, &row.d_out, terms);
                        if let Some(lists) = &side.indices {
                            let entry = |slot| [index[0], index[1], 0, slot];
                            let slot = slots.find(|&slot| lists.at(&entry(slot)) == at as f64).expect("it is listed");
                            accumulate(means[number].row(&entry(slot), 1), weight, &[1.0 / heads as f64], heads);
                        }
                    }
                }
            }
        }
    }
    let ([d_ori, d_cmp], [ori_means, cmp_means]) = (caches, means);
    Answer::from([dq, d_ori, d_cmp, dsinks, ori_means, cmp_means]).open_if(watch.0.get())
}

pub fn block_sparse_grad(case: &Case) -> Answer {
    let lengths = ["actual_seq_lengths", "actual_seq_lengths_kv"];
    let Blocks { batch, block, scale, .. } =
        Blocks::packed_or_padded(case, ["num_key_value_heads", "block_shape", "scale_value"], lengths);
    let (query, layout, size, watch) = (case.tensor("query").of(FLOATS), batch.layout, batch.size, Watch::default());
    let (values, saved) = (batch.values(case), saved(case, ["d_out", "attention_out"], query, size, layout));
    let (lse, mask) =
        (case.tensor("softmax_lse").of(&[DType::F32]).as_bsnd(layout, 0), case.optional("block_sparse_mask"));
    let [mut dq, mut dk, mut dv] =
        ["query", "key", "value"].map(|name| gradient(case.optional(name), query.dtype, layout));
    for (sequence, (query, key)) in batch.sequences.iter().enumerate() {
        for head in 0..batch.heads {
            let (mut key_rows, mut value_rows) = (Fetched::default(), Fetched::default());
            for token in 0..query.len {
                let is_kept = |at: &usize| {
                    mask.is_none_or(|mask| mask.at(&[sequence, head, token / block[0], at / block[1]]) != 0.0)
                };
                let (kept, index) = ((0..key.len).filter(is_kept).collect::<Vec<_>>(), query.index(token, head));
                if kept.is_empty() {
                    continue;
                }
                let saved = saved.each_ref().map(|view| view.row(&index));
                let row = Row::new(batch.queries.row(&index), saved, [lse.row(&index)[0], 1.0], scale, &watch);
                for at in kept {
                    let place = key.index(at, head / batch.group);
                    let key_row = key_rows.get(at, || batch.keys.row(&place));
                    let [weight, slope] = row.against(&key_row, &value_rows.get(at, || values.row(&place)));
                    accumulate(dq.row(&index, size), slope, &key_row, key.len);
                    accumulate(dk.row(&place, size), slope, &row.query, query.len * batch.group);
                    accumulate(dv.row(&place, size), weight, &row.d_out, query.len * batch.group);
                }
            }
        }
    }
    Answer::from([dq, dk, dv]).open_if(watch.0.get())
}
