//! What a backward pass takes from its forward.

use std::fmt::Display;

use crate::{DType, OutputSpec, Result, Tensor};

/// The gradient of an attention's output, and that output. Both are `[items, tokens, heads, value size]`.
#[derive(Debug, Clone, Copy)]
pub struct Saved<'a> {
    pub d_out: Tensor<'a>,
    pub out: Tensor<'a>,
    /// The gradient of the log-sum-exp, in the view that the statistics have.
    pub d_lse: Option<Tensor<'a>>,
}

/// Each of `tensors` must be like the forward's `result`, or that in f32. `inputs` names what gave it its shape.
pub(super) fn expect_like(tensors: &[Tensor], result: &OutputSpec, inputs: impl Display) -> Result<()> {
    tensors.iter().try_for_each(|tensor| {
        tensor.expect_dtype(&[result.dtype, DType::F32])?;
        tensor.expect_shape(&result.shape, format_args!("the forward's {} of {inputs}", result.name))
    })
}

/// A gradient is like its input, or `[0]` like `otherwise` if that is absent.
pub(super) fn gradient(name: &'static str, input: Option<Tensor>, otherwise: DType) -> OutputSpec {
    input.map_or(OutputSpec::new(name, otherwise, &[0]), |input| OutputSpec::new(name, input.dtype(), input.shape()))
}

/// Rows of one byte an element are quantised or packed.
pub(super) fn expect_unquantised(rows: &Tensor, query: &Tensor) -> Result<()> {
    query.expect_dtype(DType::FLOATS)?;
    rows.expect_dtype_of(query).map_err(|error| match rows.dtype().size() {
        1 => error.hint("there is no gradient through quantised keys"),
        _ => error,
    })
}
