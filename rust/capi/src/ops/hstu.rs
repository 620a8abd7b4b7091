//! `hstu_attention` and `hstu_attention_backward` in C.

use mie_core::ops::hstu;
use mie_core::{Operator, Problem, Result, Tensor};

use crate::call::{self, Arguments, Inputs, flag};
use crate::sized::{self, Growable};
use crate::{mie_context, mie_output_spec, mie_status, mie_tensor};

#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct mie_hstu_attention_args {
    pub struct_size: usize,
    /// [Tq, N, D]
    pub q: *const mie_tensor,
    /// [Tk, Nk, D]
    pub k: *const mie_tensor,
    /// [Tk, Nk, Dv]
    pub v: *const mie_tensor,
    /// [B + 1] offsets from 0.
    pub seq_offset_q: *const mie_tensor,
    /// [B + 1] offsets from 0.
    pub seq_offset_k: *const mie_tensor,
    pub max_seqlen_q: i64,
    pub max_seqlen_k: i64,
    /// Optional. [B or 1, N or 1, max_seqlen_q, max_seqlen_k], added before alpha.
    pub rab: *const mie_tensor,
    /// Optional. Shaped as rab may be; bool or floating; multiplies the weights.
    pub mask: *const mie_tensor,
    /// Default 1.0.
    pub alpha: f64,
    /// 0 means 1 / max_seqlen_q. Default 0.0.
    pub scale: f64,
    /// Default 0.
    pub causal: i64,
    /// Optional. [B]: leading queries that see the whole history. Needs causal.
    pub num_context: *const mie_tensor,
    /// Optional. [B]: trailing tokens that see only their own group of targets. Needs causal.
    pub num_target: *const mie_tensor,
    /// Default 1.
    pub target_group_size: i64,
}

// SAFETY: a size, then numbers and nullable pointers.
unsafe impl Growable for mie_hstu_attention_args {
    fn set_defaults(&mut self) {
        self.alpha = 1.0;
        self.target_group_size = 1;
    }
}

impl mie_hstu_attention_args {
    fn with_grad<'a>(&self, grad: Option<Tensor<'a>>, inputs: &mut Inputs<'a>) -> Result<Problem<'a>> {
        let args = hstu::Args {
            grad,
            q: inputs.required("q", self.q)?,
            k: inputs.required("k", self.k)?,
            v: inputs.required("v", self.v)?,
            seq_offset_q: inputs.required("seq_offset_q", self.seq_offset_q)?,
            seq_offset_k: inputs.required("seq_offset_k", self.seq_offset_k)?,
            max_seqlen_q: self.max_seqlen_q,
            max_seqlen_k: self.max_seqlen_k,
            rab: inputs.optional("rab", self.rab)?,
            mask: inputs.optional("mask", self.mask)?,
            alpha: self.alpha,
            scale: self.scale,
            causal: flag("causal", self.causal)?,
            num_context: inputs.optional("num_context", self.num_context)?,
            num_target: inputs.optional("num_target", self.num_target)?,
            target_group_size: self.target_group_size,
        };
        args.check().map(Problem::Hstu)
    }
}

impl Arguments for mie_hstu_attention_args {
    fn problem<'a>(&self, _: Operator, inputs: &mut Inputs<'a>) -> Result<Problem<'a>> {
        self.with_grad(None, inputs)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mie_hstu_attention_init(args: *mut mie_hstu_attention_args, size: usize) -> mie_status {
    // SAFETY: the crate's contract.
    unsafe { call::init(Operator::HstuAttention, args, size) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mie_hstu_attention_outputs(
    args: *const mie_hstu_attention_args,
    specs: *mut mie_output_spec,
    count: usize,
) -> mie_status {
    // SAFETY: the crate's contract.
    unsafe { call::describe(Operator::HstuAttention, args, specs, count) }
}

/// Jagged attention with weights `scale * silu(alpha * (q . k + rab)) * mask`.
/// Outputs: out, [Tq, N, Dv].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mie_hstu_attention(
    context: *const mie_context,
    args: *const mie_hstu_attention_args,
    outputs: *const mie_tensor,
    count: usize,
) -> mie_status {
    // SAFETY: the crate's contract.
    unsafe { call::run(Operator::HstuAttention, context, args, outputs, count) }
}

#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct mie_hstu_attention_backward_args {
    pub struct_size: usize,
    /// [Tq, N, Dv]
    pub grad: *const mie_tensor,
    /// The arguments of the forward call.
    pub forward: *const mie_hstu_attention_args,
}

// SAFETY: a size, then numbers and nullable pointers.
unsafe impl Growable for mie_hstu_attention_backward_args {}

impl Arguments for mie_hstu_attention_backward_args {
    fn problem<'a>(&self, _: Operator, inputs: &mut Inputs<'a>) -> Result<Problem<'a>> {
        // SAFETY: the crate's contract.
        let forward = unsafe { sized::read("forward", self.forward) }?;
        forward.with_grad(Some(inputs.required("grad", self.grad)?), inputs)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mie_hstu_attention_backward_init(
    args: *mut mie_hstu_attention_backward_args,
    size: usize,
) -> mie_status {
    // SAFETY: the crate's contract.
    unsafe { call::init(Operator::HstuAttentionBackward, args, size) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mie_hstu_attention_backward_outputs(
    args: *const mie_hstu_attention_backward_args,
    specs: *mut mie_output_spec,
    count: usize,
) -> mie_status {
    // SAFETY: the crate's contract.
    unsafe { call::describe(Operator::HstuAttentionBackward, args, specs, count) }
}

/// The gradient of `mie_hstu_attention`.
/// Outputs: dq, dk, dv and drab, each like its input; drab is [0] without rab.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mie_hstu_attention_backward(
    context: *const mie_context,
    args: *const mie_hstu_attention_backward_args,
    outputs: *const mie_tensor,
    count: usize,
) -> mie_status {
    // SAFETY: the crate's contract.
    unsafe { call::run(Operator::HstuAttentionBackward, context, args, outputs, count) }
}
