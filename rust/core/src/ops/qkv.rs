//! The tensors and length lists that the diffusion attention operators share.

use std::fmt;

use crate::check::{grouped_heads, in_range, one_of, piece_size, shape_of};
use crate::totals::spans_from_lengths;
use crate::{DType, Layout, Result, Sequence, Span, Tensor, ensure, invalid, limits, try_collect};

/// A named list with one length per sequence, never running totals. Empty means absent.
pub(super) type Lengths<'a> = (&'static str, &'a [i64]);

/// A layout, under its argument's name.
pub(super) type Chosen = (&'static str, Layout);

/// Queries, keys and values as `[items, tokens, heads, size]`.
#[derive(Debug, Clone)]
pub struct Qkv<'a> {
    pub layout: Layout,
    pub queries: Tensor<'a>,
    pub keys: Tensor<'a>,
    pub values: Tensor<'a>,
    /// Query heads per key head.
    pub group: usize,
    /// Lengths are host data here, so every backend has them checked.
    pub sequences: Vec<Sequence>,
}

/// A head count as the caller declared it, under the argument's name.
pub(super) type Declared = Option<(&'static str, i64)>;

fn view_with_heads<'a>(tensor: Tensor<'a>, (chosen_by, layout): Chosen, declared: Declared) -> Result<Tensor<'a>> {
    let Some((name, heads)) = declared else { return layout.chosen_view(chosen_by, tensor, 1) };
    let heads = in_range(name, heads, 1..=limits::HEADS)?;
    let view = layout.chosen_view(chosen_by, tensor, heads)?;
    ensure!(
        view.size(2) == heads,
        "{name} is {heads}, but {} has {} heads, as {chosen_by} is {layout}",
        tensor.name(),
        view.size(2)
    );
    Ok(view)
}

fn spans(view: &Tensor, layout: Layout, (name, lengths): Lengths) -> Result<Vec<Span>> {
    let (items, tokens, count) = (view.size(0), view.size(1), lengths.len());
    if layout != Layout::Tnd {
        if count == 0 {
            return try_collect((0..items).map(|item| Ok(Span { item, start: 0, len: tokens })));
        }
        ensure!(
            count == items,
            "{name} has {count} entries, but must have one for each of {items} sequences in {}",
            view.name()
        );
        return spans_from_lengths(name, lengths.iter().copied(), tokens, view.name());
    }
    ensure!(count > 0 || tokens == 0, "{name} is missing, but layout TND needs it");
    ensure!(count <= limits::SEQUENCES, "{name} has {count} entries, but the limit is {}", limits::SEQUENCES);
    let mut spans = spans_from_lengths(name, lengths.iter().copied(), tokens, view.name())?;
    let mut total = 0;
    for span in &mut spans {
        (span.item, span.start) = (0, total);
        total += span.len;
    }
    ensure!(
        total == tokens,
        "{name} sums to {total}, but must sum to the {tokens} tokens of {}; \
        it holds each sequence's length, not running totals",
        view.name()
    );
    Ok(spans)
}

