//! `sliding_window_attention` and `sparse_window_attention`: one softmax over a window of a paged cache, a sink, and
//! for the second, rows of a compressed cache.

use std::ops::Range;

use super::IndexList;
use crate::check::{BatchSize, finite, grouped_heads, heads_of, piece_size, shape_of};
use crate::sequences::spans_from_offsets;
use crate::{Cache, DType, Layout, OutputSpec, Result, Sequence, Span, Tensor, ensure, limits};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub q: Tensor<'a>,
    pub ori_block_table: Tensor<'a>,
    pub ori_kv: Tensor<'a>,
    pub seqused_kv: Tensor<'a>,
    pub sinks: Tensor<'a>,
    pub win_size: i64,
    pub cu_seqlens_q: Tensor<'a>,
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
    pub args: Args<'a>,
    /// The number of sequences.
    pub batch: usize,
    /// `[1, tokens, heads, size]`
    pub queries: Tensor<'a>,
    pub cache: Cache<'a>,
    pub window: usize,
    pub compressed: Option<Compressed<'a>>,
    pub scale: f64,
}

#[derive(Debug, Clone, Copy)]
pub struct Compressed<'a> {
    pub cache: Cache<'a>,
    pub ratio: usize,
    /// `[tokens, 1, top_k]`
    pub indices: Option<Tensor<'a>>,
    pub skip_holes: Option<bool>,
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<Window<'a>> {
        let queries = Layout::Tnd.checked_view(self.q, 0)?;
        queries.expect_dtype(DType::FLOATS)?;
        let batch = BatchSize::of_offsets(&self.cu_seqlens_q)?;
        let paged = |rows, table| {
            let rows = Layout::PaBsnd.checked_view(rows, 0)?;
            rows.expect_dtype_of(&queries)?;
            rows.expect_size(2, "head count", 1..=1)?;
            grouped_heads(&queries, &rows)?;
            Cache::paged(rows, table, batch)
        };
        let cache = paged(self.ori_kv, self.ori_block_table)?;
        self.seqused_kv.expect_integers(batch)?;
        self.sinks.expect_dtype(DType::FLOATS)?;
        self.sinks.expect_shape(&[queries.size(2)], heads_of(&queries))?;

        let compressed = self.compressed.map(|args| {
            if let Some(indices) = &args.cmp_sparse_indices {
                indices.expect_dtype(DType::INDICES)?;
                indices.expect_rank(3, "[T, 1, K]")?;
                indices.expect_shape(&[queries.size(1), 1, indices.size(2)], shape_of(&self.q))?;
                indices.expect_size(2, "top-k", 0..=limits::TOP_K)?;
            }
            let ratio = piece_size("cmp_ratio", args.cmp_ratio)?;
            let cache = paged(args.cmp_kv, args.cmp_block_table)?;
            Ok(Compressed { cache, ratio, indices: args.cmp_sparse_indices, skip_holes: args.skip_holes })
        });
        let scale = self.scale.unwrap_or((queries.size(3) as f64).powf(-0.5));
        finite("scale", scale)?;
        let window = piece_size("win_size", self.win_size)?;
        Ok(Window {
            args: self,
            batch: batch.count,
            queries,
            cache,
            window,
            compressed: compressed.transpose()?,
            scale,
        })
    }
}

impl<'a> Compressed<'a> {
    /// The compressed rows that a sequence stores.
    pub fn span(&self, sequence: &Sequence) -> Span {
        Span { len: sequence.key.len / self.ratio, ..sequence.key }
    }

    /// The rows whose tokens are all at or before the query.
    pub fn visible(&self, sequence: &Sequence, token: usize) -> usize {
        sequence.causal_keys(token) / self.ratio
    }

    /// A query's picks, if there are indices.
    pub fn list(&self, sequence: &Sequence, token: usize) -> Option<IndexList<'a>> {
        let entries = self.indices.as_ref()?.matrix(&[sequence.query.start + token]);
        Some(IndexList { entries, block: 1, visible: self.visible(sequence, token), skip_holes: self.skip_holes })
    }

    fn check(&self, sequence: &Sequence) -> Result<()> {
        let (span, capacity) = (self.span(sequence), self.cache.capacity());
        ensure!(
            span.len <= capacity,
            "seqused_kv[{}] is {}, which makes {} compressed rows, but cmp_block_table holds only {capacity}; cmp_ratio is {}",
            span.item,
            sequence.key.len,
            span.len,
            self.ratio
        );
        for token in 0..sequence.query.len {
            let Some(list) = self.list(sequence, token) else { return self.cache.check_pages(&span, 0..span.len) };
            list.check(&self.cache, &span, || format!("cmp_sparse_indices[{}][0]", sequence.query.start + token))?;
        }
        Ok(())
    }
}

impl Window<'_> {
    /// The positions in a query's window.
    pub fn keys(&self, sequence: &Sequence, token: usize) -> Range<usize> {
        let end = sequence.causal_keys(token);
        end.saturating_sub(self.window)..end
    }

    /// Reads and checks the offsets, the lengths, the indices and the table entries in use.
    pub fn sequences(&self) -> Result<Vec<Sequence>> {
        let queries = spans_from_offsets(&self.args.cu_seqlens_q, &self.queries)?;
        let sequences = Sequence::zip(queries, self.cache.spans(&self.args.seqused_kv)?)?;
        for sequence in &sequences {
            if sequence.query.len > 0 {
                self.cache.check_pages(&sequence.key, self.keys(sequence, 0).start..sequence.key.len)?;
            }
            if let Some(compressed) = &self.compressed {
                compressed.check(sequence)?;
            }
        }
        Ok(sequences)
    }

    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        vec![OutputSpec::new("out", self.args.q.dtype(), self.args.q.shape())]
    }
}
