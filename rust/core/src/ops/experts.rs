//! `experts` and `experts_backward`: each token through the gated MLPs that it picked.

use std::fmt;

use crate::check::{finite, named, shape_of};
use crate::{DType, OutputSpec, Result, StoredWeights, Tensor, ensure, invalid, limits};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    /// `g * sigmoid(g) * u`, with the rows of `g` above those of `u`.
    Silu,
    /// `g * sigmoid(1.702 * g) * (u + 1)`, with alternating rows.
    SwigluOai,
}

impl fmt::Display for Activation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["silu", "swigluoai"][*self as usize])
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub x: Tensor<'a>,
    pub topk_ids: Tensor<'a>,
    pub topk_weights: Tensor<'a>,
    pub gate_up: Tensor<'a>,
    pub down: Tensor<'a>,
    pub gate_up_scale: Option<Tensor<'a>>,
    pub down_scale: Option<Tensor<'a>>,
    pub gate_up_bias: Option<Tensor<'a>>,
    pub down_bias: Option<Tensor<'a>>,
    pub activation: &'a str,
    pub limit: Option<f64>,
    /// Only `experts_backward` has one.
    pub grad: Option<Tensor<'a>>,
}

#[derive(Debug, Clone, Copy)]
pub struct Experts<'a> {
    pub args: Args<'a>,
    /// Of two parts with [`Activation::Silu`].
    pub gate_up: StoredWeights<'a>,
    pub down: StoredWeights<'a>,
    pub activation: Activation,
    /// Infinite if there is none.
    pub limit: f32,
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<Experts<'a>> {
        self.check_tokens()?;
        let activation = named("activation", self.activation, &[Activation::Silu, Activation::SwigluOai])?;
        let limit = self.limit.map_or(Ok(f32::INFINITY), |limit| finite("limit", limit))?;
        ensure!(limit > 0.0, "limit is {:?}, but must be positive", self.limit.unwrap_or_default());

        self.gate_up.expect_rank(3, "[E, 2I, H]")?;
        self.down.expect_rank(3, "[E, H, I]")?;
        let (count, both, hidden) = (self.gate_up.size(0), self.gate_up.size(1), self.x.size(1));
        ensure!(both.is_multiple_of(2), "gate_up has {both} rows, but must have an even count, for gate and up");
        let parts = if activation == Activation::Silu { 2 } else { 1 };
        let gate_up = StoredWeights::new(self.gate_up, self.gate_up_scale, "gate_up_scale", parts)?;
        let down = StoredWeights::new(self.down, self.down_scale, "down_scale", 1)?;
        ensure!(hidden == gate_up.columns, "x has a last size of {hidden}, but {} must match it", gate_up.width());
        self.down.expect_size_of(0, "matrix count", &self.gate_up)?;
        self.down.expect_size_for(1, "row count", hidden, shape_of(&self.x))?;
        ensure!(both == 2 * down.columns, "gate_up has {both} rows, but {} must be half of that", down.width());
        for (bias, weight) in [(&self.gate_up_bias, &self.gate_up), (&self.down_bias, &self.down)] {
            if let Some(bias) = bias {
                bias.expect_dtype(DType::FLOATS)?;
                bias.expect_shape(&[count, weight.size(1)], shape_of(weight))?;
            }
        }
        Ok(Experts { args: self, gate_up, down, activation, limit })
    }

    fn check_tokens(&self) -> Result<()> {
        let Self { x, topk_ids, topk_weights, .. } = self;
        x.expect_dtype(DType::FLOATS)?;
        x.expect_rank(2, "[T, H]")?;
        x.expect_size(0, "token count", 0..=limits::TOKENS)?;
        topk_ids.expect_dtype(DType::INDICES)?;
        topk_ids.expect_rank(2, "[T, P]")?;
        topk_ids.expect_size_of(0, "token count", x)?;
        topk_ids.expect_size(1, "pick count", 0..=limits::MATRICES)?;
        topk_weights.expect_dtype(&[DType::Bf16, DType::F16, DType::F32, DType::F64])?;
        topk_weights.expect_shape(topk_ids.shape(), shape_of(topk_ids))?;
        if let Some(grad) = &self.grad {
            grad.expect_dtype(DType::FLOATS)?;
            grad.expect_shape(x.shape(), shape_of(x))?;
        }
        Ok(())
    }
}

impl Experts<'_> {
    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let Args { x, topk_weights, grad, .. } = &self.args;
        let like = |name, input: &Tensor| OutputSpec::new(name, input.dtype(), input.shape());
        if grad.is_some() { vec![like("dx", x), like("dtopk_weights", topk_weights)] } else { vec![like("out", x)] }
    }

    /// Reads every id.
    pub fn check_ids(&self) -> Result<()> {
        let (ids, count) = (&self.args.topk_ids, self.down.count());
        // Without a hidden size there is no output to bound the tokens, and one repeated row may be vast.
        let distinct = if ids.strides()[0] == 0 { 1 } else { ids.size(0) };
        for token in 0..if ids.is_empty() { 0 } else { distinct } {
            let picks = ids.line(token);
            if let Some(at) = picks.find_outside(0, -1..count as i64) {
                let id = picks.int(0, at);
                let error = invalid!("topk_ids[{token}][{at}] is {id}, but gate_up has {count} experts");
                return Err(if id < 0 { error.hint("only -1 skips a pick") } else { error });
            }
        }
        Ok(())
    }
}
