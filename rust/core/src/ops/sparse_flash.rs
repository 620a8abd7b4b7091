//! `npu_sparse_flash_attention`: softmax attention over the keys that the indexer picked.

use super::IndexList;
use super::window::check_sinks;
use crate::batch::Side;
use crate::cache::{Given, beside};
use crate::check::{absent, finite, is_causal, mode, no_band, piece_size, shape_of};
use crate::{
    Batch, DType, Format, Layout, OutputSpec, Parts, Result, Sequence, Shape, Tensor, ensure, invalid, limits,
};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub query: Tensor<'a>,
    pub key: Tensor<'a>,
    /// Only a packed cache may go without.
    pub value: Option<Tensor<'a>>,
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
    pub key_dequant_scale: Option<Tensor<'a>>,
    pub value_dequant_scale: Option<Tensor<'a>>,
    pub kv_format: &'a str,
}

#[derive(Debug, Clone, Copy)]
pub struct SparseFlash<'a> {
    pub args: Args<'a>,
    pub batch: Batch<'a>,
    /// Laid out like the keys.
    pub values: Parts<'a>,
    /// Present if the keys have a rope.
    pub query_rope: Option<Tensor<'a>>,
    pub format: Option<Format>,
    /// `[items, tokens, key heads or 1, top_k]`
    pub indices: Tensor<'a>,
    pub block: usize,
    pub scale: f32,
    pub causal: bool,
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<SparseFlash<'a>> {
        self.check_as([["layout_query", "actual_seq_lengths_query"], ["layout_kv", "actual_seq_lengths_kv"]])
    }

    /// `names` are those of the layout and the lengths, for the queries and then the keys.
    pub(super) fn check_as(self, names: [[&'static str; 2]; 2]) -> Result<SparseFlash<'a>> {
        let query =
            Side::new(self.query, (names[0][0], self.layout_query), (names[0][1], self.actual_seq_lengths_query));
        let key = Side::new(self.key, (names[1][0], self.layout_kv), (names[1][1], self.actual_seq_lengths_kv));
        let format = Format::named("kv_format", self.kv_format, &[Format::MlaFp8, Format::NpuMla])?;
        let batch = Batch::check_stored(query, key, self.block_table, || self.check_keys(format))?;
        no_band(self.pre_tokens, self.next_tokens)?;
        mode("attention_mode", self.attention_mode, &[(0, "the default"), (2, "absorbed MLA, with the same result")])?;
        self.sinks.iter().try_for_each(|sinks| check_sinks(sinks, &batch.queries))?;
        let query_rope = self.check_query_rope(&batch.keys, format)?;
        Ok(SparseFlash {
            args: Self { query_rope: query_rope.and(self.query_rope), key_rope: query_rope.and(self.key_rope), ..self },
            batch,
            values: self.check_values(&batch.keys, format)?,
            query_rope,
            format,
            indices: self.check_indices(batch.key_heads())?,
            block: piece_size("sparse_block_size", self.sparse_block_size)?,
            scale: finite("scale_value", self.scale_value)?,
            causal: is_causal(self.sparse_mode)?,
        })
    }

    fn check_keys(&self, format: Option<Format>) -> Result<Parts<'a>> {
        let Self { query, key, key_rope: rope, .. } = self;
        query.expect_dtype(DType::FLOATS)?;
        let scale = ("key_dequant_scale", self.key_dequant_scale);
        let given = Given { rows: key, scale, rope: *rope, format: ("kv_format", format) };
        let mut parts = given.check(self.layout_kv, query, &[query.dtype()])?;
        if format == Some(Format::MlaFp8) && self.query_rope.is_none_or(|rope| rope.shape().last() == Some(&0)) {
            parts.rope = None;
        }
        rope.iter().filter(|_| parts.scale.is_none()).try_for_each(|rope| rope.expect_dtype_of(key))?;
        Ok(parts)
    }

    /// A packed cache's values are its keys.
    fn check_values(&self, keys: &Parts<'a>, format: Option<Format>) -> Result<Parts<'a>> {
        let (scale, layout) = (self.value_dequant_scale, self.layout_kv);
        if let Some(format) = format {
            ensure!(scale.is_none(), "value_dequant_scale is given, but must not be, as kv_format is {format}");
            ensure!(
                self.value.is_none_or(|value| value.starts_like(&self.key)),
                "value is another tensor than key, but must be key itself, as kv_format {format} holds the values"
            );
            return Ok(Parts { rope: None, ..*keys });
        }
        let value = self.value.ok_or_else(|| invalid!("value is null, but is required without a kv_format"))?;
        beside(value, &self.key, layout, 1)?;
        let like = if keys.scale.is_some() { &self.query } else { &self.key };
        Given { rows: &value, scale: ("value_dequant_scale", scale), rope: None, format: ("kv_format", None) }.check(
            layout,
            like,
            &[like.dtype()],
        )
    }

    fn check_query_rope(&self, keys: &Parts, format: Option<Format>) -> Result<Option<Tensor<'a>>> {
        let Some(format) = format else {
            let view = check_query_rope(&self.query, self.layout_query, [self.query_rope, self.key_rope])?;
            return Ok(keys.rope.and(view));
        };
        let Some(rope) = self.query_rope else {
            ensure!(keys.rope.is_none(), "query_rope is missing, but kv_format {format} needs it");
            return Ok(None);
        };
        let view = beside(rope, &self.query, self.layout_query, 0)?;
        view.expect_dtype_of(&self.query)?;
        view.expect_size_for(3, "head size", keys.width() - keys.rows.size(3), format_args!("kv_format {format}"))?;
        Ok(keys.rope.and(Some(view)))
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

/// Checks the query's rope against the key's, whose rank is known to be right, and gives its view.
pub(super) fn check_query_rope<'a>(
    query: &Tensor,
    layout: Layout,
    [rope, key_rope]: [Option<Tensor<'a>>; 2],
) -> Result<Option<Tensor<'a>>> {
    let Some(given) = rope else { return absent([&key_rope], "query_rope").map(|()| None) };
    let view = beside(given, query, layout, 0)?;
    view.expect_dtype_of(query)?;
    match key_rope {
        Some(key) => (if key.rank() == 3 { key.unsqueeze(0) } else { key }).expect_size_of(3, "head size", &view)?,
        None => absent([&rope], "key_rope")?,
    }
    Ok(Some(view))
}

/// `[B, key heads, S, group]`, or without `B` for packed queries.
pub(super) fn statistics_shape(batch: &Batch, layout: Layout) -> Shape {
    let shape = [batch.queries.size(0), batch.key_heads(), batch.queries.size(1), batch.group];
    Shape::new(&shape[usize::from(layout == Layout::Tnd)..])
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
            first: 0,
            visible,
            skip_holes: self.args.skip_holes != Some(false),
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
        let (query, statistics) = (&self.args.query, statistics_shape(&self.batch, self.args.layout_query));
        let statistic = |name| OutputSpec::new(name, DType::F32, &statistics).only_if(self.args.return_softmax_lse);
        let out = query.shape().with(query.rank() - 1, self.values.rows.size(3));
        vec![OutputSpec::new("out", query.dtype(), &out), statistic("softmax_max"), statistic("softmax_sum")]
    }
}
