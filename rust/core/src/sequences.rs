//! Where each sequence of a batch lies: lengths, offsets and block tables, and the checks on their contents.

use std::ops::{Deref, Range};

use crate::check::{BatchSize, in_range};
use crate::totals::Totals;
use crate::{Error, Matrix, Parts, Result, Stacked, Tensor, ensure, invalid, limits, try_collect};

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

    /// Some heads of some tokens, token by token.
    #[inline]
    pub fn tokens<'a, Access: Copy>(
        &self,
        view: &Tensor<'a, Access>,
        [tokens, heads]: [Range<usize>; 2],
    ) -> Stacked<'a, Access> {
        view.stacked(self.item, [self.start + tokens.start..self.start + tokens.end, heads], false)
    }

    /// The same rows, head by head.
    #[inline]
    pub fn heads<'a, Access: Copy>(
        &self,
        view: &Tensor<'a, Access>,
        [tokens, heads]: [Range<usize>; 2],
    ) -> Stacked<'a, Access> {
        view.stacked(self.item, [self.start + tokens.start..self.start + tokens.end, heads], true)
    }

    /// The number of a row among all those of an `[items, tokens, heads, size]` view, as [`Tensor::line`] counts.
    #[inline]
    pub fn row_number<Access: Copy>(&self, view: &Tensor<Access>, token: usize, head: usize) -> usize {
        (self.item * view.size(1) + self.start + token) * view.size(2) + head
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

/// Where sequences lie: from `[B + 1]` offsets in a packed view, or else one to an item. `[B]` lengths shorten them.
#[derive(Debug, Clone, Copy)]
pub struct Placement<'a> {
    pub offsets: Option<Tensor<'a>>,
    pub lengths: Option<Tensor<'a>>,
}

impl<'a> Placement<'a> {
    pub(crate) fn totals<'t>(&'t self, packed: &'t Tensor<'a>) -> Option<Totals<'t, 'a>> {
        self.offsets.as_ref().map(|offsets| Totals::of_offsets(offsets, packed))
    }

    pub(crate) fn spans(&self, cache: &Cache) -> Result<Vec<Span>> {
        let Some(offsets) = &self.offsets else { return cache.spans(self.lengths.as_ref()) };
        let mut spans = Totals::of_offsets(offsets, &cache.rows).spans()?;
        let Some(lengths) = &self.lengths else { return Ok(spans) };
        for (at, (span, len)) in spans.iter_mut().zip(lengths.line(0).ints(0)).enumerate() {
            let bound = |error: Error| error.hint(format_args!("{} leaves no more room", offsets.name()));
            span.len = in_range(format_args!("{}[{at}]", lengths.name()), len, 0..=span.len).map_err(bound)?;
        }
        Ok(spans)
    }
}

/// Keys or values, stored in order or in pages.
#[derive(Debug, Clone, Copy)]
pub struct Cache<'a> {
    /// Each `[items or pages, tokens, heads, size]`.
    pub parts: Parts<'a>,
    /// `[B, pages per sequence]`
    pub table: Option<Tensor<'a>>,
}

impl<'a> Deref for Cache<'a> {
    type Target = Parts<'a>;

    fn deref(&self) -> &Parts<'a> {
        &self.parts
    }
}

impl<'a> Cache<'a> {
    pub(crate) fn unpaged(parts: Parts<'a>) -> Self {
        Self { parts, table: None }
    }

    pub(crate) fn paged(parts: Parts<'a>, table: Tensor<'a>, batch: BatchSize) -> Result<Self> {
        table.expect_table(batch).map(|()| Self { parts, table: Some(table) })
    }

    /// The most tokens that one sequence can have.
    pub fn capacity(&self) -> usize {
        self.table.map_or(1, |table| table.size(1)).saturating_mul(self.rows.size(1))
    }

    /// Spans from one length per sequence, or else of whole items.
    pub(crate) fn spans(&self, lengths: Option<&Tensor>) -> Result<Vec<Span>> {
        let Some(lengths) = lengths else {
            return try_collect((0..self.rows.size(0)).map(|item| Ok(Span { item, start: 0, len: self.rows.size(1) })));
        };
        let bound = self.table.unwrap_or(self.rows).name();
        spans_from_lengths(lengths.name(), lengths.line(0).ints(0), self.capacity(), bound)
    }

    /// Checks the table entries through which `positions` are read, and no others.
    pub(crate) fn check_pages(&self, span: &Span, positions: Range<usize>) -> Result<()> {
        let Some(table) = self.table.as_ref().filter(|_| !positions.is_empty()) else { return Ok(()) };
        let (entries, pages, page_size) = (table.matrix(&[]), self.rows.size(0), self.rows.size(1));
        let entries = entries.slice_rows(span.item..span.item + 1).slice_columns(0..positions.end.div_ceil(page_size));
        if let Some(entry) = entries.find_outside(positions.start / page_size, 0..pages as i64) {
            let (name, item, cache, page) = (table.name(), span.item, self.rows.name(), entries.int(0, entry));
            return Err(invalid!("{name}[{item}][{entry}] is {page}, but {cache} has {pages} blocks"));
        }
        Ok(())
    }

    /// Refuses a length that runs on into a table's unused entries, which are all alike. A row that names one block
    /// throughout is an engine's warm-up. `lengths` names the argument.
    pub(crate) fn check_extent(&self, span: &Span, lengths: &str) -> Result<()> {
        let Some(table) = self.table.as_ref().filter(|_| span.len > 0) else { return Ok(()) };
        let (item, last) = (span.item, (span.len - 1) / self.rows.size(1));
        let entries = table.matrix(&[]).slice_rows(item..item + 1);
        let block = entries.int(0, last);
        if !(0..self.rows.size(0) as i64).contains(&block) || entries.find_outside(0, block..block + 1).is_none() {
            return Ok(());
        }
        let Some(earlier) = entries.ints(0).take(last).position(|entry| entry == block) else { return Ok(()) };
        Err(invalid!(
            "{lengths}[{item}] gives {} rows, but {}[{item}] has block {block} both at entry {earlier} and at entry \
             {last}, where they end; a length must not reach a table's unused entries",
            span.len,
            table.name()
        ))
    }

    /// Gives the item of `rows`, and the token in it, of a position.
    #[inline]
    pub fn locator(&self, span: Span) -> impl Fn(usize) -> [usize; 2] + use<'a> {
        // Both are below 2^31, and a narrow division is quicker.
        let (table, page_size) = (self.table.as_ref().map(|table| table.matrix(&[])), self.rows.size(1) as u32);
        move |position| match &table {
            Some(table) => {
                let (entry, token) = (position as u32 / page_size, position as u32 % page_size);
                [table.int(span.item, entry as usize) as usize, token as usize]
            }
            None => [span.item, span.start + position],
        }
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
