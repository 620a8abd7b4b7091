//! One softmax over a sink and the rows of up to two caches, which are both keys and values. `sparse_flash_mla` has all
//! of it, and `sliding_window_attention` and `sparse_window_attention`, whose arguments are here, each a part.

use std::ops::Range;

use super::IndexList;
use super::window_mask;
use crate::check::{BatchSize, finite, grouped_heads, heads_of, piece_size, shape_of};
use crate::totals::{Totals, refuse_lengths};
use crate::{
    Cache, DType, Error, Format, Layout, Operator, OutputSpec, Parts, Placement, Result, Span, Tensor, ensure, limits,
    try_collect,
};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub q: Tensor<'a>,
    pub ori_block_table: Tensor<'a>,
    pub ori_kv: Tensor<'a>,
    pub seqused_kv: Tensor<'a>,
    pub sinks: Tensor<'a>,
    pub win_size: i64,
    pub cu_seqlens_q: Tensor<'a>,
    pub mask: Option<Tensor<'a>>,
    /// Present for `sparse_window_attention`.
    pub compressed: Option<CompressedArgs<'a>>,
    pub scale: Option<f64>,
}

#[derive(Debug, Clone, Copy)]
pub struct CompressedArgs<'a> {
    pub cmp_block_table: Tensor<'a>,
    pub cmp_kv: Tensor<'a>,
    pub cmp_ratio: i64,
    pub cmp_sparse_indices: Option<Tensor<'a>>,
    pub skip_holes: Option<bool>,
}

#[derive(Debug, Clone, Copy)]
pub struct Window<'a> {
    pub operator: Operator,
    /// The number of sequences.
    pub batch: usize,
    /// Of the queries, lists and outputs, and of the caches.
    pub layouts: [Layout; 2],
    /// `[items, tokens, heads, size]`
    pub queries: Tensor<'a>,
    pub placement: Placement<'a>,
    pub original: Side<'a>,
    pub compressed: Option<Side<'a>>,
    pub format: Option<Format>,
    /// `[B]`: the tokens after each sequence's last compressed row.
    pub residual: Option<Tensor<'a>>,
    pub sinks: Option<Tensor<'a>>,
    /// A constant table, which is only checked.
    pub(super) mask: Option<Tensor<'a>>,
    pub scale: f64,
    pub returns_lse: bool,
    pub skip_holes: Option<bool>,
}

/// One cache, and the rows of it that a query sees.
#[derive(Debug, Clone, Copy)]
pub struct Side<'a> {
    /// The cache's tensor as it was passed.
    pub given: Tensor<'a>,
    pub cache: Cache<'a>,
    /// `None` if it stores a row for every `ratio` rows of the original cache.
    pub placement: Option<Placement<'a>>,
    /// Tokens per row.
    pub ratio: usize,
    /// Whether a row is visible only once all its tokens are at or before the query.
    pub causal: bool,
    /// How many of the last such rows are visible.
    pub window: Option<usize>,
    /// `[items, tokens, 1, top_k]`
    pub indices: Option<Tensor<'a>>,
    /// `[items, tokens, 1, 1]`: the entries of each list that count.
    pub list_lengths: Option<Tensor<'a>>,
}

impl<'a> Side<'a> {
    fn totals(&self) -> Option<Totals<'_, 'a>> {
        self.placement.as_ref()?.totals(&self.cache.rows)
    }
}

/// For each side, the rows that it stores and the tokens that the sequence has so far.
#[derive(Debug, Clone, Copy)]
pub struct WindowSequence {
    pub query: Span,
    pub stored: [Span; 2],
    tokens: [usize; 2],
}

/// Checks a list for each token of `q`, and gives its view.
pub(super) fn check_indices<'a>(indices: Tensor<'a>, q: &Tensor, layout: Layout) -> Result<Tensor<'a>> {
    let rank = q.rank();
    indices.expect_dtype(DType::INDICES)?;
    indices.expect_rank(rank, if rank == 3 { "[T, 1, K]" } else { "[B, S, 1, K]" })?;
    indices.expect_shape(&q.shape().with(rank - 2, 1).with(rank - 1, indices.last_size()), shape_of(q))?;
    indices.expect_size(rank - 1, "top-k", 0..=limits::TOP_K)?;
    Ok(layout.view(indices, 0))
}

