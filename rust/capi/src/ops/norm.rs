//! `adaln`, `adaln_v2` and `layernorm` in C.

use mie_core::ops::norm;
use mie_core::{Operator, Problem, Result};

use crate::call::{self, Arguments, Inputs};
use crate::sized::Growable;
use crate::{mie_context, mie_output_spec, mie_status, mie_tensor};

#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct mie_adaln_args {
    pub struct_size: usize,
    /// [.., S, H]
    pub x: *const mie_tensor,
    /// [.., H], [.., 1, H] or [.., S, H]; leading sizes of 1 broadcast.
    pub scale: *const mie_tensor,
    /// Shaped as scale may be.
    pub shift: *const mie_tensor,
    /// Optional. [H]
    pub weight: *const mie_tensor,
    /// Optional. [H]
    pub bias: *const mie_tensor,
    /// Default 1e-05.
    pub epsilon: f64,
}

// SAFETY: a size, then numbers and nullable pointers.
unsafe impl Growable for mie_adaln_args {
    fn set_defaults(&mut self) {
        self.epsilon = 1e-05;
    }
}

impl Arguments for mie_adaln_args {
    fn problem<'a>(&self, operator: Operator, inputs: &mut Inputs<'a>) -> Result<Problem<'a>> {
        let args = norm::AdalnArgs {
            x: inputs.required("x", self.x)?,
            scale: inputs.required("scale", self.scale)?,
            shift: inputs.required("shift", self.shift)?,
            weight: inputs.optional("weight", self.weight)?,
            bias: inputs.optional("bias", self.bias)?,
            epsilon: self.epsilon,
            statistics: operator == Operator::AdalnV2,
        };
        args.check().map(Problem::Norm)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mie_adaln_init(args: *mut mie_adaln_args, size: usize) -> mie_status {
    // SAFETY: the crate's contract.
    unsafe { call::init(Operator::Adaln, args, size) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mie_adaln_outputs(
    args: *const mie_adaln_args,
    specs: *mut mie_output_spec,
    count: usize,
) -> mie_status {
    // SAFETY: the crate's contract.
    unsafe { call::describe(Operator::Adaln, args, specs, count) }
}

/// `layernorm(x) * (1 + scale) + shift`.
/// Outputs: out, like x.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mie_adaln(
    context: *const mie_context,
    args: *const mie_adaln_args,
    outputs: *const mie_tensor,
    count: usize,
) -> mie_status {
    // SAFETY: the crate's contract.
    unsafe { call::run(Operator::Adaln, context, args, outputs, count) }
}

pub type mie_adaln_v2_args = mie_adaln_args;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mie_adaln_v2_init(args: *mut mie_adaln_v2_args, size: usize) -> mie_status {
    // SAFETY: the crate's contract.
    unsafe { call::init(Operator::AdalnV2, args, size) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mie_adaln_v2_outputs(
    args: *const mie_adaln_v2_args,
    specs: *mut mie_output_spec,
    count: usize,
) -> mie_status {
    // SAFETY: the crate's contract.
    unsafe { call::describe(Operator::AdalnV2, args, specs, count) }
}

/// `mie_adaln` for x [B, S, H], with statistics.
/// Outputs: out; mean and rstd, [B, S, 1] in x's dtype.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mie_adaln_v2(
    context: *const mie_context,
    args: *const mie_adaln_v2_args,
    outputs: *const mie_tensor,
    count: usize,
) -> mie_status {
    // SAFETY: the crate's contract.
    unsafe { call::run(Operator::AdalnV2, context, args, outputs, count) }
}

#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct mie_layernorm_args {
    pub struct_size: usize,
    pub input: *const mie_tensor,
    /// The trailing sizes of input.
    pub normalized_shape: *const i64,
    pub normalized_shape_count: usize,
    /// Optional. Of normalized_shape; the input's dtype or f32.
    pub weight: *const mie_tensor,
    /// Optional.
    pub bias: *const mie_tensor,
    /// Default 1e-05.
    pub eps: f64,
    /// 0, 1 or 2; 2 needs f16. Default 0.
    pub impl_mode: i64,
}

// SAFETY: a size, then numbers and nullable pointers.
unsafe impl Growable for mie_layernorm_args {
    fn set_defaults(&mut self) {
        self.eps = 1e-05;
    }
}

impl Arguments for mie_layernorm_args {
    fn problem<'a>(&self, _: Operator, inputs: &mut Inputs<'a>) -> Result<Problem<'a>> {
        let args = norm::LayernormArgs {
            input: inputs.required("input", self.input)?,
            normalized_shape: inputs.list("normalized_shape", self.normalized_shape, self.normalized_shape_count)?,
            weight: inputs.optional("weight", self.weight)?,
            bias: inputs.optional("bias", self.bias)?,
            eps: self.eps,
            impl_mode: self.impl_mode,
        };
        args.check().map(Problem::Norm)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mie_layernorm_init(args: *mut mie_layernorm_args, size: usize) -> mie_status {
    // SAFETY: the crate's contract.
    unsafe { call::init(Operator::Layernorm, args, size) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mie_layernorm_outputs(
    args: *const mie_layernorm_args,
    specs: *mut mie_output_spec,
    count: usize,
) -> mie_status {
    // SAFETY: the crate's contract.
    unsafe { call::describe(Operator::Layernorm, args, specs, count) }
}

/// Layer normalisation.
/// Outputs: out; mean and rstd in the input's dtype, with a 1 for each normalised axis.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mie_layernorm(
    context: *const mie_context,
    args: *const mie_layernorm_args,
    outputs: *const mie_tensor,
    count: usize,
) -> mie_status {
    // SAFETY: the crate's contract.
    unsafe { call::run(Operator::Layernorm, context, args, outputs, count) }
}
