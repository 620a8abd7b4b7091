//! Attention over the indexer's picks, and over a sliding window.

use std::rc::Rc;

use mie_ops::{MIE_LAYOUT_PA_BSND, MIE_LAYOUT_TND, MIE_UNSET};

use super::ending_in;
use super::sequences::{Batch, Fetched, Span, causal_keys, counts};
use super::softmax::Softmax;
use crate::approx::{Approx, dot};
use crate::dtype::{FLOATS, INDICES};
use crate::expected::{Answer, Expected};
use crate::stored::Stored;
use crate::{Array, Case, DType};

/// The visible keys of the blocks that one row of `indices` lists, up to its first -1 unless holes are skipped.
pub fn listed_keys(
    skip_holes: bool,
    indices: &Array,
    [item, token, list]: [usize; 3],
    block: usize,
    stored: usize,
    visible: usize,
) -> Vec<usize> {
    let entries = (0..indices.shape()[3]).map(|slot| indices.at(&[item, token, list, slot]));
    let keys = |entry: f64| {
        assert!(entry >= 0.0 && (entry as usize) < stored.div_ceil(block), "index {entry} is not stored");
        entry as usize * block..((entry as usize + 1) * block).min(visible)
    };
    entries.take_while(|&entry| skip_holes || entry != -1.0).filter(|&entry| entry != -1.0).flat_map(keys).collect()
}

pub fn skips_holes(case: &Case) -> bool {
    case.has("skip_holes") && case.one_of("skip_holes", &[MIE_UNSET, 0, 1]) != 0
}

pub fn sparse_flash(case: &Case) -> Answer {
    let batch = Batch::deepseek(case, ["layout_query", "layout_kv", "actual_seq_lengths_kv"]);
    let (query_tensor, keys) = (case.tensor("query").of(FLOATS), &batch.stored);
    if let Some(value) = case.optional("value").filter(|_| keys.packing.is_some() && !keys.rows.geometry.is_empty()) {
        assert!(Rc::ptr_eq(&value.storage, &keys.rows.storage), "a packed cache holds the values");
    }
    let names = ["value", "value_dequant_scale", "", ""];
    let values = keys
        .packing
        .map_or_else(|| Stored::new(case, names, &[], case.int("layout_kv"), query_tensor.dtype), |_| keys.clone());
    assert!(
        values.rows.shape()[..3] == keys.rows.shape()[..3]
            && (values.is_quantised() || values.rows.dtype == query_tensor.dtype)
    );
    let rope = case.optional("query_rope").map(|rope| rope.of(&[query_tensor.dtype]).as_bsnd(batch.layout, 0));
    assert!(rope.iter().all(|rope| rope.shape()[..3] == batch.queries.shape()[..3]));
    assert_eq!(rope.as_ref().map_or(0, |rope| rope.shape()[3]), keys.parts()[2].0);
    let queries = Stored { rope, ..Stored::plain(batch.queries.clone()) };
    let indices = case.tensor("sparse_indices").of(INDICES).as_bsnd(batch.layout, 0);
    let ([items, tokens, lists, _], size) = (indices.sizes(), values.parts()[0].0);
    assert!([items, tokens] == batch.queries.shape()[..2] && (lists == 1 || lists == batch.key_heads));
    let sinks = case.optional("sinks").map(|sinks| sinks.of(FLOATS).shaped(&[batch.heads]).values());
    let (block, scale) = (case.positive("sparse_block_size"), case.finite("scale_value"));
    let (causal, skip_holes) = (case.int("sparse_mode") == 3, skips_holes(case));
    case.one_of("attention_mode", &[0, 2]);

    let mut out =
        Expected::filled(query_tensor.dtype, &ending_in(query_tensor.shape(), &[size]), 0.0).in_layout(batch.layout, 0);
    let skipped = usize::from(batch.layout == MIE_LAYOUT_TND);
    let statistic = || Expected::filled(DType::F32, &[items, batch.key_heads, tokens, batch.group][skipped..], 0.0);
    let (mut max, mut sum) = (statistic(), statistic());
    for (query, key) in &batch.sequences {
        for key_head in 0..batch.key_heads {
            let (mut key_rows, mut value_rows) = (Fetched::default(), Fetched::default());
            for token in 0..query.len {
                let visible = if causal { causal_keys(token, query.len, key.len) } else { key.len };
                let fetch = |at| {
                    let index = key.index(at, key_head);
                    (key_rows.get(at, || keys.row(&index)), value_rows.get(at, || values.values(&index)))
                };
                let listed =
                    listed_keys(skip_holes, &indices, query.index(token, key_head % lists), block, key.len, visible);
                let rows: Vec<_> = listed.into_iter().map(fetch).collect();
                for head in batch.heads_of(key_head).filter(|_| visible > 0 || !causal) {
                    let (index, sink) = (query.index(token, head), sinks.as_ref().map(|sinks| sinks[head]));
                    let query_row = queries.row(&index);
                    let scores: Vec<_> = rows.iter().map(|(key, _)| dot(&query_row, key) * scale).collect();
                    let softmax = Softmax::new(&scores, sink);
                    out.put(&index, &softmax.mix(case, rows.iter().map(|(_, value)| &**value), size));
                    let statistics = match sink {
                        _ if !rows.is_empty() => [softmax.max, softmax.sum],
                        Some(f64::INFINITY) => [softmax.max, softmax.sum],
                        Some(sink) if sink.is_finite() => [sink, 1.0].map(Approx::exact).map(|value| value.rounded(2)),
                        Some(_) => {
                            out.allow_nan(&index, size);
                            [Approx::ANY; 2]
                        }
                        None => [Approx::exact(0.0); 2],
                    };
                    let index = &[index[0], key_head, index[1], head % batch.group][skipped..];
                    max.put(index, &statistics[..1]);
                    sum.put(index, &statistics[1..]);
                }
            }
        }
    }
    let wanted = case.flag("return_softmax_lse");
    Answer::from([out, max.only_if(wanted), sum.only_if(wanted)]).open_if(keys.is_wild.get() || values.is_wild.get())
}

