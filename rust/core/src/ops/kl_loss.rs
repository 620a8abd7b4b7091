//! The indexer's KL loss with its gradients: over a list of keys in the sparse form, and over all in the dense one.

use super::IndexList;
use super::indexer::check_weights;
use super::saved::expect_like;
use super::sparse_flash::{check_query_rope, statistics_shape};
use super::window::{check_indices, check_sinks};
use crate::batch::Side;
use crate::cache::beside;
use crate::check::{absent, finite, is_causal, no_band, shape_of};
use crate::{Batch, DType, Layout, OutputSpec, Result, Sequence, Tensor};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub query: Tensor<'a>,
    pub key: Tensor<'a>,
    pub query_index: Tensor<'a>,
    pub key_index: Tensor<'a>,
    pub weights: Tensor<'a>,
    /// Absent in the dense form.
    pub sparse_indices: Option<Tensor<'a>>,
    pub softmax_max: Option<Tensor<'a>>,
    pub softmax_sum: Option<Tensor<'a>>,
    pub softmax_max_index: Option<Tensor<'a>>,
    pub softmax_sum_index: Option<Tensor<'a>>,
    pub scale_value: f64,
    pub query_rope: Option<Tensor<'a>>,
    pub key_rope: Option<Tensor<'a>>,
    pub actual_seq_qlen: &'a [i64],
    pub actual_seq_klen: &'a [i64],
    pub layout: Layout,
    pub sparse_mode: i64,
    pub pre_tokens: i64,
    pub next_tokens: i64,
    pub sinks: Option<Tensor<'a>>,
    pub skip_holes: Option<bool>,
    pub unrounded: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct KlLoss<'a> {
    pub args: Args<'a>,
    /// Its keys hold their rope.
    pub attention: Batch<'a>,
    pub query_rope: Option<Tensor<'a>>,
    /// The attention's maxima and sums, both `[items, tokens, key heads, group]`.
    pub statistics: Option<[Tensor<'a>; 2]>,
    pub scale: f32,
    /// It has one key head.
    pub indexer: Batch<'a>,
    /// `[items, tokens, heads, 1]`
    pub weights: Tensor<'a>,
    /// `[items, tokens, 1, top_k]`
    pub indices: Option<Tensor<'a>>,
    causal: bool,
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<KlLoss<'a>> {
        let Self { query, key, query_index, key_index, layout, .. } = self;
        let (mut attention, indexer) = (self.batch(query, key)?, self.batch(query_index, key_index)?);
        indexer.keys.rows.expect_size(2, "head count", 1..=1)?;
        for (tensor, like) in [(query_index, query), (key_index, key)] {
            let last = like.rank() - 1;
            let shape = like.shape().with(last - 1, tensor.size(last - 1)).with(last, tensor.size(last));
            tensor.expect_shape(&shape, shape_of(&like))?;
        }
        if let Some(rope) = self.key_rope {
            rope.expect_dtype_of(&key)?;
            attention.keys.parts.rope = Some(beside(rope, &key, layout, 0)?).filter(|rope| rope.size(3) > 0);
        }
        let query_rope = check_query_rope(&query, layout, [self.query_rope, self.key_rope])?;
        no_band(self.pre_tokens, self.next_tokens)?;
        self.sinks.iter().try_for_each(|sinks| check_sinks(sinks, &attention.queries))?;

        let statistics = [("softmax_max", self.softmax_max), ("softmax_sum", self.softmax_sum)];
        let statistics = check_pair(statistics, &statistics_shape(&attention, layout), &query)?;
        let of_index = [("softmax_max_index", self.softmax_max_index), ("softmax_sum_index", self.softmax_sum_index)];
        let shape = statistics_shape(&indexer, layout);
        check_pair(of_index, &shape[..shape.len() - 1], &query_index)?;
        Ok(KlLoss {
            args: self,
            attention,
            query_rope: attention.keys.rope.and(query_rope),
            statistics: statistics.map(|pair| pair.map(|tensor| layout.view(tensor, 0).transpose(1, 2))),
            scale: finite("scale_value", self.scale_value)?,
            indexer,
            weights: check_weights(self.weights, &query_index)?,
            indices: self.sparse_indices.map(|indices| check_indices(indices, &query, layout)).transpose()?,
            causal: is_causal(self.sparse_mode)?,
        })
    }

    /// An empty list is an absent one, unless there are no packed tokens to count.
    fn batch(&self, query: Tensor<'a>, key: Tensor<'a>) -> Result<Batch<'a>> {
        let side = |tensor: Tensor<'a>, name, list: &'a [i64]| {
            let is_given = !list.is_empty() || (self.layout == Layout::Tnd && tensor.is_empty());
            Side::new(tensor, ("layout", self.layout), (name, is_given.then(|| Tensor::of_list(name, list))))
        };
        let queries = side(query, "actual_seq_qlen", self.actual_seq_qlen);
        Batch::check(queries, side(key, "actual_seq_klen", self.actual_seq_klen), None)
    }
}

/// A softmax's maxima and sums: both or neither.
fn check_pair<'a>(
    [(max_name, max), (sum_name, sum)]: [(&'static str, Option<Tensor<'a>>); 2],
    shape: &[usize],
    query: &Tensor,
) -> Result<Option<[Tensor<'a>; 2]>> {
    let Some(max) = max else { return absent([&sum], max_name).map(|()| None) };
    let Some(sum) = sum else { return absent([&Some(max)], sum_name).map(|()| None) };
    expect_like(&[max, sum], &OutputSpec::new("statistics", DType::F32, shape), shape_of(query))
        .map(|()| Some([max, sum]))
}

impl<'a> KlLoss<'a> {
    /// How many of its sequence's first keys a token sees.
    pub fn visible(&self, sequence: &Sequence, token: usize) -> usize {
        if self.causal { sequence.causal_keys(token) } else { sequence.key.len }
    }

    /// The list of one token, in the sparse form.
    pub fn list(&self, sequence: &Sequence, token: usize) -> Option<IndexList<'a>> {
        self.indices.as_ref().map(|indices| IndexList {
            entries: sequence.query.token(indices, token),
            block: 1,
            first: 0,
            visible: self.visible(sequence, token),
            skip_holes: self.args.skip_holes != Some(false),
        })
    }

    /// Reads and checks the lengths and the indices.
    pub fn sequences(&self) -> Result<Vec<Sequence>> {
        let sequences = self.spans()?;
        for sequence in &sequences {
            for (token, list) in (0..sequence.query.len).map_while(|token| Some((token, self.list(sequence, token)?))) {
                let name = || format!("sparse_indices{}[0]", self.attention.token_index(&sequence.query, token));
                list.check(&self.attention.keys, &sequence.key, name)?;
            }
        }
        Ok(sequences)
    }

    /// The checked lengths alone, which are host data on every backend.
    pub fn spans(&self) -> Result<Vec<Sequence>> {
        self.attention.sequences(1)
    }

    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let Args { query_index, key_index, weights, unrounded, .. } = self.args;
        [("d_query_index", query_index), ("d_key_index", key_index), ("d_weights", weights)]
            .map(|(name, input)| {
                OutputSpec::new(name, if unrounded { DType::F32 } else { input.dtype() }, input.shape())
            })
            .into_iter()
            .chain([OutputSpec::new("loss", DType::F32, &[1])])
            .collect()
    }
}
