//! `apply_top_k_top_p_custom`: logits with -inf for all that a sampler must not draw.

use crate::check::shape_of;
use crate::{DType, Output, OutputSpec, Result, Tensor, ensure, limits};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub logits: Tensor<'a>,
    pub p: Option<Tensor<'a>>,
    pub k: Option<Tensor<'a>>,
    pub out: Output<'a>,
}

#[derive(Debug, Clone, Copy)]
pub struct TopKTopP<'a> {
    pub args: Args<'a>,
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<TopKTopP<'a>> {
        let Self { logits, p, k, out } = &self;
        logits.expect_dtype(DType::FLOATS)?;
        logits.expect_rank(2, "[B, V]")?;
        logits.expect_size(0, "batch size", 0..=limits::SEQUENCES)?;
        logits.expect_size(1, "vocabulary size", 0..=limits::TOKENS)?;
        ensure!(p.is_some() || k.is_some(), "p and k are both missing, but at least one must be given");
        for (limit, dtypes) in [(p, DType::FLOATS), (k, DType::INDICES)] {
            let Some(limit) = limit else { continue };
            limit.expect_dtype(dtypes)?;
            limit.expect_shape(&[logits.size(0)], shape_of(logits))?;
        }
        out.expect_dtype_of(logits)?;
        out.expect_shape(logits.shape(), shape_of(logits))?;
        Ok(TopKTopP { args: self })
    }
}

impl TopKTopP<'_> {
    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        Vec::new()
    }
}
