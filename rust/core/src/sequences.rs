//! Where each sequence of a batch lies: lengths, offsets and block tables, and the checks on their contents.

use std::ops::Range;

use crate::check::{grouped_heads, one_of};
use crate::{DType, Layout, Matrix, Result, Tensor, ensure, invalid, limits, try_collect};

/// Tokens `start..start + len` of one item of an `[items, tokens, ..]` view. In a paged cache, `item` is the row of
/// the block table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span {
    pub item: usize,
    pub start: usize,
    pub len: usize,
}

impl Span {
    pub fn end(&self) -> usize {
        self.start + self.len
    }

    /// One head's `[len, size]` matrix in an `[items, tokens, heads, size]` view.
    #[inline]
    pub fn head<'a, Access: Copy>(&self, view: &Tensor<'a, Access>, head: usize) -> Matrix<'a, Access> {
        view.head_rows(self.item, head).slice_rows(self.start..self.end())
    }

    /// One token's `[heads, size]` matrix in an `[items, tokens, heads, size]` view.
    #[inline]
    pub fn token<'a, Access: Copy>(&self, view: &Tensor<'a, Access>, token: usize) -> Matrix<'a, Access> {
        view.matrix(&[self.item, self.start + token])
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sequence {
    pub query: Span,
    pub key: Span,
}

impl Sequence {
    /// The keys up to and including a query's own, with the last query at the last key.
    pub fn causal_keys(&self, token: usize) -> usize {
        (self.key.len + token + 1).saturating_sub(self.query.len)
    }

    pub(crate) fn zip(queries: Vec<Span>, keys: Vec<Span>) -> Result<Vec<Self>> {
        try_collect(queries.into_iter().zip(keys).map(|(query, key)| Ok(Self { query, key })))
    }
}

/// Spans from one length per item. `bound` says what holds `capacity` tokens.
pub(crate) fn spans_from_lengths(
    name: &str,
    lengths: impl Iterator<Item = i64>,
    capacity: usize,
    bound: &str,
) -> Result<Vec<Span>> {
    try_collect(lengths.enumerate().map(|(item, len)| {
        ensure!(len >= 0, "{name}[{item}] is {len}, but lengths must not be negative");
        let len = len as usize;
        ensure!(len <= limits::TOKENS, "{name}[{item}] is {len}, but the limit is {} tokens", limits::TOKENS);
        ensure!(len <= capacity, "{name}[{item}] is {len}, but {bound} holds only {capacity} tokens");
        Ok(Span { item, start: 0, len })
    }))
}

/// Spans of a packed view from running totals, which begin at index `first` of `totals`.
fn spans_from_totals(totals: &Tensor, first: usize, packed: &Tensor) -> Result<Vec<Span>> {
    let (name, tokens) = (totals.name(), packed.size(1));
    let mut start = 0;
    try_collect(totals.line(0).ints(0).enumerate().skip(first).map(|(at, end)| {
        ensure!(end >= start as i64, "{name}[{at}] is {end}, but running totals must not decrease from {start}");
        let len = end as usize - start;
        ensure!(end as usize <= tokens, "{name}[{at}] is {end}, but {} has only {tokens} tokens", packed.name());
        ensure!(len <= limits::TOKENS, "{name}[{at}] ends {len} tokens, but the limit is {}", limits::TOKENS);
        start += len;
        Ok(Span { item: 0, start: start - len, len })
    }))
}

/// Spans of a packed view from `[B + 1]` offsets.
pub(crate) fn spans_from_offsets(offsets: &Tensor, packed: &Tensor) -> Result<Vec<Span>> {
    let first = offsets.line(0).int(0, 0);
    ensure!(first == 0, "{}[0] is {first}, but offsets must start at 0", offsets.name());
    spans_from_totals(offsets, 1, packed)
}

/// Keys or values, stored in order or in pages.
#[derive(Debug, Clone, Copy)]
pub struct Cache<'a> {
    /// `[items or pages, tokens, heads, size]`
    pub rows: Tensor<'a>,
    /// `[B, pages per sequence]`
    pub table: Option<Tensor<'a>>,
}

impl<'a> Cache<'a> {
    pub(crate) fn paged(rows: Tensor<'a>, table: Tensor<'a>, batch: usize) -> Result<Self> {
        table.expect_dtype(DType::INDICES)?;
        table.expect_rank(2, "[B, blocks per sequence]")?;
        table.expect_size(0, "batch size", batch..=batch)?;
        Ok(Self { rows, table: Some(table) })
    }

    /// The most tokens that one sequence can have.
    pub fn capacity(&self) -> usize {
        self.table.map_or(1, |table| table.size(1)).saturating_mul(self.rows.size(1))
    }

    /// Spans from one length per sequence.
    pub(crate) fn spans(&self, lengths: &Tensor) -> Result<Vec<Span>> {
        let bound = self.table.unwrap_or(self.rows).name();
        spans_from_lengths(lengths.name(), lengths.line(0).ints(0), self.capacity(), bound)
    }