pub(super) fn check_sinks(sinks: &Tensor, queries: &Tensor) -> Result<()> {
    sinks.expect_dtype(DType::FLOATS)?;
    sinks.expect_shape(&[queries.size(2)], heads_of(queries))
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<Window<'a>> {
        let queries = Layout::Tnd.checked_view(self.q, 0)?;
        queries.expect_dtype(DType::FLOATS)?;
        let batch = BatchSize::of_offsets(&self.cu_seqlens_q)?;
        let side = |given, table| {
            let rows = Layout::PaBsnd.checked_view(given, 0)?;
            rows.expect_dtype_of(&queries)?;
            rows.expect_size(2, "head count", 1..=1)?;
            grouped_heads(&queries, &rows)?;
            let cache = Cache::paged(Parts::plain(rows), table, batch)?;
            Ok(Side {
                given,
                cache,
                placement: None,
                ratio: 1,
                causal: true,
                window: None,
                indices: None,
                list_lengths: None,
            })
        };
        let original = side(self.ori_kv, self.ori_block_table)?;
        self.seqused_kv.expect_integers(batch)?;
        check_sinks(&self.sinks, &queries)?;
        self.mask.iter().try_for_each(window_mask::check_shape)?;

        let compressed = self.compressed.map(|args| {
            let indices = args.cmp_sparse_indices.map(|indices| check_indices(indices, &self.q, Layout::Tnd));
            let (indices, ratio) = (indices.transpose()?, piece_size("cmp_ratio", args.cmp_ratio)?);
            Ok(Side { ratio, indices, ..side(args.cmp_kv, args.cmp_block_table)? })
        });
        let scale = self.scale.unwrap_or((queries.size(3) as f64).powf(-0.5));
        finite("scale", scale)?;
        let placement = Some(Placement { offsets: None, lengths: Some(self.seqused_kv) });
        Ok(Window {
            operator: self.compressed.map_or(Operator::SlidingWindowAttention, |_| Operator::SparseWindowAttention),
            batch: batch.count,
            layouts: [Layout::Tnd, Layout::PaBsnd],
            queries,
            placement: Placement { offsets: Some(self.cu_seqlens_q), lengths: None },
            original: Side { placement, window: Some(piece_size("win_size", self.win_size)?), ..original },
            compressed: compressed.transpose()?,
            format: None,
            residual: None,
            sinks: Some(self.sinks),
            mask: self.mask,
            scale,
            returns_lse: false,
            skip_holes: self.compressed.and_then(|args| args.skip_holes),
        })
    }
}

impl<'a> Window<'a> {
    /// With their numbers, the original first.
    pub fn sides(&self) -> impl Iterator<Item = (usize, &Side<'a>)> {
        std::iter::once(&self.original).chain(&self.compressed).enumerate()
    }

