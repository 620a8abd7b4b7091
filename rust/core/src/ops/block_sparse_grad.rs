//! `npu_block_sparse_attention_backward`: the backward pass of attention driven by a block mask.

use super::block_sparse::{self, BlockSparse};
use super::saved::{Saved, expect_like, expect_unquantised, gradient};
use crate::check::shape_of;
use crate::{Boxed, Layout, OutputSpec, Result, Tensor};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub d_out: Tensor<'a>,
    pub query: Tensor<'a>,
    pub key: Tensor<'a>,
    pub value: Tensor<'a>,
    pub attention_out: Tensor<'a>,
    pub softmax_lse: Tensor<'a>,
    pub block_sparse_mask: Option<Tensor<'a>>,
    pub block_shape: Option<&'a [i64]>,
    pub actual_seq_lengths: &'a [i64],
    pub actual_seq_lengths_kv: &'a [i64],
    pub q_input_layout: Layout,
    pub kv_input_layout: Layout,
    pub num_key_value_heads: i64,
    pub scale_value: f64,
    pub d_lse: Option<Tensor<'a>>,
}

#[derive(Debug, Clone)]
pub struct BlockSparseGrad<'a> {
    pub args: Args<'a>,
    /// On the heap, as a call has 64 KiB of stack.
    pub forward: Boxed<BlockSparse<'a>>,
    pub saved: Saved<'a>,
    /// `[items, tokens, heads, 1]`
    pub lse: Tensor<'a>,
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<BlockSparseGrad<'a>> {
        let Self { query, key, .. } = self;
        expect_unquantised(&key, &query)?;
        let forward = block_sparse::Args {
            query,
            key,
            value: self.value,
            block_sparse_mask: self.block_sparse_mask,
            block_shape: self.block_shape.unwrap_or(&[128, 128]),
            q_input_layout: self.q_input_layout,
            kv_input_layout: self.kv_input_layout,
            num_key_value_heads: self.num_key_value_heads,
            scale_value: self.scale_value,
            inner_precise: 0,
            actual_seq_lengths: self.actual_seq_lengths,
            actual_seq_lengths_kv: self.actual_seq_lengths_kv,
            softmax_lse_flag: 1,
            q_dequant_scale: None,
            k_dequant_scale: None,
            v_dequant_scale: None,
            unrounded: false,
        }
        .check()
        .and_then(Boxed::new)?;
        let (results, view) = (forward.outputs(), |tensor| self.q_input_layout.view(tensor, 0));
        let inputs = format_args!("{} and {}", shape_of(&query), shape_of(&self.value));
        expect_like(&[self.d_out, self.attention_out], &results[0], inputs)?;
        expect_like(&[self.softmax_lse], &results[1], shape_of(&query))?;
        expect_like(self.d_lse.as_slice(), &results[1], shape_of(&query))?;
        let saved = Saved { d_out: view(self.d_out), out: view(self.attention_out), d_lse: self.d_lse.map(view) };
        Ok(BlockSparseGrad { args: self, forward, saved, lse: view(self.softmax_lse) })
    }
}

impl BlockSparseGrad<'_> {
    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let Args { query, key, value, .. } = self.args;
        [("dq", query), ("dk", key), ("dv", value)].map(|(name, x)| gradient(name, Some(x), x.dtype())).into()
    }
}