    /// Checks the table entries through which `positions` are read, and no others.
    pub(crate) fn check_pages(&self, span: &Span, positions: Range<usize>) -> Result<()> {
        let Some(table) = self.table.as_ref().filter(|_| !positions.is_empty()) else { return Ok(()) };
        let (entries, pages, page_size) = (table.matrix(&[]), self.rows.size(0), self.rows.size(1));
        for entry in positions.start / page_size..positions.end.div_ceil(page_size) {
            let page = entries.int(span.item, entry);
            let (name, item, cache) = (table.name(), span.item, self.rows.name());
            ensure!(
                (0..pages as i64).contains(&page),
                "{name}[{item}][{entry}] is {page}, but {cache} has {pages} blocks"
            );
        }
        Ok(())
    }

    /// The stretches of `positions` that lie together, each as an item of `rows` and a range of its tokens.
    #[inline]
    pub fn runs(&self, span: Span, positions: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> + use<'a> {
        let (table, page_size) = (self.table.as_ref().map(|table| table.matrix(&[])), self.rows.size(1));
        let Range { mut start, end } = positions;
        std::iter::from_fn(move || {
            if start >= end {
                return None;
            }
            let (item, first) = match &table {
                Some(table) => (table.int(span.item, start / page_size) as usize, start % page_size),
                None => (span.item, span.start + start),
            };
            let len = (end - start).min(page_size - first);
            start += len;
            Some((item, first..first + len))
        })
    }
}

/// Queries and keys in the layouts of the indexer and sparse flash attention.
#[derive(Debug, Clone, Copy)]
pub struct Batch<'a> {
    /// The number of sequences.
    pub size: usize,
    /// Query heads per key head.
    pub group: usize,
    /// `[items, tokens, heads, size]`
    pub queries: Tensor<'a>,
    pub keys: Cache<'a>,
    query: Side<'a>,
    key: Side<'a>,
}

/// The arguments that place the queries, or the keys.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Side<'a> {
    tensor: Tensor<'a>,
    layout: Layout,
    lengths: Option<Tensor<'a>>,
    layout_name: &'static str,
    lengths_name: &'static str,
}

impl<'a> Side<'a> {
    pub fn new(
        tensor: Tensor<'a>,
        (layout_name, layout): (&'static str, Layout),
        (lengths_name, lengths): (&'static str, Option<Tensor<'a>>),
    ) -> Self {
        Self { tensor, layout, lengths, layout_name, lengths_name }
    }

    fn required_lengths(&self) -> Result<Tensor<'a>> {
        self.lengths.ok_or_else(|| invalid!("{} is missing, but layout {} needs it", self.lengths_name, self.layout))
    }

    fn spans(&self, cache: &Cache) -> Result<Vec<Span>> {
        let Some(lengths) = &self.lengths else {
            let whole = |item| Ok(Span { item, start: 0, len: cache.rows.size(1) });
            return try_collect((0..cache.rows.size(0)).map(whole));
        };
        if self.layout == Layout::Tnd { spans_from_totals(lengths, 0, &cache.rows) } else { cache.spans(lengths) }
    }
}

impl<'a> Batch<'a> {
    pub(crate) fn check(query: Side<'a>, key: Side<'a>, block_table: Option<Tensor<'a>>) -> Result<Self> {
        one_of(query.layout_name, query.layout, &[Layout::Bsnd, Layout::Tnd])?;
        one_of(key.layout_name, key.layout, &[query.layout, Layout::PaBsnd])?;
        let queries = query.layout.checked_view(query.tensor, 0)?;
        let rows = key.layout.checked_view(key.tensor, 0)?;
        queries.expect_dtype(DType::FLOATS)?;
        rows.expect_dtype_of(&queries)?;
        let group = grouped_heads(&queries, &rows)?;

        let mut size = queries.size(0);
        if query.layout == Layout::Tnd {
            let totals = query.required_lengths()?;
            totals.expect_rank(1, "[B]")?;
            totals.expect_size(0, "length", 0..=limits::SEQUENCES)?;
            size = totals.size(0);
        }
        if key.layout == Layout::Bsnd {
            rows.expect_size(0, "batch size", size..=size)?;
        } else {
            key.required_lengths()?;
        }
        for lengths in [query.lengths, key.lengths].iter().flatten() {
            lengths.expect_integers(size)?;
        }
        let keys = match (key.layout, block_table) {
            (Layout::PaBsnd, Some(table)) => Cache::paged(rows, table, size)?,
            (Layout::PaBsnd, None) => return Err(invalid!("block_table is missing, but layout PA_BSND needs it")),
            (layout, Some(_)) => {
                return Err(invalid!("block_table is given, but {} is {layout}, not PA_BSND", key.layout_name));
            }
            (_, None) => Cache { rows, table: None },
        };
        Ok(Self { size, group, queries, keys, query, key })
    }

    pub fn key_heads(&self) -> usize {
        self.keys.rows.size(2)
    }

    pub fn head_size(&self) -> usize {
        self.queries.size(3)
    }

    /// Reads and checks the lengths.
    pub(crate) fn sequences(&self) -> Result<Vec<Sequence>> {
        Sequence::zip(self.query.spans(&Cache { rows: self.queries, table: None })?, self.key.spans(&self.keys)?)
    }

    /// How a query token is indexed in the caller's tensors, for messages.
    pub(crate) fn token_index(&self, span: &Span, token: usize) -> String {
        match self.query.layout {
            Layout::Tnd => format!("[{}]", span.start + token),
            _ => format!("[{}][{token}]", span.item),
        }
    }
}
