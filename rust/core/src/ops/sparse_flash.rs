//! `npu_sparse_flash_attention`: softmax attention over the keys that the indexer picked.

use super::IndexList;
use crate::batch::Side;
use crate::check::{finite, heads_of, is_causal, mode, no_band, piece_size, shape_of};
use crate::{Batch, DType, Layout, OutputSpec, Result, Sequence, Tensor, invalid, limits};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub query: Tensor<'a>,
    pub key: Tensor<'a>,
    pub value: Tensor<'a>,
    pub sparse_indices: Tensor<'a>,
    pub scale_value: f64,
    pub block_table: Option<Tensor<'a>>,
    pub actual_seq_lengths_query: Option<Tensor<'a>>,
    pub actual_seq_lengths_kv: Option<Tensor<'a>>,
    pub query_rope: Option<Tensor<'a>>,
    pub key_rope: Option<Tensor<'a>>,
    pub sparse_block_size: i64,
    pub layout_query: Layout,
    pub layout_kv: Layout,
    pub sparse_mode: i64,
    pub pre_tokens: i64,
    pub next_tokens: i64,
    pub attention_mode: i64,
    pub return_softmax_lse: bool,
    pub sinks: Option<Tensor<'a>>,
    pub skip_holes: Option<bool>,
}

#[derive(Debug, Clone, Copy)]
pub struct SparseFlash<'a> {
    pub args: Args<'a>,
    pub batch: Batch<'a>,
    /// Laid out like the keys.
    pub values: Tensor<'a>,
    /// The queries' and the keys' rotary parts.
    pub rope: Option<[Tensor<'a>; 2]>,
    /// `[items, tokens, key heads or 1, top_k]`
    pub indices: Tensor<'a>,
    pub block: usize,
    pub scale: f32,
    pub causal: bool,
}

/// Checks a tensor that differs from `like` in its head size at most, and gives its view.
fn companion<'a>(tensor: Tensor<'a>, like: &Tensor, layout: Layout, least_size: usize) -> Result<Tensor<'a>> {
    let view = layout.checked_view(tensor, 0)?;
    tensor.expect_dtype_of(like)?;
    tensor.expect_shape(&like.shape().with(like.rank() - 1, tensor.last_size()), shape_of(like))?;
    view.expect_size(3, "head size", least_size..=limits::HEAD_SIZE)?;
    Ok(view)
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<SparseFlash<'a>> {
        let query = Side::new(
            self.query,
            ("layout_query", self.layout_query),
            ("actual_seq_lengths_query", self.actual_seq_lengths_query),
        );
        let key =
            Side::new(self.key, ("layout_kv", self.layout_kv), ("actual_seq_lengths_kv", self.actual_seq_lengths_kv));
        let batch = Batch::check(query, key, self.block_table)?;
        no_band(self.pre_tokens, self.next_tokens)?;
        mode("attention_mode", self.attention_mode, &[(0, "the default"), (2, "absorbed MLA, with the same result")])?;
        if let Some(sinks) = &self.sinks {
            sinks.expect_dtype(DType::FLOATS)?;
            sinks.expect_shape(&[batch.queries.size(2)], heads_of(&batch.queries))?;
        }
        // A model without rope splits off no channels, and that is the same as passing none.
        let rope = self.check_rope()?.filter(|[query, _]| query.size(3) > 0);
        Ok(SparseFlash {
            args: Self { query_rope: rope.and(self.query_rope), key_rope: rope.and(self.key_rope), ..self },
            batch,
            values: companion(self.value, &self.key, self.layout_kv, 1)?,
            rope,
            indices: self.check_indices(batch.key_heads())?,
            block: piece_size("sparse_block_size", self.sparse_block_size)?,
            scale: finite("scale_value", self.scale_value)?,
            causal: is_causal(self.sparse_mode)?,
        })
    }

    fn check_rope(&self) -> Result<Option<[Tensor<'a>; 2]>> {
        match (self.query_rope, self.key_rope) {
            (None, None) => Ok(None),
            (Some(query), Some(key)) => {
                let query = companion(query, &self.query, self.layout_query, 0)?;
                let key = companion(key, &self.key, self.layout_kv, 0)?;
                key.expect_size_of(3, "head size", &query)?;
                Ok(Some([query, key]))
            }
            (Some(_), None) => Err(invalid!("key_rope is missing, but must come with query_rope")),
            (None, Some(_)) => Err(invalid!("query_rope is missing, but must come with key_rope")),
        }
    }

    fn check_indices(&self, key_heads: usize) -> Result<Tensor<'a>> {
        let (indices, rank) = (self.sparse_indices, self.query.rank());
        indices.expect_dtype(DType::INDICES)?;
        indices.expect_rank(rank, if rank == 3 { "[T, key heads, K]" } else { "[B, S, key heads, K]" })?;
        let lists = if indices.size(rank - 2) == 1 { 1 } else { key_heads };
        let shape = self.query.shape().with(rank - 2, lists).with(rank - 1, indices.last_size());
        indices.expect_shape(&shape, format_args!("{} and {key_heads} heads in key", shape_of(&self.query)))?;
        indices.expect_size(rank - 1, "top-k", 0..=limits::TOP_K)?;
        Ok(self.layout_query.view(indices, 0))
    }
}

impl<'a> SparseFlash<'a> {
    /// The list of one query token and key head.
    pub fn list(&self, sequence: &Sequence, token: usize, key_head: usize) -> IndexList<'a> {
        let lists = sequence.query.token(&self.indices, token);
        let row = key_head % lists.rows();
        let visible = if self.causal { sequence.causal_keys(token) } else { sequence.key.len };
        IndexList {
            entries: lists.slice_rows(row..row + 1),
            block: self.block,
            visible,
            skip_holes: self.args.skip_holes,
        }
    }

    /// Reads and checks the lengths, the indices and the table entries in use.
    pub fn sequences(&self) -> Result<Vec<Sequence>> {
        let sequences = self.batch.sequences(1)?;
        for sequence in &sequences {
            for token in 0..sequence.query.len {
                for head in 0..self.indices.size(2) {
                    let name = || format!("sparse_indices{}[{head}]", self.batch.token_index(&sequence.query, token));
                    self.list(sequence, token, head).check(&self.batch.keys, &sequence.key, name)?;
                }
            }
        }
        Ok(sequences)
    }

    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let (query, batch) = (&self.args.query, &self.batch);
        let statistics = [batch.queries.size(0), batch.key_heads(), batch.queries.size(1), batch.group];
        let statistic = |name| {
            OutputSpec::new(name, DType::F32, &statistics[4 - query.rank()..]).only_if(self.args.return_softmax_lse)
        };
        let out = query.shape().with(query.rank() - 1, self.values.size(3));
        vec![OutputSpec::new("out", query.dtype(), &out), statistic("softmax_max"), statistic("softmax_sum")]
    }
}
