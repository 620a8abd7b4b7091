//! The backward passes of softmax attention. Inputs that are not finite, or weights beyond f32, leave an answer open.

use std::cell::Cell;

use mie_ops::{MIE_LAYOUT_BSND, MIE_LAYOUT_TND};

use super::attention::{Dense, Seen};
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
    /// `d_out` and `out`.
    saved: [Vec<f64>; 2],
    statistics: [f64; 2],
    d_lse: Option<f64>,
    scale: f64,
    watch: &'a Watch,
}

impl Row<'_> {
    /// For each key its weight, and the gradient of its product with the query; and `d_out . out - d_lse`. A list
    /// also gives the dtype of `out`, and its sink.
    fn against(&self, keys: &[Seen], list: Option<(DType, Option<f64>)>) -> (Vec<[Approx; 2]>, Approx) {
        let (Self { saved: [d_out, out], watch, .. }, scale) = (self, self.scale);
        let term = |key: &Seen| {
            [watch.weight(key.score(&self.query, scale), self.statistics), watch.check(dot(d_out, &key.value))]
        };
        let (terms, given) = (keys.iter().map(term).collect::<Vec<_>>(), watch.check(dot(d_out, out)));
        let delta = list.map_or(given, |(dtype, sink)| self.remade(given, &terms, dtype, sink));
        let delta = self.d_lse.map_or(delta, |d_lse| watch.check(delta + Approx::exact(-d_lse)));
        (terms.into_iter().map(|[weight, dot]| [weight, weight * (dot + delta * -1.0) * scale]).collect(), delta)
    }

    /// `d_out . out` from the weights, if they sum to 1 and it differs from the `given` one only by a 16-bit rounding.
    fn remade(&self, given: Approx, terms: &[[Approx; 2]], dtype: DType, sink: Option<f64>) -> Approx {
        let last_place = match dtype {
            DType::Bf16 => 2f64.powi(-7),
            DType::F16 => 2f64.powi(-10),
            _ => return given,
        };
        // Only whether the total is near 1 matters, so a sink may be brought within range.
        let sink = sink.map(|sink| Approx::exact(sink.min(self.statistics[0] + 30.0).max(-1e4)));
        let sink = sink.map(|sink| Watch::default().weight(sink, self.statistics));
        let total: Approx = terms.iter().map(|&[weight, _]| weight).chain(sink).sum();
        let remade = terms.iter().map(|&[weight, dot]| weight * dot).sum::<Approx>() * total.recip();
        let sizes = self.saved.each_ref().map(|row| row.iter().map(|value| value.abs()).collect::<Vec<_>>());
        let size = dot(&sizes[0], &sizes[1]) * last_place;
        // By how much each condition holds.
        let margins = [
            Approx { value: 2f64.powi(-11) - (total.value - 1.0).abs(), ..total },
            size + Approx { value: -(remade.value - given.value).abs(), error: remade.error + given.error },
        ];
        let ([low, high], [given_low, given_high]) = (remade.ends(), given.ends());
        match margins.map(Approx::ends) {
            [[_, first], [_, second]] if first < 0.0 || second < 0.0 => given,
            [[first, _], [second, _]] if first >= 0.0 && second >= 0.0 => remade,
            _ => Approx::between(low.min(given_low), high.max(given_high)),
        }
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

fn d_lse(case: &Case) -> Option<&Array> {
    case.optional("d_lse").map(|d_lse| d_lse.of(&[DType::F32]))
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
    let sinks = case.optional("sinks").map(|sinks| sinks.of(FLOATS).shaped(&[batch.heads]).values());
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
            let fetch = |&at: &usize| {
                let place = key.index(at, key_head);
                let key = key_rows.get(at, || batch.stored.row(&place));
                Seen { place, key, value: value_rows.get(at, || values.row(&place)), bias: None }
            };
            let seen: Vec<_> = listed.iter().map(fetch).collect();
            for index in batch.heads_of(key_head).filter(|_| !listed.is_empty()).map(|head| query.index(token, head)) {
                let row = Row {
                    query: whole_query(case, &batch, &index),
                    saved: saved.each_ref().map(|view| view.row(&index)),
                    statistics: ["softmax_max", "softmax_sum"].map(|name| statistic(case, name, &batch, index)),
                    d_lse: d_lse(case).map(|_| statistic(case, "d_lse", &batch, index)),
                    scale,
                    watch: &watch,
                };
                let (gradients, _) =
                    row.against(&seen, Some((saved[1].dtype, sinks.as_ref().map(|sinks| sinks[index[2]]))));
                for (Seen { place, key: key_row, .. }, [weight, slope]) in seen.iter().zip(gradients) {
                    let value_sums = if case.optional("value").is_some() { &mut dv } else { &mut dk };
                    accumulate(value_sums.row(place, value_size), weight, &row.saved[0], terms);
                    for (own, theirs, columns) in
                        [(&mut dq, &mut dk, 0..size), (&mut dq_rope, &mut dk_rope, size..key_row.len())]
                    {
                        if !columns.is_empty() {
                            accumulate(own.row(&index, columns.len()), slope, &key_row[columns.clone()], terms);
                            accumulate(theirs.row(place, columns.len()), slope, &row.query[columns], terms);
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
    assert!(case.flag("has_softmax_scale") || size == 1, "the forward's default scale is not CANN's gradient's");
    let scale = if case.flag("has_softmax_scale") { case.finite("softmax_scale") } else { 1.0 };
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
            // Each key, with its side and its slot in that side's list.
            let (mut seen, mut origins) = (Vec::new(), Vec::new());
            for (number, side) in mla.sides.iter().enumerate() {
                // The keys are those entries, in order, that are visible.
                let [first, second, _] = span.index(token, 0);
                let mut entries = (0..).map(|slot| [first, second, 0, slot]);
                for at in mla.keys(&forward, side, [item, token]) {
                    let place = side.spans[item].index(at, 0);
                    let key = fetched[number].get(at, || side.stored.row(&place));
                    seen.push(Seen { place, value: key.clone(), key, bias: None });
                    origins.push((
                        number,
                        side.indices.as_ref().and_then(|lists| entries.find(|entry| lists.at(entry) == at as f64)),
                    ));
                }
            }
            let terms = 2 * heads + span.len + seen.len();
            // Without keys, the log-sum-exp is the sink.
            for head in (0..heads).filter(|_| !seen.is_empty() || d_lse(case).is_some()) {
                let (index, sink) = (span.index(token, head), mla.sinks.as_ref().map(|sinks| sinks[head]));
                let by_head = &[index[0], 0, index[1], head][usize::from(layout == MIE_LAYOUT_TND)..];
                let read = |view: &Array| if seen.is_empty() { Vec::new() } else { view.row(&index) };
                let row = Row {
                    query: read(&mla.queries),
                    saved: saved.each_ref().map(read),
                    statistics: [lse.at(by_head), 1.0],
                    d_lse: d_lse(case).map(|d_lse| d_lse.at(by_head)),
                    scale,
                    watch: &watch,
                };
                let (gradients, delta) = row.against(&seen, Some((saved[1].dtype, sink)));
                if let Some(sink) = sink {
                    let weight = watch.weight(Approx::exact(sink), row.statistics);
                    accumulate(dsinks.row(&[head], 1), weight * delta, &[-1.0], 0);
                }
                for ((key, &(side, entry)), [weight, slope]) in seen.iter().zip(&origins).zip(gradients) {
                    accumulate(dq.row(&index, size), slope, &key.key, terms);
                    accumulate(caches[side].row(&key.place, size), slope, &row.query, terms);
                    accumulate(caches[side].row(&key.place, size), weight, &row.saved[0], terms);
                    entry.inspect(|entry| accumulate(means[side].row(entry, 1), weight, &[1.0 / heads as f64], heads));
                }
            }
        }
    }
    let ([d_ori, d_cmp], [ori_means, cmp_means]) = (caches, means);
    Answer::from([dq, d_ori, d_cmp, dsinks, ori_means, cmp_means]).open_if(watch.0.get())
}

pub fn block_sparse_grad(case: &Case) -> Answer {
    let lengths = ["actual_seq_lengths", "actual_seq_lengths_kv"];
    let blocks = Blocks::packed_or_padded(case, ["num_key_value_heads", "block_shape", "scale_value"], lengths);
    let (mask, Blocks { batch, block, scale, .. }) = (blocks.mask(case), blocks);
    let (query, layout, size, watch) = (case.tensor("query").of(FLOATS), batch.layout, batch.size, Watch::default());
    let (values, saved) = (batch.values(case), saved(case, ["d_out", "attention_out"], query, size, layout));
    let lse = case.tensor("softmax_lse").of(&[DType::F32]).as_bsnd(layout, 0);
    let [mut dq, mut dk, mut dv] =
        ["query", "key", "value"].map(|name| gradient(case.optional(name), query.dtype, layout));
    for (sequence, (query, key)) in batch.sequences.iter().enumerate() {
        for head in 0..batch.heads {
            let (mut key_rows, mut value_rows) = (Fetched::default(), Fetched::default());
            for token in 0..query.len {
                let is_kept = |at: &usize| {
                    mask.is_none_or(|mask| mask.at(&[sequence, head, token / block[0], at / block[1]]) != 0.0)
                };
                let fetch = |at| {
                    let place = key.index(at, head / batch.group);
                    let key = key_rows.get(at, || batch.keys.row(&place));
                    Seen { place, key, value: value_rows.get(at, || values.row(&place)), bias: None }
                };
                let (seen, index) =
                    ((0..key.len).filter(is_kept).map(fetch).collect::<Vec<_>>(), query.index(token, head));
                if seen.is_empty() {
                    continue;
                }
                let row = Row {
                    query: batch.queries.row(&index),
                    saved: saved.each_ref().map(|view| view.row(&index)),
                    statistics: [lse.row(&index)[0], 1.0],
                    d_lse: d_lse(case).map(|d_lse| d_lse.as_bsnd(layout, 0).row(&index)[0]),
                    scale,
                    watch: &watch,
                };
                for (Seen { place, key: key_row, .. }, [weight, slope]) in seen.iter().zip(row.against(&seen, None).0) {
                    accumulate(dq.row(&index, size), slope, key_row, key.len);
                    accumulate(dk.row(place, size), slope, &row.query, query.len * batch.group);
                    accumulate(dv.row(place, size), weight, &row.saved[0], query.len * batch.group);
                }
            }
        }
    }
    Answer::from([dq, dk, dv]).open_if(watch.0.get())
}

/// Here a row that is not finite leaves open only its own gradient, and those of the keys that it sees.
pub fn attention_grad(case: &Case) -> Answer {
    let dense = Dense::new(case);
    let Dense { query, key, value, scale, .. } = &dense;
    let ([_, heads, queries, size], [_, key_heads, _, value_size]) = (query.sizes(), value.sizes());
    let saved = saved(case, ["d_out", "out"], query, value_size, MIE_LAYOUT_BSND);
    let statistics = case.tensor("statistics").of(&[DType::F32]).shaped(&ending_in(query.shape(), &[2]));
    let [mut dq, mut dk, mut dv] = [query, key, value].map(Expected::zeros_like);
    dense.for_each_row(|index, seen| {
        if seen.is_empty() {
            return;
        }
        let (watch, terms) = (Watch::default(), queries * heads / key_heads);
        let row = Row {
            query: query.row(&index),
            saved: saved.each_ref().map(|view| view.row(&index)),
            statistics: statistics.row(&index).try_into().expect("there are two"),
            d_lse: d_lse(case).map(|d_lse| d_lse.shaped(&query.shape()[..3]).at(&index)),
            scale: *scale,
            watch: &watch,
        };
        for (Seen { place, key, .. }, [weight, slope]) in seen.iter().zip(row.against(seen, None).0) {
            for (sums, factor, row, terms) in [
                (dq.row(&index, size), slope, &**key, seen.len()),
                (dk.row(place, size), slope, &row.query, terms),
                (dv.row(place, value_size), weight, &row.saved[0], terms),
            ] {
                if watch.0.get() { sums.fill(Approx::ANY) } else { accumulate(sums, factor, row, terms) }
            }
        }
    });
    [dq, dk, dv].into()
}
