//! `attention_backward`: the backward pass of dense attention.

use super::attention::{self, Attention};
use super::saved::{Saved, expect_like};
use crate::check::shape_of;
use crate::{Boxed, DType, Layout, OutputSpec, Result, Tensor};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub d_out: Tensor<'a>,
    pub out: Tensor<'a>,
    pub statistics: Tensor<'a>,
    pub query: Tensor<'a>,
    pub key: Tensor<'a>,
    pub value: Tensor<'a>,
    pub attn_mask: Option<Tensor<'a>>,
    pub is_causal: bool,
    pub scale: Option<f64>,
    pub d_lse: Option<Tensor<'a>>,
}

#[derive(Debug, Clone)]
pub struct AttentionGrad<'a> {
    /// On the heap, as a call has 64 KiB of stack.
    pub forward: Boxed<Attention<'a>>,
    pub saved: Saved<'a>,
    /// The maxima and the sums, both `[items, tokens, heads, 1]`.
    pub statistics: [Tensor<'a>; 2],
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<AttentionGrad<'a>> {
        let Self { query, key, value, attn_mask, is_causal, scale, .. } = self;
        let forward = attention::Args { query, key, value, attn_mask, is_causal, scale, unrounded: true };
        let forward = forward.check().and_then(Boxed::new)?;
        let (results, view) = (forward.outputs(), |tensor| Layout::Bnsd.view(tensor, 0));
        let (out, lse) = (
            OutputSpec { dtype: query.dtype(), ..results[0] },
            OutputSpec::new("lse", DType::F32, &query.shape()[..3]),
        );
        expect_like(&[self.d_out, self.out], &out, format_args!("{} and {}", shape_of(&query), shape_of(&value)))?;
        expect_like(&[self.statistics], &results[1], format_args!("{}, with unrounded set", shape_of(&query)))?;
        expect_like(self.d_lse.as_slice(), &lse, shape_of(&query))?;
        let d_lse = self.d_lse.map(|d_lse| view(d_lse.unsqueeze(3)));
        Ok(AttentionGrad {
            forward,
            saved: Saved { d_out: view(self.d_out), out: view(self.out), d_lse },
            statistics: [0, 1].map(|at| view(self.statistics.narrow(3, at..at + 1))),
        })
    }
}

impl AttentionGrad<'_> {
    /// Keys that a batch shares get a gradient for each of its sequences.
    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let spec = |(name, view): (_, &Tensor)| OutputSpec::new(name, view.dtype(), view.transpose(1, 2).shape());
        ["dq", "dk", "dv"].into_iter().zip(&self.forward.views).map(spec).collect()
    }
}
