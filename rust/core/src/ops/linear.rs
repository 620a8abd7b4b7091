//! `linear`: tokens times a weight as it is stored.

use crate::check::shape_of;
use crate::{DType, OutputSpec, Result, StoredWeights, Tensor, ensure, limits};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub x: Tensor<'a>,
    pub weight: Tensor<'a>,
    pub scale: Option<Tensor<'a>>,
    pub bias: Option<Tensor<'a>>,
    pub transposed: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct Linear<'a> {
    pub args: Args<'a>,
    pub weights: StoredWeights<'a>,
    /// Rows of `x` for each matrix. Line `token * matrices + matrix` of `x` gives that line of the output.
    pub tokens: usize,
    /// The last size of the output.
    pub width: usize,
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<Linear<'a>> {
        let Self { x, weight, .. } = &self;
        x.expect_dtype(DType::FLOATS)?;
        ensure!(
            matches!(weight.rank(), 2 | 3),
            "weight has shape {:?}, but must have 2 or 3 dimensions, [N, K] or [G, N, K]",
            weight.shape()
        );
        let weights = StoredWeights::new(*weight, self.scale, "scale", 1)?;
        let (shape, own_axes) = (x.shape(), weight.rank() - 1);
        ensure!(
            x.rank() >= own_axes,
            "x has shape {shape:?}, but must have at least {own_axes} dimensions for {}",
            shape_of(weight)
        );
        let (leading, depth) = (&shape[..x.rank() - own_axes], x.last_size());
        if own_axes == 2 {
            x.expect_size_for(leading.len(), "second last size", weights.count(), shape_of(weight))?;
        }
        let width = if self.transposed {
            let reason = format_args!("the rows of {}, with transposed set", shape_of(weight));
            x.expect_size_for(x.rank() - 1, "last size", weights.rows, reason)?;
            weights.columns
        } else {
            ensure!(depth == weights.columns, "x has a last size of {depth}, but {} must match it", weights.width());
            weights.rows
        };
        let tokens = leading.iter().product();
        ensure!(tokens <= limits::TOKENS, "x has {tokens} rows, but the limit is 2^31 - 1");
        if let Some(bias) = &self.bias {
            bias.expect_dtype(DType::FLOATS)?;
            let reason = format_args!("{}, read as {}", shape_of(weight), weights.format);
            bias.expect_shape(&[weights.count(), width][2 - own_axes..], reason)?;
        }
        Ok(Linear { args: self, weights, tokens, width })
    }
}

impl Linear<'_> {
    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let x = &self.args.x;
        let mut out = OutputSpec::new("out", x.dtype(), x.shape());
        out.shape[x.rank() - 1] = self.width;
        vec![out]
    }
}
