//! Where each sequence of a batch lies: its queries and its keys.

use crate::check::in_range;
use crate::totals::Totals;
use crate::{Cache, Error, Result, Span, Tensor, try_collect};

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