impl<'a> Qkv<'a> {
    /// `heads` and `lengths` are the queries' and then the keys'.
    pub(super) fn check(
        [query, key, value]: [Tensor<'a>; 3],
        dtypes: &[DType],
        chosen @ (_, layout): Chosen,
        heads: [Declared; 2],
        lengths: [Lengths; 2],
    ) -> Result<Self> {
        let (queries, keys) = (view_with_heads(query, chosen, heads[0])?, view_with_heads(key, chosen, heads[1])?);
        query.expect_dtype(dtypes)?;
        key.expect_dtype_of(&query)?;
        value.expect_dtype_of(&query)?;
        value.expect_shape(key.shape(), shape_of(&key))?;
        keys.expect_size_of(0, "batch size", &queries)?;
        let group = grouped_heads(&queries, &keys)?;

        let (query_spans, key_spans) = (spans(&queries, layout, lengths[0])?, spans(&keys, layout, lengths[1])?);
        ensure!(
            query_spans.len() == key_spans.len(),
            "{} has {} entries, but must match the {} of {}",
            lengths[1].0,
            key_spans.len(),
            query_spans.len(),
            lengths[0].0
        );
        let (values, sequences) = (layout.view(value, keys.size(2)), Sequence::zip(query_spans, key_spans)?);
        Ok(Self { layout, queries, keys, values, group, sequences })
    }

    /// [`Self::check`] for the estimate and its consumer, where a list of one length serves every sequence.
    pub(super) fn check_padded(
        tensors: [Tensor<'a>; 3],
        layout: Layout,
        heads: [i64; 2],
        lengths: [&[i64]; 2],
    ) -> Result<Self> {
        one_of("input_layout", layout, Layout::ESTIMATED)?;
        let batch = layout.chosen_view("input_layout", tensors[0], 1)?.size(0);
        let [queries, keys] = lengths.map(|list| {
            let count = if list.len() == 1 { batch } else { list.len() };
            try_collect((0..count).map(|item| Ok(list[item % list.len()])))
        });
        let heads = [Some(("num_heads", heads[0])), Some(("num_key_value_heads", heads[1]))];
        let lengths = [("actual_seq_lengths", &*queries?), ("actual_seq_lengths_kv", &*keys?)];
        Self::check(tensors, DType::FLOATS, ("input_layout", layout), heads, lengths)
    }

    pub fn heads(&self) -> usize {
        self.queries.size(2)
    }

    pub fn key_heads(&self) -> usize {
        self.keys.size(2)
    }

    pub fn head_size(&self) -> usize {
        self.queries.size(3)
    }

    /// The query and key lengths that size a block mask: the tensors', or for TND the longest sequences'.
    pub fn max_lengths(&self) -> [usize; 2] {
        if self.layout != Layout::Tnd {
            return [self.queries.size(1), self.keys.size(1)];
        }
        self.sequences.iter().fold([0, 0], |[q, k], sequence| [q.max(sequence.query.len), k.max(sequence.key.len)])
    }

    /// A flag past the blocks of `key_block` keys shows that a mask was made for smaller ones. `chosen` is the argument
    /// that sets their size.
    pub(super) fn check_padding_columns(
        &self,
        mask: &Tensor,
        key_block: usize,
        chosen: (&str, impl fmt::Debug),
    ) -> Result<()> {
        let blocks = self.max_lengths()[1].div_ceil(key_block);
        let rows = if mask.size(3) > blocks { mask.shape()[..3].iter().product() } else { 0 };
        let Some(column) = (0..rows).find_map(|row| mask.line(row).find_outside(blocks, 0..1)) else { return Ok(()) };
        Err(invalid!(
            "{} has a flag set in column {column}, but there are {blocks} key blocks for {}; \
             pass the {} that it was made for",
            mask.name(),
            self.in_blocks(chosen.0, chosen.1),
            chosen.0
        ))
    }

    /// The reason for a block mask's shape. `block` is the argument called `name`.
    pub(super) fn in_blocks(&self, name: &str, block: impl fmt::Debug) -> impl fmt::Display {
        fmt::from_fn(move |f| {
            let ([queries, keys], count, heads) = (self.max_lengths(), self.sequences.len(), self.heads());
            write!(
                f,
                "{count} sequences of {queries} tokens in query and {keys} in key, {heads} heads and {name} {block:?}"
            )
        })
    }
}

/// The columns of the estimate's mask.
pub(super) fn padded_width(key_blocks: usize) -> usize {
    key_blocks.next_multiple_of(32)
}

/// `[query block size, key block size]`
pub(super) fn block_shape(name: &str, sizes: &[i64]) -> Result<[usize; 2]> {
    ensure!(sizes.len() == 2, "{name} is {sizes:?}, but must have two entries");
    Ok([piece_size(&format!("{name}[0]"), sizes[0])?, piece_size(&format!("{name}[1]"), sizes[1])?])
}

/// The one layout that `q_input_layout` and `kv_input_layout` must name.
pub(super) fn shared_layout(query: Layout, key: Layout) -> Result<Chosen> {
    one_of("q_input_layout", query, Layout::BLOCKS)?;
    ensure!(key == query, "kv_input_layout is {key}, but must match q_input_layout, {query}");
    Ok(("q_input_layout", query))
}
