//! Spans from lengths, running totals or offsets, and telling those apart: callers often pass one for another.

use crate::{Error, Result, Span, Tensor, ensure, invalid, limits, try_collect};

/// Where each sequence of a packed view ends.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Totals<'t, 'a> {
    entries: &'t Tensor<'a>,
    /// 1 for offsets, which begin with a 0.
    first: usize,
    packed: &'t Tensor<'a>,
}

impl<'t, 'a> Totals<'t, 'a> {
    /// From `[B]` running totals.
    pub fn new(entries: &'t Tensor<'a>, packed: &'t Tensor<'a>) -> Self {
        Self { entries, first: 0, packed }
    }

    /// From `[B + 1]` offsets.
    pub fn of_offsets(entries: &'t Tensor<'a>, packed: &'t Tensor<'a>) -> Self {
        Self { entries, first: 1, packed }
    }

    fn ends(&self) -> impl Iterator<Item = i64> + use<'a> {
        self.entries.line(0).ints(0).skip(self.first)
    }

    pub fn spans(&self) -> Result<Vec<Span>> {
        let (name, packed, tokens) = (self.entries.name(), self.packed.name(), self.packed.size(1));
        if self.first == 1 {
            let first = self.entries.line(0).int(0, 0);
            ensure!(first == 0, "{name}[0] is {first}, but offsets must start at 0");
        }
        let mut start = 0;
        try_collect(self.ends().zip(self.first..).map(|(end, at)| {
            ensure!(
                end >= start as i64,
                "{name}[{at}] is {end}, but running totals must not decrease from {start}; \
                 for lengths, pass their cumulative sum"
            );
            let len = end as usize - start;
            ensure!(end as usize <= tokens, "{name}[{at}] is {end}, but {packed} has only {tokens} tokens");
            ensure!(len <= limits::TOKENS, "{name}[{at}] ends {len} tokens, but the limit is {}", limits::TOKENS);
            start += len;
            Ok(Span { item: 0, start: start - len, len })
        }))
    }

    /// The tokens in use if the entries were lengths, where those would fit and mean another batch.
    fn sum_as_lengths(&self) -> Option<usize> {
        let (last, sum) =
            self.ends().fold((0, 0usize), |(_, sum), end| (end as usize, sum.saturating_add(end as usize)));
        (last < sum && sum <= self.packed.size(1)).then_some(sum)
    }

    fn fills_view_as_lengths(&self) -> bool {
        self.sum_as_lengths() == Some(self.packed.size(1))
    }

    /// Refuses valid totals that make at least as much sense as lengths. `other` is the other side of the attention:
    /// its spans, and its totals if it has some.
    pub fn refuse_lengths(&self, other: Option<(&[Span], Option<Self>)>) -> Result<()> {
        let Some(sum) = self.sum_as_lengths() else { return Ok(()) };
        let mut is_doubtful = self.fills_view_as_lengths();
        if let Some((spans, totals)) = other {
            let starts = std::iter::once(0).chain(self.ends());
            is_doubtful |= starts.zip(self.ends()).zip(spans).any(|((start, end), span)| start == end && span.len > 0);
            // Whoever passes lengths for one side passes them for both.
            let are_lengths = totals.is_some_and(|totals| totals.fills_view_as_lengths());
            let has_tokens = |span: &Span| span.len > 0 || (are_lengths && span.end() > 0);
            is_doubtful &= self.ends().zip(spans).all(|(length, span)| length == 0 || has_tokens(span));
        }
        if is_doubtful { Err(self.ambiguity(sum)) } else { Ok(()) }
    }

    fn ambiguity(&self, sum: usize) -> Error {
        let (name, packed, tokens) = (self.entries.name(), self.packed.name(), self.packed.size(1));
        invalid!(
            "{name} covers {} of the {tokens} tokens of {packed} as running totals, and {sum} as lengths, but must \
             not be open to both readings; if it holds lengths, pass their cumulative sum; if the other tokens are \
             padding, make them a last sequence that ends at {tokens} and is empty on the other side",
            self.ends().last().unwrap_or(0)
        )
    }
}

/// [`Totals::refuse_lengths`] for the queries and the keys, each with its totals if it has some.
pub(crate) fn refuse_lengths([queries, keys]: [(&[Span], Option<Totals>); 2]) -> Result<()> {
    queries.1.map_or(Ok(()), |totals| totals.refuse_lengths(Some(keys)))?;
    keys.1.map_or(Ok(()), |totals| totals.refuse_lengths(Some(queries)))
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
