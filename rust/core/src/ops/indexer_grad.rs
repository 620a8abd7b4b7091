//! `lightning_indexer_grad`: the gradient of the indexer's values, with the selection held constant.

use super::indexer::check_weights;
use crate::batch::Side;
use crate::check::{in_range, is_causal, no_band, shape_of};
use crate::{Batch, DType, Layout, OutputSpec, Result, Sequence, Tensor, ensure, limits};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub query: Tensor<'a>,
    pub key: Tensor<'a>,
    pub dy: Tensor<'a>,
    pub sparse_indices: Tensor<'a>,
    pub weights: Tensor<'a>,
    pub actual_seq_lengths_query: Option<Tensor<'a>>,
    pub actual_seq_lengths_key: Option<Tensor<'a>>,
    pub layout: Layout,
    pub sparse_mode: i64,
    pub pre_tokens: i64,
    pub next_tokens: i64,
    pub cmp_ratio: i64,
}

#[derive(Debug, Clone, Copy)]
pub struct IndexerGrad<'a> {
    pub args: Args<'a>,
    pub batch: Batch<'a>,
    /// `[items, tokens, heads, 1]`
    pub weights: Tensor<'a>,
    /// Both `[items, tokens, key heads, top_k]`.
    pub dy: Tensor<'a>,
    pub indices: Tensor<'a>,
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<IndexerGrad<'a>> {
        let layout = ("layout", self.layout);
        let batch = Batch::check(
            Side::new(self.query, layout, ("actual_seq_lengths_query", self.actual_seq_lengths_query)),
            Side::new(self.key, layout, ("actual_seq_lengths_key", self.actual_seq_lengths_key)),
            None,
        )?;
        is_causal(self.sparse_mode)?;
        no_band(self.pre_tokens, self.next_tokens)?;
        in_range("cmp_ratio", self.cmp_ratio, 1..=limits::TOKENS)?;
        self.sparse_indices.expect_dtype(DType::INDICES)?;
        self.dy.expect_f32_or_dtype_of(&self.query)?;

        let (heads_axis, key_heads) = (self.query.rank() - 2, batch.key_heads());
        let top_k = self.sparse_indices.shape().last().copied().unwrap_or(0);
        let shape = self.query.shape().with(heads_axis, key_heads).with(heads_axis + 1, top_k);
        // With one key head, its axis may be left out.
        let per_pick = |tensor: Tensor<'a>| {
            let short = key_heads == 1 && tensor.rank() == heads_axis + 1;
            let tensor = if short { tensor.unsqueeze(heads_axis) } else { tensor };
            let reason =
                format_args!("{}, {key_heads} heads in key and {top_k} picks in sparse_indices", shape_of(&self.query));
            tensor.expect_shape(&shape, reason).map(|()| self.layout.view(tensor, 0))
        };
        let (indices, dy) = (per_pick(self.sparse_indices)?, per_pick(self.dy)?);
        indices.expect_size(3, "top-k", 0..=limits::TOP_K)?;
        Ok(IndexerGrad { args: self, batch, weights: check_weights(self.weights, &self.query)?, dy, indices })
    }
}

impl IndexerGrad<'_> {
    /// Reads and checks the lengths and the indices. A negative index is an empty slot.
    pub fn sequences(&self) -> Result<Vec<Sequence>> {
        let sequences = self.batch.sequences(self.args.cmp_ratio as usize)?;
        for Sequence { query, key } in &sequences {
            for token in 0..query.len {
                let lists = query.token(&self.indices, token);
                for head in 0..lists.rows() {
                    let list = lists.slice_rows(head..head + 1);
                    let first = list.find_outside(0, i32::MIN.into()..key.len as i64).unwrap_or(list.columns());
                    for (slot, index) in (first..list.columns()).map(|slot| (slot, list.int(0, slot))) {
                        ensure!(
                            index < key.len as i64,
                            "sparse_indices{}[{head}][{slot}] is {index}, but its sequence has {} keys",
                            self.batch.token_index(query, token),
                            key.len
                        );
                    }
                }
            }
        }
        Ok(sequences)
    }

    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let Args { query, key, weights, .. } = self.args;
        [("dq", query), ("dk", key), ("dweights", weights)]
            .map(|(name, input)| OutputSpec::new(name, input.dtype(), input.shape()))
            .into()
    }
}
