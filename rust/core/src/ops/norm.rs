//! `adaln`, `adaln_v2`, `layernorm` and `npu_rms_norm`: normalise rows, then scale and shift them.

use crate::check::{mode, not_negative, shape_of};
use crate::{DType, Operator, OutputSpec, Result, Shape, Tensor, ensure, invalid};

#[derive(Debug, Clone, Copy)]
pub struct AdalnArgs<'a> {
    /// True for `adaln_v2`.
    pub statistics: bool,
    pub x: Tensor<'a>,
    pub scale: Tensor<'a>,
    pub shift: Tensor<'a>,
    pub weight: Option<Tensor<'a>>,
    pub bias: Option<Tensor<'a>>,
    pub epsilon: f64,
}

#[derive(Debug, Clone, Copy)]
pub struct LayernormArgs<'a> {
    pub input: Tensor<'a>,
    pub normalized_shape: &'a [i64],
    pub weight: Option<Tensor<'a>>,
    pub bias: Option<Tensor<'a>>,
    pub eps: f64,
    pub impl_mode: i64,
}

#[derive(Debug, Clone, Copy)]
pub struct RmsArgs<'a> {
    pub input: Tensor<'a>,
    pub gamma: Tensor<'a>,
    pub epsilon: f64,
}

#[derive(Debug, Clone, Copy)]
#[expect(clippy::large_enum_variant, reason = "one lives on the stack per call")]
pub enum Args<'a> {
    Adaln(AdalnArgs<'a>),
    Layernorm(LayernormArgs<'a>),
    /// No mean is subtracted.
    Rms,
}

#[derive(Debug, Clone, Copy)]
pub struct Norm<'a> {
    pub args: Args<'a>,
    pub x: Tensor<'a>,
    /// The axes before this one count rows; the others are normalised together.
    pub first_axis: usize,
    pub weight: Option<Tensor<'a>>,
    pub bias: Option<Tensor<'a>>,
    /// Scale and shift, broadcast to the shape of `x`.
    pub modulation: Option<[Tensor<'a>; 2]>,
    pub epsilon: f64,
}

/// Two parameters that share a dtype, which is that of `x` or f32.
fn check_pair(x: &Tensor, pair: [Option<&Tensor>; 2]) -> Result<()> {
    for parameter in pair.iter().flatten() {
        parameter.expect_f32_or_dtype_of(x)?;
    }
    if let [Some(first), Some(second)] = pair { second.expect_dtype_of(first) } else { Ok(()) }
}

fn check_affine(x: &Tensor, first_axis: usize, pair: [Option<&Tensor>; 2], (name, epsilon): (&str, f64)) -> Result<()> {
    x.expect_dtype(DType::FLOATS)?;
    not_negative(name, epsilon)?;
    check_pair(x, pair)?;
    pair.iter().flatten().try_for_each(|parameter| parameter.expect_shape(&x.shape()[first_axis..], shape_of(x)))
}

impl<'a> AdalnArgs<'a> {
    #[inline]
    pub fn check(self) -> Result<Norm<'a>> {
        let Self { ref x, ref weight, ref bias, epsilon, .. } = self;
        if self.statistics {
            x.expect_rank(3, "[B, S, H]")?;
        }
        ensure!(x.rank() >= 2, "x has shape {:?}, but must have at least 2 dimensions, [.., S, H]", x.shape());
        let first_axis = x.rank() - 1;
        check_affine(x, first_axis, [weight.as_ref(), bias.as_ref()], ("epsilon", epsilon))?;
        check_pair(x, [Some(&self.scale), Some(&self.shift)])?;

        let broadcast = |given: Tensor<'a>| {
            let full = if given.rank() == first_axis { given.unsqueeze(first_axis - 1) } else { given };
            // With fewer axes still, only one row for all of x is unambiguous.
            let is_placed = full.rank() == x.rank() || given.shape().iter().rev().skip(1).all(|&size| size == 1);
            let fits = is_placed && given.shape().last() == x.shape().last();
            full.broadcast_to(x.shape()).filter(|_| fits).ok_or_else(|| {
                let (name, shape) = (given.name(), given.shape());
                invalid!(
                    "{name} has shape {shape:?}, but must be [H], [.., H], [.., 1, H] or [.., S, H] for x {:?}",
                    x.shape()
                )
            })
        };
        let modulation = Some([broadcast(self.scale)?, broadcast(self.shift)?]);
        Ok(Norm { args: Args::Adaln(self), x: *x, first_axis, weight: *weight, bias: *bias, modulation, epsilon })
    }
}