    /// The positions that a query sees on one side, and its list among them if there is one.
    #[inline]
    pub fn keys(
        &self,
        (at, side): (usize, &Side<'a>),
        sequence: &WindowSequence,
        token: usize,
    ) -> (Range<usize>, Option<IndexList<'a>>) {
        let WindowSequence { query, stored, tokens } = sequence;
        let seen =
            if side.causal { (tokens[at] + token + 1).saturating_sub(query.len) / side.ratio } else { usize::MAX };
        let end = seen.min(stored[at].len);
        let first = side.window.map_or(0, |window| end.saturating_sub(window));
        let list = side.indices.as_ref().map(|indices| {
            let count = side.list_lengths.as_ref().map(|lengths| query.token(lengths, token).int(0, 0) as usize);
            let entries = query.token(indices, token).slice_columns(0..count.unwrap_or(indices.size(3)));
            IndexList { entries, block: 1, first, visible: end, skip_holes: self.skip_holes != Some(false) }
        });
        (first..end, list)
    }

    /// Reads and checks the offsets, the lengths, the indices and the table entries in use.
    pub fn sequences(&self) -> Result<Vec<WindowSequence>> {
        self.mask.iter().try_for_each(window_mask::check_contents)?;
        let queries = self.placement.spans(&Cache::unpaged(Parts::plain(self.queries)))?;
        let spans = |side: &Side| side.placement.map(|placement| placement.spans(&side.cache));
        let original = spans(&self.original).expect("the original cache has its own lengths")?;
        let compressed =
            self.compressed.as_ref().and_then(spans).transpose().map_err(|error| self.maybe_tokens(error))?;
        let query_side = (&*queries, self.placement.totals(&self.queries));
        refuse_lengths([query_side, (&original, self.original.totals())])?;
        if let Some((side, rows)) = self.compressed.as_ref().zip(compressed.as_ref()) {
            // The compressor pads its rows, and a short sequence has none, so only the tokens can vouch for them.
            let are_implied = rows.iter().zip(&original).all(|(rows, tokens)| rows.len == tokens.len / side.ratio);
            side.totals().filter(|_| !are_implied).map_or(Ok(()), |totals| totals.refuse_lengths(Some(query_side)))?;
        }
        try_collect(queries.into_iter().zip(original).enumerate().map(|(at, (query, original))| {
            let (rows, tokens) = self.compressed_rows(at, original, compressed.as_ref().map(|spans| spans[at]))?;
            let sequence = WindowSequence { query, stored: [original, rows], tokens: [original.len, tokens] };
            self.sides().try_for_each(|side| self.check_side(side, &sequence))?;
            if let Some(side) = self.compressed.as_ref().filter(|_| query.len > 0) {
                let lengths = side.placement.map_or("seqused_kv", |_| "seqused_cmp_kv");
                side.cache.check_extent(&rows, lengths).map_err(|error| self.maybe_tokens(error))?;
            }
            Ok(sequence)
        }))
    }

    /// For an error about the compressed cache's lengths.
    fn maybe_tokens(&self, error: Error) -> Error {
        match self.compressed {
            Some(Side { ratio: 2.., placement: Some(_), .. }) => {
                error.hint("it counts stored rows, so divide a count of tokens by cmp_ratio")
            }
            _ => error,
        }
    }

    /// The compressed rows of sequence `at`, and the tokens that it has.
    fn compressed_rows(&self, at: usize, original: Span, given: Option<Span>) -> Result<(Span, usize)> {
        let Some(Side { cache, ratio, .. }) = &self.compressed else { return Ok((Span { len: 0, ..original }, 0)) };
        let (rows, capacity) = (given.unwrap_or(Span { len: original.len / ratio, ..original }), cache.capacity());
        ensure!(
            rows.len <= capacity,
            "seqused_kv[{at}] is {}, which makes {} compressed rows, but cmp_block_table holds only {capacity}; cmp_ratio is {ratio}",
            original.len,
            rows.len,
        );
        let Some(residual) = self.residual.map(|residuals| residuals.line(0).int(0, at)) else {
            return Ok((rows, original.len));
        };
        ensure!(
            (0..*ratio as i64).contains(&residual),
            "cmp_residual_kv[{at}] is {residual}, but must be at least 0 and below cmp_ratio, {ratio}"
        );
        Ok((rows, rows.len * ratio + residual as usize))
    }

    fn check_side(&self, numbered @ (at, side): (usize, &Side<'a>), sequence: &WindowSequence) -> Result<()> {
        let (query, stored) = (&sequence.query, &sequence.stored[at]);
        let Some(indices) = &side.indices else {
            let Some(last) = query.len.checked_sub(1) else { return Ok(()) };
            let [first, last] = [0, last].map(|token| self.keys(numbered, sequence, token).0);
            return side.cache.check_pages(stored, first.start..last.end);
        };
        for token in 0..query.len {
            let name = |of: &Tensor| format!("{}{}[0]", of.name(), self.layouts[0].token_index(query, token));
            if let Some(lengths) = &side.list_lengths {
                let (count, top_k) = (query.token(lengths, token).int(0, 0), indices.size(3));
                ensure!(
                    (0..=top_k as i64).contains(&count),
                    "{} is {count}, but must be from 0 to the top-k of {}, {top_k}",
                    name(lengths),
                    indices.name()
                );
            }
            self.keys(numbered, sequence, token)
                .1
                .map_or(Ok(()), |list| list.check(&side.cache, stored, || name(indices)))?;
        }
        Ok(())
    }

    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let (shape, packed) = (self.queries.shape(), usize::from(self.layouts[0] == Layout::Tnd));
        let mut outputs = vec![OutputSpec::new("out", self.queries.dtype(), &shape[packed..])];
        if self.operator == Operator::SparseFlashMla {
            let lse = [shape[0], 1, shape[1], shape[2]];
            outputs.push(OutputSpec::new("softmax_lse", DType::F32, &lse[packed..]).only_if(self.returns_lse));
        }
        outputs
    }
}
