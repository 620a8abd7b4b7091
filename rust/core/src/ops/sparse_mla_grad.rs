//! `sparse_flash_mla_grad`: the backward pass of window and compressed attention.

use super::saved::{Saved, expect_like, expect_unquantised, gradient};
use super::sparse_mla;
use super::window::Window;
use crate::check::shape_of;
use crate::{Boxed, DType, Layout, OutputSpec, Result, Tensor, ensure};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub q: Tensor<'a>,
    pub dout: Tensor<'a>,
    pub attn_out: Tensor<'a>,
    pub softmax_lse: Tensor<'a>,
    pub ori_kv: Option<Tensor<'a>>,
    pub cmp_kv: Option<Tensor<'a>>,
    pub ori_sparse_indices: Option<Tensor<'a>>,
    pub cmp_sparse_indices: Option<Tensor<'a>>,
    pub cu_seqlens_q: Option<Tensor<'a>>,
    pub cu_seqlens_ori_kv: Option<Tensor<'a>>,
    pub cu_seqlens_cmp_kv: Option<Tensor<'a>>,
    pub seqused_q: Option<Tensor<'a>>,
    pub seqused_ori_kv: Option<Tensor<'a>>,
    pub seqused_cmp_kv: Option<Tensor<'a>>,
    pub cmp_residual_kv: Option<Tensor<'a>>,
    pub ori_topk_length: Option<Tensor<'a>>,
    pub cmp_topk_length: Option<Tensor<'a>>,
    pub sinks: Option<Tensor<'a>>,
    pub softmax_scale: Option<f64>,
    pub cmp_ratio: Option<i64>,
    pub ori_mask_mode: i64,
    pub cmp_mask_mode: i64,
    pub ori_win_left: i64,
    pub ori_win_right: i64,
    pub layout_q: Layout,
    pub layout_kv: Layout,
    pub skip_holes: Option<bool>,
    pub d_lse: Option<Tensor<'a>>,
}

#[derive(Debug, Clone)]
pub struct WindowGrad<'a> {
    pub args: Args<'a>,
    /// On the heap, as a call has 64 KiB of stack.
    pub forward: Boxed<Window<'a>>,
    pub saved: Saved<'a>,
    /// `[items, tokens, heads, 1]`
    pub lse: Tensor<'a>,
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<WindowGrad<'a>> {
        let Self { q, layout_q, layout_kv, .. } = self;
        ensure!(layout_kv != Layout::PaBsnd, "layout_kv is {layout_kv}, but there is no gradient through paged keys");
        self.ori_kv.iter().chain(&self.cmp_kv).try_for_each(|rows| expect_unquantised(rows, &q))?;
        let forward = sparse_mla::Args {
            q,
            ori_kv: self.ori_kv,
            cmp_kv: self.cmp_kv,
            ori_sparse_indices: self.ori_sparse_indices,
            cmp_sparse_indices: self.cmp_sparse_indices,
            ori_block_table: None,
            cmp_block_table: None,
            cu_seqlens_q: self.cu_seqlens_q,
            cu_seqlens_ori_kv: self.cu_seqlens_ori_kv,
            cu_seqlens_cmp_kv: self.cu_seqlens_cmp_kv,
            seqused_q: self.seqused_q,
            seqused_ori_kv: self.seqused_ori_kv,
            seqused_cmp_kv: self.seqused_cmp_kv,
            cmp_residual_kv: self.cmp_residual_kv,
            ori_topk_length: self.ori_topk_length,
            cmp_topk_length: self.cmp_topk_length,
            sinks: self.sinks,
            softmax_scale: self.softmax_scale.unwrap_or(1.0),
            cmp_ratio: self.cmp_ratio.unwrap_or(1),
            ori_mask_mode: self.ori_mask_mode,
            cmp_mask_mode: self.cmp_mask_mode,
            ori_win_left: self.ori_win_left,
            ori_win_right: self.ori_win_right,
            layout_q,
            layout_kv,
            topk_value_mode: 1,
            return_softmax_lse: true,
            ori_scale: None,
            ori_rope: None,
            cmp_scale: None,
            cmp_rope: None,
            kv_format: "",
            skip_holes: self.skip_holes,
        }
        .check()
        .and_then(Boxed::new)?;
        ensure!(
            self.softmax_scale.is_some() || q.last_size() == 1,
            "softmax_scale is missing, but must be the forward's: that defaults to 1, while CANN's gradient defaults \
             to {} ** -0.5",
            q.last_size()
        );
        let (results, view) = (forward.outputs(), |tensor| layout_q.view(tensor, 0));
        expect_like(&[self.dout, self.attn_out], &results[0], shape_of(&q))?;
        expect_like(&[self.softmax_lse], &results[1], shape_of(&q))?;
        expect_like(self.d_lse.as_slice(), &results[1], shape_of(&q))?;
        let by_token = |statistic| view(statistic).select(1, 0).unsqueeze(3);
        let saved = Saved { d_out: view(self.dout), out: view(self.attn_out), d_lse: self.d_lse.map(by_token) };
        Ok(WindowGrad { args: self, forward, saved, lse: by_token(self.softmax_lse) })
    }
}

impl WindowGrad<'_> {
    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let Args { q, ori_kv, cmp_kv, sinks, ori_sparse_indices, cmp_sparse_indices, .. } = self.args;
        let weights = |name, list| OutputSpec { dtype: DType::F32, ..gradient(name, list, DType::F32) };
        vec![
            gradient("dq", Some(q), q.dtype()),
            gradient("d_ori_kv", ori_kv, q.dtype()),
            gradient("d_cmp_kv", cmp_kv, q.dtype()),
            gradient("dsinks", sinks, DType::F32),
            weights("ori_softmax_l1norm", ori_sparse_indices),
            weights("cmp_softmax_l1norm", cmp_sparse_indices),
        ]
    }
}