/// The second cache of `sparse_window_attention`.
struct Compressed {
    rows: Array,
    spans: Vec<Span>,
    ratio: usize,
    indices: Option<Array>,
}

impl Compressed {
    fn new(case: &Case, batch: &Batch) -> Self {
        let (rows, ratio) = (case.tensor("cmp_kv").of(&[batch.keys.dtype]).clone(), case.positive("cmp_ratio"));
        assert_eq!(rows.sizes::<4>()[2..], [1, batch.size]);
        let lengths = batch.sequences.iter().map(|(_, key)| key.len / ratio).collect();
        let indices = case.optional("cmp_sparse_indices").map(|indices| indices.of(INDICES).as_bsnd(MIE_LAYOUT_TND, 0));
        assert!(indices.iter().all(|indices| indices.shape()[1..3] == [batch.queries.shape()[1], 1]));
        Self { spans: Span::paged(&rows, case.tensor("cmp_block_table"), lengths), rows, ratio, indices }
    }
}

/// pypto's table has a row for each token and head, set in the second of four blocks moved right by the token.
fn assert_is_window_table(mask: &Array) {
    let ([rows, columns], flags) = (mask.of(&[DType::Bool]).sizes(), mask.values());
    assert!(columns > 0 && columns.is_multiple_of(4));
    let is_set = |at: usize, heads: usize| {
        (at % columns).checked_sub(at / columns / heads).is_some_and(|column| column / (columns / 4) == 1)
    };
    let fits = |heads| {
        rows.is_multiple_of(heads) && flags.iter().enumerate().all(|(at, &flag)| (flag != 0.0) == is_set(at, heads))
    };
    assert!((1..=rows.max(1)).any(fits), "the mask would be ignored");
}

pub fn window(case: &Case) -> Answer {
    let views =
        [case.tensor("q").of(FLOATS).as_bsnd(MIE_LAYOUT_TND, 0), case.tensor("ori_kv").as_bsnd(MIE_LAYOUT_PA_BSND, 0)];
    let spans = [
        Span::from_offsets(&views[0], case.tensor("cu_seqlens_q")),
        Span::paged(&views[1], case.tensor("ori_block_table"), counts(case.tensor("seqused_kv"))),
    ];
    let batch = Batch::new(MIE_LAYOUT_TND, views, spans);
    assert_eq!(batch.key_heads, 1);
    let (sinks, window) = (case.tensor("sinks").of(FLOATS).shaped(&[batch.heads]).values(), case.positive("win_size"));
    case.optional("mask").into_iter().for_each(assert_is_window_table);
    let compressed = case.has("cmp_kv").then(|| Compressed::new(case, &batch));
    let skip_holes = skips_holes(case);
    let has_scale = compressed.is_some() && case.flag("has_scale");
    let (dtype, scale) =
        (batch.keys.dtype, if has_scale { case.finite("scale") } else { (batch.size as f64).powf(-0.5) });

    let mut out = Expected::zeros_like(case.tensor("q")).in_layout(MIE_LAYOUT_TND, 0);
    for (item, (query, key)) in batch.sequences.iter().enumerate() {
        let (mut recent, mut older) = (Fetched::default(), Fetched::default());
        for token in 0..query.len {
            let end = causal_keys(token, query.len, key.len);
            let in_window = end.saturating_sub(window)..end;
            let mut rows: Vec<_> = in_window.map(|at| recent.get(at, || batch.keys.row(&key.index(at, 0)))).collect();
            if let Some(Compressed { rows: cache, spans, ratio, indices }) = &compressed {
                let (span, visible) = (&spans[item], end / ratio);
                span.assert_ends_in_own_page(cache);
                let listed = |indices| listed_keys(skip_holes, indices, query.index(token, 0), 1, span.len, visible);
                let picks = indices.as_ref().map_or_else(|| (0..visible).collect(), listed);
                rows.extend(picks.into_iter().map(|at| older.get(at, || cache.row(&span.index(at, 0)))));
            }
            for (head, &sink) in sinks.iter().enumerate() {
                let index = query.index(token, head);
                let query_row = batch.queries.row(&index);
                let scores: Vec<_> = rows.iter().map(|row| dot(&query_row, row) * scale).collect();
                let mut softmax = Softmax::new(&scores, Some(sink));
                if compressed.is_none() {
                    for weight in softmax.weights.iter_mut().filter(|weight| weight.error.is_finite()) {
                        *weight = weight.stored_as(dtype);
                    }
                }
                out.put(&index, &softmax.mix(case, rows.iter().map(|row| &**row), batch.size));
                if sink.is_nan() {
                    out.allow_nan(&index, batch.size);
                }
            }
        }
    }
    [out].into()
}
