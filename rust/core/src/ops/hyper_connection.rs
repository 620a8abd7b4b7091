//! `hyper_connection`: V4 collapses its residual streams into a sublayer's input, and weighs how they go on.

use crate::check::{in_range, not_negative, shape_of};
use crate::{DType, OutputSpec, Result, Tensor, ensure, limits};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub streams: Tensor<'a>,
    pub weight: Tensor<'a>,
    pub scale: Tensor<'a>,
    pub bias: Tensor<'a>,
    pub iterations: i64,
    pub epsilon: f64,
    pub norm_epsilon: f64,
}

#[derive(Debug, Clone, Copy)]
pub struct HyperConnection<'a> {
    pub args: Args<'a>,
    /// The model's head gives `x` alone.
    pub is_head: bool,
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<HyperConnection<'a>> {
        let Self { streams, weight, scale, bias, .. } = &self;
        [streams, weight, scale, bias].into_iter().try_for_each(|tensor| tensor.expect_dtype(DType::FLOATS))?;
        streams.expect_rank(3, "[T, n, H]")?;
        streams.expect_size(0, "token count", 0..=limits::TOKENS)?;
        streams.expect_size(1, "stream count", 1..=limits::STREAMS)?;
        streams.expect_size(2, "hidden size", 1..=limits::HIDDEN_SIZE)?;
        weight.expect_rank(2, "[n * (n + 2), n * H]")?;
        let (count, rows) = (streams.size(1), weight.size(0));
        let (all_rows, is_head) = (count * (count + 2), rows == count);
        ensure!(
            rows == all_rows || is_head,
            "weight has {rows} rows, but must have {all_rows}, or {count} as the model's head, for {}",
            shape_of(streams)
        );
        weight.expect_size_for(1, "last size", count * streams.size(2), shape_of(streams))?;
        scale.expect_shape(&[if is_head { 1 } else { 3 }], shape_of(weight))?;
        bias.expect_shape(&[rows], shape_of(weight))?;
        in_range("iterations", self.iterations, 1..=limits::ITERATIONS)?;
        not_negative("epsilon", self.epsilon)?;
        not_negative("norm_epsilon", self.norm_epsilon)?;
        Ok(HyperConnection { args: self, is_head })
    }
}

impl HyperConnection<'_> {
    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let streams = &self.args.streams;
        let (tokens, count) = (streams.size(0), if self.is_head { 0 } else { streams.size(1) });
        vec![
            OutputSpec::new("x", streams.dtype(), &[tokens, streams.size(2)]),
            OutputSpec::new("post", DType::F32, &[tokens, count]),
            OutputSpec::new("comb", DType::F32, &[tokens, count, count]),
        ]
    }
}
