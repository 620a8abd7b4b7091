//! Where each sequence's tokens lie, in every layout.

use std::collections::BTreeMap;
use std::rc::Rc;

use mie_ops::{MIE_LAYOUT_BNSD, MIE_LAYOUT_BSH, MIE_LAYOUT_BSND, MIE_LAYOUT_PA_BSND, MIE_LAYOUT_TND};

use crate::dtype::{FLOATS, INDICES};
use crate::stored::Stored;
use crate::{Array, Case};

/// The tokens of one sequence in an `[items, tokens, heads, size]` view.
#[derive(Clone)]
pub struct Span {
    pub len: usize,
    item: usize,
    start: usize,
    /// The block table and the page size.
    pages: Option<(Array, usize)>,
}

impl Span {
    pub fn index(&self, token: usize, head: usize) -> [usize; 3] {
        assert!(token < self.len, "token {token} lies outside a sequence of {}", self.len);
        match &self.pages {
            Some((table, size)) => [table.count(&[self.item, token / size]), token % size, head],
            None => [self.item, self.start + token, head],
        }
    }

    pub fn rows(&self, view: &Array, head: usize) -> Vec<Vec<f64>> {
        (0..self.len).map(|token| view.row(&self.index(token, head))).collect()
    }

    /// A length must not run on into a table's unused entries, which repeat a block, unless the whole row is one block.
    pub fn assert_ends_in_own_page(&self, view: &Array) {
        let Some((table, size)) = self.pages.as_ref().filter(|_| self.len > 0) else { return };
        let (block, end) = (|entry| table.peek(&[self.item, entry]), (self.len - 1) / size);
        let is_last = |entry| block(entry) == block(end);
        let is_repeated = (0..end).any(is_last) && (0.0..view.shape()[0] as f64).contains(&block(end));
        assert!(!is_repeated || (0..table.distinct_columns()).all(is_last), "a length reaches unused entries");
    }

    /// Spans that each begin their item.
    fn padded(view: &Array, lengths: Vec<usize>) -> Vec<Self> {
        assert!(lengths.len() == view.shape()[0] && lengths.iter().all(|&len| len <= view.shape()[1]));
        lengths.into_iter().enumerate().map(|(item, len)| Self { len, item, start: 0, pages: None }).collect()
    }

    /// Spans that end at running totals.
    fn packed(view: &Array, ends: &[usize]) -> Vec<Self> {
        let starts = [0].iter().chain(ends);
        let span = |(&start, &end): (&usize, &usize)| {
            assert!(start <= end && end <= view.shape()[1]);
            Self { len: end - start, item: 0, start, pages: None }
        };
        starts.zip(ends).map(span).collect()
    }

    pub fn from_offsets(view: &Array, offsets: &Array) -> Vec<Self> {
        let offsets = counts(offsets);
        assert_eq!(offsets[0], 0);
        Self::packed(view, &offsets[1..])
    }

    /// From offsets, or else one to an item. Lengths shorten either.
    pub fn placed(view: &Array, offsets: Option<&Array>, lengths: Option<&Array>) -> Vec<Self> {
        let [items, tokens, ..] = view.sizes::<4>();
        let whole = offsets
            .map_or_else(|| Self::padded(view, vec![tokens; items]), |offsets| Self::from_offsets(view, offsets));
        let Some(lengths) = lengths.map(counts) else { return whole };
        assert!(lengths.len() == whole.len() && whole.iter().zip(&lengths).all(|(span, &len)| len <= span.len));
        whole.into_iter().zip(lengths).map(|(span, len)| Self { len, ..span }).collect()
    }

    pub fn paged(view: &Array, table: &Array, lengths: Vec<usize>) -> Vec<Self> {
        let ([batch, width], size) = (table.of(INDICES).sizes(), view.shape()[1]);
        assert!(lengths.len() == batch && lengths.iter().all(|len| len.div_ceil(size) <= width));
        let span = |(item, len)| Self { len, item, start: 0, pages: Some((table.clone(), size)) };
        lengths.into_iter().enumerate().map(span).collect()
    }
}

/// The totals of packed `spans` must not make as much sense as lengths. `other` is the other side of an attention.
pub fn assert_unlike_lengths(view: &Array, spans: &[Span], other: Option<&[Span]>) {
    let (rows, totals) = (view.shape()[1], spans.iter().map(|span| span.start + span.len));
    let (last, sum) = (totals.clone().next_back().unwrap_or(0), totals.clone().sum::<usize>());
    let other = other.unwrap_or_default();
    let totals_are_odd = sum == rows || spans.iter().zip(other).any(|(own, other)| own.len == 0 && other.len > 0);
    let lengths_are_sound = totals.zip(other).all(|(length, other)| length == 0 || other.len > 0);
    assert!(!(last < sum && sum <= rows && totals_are_odd && lengths_are_sound), "totals may be lengths");
}

pub fn counts(tensor: &Array) -> Vec<usize> {
    let [len] = tensor.of(INDICES).sizes();
    (0..len).map(|at| tensor.count(&[at])).collect()
}

/// Rows that are read when first needed.
#[derive(Default)]
pub struct Fetched(BTreeMap<usize, Rc<Vec<f64>>>);

impl Fetched {
    pub fn get(&mut self, token: usize, read: impl FnOnce() -> Vec<f64>) -> Rc<Vec<f64>> {
        self.0.entry(token).or_insert_with(|| read().into()).clone()
    }
}

/// Queries and keys as `[items, tokens, heads, size]`, and the spans of both for each sequence.
pub struct Batch {
    pub layout: i64,
    pub queries: Array,
    pub keys: Array,
    /// The keys with their scales and rope.
    pub stored: Stored,
    pub sequences: Vec<(Span, Span)>,
    pub heads: usize,
    pub key_heads: usize,
    pub group: usize,
    pub size: usize,
}

