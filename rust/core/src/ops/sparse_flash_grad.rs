//! `npu_sparse_flash_attention_grad`: the backward pass of attention over the indexer's picks.

use super::saved::{Saved, expect_like, expect_unquantised, gradient};
use super::sparse_flash::{self, SparseFlash};
use crate::check::shape_of;
use crate::{Boxed, Layout, OutputSpec, Result, Tensor};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub query: Tensor<'a>,
    pub key: Tensor<'a>,
    /// Absent if the key is also the value.
    pub value: Option<Tensor<'a>>,
    pub sparse_indices: Tensor<'a>,
    pub d_out: Tensor<'a>,
    pub out: Tensor<'a>,
    pub softmax_max: Tensor<'a>,
    pub softmax_sum: Tensor<'a>,
    pub scale_value: f64,
    pub sparse_block_size: i64,
    pub query_rope: Option<Tensor<'a>>,
    pub key_rope: Option<Tensor<'a>>,
    pub actual_seq_qlen: Option<Tensor<'a>>,
    pub actual_seq_kvlen: Option<Tensor<'a>>,
    pub layout: Layout,
    pub sparse_mode: i64,
    pub pre_tokens: i64,
    pub next_tokens: i64,
    pub attention_mode: i64,
    pub skip_holes: Option<bool>,
    pub d_lse: Option<Tensor<'a>>,
    pub sinks: Option<Tensor<'a>>,
}

#[derive(Debug, Clone)]
pub struct SparseFlashGrad<'a> {
    pub args: Args<'a>,
    /// On the heap, as a call has 64 KiB of stack.
    pub forward: Boxed<SparseFlash<'a>>,
    pub saved: Saved<'a>,
    /// The maxima and the sums, both `[items, tokens, key heads, group]`.
    pub statistics: [Tensor<'a>; 2],
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<SparseFlashGrad<'a>> {
        let Self { query, key, layout, .. } = self;
        [key].iter().chain(&self.value).try_for_each(|rows| expect_unquantised(rows, &query))?;
        let value = self.value.unwrap_or(key);
        let forward = sparse_flash::Args {
            query,
            key,
            value: Some(value),
            sparse_indices: self.sparse_indices,
            scale_value: self.scale_value,
            block_table: None,
            actual_seq_lengths_query: self.actual_seq_qlen,
            actual_seq_lengths_kv: self.actual_seq_kvlen,
            query_rope: self.query_rope,
            key_rope: self.key_rope,
            sparse_block_size: self.sparse_block_size,
            layout_query: layout,
            layout_kv: layout,
            sparse_mode: self.sparse_mode,
            pre_tokens: self.pre_tokens,
            next_tokens: self.next_tokens,
            attention_mode: self.attention_mode,
            return_softmax_lse: true,
            sinks: self.sinks,
            skip_holes: self.skip_holes,
            key_dequant_scale: None,
            value_dequant_scale: None,
            kv_format: "",
        }
        .check_as([["layout", "actual_seq_qlen"], ["layout", "actual_seq_kvlen"]])
        .and_then(Boxed::new)?;
        let results = forward.outputs();
        expect_like(
            &[self.d_out, self.out],
            &results[0],
            format_args!("{} and {}", shape_of(&query), shape_of(&value)),
        )?;
        expect_like(&[self.softmax_max], &results[1], shape_of(&query))?;
        expect_like(&[self.softmax_sum], &results[2], shape_of(&query))?;
        expect_like(self.d_lse.as_slice(), &results[2], shape_of(&query))?;
        let by_token = |statistic| layout.view(statistic, 0).transpose(1, 2);
        Ok(SparseFlashGrad {
            args: self,
            forward,
            saved: Saved {
                d_out: layout.view(self.d_out, 0),
                out: layout.view(self.out, 0),
                d_lse: self.d_lse.map(by_token),
            },
            statistics: [self.softmax_max, self.softmax_sum].map(by_token),
        })
    }
}

impl SparseFlashGrad<'_> {
    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let Args { query, key, value, query_rope, key_rope, .. } = self.args;
        [
            ("d_query", Some(query)),
            ("d_key", Some(key)),
            ("d_value", value),
            ("d_query_rope", query_rope),
            ("d_key_rope", key_rope),
        ]
        .map(|(name, input)| gradient(name, input, query.dtype()))
        .into()
    }
}
