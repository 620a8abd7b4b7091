//! `lightning_indexer` and `npu_lightning_indexer`: the top keys by `sum_h w[h] * relu(q[h] . k)`.

use crate::batch::Side;
use crate::cache::{Given, check_scale};
use crate::check::{in_range, is_causal, no_band, shape_of};
use crate::{
    Batch, DType, Error, Format, Layout, OutputSpec, Parts, Result, Sequence, Tensor, ensure, limits, try_collect,
};

/// Which of the two schemas was called.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Results {
    /// `npu_lightning_indexer`: one output, and the count is called `selected_count`.
    Indices,
    /// `lightning_indexer`: a second output, which is empty without `return_value`.
    IndicesAndValues { return_value: bool },
}

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub results: Results,
    pub query: Tensor<'a>,
    pub key: Tensor<'a>,
    pub weights: Tensor<'a>,
    pub actual_seq_lengths_query: Option<Tensor<'a>>,
    pub actual_seq_lengths_key: Option<Tensor<'a>>,
    pub block_table: Option<Tensor<'a>>,
    pub layout_query: Layout,
    pub layout_key: Layout,
    pub sparse_count: i64,
    pub sparse_mode: i64,
    pub pre_tokens: i64,
    pub next_tokens: i64,
    pub cmp_ratio: i64,
    pub cmp_residual: Option<Tensor<'a>>,
    pub query_dequant_scale: Option<Tensor<'a>>,
    pub key_dequant_scale: Option<Tensor<'a>>,
    pub key_format: &'a str,
}

#[derive(Debug, Clone, Copy)]
pub struct Indexer<'a> {
    pub args: Args<'a>,
    pub batch: Batch<'a>,
    /// `[items, tokens, heads, 1]`
    pub weights: Tensor<'a>,
    /// The same shape. It multiplies the weights, and the keys' scale the scores.
    pub query_scale: Option<Tensor<'a>>,
    pub top_k: usize,
    pub causal: bool,
    pub cmp_ratio: usize,
}

/// A sequence, and what decides how many keys each of its queries sees.
#[derive(Debug, Clone, Copy)]
pub struct IndexerSequence {
    pub spans: Sequence,
    /// Tokens before compression.
    tokens: usize,
    cmp_ratio: usize,
    causal: bool,
}

impl IndexerSequence {
    /// A compressed key is visible once every token that it covers is at or before the query.
    pub fn visible_keys(&self, token: usize) -> usize {
        if !self.causal {
            return self.spans.key.len;
        }
        (self.tokens + token + 1).saturating_sub(self.spans.query.len) / self.cmp_ratio
    }
}

/// Views `[.., N]` or `[.., N, 1]` weights as `[items, tokens, heads, 1]`.
pub fn weights_view<'a, Access: Copy>(weights: Tensor<'a, Access>, query: &Tensor) -> Tensor<'a, Access> {
    let weights = if weights.rank() < query.rank() { weights.unsqueeze(weights.rank()) } else { weights };
    if weights.rank() == 3 { weights.unsqueeze(0) } else { weights }
}

pub(super) fn check_weights<'a>(weights: Tensor<'a>, query: &Tensor) -> Result<Tensor<'a>> {
    weights.expect_f32_or_dtype_of(query)?;
    check_weights_shape(weights, query)
}

