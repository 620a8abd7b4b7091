//! The layouts of the indexer and sparse flash attention, and the arguments that go with each.

use crate::check::{BatchSize, grouped_heads, one_of};
use crate::totals::{Totals, refuse_lengths};
use crate::{Cache, DType, Error, Layout, Parts, Result, Sequence, Span, Tensor, ensure, invalid};

/// Queries and keys that have been checked against each other.
#[derive(Debug, Clone, Copy)]
pub struct Batch<'a> {
    /// The number of sequences.
    pub size: usize,
    /// Query heads per key head.
    pub group: usize,
    /// `[items, tokens, heads, size]`
    pub queries: Tensor<'a>,
    pub keys: Cache<'a>,
    pub(crate) counted: BatchSize,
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
        self.lengths.ok_or_else(|| self.lacks(self.lengths_name))
    }

    fn lacks(&self, argument: &str) -> Error {
        let Self { layout, layout_name, .. } = self;
        invalid!("{argument} is missing, but layout {layout} needs it; {layout_name} is {layout}")
    }

    fn view(&self) -> Result<Tensor<'a>> {
        self.layout.chosen_view(self.layout_name, self.tensor, 0)
    }

    fn totals<'t>(&'t self, packed: &'t Tensor<'a>) -> Option<Totals<'t, 'a>> {
        self.lengths.as_ref().filter(|_| self.layout == Layout::Tnd).map(|totals| Totals::new(totals, packed))
    }

    fn spans(&self, cache: &Cache<'a>) -> Result<Vec<Span>> {
        self.totals(&cache.rows).map_or_else(|| cache.spans(self.lengths.as_ref()), |totals| totals.spans())
    }
}

impl<'a> Batch<'a> {
    pub(crate) fn check(query: Side<'a>, key: Side<'a>, block_table: Option<Tensor<'a>>) -> Result<Self> {
        Self::check_stored(query, key, block_table, || {
            query.tensor.expect_dtype(DType::FLOATS)?;
            key.tensor.expect_dtype_of(&query.tensor).map(|()| Parts::plain(key.layout.view(key.tensor, 0)))
        })
    }

    /// `parts` checks the dtypes and takes the keys apart, once both tensors are known to fit their layouts.
    pub(crate) fn check_stored(
        query: Side<'a>,
        key: Side<'a>,
        block_table: Option<Tensor<'a>>,
        parts: impl FnOnce() -> Result<Parts<'a>>,
    ) -> Result<Self> {
        one_of(query.layout_name, query.layout, Layout::DEEPSEEK_QUERY)?;
        one_of(key.layout_name, key.layout, &[query.layout, Layout::PaBsnd])
            .map_err(|error| error.hint(format_args!("{} is {}", query.layout_name, query.layout)))?;
        let is_paged = key.layout == Layout::PaBsnd;
        ensure!(
            is_paged || block_table.is_none(),
            "block_table is given, but {} is {}, not PA_BSND",
            key.layout_name,
            key.layout
        );
        let (queries, _) = (query.view()?, key.view()?);
        let parts @ Parts { rows, .. } = parts()?;
        let group = grouped_heads(&queries, &rows)?;

        let counted = match query.layout {
            Layout::Tnd => BatchSize::of_totals(&query.required_lengths()?)?,
            _ => BatchSize::of_padded(&queries),
        };
        if key.layout == Layout::Bsnd {
            rows.expect_size_of(0, "batch size", &queries)?;
        } else {
            key.required_lengths()?;
        }
        for lengths in [query.lengths, key.lengths].iter().flatten() {
            lengths.expect_integers(counted)?;
        }
        let keys = match block_table {
            Some(table) => Cache::paged(parts, table, counted)?,
            None if is_paged => return Err(key.lacks("block_table")),
            None => Cache::unpaged(parts),
        };
        Ok(Self { size: counted.count, group, queries, keys, counted, query, key })
    }

    pub fn key_heads(&self) -> usize {
        self.keys.rows.size(2)
    }

    pub fn head_size(&self) -> usize {
        self.queries.size(3)
    }

    /// Reads and checks the lengths. Each key stands for `cmp_ratio` tokens.
    pub(crate) fn sequences(&self, cmp_ratio: usize) -> Result<Vec<Sequence>> {
        let queries = self.query.spans(&Cache::unpaged(Parts::plain(self.queries)))?;
        let keys = self.key.spans(&self.keys).map_err(|error| self.maybe_tokens(error, cmp_ratio))?;
        refuse_lengths([(&queries, self.query.totals(&self.queries)), (&keys, self.key.totals(&self.keys.rows))])?;
        Sequence::zip(queries, keys)
    }

    /// Checks the table entries of all of a sequence's keys.
    pub(crate) fn check_pages(&self, keys: &Span, cmp_ratio: usize) -> Result<()> {
        let checked = self.keys.check_pages(keys, 0..keys.len);
        let checked = checked.and_then(|()| self.keys.check_extent(keys, self.key.lengths_name));
        checked.map_err(|error| self.maybe_tokens(error, cmp_ratio))
    }

    fn maybe_tokens(&self, error: Error, cmp_ratio: usize) -> Error {
        if cmp_ratio == 1 {
            return error;
        }
        let name = self.key.lengths_name;
        error.hint(format_args!("{name} counts stored rows, so divide a count of tokens by cmp_ratio, {cmp_ratio}"))
    }

    /// How a query token is indexed in the caller's tensors, for messages.
    pub(crate) fn token_index(&self, span: &Span, token: usize) -> String {
        self.query.layout.token_index(span, token)
    }
}