impl Batch {
    pub fn new(layout: i64, [queries, keys]: [Array; 2], spans: [Vec<Span>; 2]) -> Self {
        Self::over(layout, queries, Stored::plain(keys), spans)
    }

    fn over(layout: i64, queries: Array, stored: Stored, [query_spans, key_spans]: [Vec<Span>; 2]) -> Self {
        let (keys, (key_size, dtype)) = (stored.rows.clone(), stored.parts()[0]);
        let ([.., heads, size], key_heads) = (queries.sizes::<4>(), keys.shape()[2]);
        assert!(queries.dtype == dtype || (stored.is_quantised() && FLOATS.contains(&queries.dtype)));
        assert!(size == key_size && heads.is_multiple_of(key_heads));
        assert_eq!(query_spans.len(), key_spans.len());
        if layout == MIE_LAYOUT_TND {
            assert_unlike_lengths(&queries, &query_spans, Some(&key_spans));
            if key_spans.iter().all(|span| span.pages.is_none()) {
                assert_unlike_lengths(&keys, &key_spans, Some(&query_spans));
            }
        }
        let sequences = query_spans.into_iter().zip(key_spans).collect();
        Self { layout, queries, keys, stored, sequences, heads, key_heads, group: heads / key_heads, size }
    }

    /// The layouts of the indexer and sparse flash attention, given the names of the arguments that differ.
    pub fn deepseek(case: &Case, [query_layout, key_layout, key_lengths]: [&str; 3]) -> Self {
        let layout = case.one_of(query_layout, &[MIE_LAYOUT_BSND, MIE_LAYOUT_TND]);
        let (key_layout, table) =
            (case.one_of(key_layout, &[layout, MIE_LAYOUT_PA_BSND]), case.optional("block_table"));
        assert_eq!(table.is_some(), key_layout == MIE_LAYOUT_PA_BSND);
        case.one_of("sparse_mode", &[0, 3]);
        for band in ["pre_tokens", "next_tokens"].into_iter().filter(|name| case.has(name)) {
            case.one_of(band, &[i64::MAX]);
        }
        let spans = |view: &Array, layout, lengths: &str| match (layout, case.optional(lengths).map(counts)) {
            (MIE_LAYOUT_BSND, lengths) => Span::padded(view, lengths.unwrap_or(vec![view.shape()[1]; view.shape()[0]])),
            (MIE_LAYOUT_TND, Some(ends)) => Span::packed(view, &ends),
            (_, lengths) => Span::paged(view, case.tensor("block_table"), lengths.expect("lengths are missing")),
        };
        let queries = case.tensor("query").as_bsnd(layout, 0);
        let (format, formats) = if case.has("key_format") {
            ("key_format", &["index_fp8"][..])
        } else {
            ("kv_format", &["mla_fp8", "npu_mla"][..])
        };
        let stored =
            Stored::new(case, ["key", "key_dequant_scale", "key_rope", format], formats, key_layout, queries.dtype);
        let spans = [spans(&queries, layout, "actual_seq_lengths_query"), spans(&stored.rows, key_layout, key_lengths)];
        Self::over(layout, queries, stored, spans)
    }

    /// The layouts of the diffusion operators, with lengths that are never running totals. Only BSH needs `heads`.
    pub fn diffusion(case: &Case, layout: i64, heads: [usize; 2], lengths: [Vec<usize>; 2]) -> Self {
        let views = [case.tensor("query").as_bsnd(layout, heads[0]), case.tensor("key").as_bsnd(layout, heads[1])];
        let spans = [0, 1].map(|side| {
            let ([items, tokens, ..], lengths) = (views[side].sizes::<4>(), &lengths[side]);
            if layout != MIE_LAYOUT_TND {
                return Span::padded(
                    &views[side],
                    if lengths.is_empty() { vec![tokens; items] } else { lengths.clone() },
                );
            }
            assert_eq!(lengths.iter().sum::<usize>(), tokens);
            Span::packed(&views[side], &(1..=lengths.len()).map(|end| lengths[..end].iter().sum()).collect::<Vec<_>>())
        });
        Self::new(layout, views, spans)
    }

    /// [`Self::diffusion`] for the estimate and its consumer.
    pub fn estimated(case: &Case) -> Self {
        let layout = case.one_of("input_layout", &[MIE_LAYOUT_BNSD, MIE_LAYOUT_BSND, MIE_LAYOUT_BSH]);
        let items = case.tensor("query").of(FLOATS).shape()[0];
        let heads = ["num_heads", "num_key_value_heads"].map(|name| case.positive(name));
        let lengths = ["actual_seq_lengths", "actual_seq_lengths_kv"]
            .map(|name| if items > 0 { case.sizes(name) } else { Vec::new() });
        let lengths = lengths.map(|list| if list.len() == 1 { list.repeat(items) } else { list });
        let batch = Self::diffusion(case, layout, heads, lengths);
        assert_eq!([batch.heads, batch.key_heads], heads);
        batch
    }

    /// The values of a diffusion operator.
    pub fn values(&self, case: &Case) -> Array {
        let key = case.tensor("key");
        case.tensor("value").of(&[key.dtype]).shaped(key.shape()).as_bsnd(self.layout, self.key_heads)
    }

    /// The query heads that share a key head.
    pub fn heads_of(&self, key_head: usize) -> std::ops::Range<usize> {
        key_head * self.group..(key_head + 1) * self.group
    }
}

/// The keys at or before a query, when the last query is at the last key.
pub fn causal_keys(token: usize, queries: usize, keys: usize) -> usize {
    (keys + token + 1).saturating_sub(queries)
}