fn check_weights_shape<'a>(weights: Tensor<'a>, query: &Tensor) -> Result<Tensor<'a>> {
    let last = query.rank() - 1;
    if *weights.shape() != query.shape().with(last, 1) {
        weights.expect_shape(&query.shape()[..last], shape_of(query))?;
    }
    Ok(weights_view(weights, query))
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<Indexer<'a>> {
        let query = Side::new(
            self.query,
            ("layout_query", self.layout_query),
            ("actual_seq_lengths_query", self.actual_seq_lengths_query),
        );
        let key = Side::new(
            self.key,
            ("layout_key", self.layout_key),
            ("actual_seq_lengths_key", self.actual_seq_lengths_key),
        );
        let batch = Batch::check_stored(query, key, self.block_table, || self.check_keys())?;
        let weights = if batch.keys.scale.is_some() {
            self.weights.expect_dtype(DType::FLOATS)?;
            check_weights_shape(self.weights, &self.query)?
        } else {
            check_weights(self.weights, &self.query)?
        };
        no_band(self.pre_tokens, self.next_tokens)?;
        if let Some(residual) = &self.cmp_residual {
            residual.expect_integers(batch.counted)?;
        }
        let count_name = if self.results == Results::Indices { "selected_count" } else { "sparse_count" };
        Ok(Indexer {
            args: self,
            batch,
            weights,
            query_scale: self.query_dequant_scale.map(|scale| self.check_query_scale(scale)).transpose()?,
            top_k: in_range(count_name, self.sparse_count, 1..=limits::TOP_K)?,
            causal: is_causal(self.sparse_mode)?,
            cmp_ratio: in_range("cmp_ratio", self.cmp_ratio, 1..=limits::TOKENS)?,
        })
    }

    fn check_keys(&self) -> Result<Parts<'a>> {
        let Self { query, key, .. } = self;
        let format = ("key_format", Format::named("key_format", self.key_format, &[Format::IndexFp8])?);
        if self.results == Results::Indices
            || (format.1.is_none() && self.key_dequant_scale.is_none() && !DType::QUANTISED.contains(&key.dtype()))
        {
            query.expect_dtype(DType::FLOATS)?;
        }
        if self.results == Results::Indices {
            key.expect_dtype_of(query).map_err(|error| match key.dtype().size() {
                1 => error.hint("lightning_indexer takes quantised keys"),
                _ => error,
            })?;
        }
        let given = Given { rows: key, scale: ("key_dequant_scale", self.key_dequant_scale), rope: None, format };
        let parts = given.check(self.layout_key, query, &[query.dtype()])?;
        if let Some(scale) = &parts.scale {
            scale.expect_size(3, "tile count", 1..=1)?;
            let dtype = parts.rows.dtype();
            let reason = |error: Error| error.hint(format_args!("key holds {dtype}"));
            query.expect_dtype(&[DType::FLOATS, &[dtype]].concat()).map_err(reason)?;
        }
        Ok(parts)
    }

    fn check_query_scale(&self, scale: Tensor<'a>) -> Result<Tensor<'a>> {
        let dtype = self.query.dtype();
        ensure!(
            DType::QUANTISED.contains(&dtype),
            "query_dequant_scale is given, but query has dtype {dtype}, and only int8 and float8_e4m3fn take a scale"
        );
        let scale = check_scale(scale, &self.query, self.layout_query)?;
        scale.expect_size(3, "tile count", 1..=1).map(|()| scale)
    }
}

impl Indexer<'_> {
    pub fn returns_values(&self) -> bool {
        self.args.results == Results::IndicesAndValues { return_value: true }
    }

    /// A sequence's tokens that are not yet compressed, where `cmp_residual` does not say. A lone query sees every key
    /// whatever they are.
    pub fn implied_residual(&self, [queries, keys]: [usize; 2]) -> Result<usize> {
        let (ratio, rest) = (self.cmp_ratio, queries % self.cmp_ratio);
        if !self.causal || queries == 1 || rest == 0 {
            return Ok(0);
        }
        ensure!(
            keys == queries / ratio,
            "cmp_residual is missing, but a sequence of {queries} queries and {keys} keys needs it, as cmp_ratio is \
             {ratio} and a whole prompt would have {} keys; pass tokens % cmp_ratio, and only the complete rows",
            queries / ratio
        );
        Ok(rest)
    }

    /// Reads and checks the lengths, the residuals and the table entries in use.
    pub fn sequences(&self) -> Result<Vec<IndexerSequence>> {
        let Self { cmp_ratio, causal, .. } = *self;
        try_collect(self.batch.sequences(cmp_ratio)?.into_iter().enumerate().map(|(at, spans)| {
            let residual = match &self.args.cmp_residual {
                Some(residuals) => residuals.line(0).int(0, at),
                None => self.implied_residual([spans.query.len, spans.key.len])? as i64,
            };
            ensure!(
                (0..cmp_ratio as i64).contains(&residual),
                "cmp_residual[{at}] is {residual}, but must be at least 0 and below cmp_ratio, {cmp_ratio}"
            );
            if spans.query.len > 0 {
                self.batch.check_pages(&spans.key, cmp_ratio)?;
            }
            Ok(IndexerSequence { spans, tokens: spans.key.len * cmp_ratio + residual as usize, cmp_ratio, causal })
        }))
    }

    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let query = &self.args.query;
        let shape = query.shape().with(query.rank() - 2, self.batch.key_heads()).with(query.rank() - 1, self.top_k);
        let indices = OutputSpec::new("indices", DType::I32, &shape);
        match self.args.results {
            Results::Indices => vec![indices],
            Results::IndicesAndValues { return_value } => {
                let dtype = if self.batch.keys.scale.is_some() { DType::F32 } else { query.dtype() };
                vec![indices, OutputSpec::new("values", dtype, &shape).only_if(return_value)]
            }
        }
    }
}