impl<'a> LayernormArgs<'a> {
    #[inline]
    pub fn check(self) -> Result<Norm<'a>> {
        let Self { input: ref x, normalized_shape, ref weight, ref bias, eps: epsilon, .. } = self;
        let first_axis = x.rank().saturating_sub(normalized_shape.len());
        let trailing = x.shape()[first_axis..].iter().map(|&size| size as i64);
        ensure!(
            !normalized_shape.is_empty() && trailing.eq(normalized_shape.iter().copied()),
            "normalized_shape is {normalized_shape:?}, but must be one or more trailing sizes of input {:?}",
            x.shape()
        );
        check_affine(x, first_axis, [weight.as_ref(), bias.as_ref()], ("eps", epsilon))?;
        if mode(
            "impl_mode",
            self.impl_mode,
            &[(0, "high precision"), (1, "high performance"), (2, "float16 throughout")],
        )? == 2
        {
            for tensor in [Some(x), weight.as_ref(), bias.as_ref()].iter().flatten() {
                let (name, dtype) = (tensor.name(), tensor.dtype());
                ensure!(dtype == DType::F16, "{name} has dtype {dtype}, but impl_mode 2 needs float16");
            }
        }
        Ok(Norm {
            args: Args::Layernorm(self),
            x: *x,
            first_axis,
            weight: *weight,
            bias: *bias,
            modulation: None,
            epsilon,
        })
    }
}

impl<'a> RmsArgs<'a> {
    #[inline]
    pub fn check(self) -> Result<Norm<'a>> {
        let Self { input: x, gamma, epsilon } = self;
        [&x, &gamma].iter().try_for_each(|tensor| tensor.expect_dtype(DType::FLOATS))?;
        not_negative("epsilon", epsilon)?;
        ensure!(
            gamma.rank() > 0 && x.shape().ends_with(gamma.shape()),
            "gamma has shape {:?}, but must have one or more trailing sizes of {}",
            gamma.shape(),
            shape_of(&x)
        );
        let first_axis = x.rank() - gamma.rank();
        Ok(Norm { args: Args::Rms, x, first_axis, weight: Some(gamma), bias: None, modulation: None, epsilon })
    }
}

impl Norm<'_> {
    pub fn operator(&self) -> Operator {
        match self.args {
            Args::Adaln(AdalnArgs { statistics: false, .. }) => Operator::Adaln,
            Args::Adaln(_) => Operator::AdalnV2,
            Args::Layernorm(_) => Operator::Layernorm,
            Args::Rms => Operator::NpuRmsNorm,
        }
    }

    pub fn rows(&self) -> usize {
        self.x.shape()[..self.first_axis].iter().product()
    }

    pub fn width(&self) -> usize {
        self.x.shape()[self.first_axis..].iter().product()
    }

    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let (dtype, shape) = (self.x.dtype(), self.x.shape());
        let out = OutputSpec::new("out", dtype, shape);
        let per_row: Shape =
            (0..shape.len()).map(|axis| if axis < self.first_axis { shape[axis] } else { 1 }).collect();
        match self.operator() {
            Operator::Adaln => vec![out],
            Operator::NpuRmsNorm => vec![out, OutputSpec::new("rstd", DType::F32, &per_row)],
            operator => {
                let shaped = operator == Operator::AdalnV2 || self.rows() > 0;
                let mean = OutputSpec::new("mean", dtype, &per_row).only_if(shaped);
                vec![out, mean, OutputSpec { name: "rstd", ..mean }]
            }
        }
    }
}
