//! `la_preprocess`: BSND to zero-padded f16 BNSD.

use crate::check::in_range;
use crate::{DType, Layout, OutputSpec, Result, Tensor, limits};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub query: Tensor<'a>,
    pub key: Tensor<'a>,
    pub value: Tensor<'a>,
    pub align_len: i64,
}

#[derive(Debug, Clone, Copy)]
pub struct LaserPreprocess<'a> {
    pub args: Args<'a>,
    pub inputs: [Tensor<'a>; 3],
    pub align: usize,
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<LaserPreprocess<'a>> {
        let inputs = [self.query, self.key, self.value];
        for input in inputs {
            Layout::Bsnd.checked_view(input, 0)?;
            input.expect_dtype(DType::FLOATS)?;
            input.expect_size_of(0, "batch size", &self.query)?;
            input.expect_size(2, "head count", 1..=limits::HEADS)?;
            input.expect_size(3, "head size", 1..=limits::HEAD_SIZE)?;
            input.expect_size_of(3, "head size", &self.query)?;
        }
        Ok(LaserPreprocess { args: self, inputs, align: in_range("align_len", self.align_len, 1..=limits::TOKENS)? })
    }
}

impl LaserPreprocess<'_> {
    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let padded = |(name, x): (_, &Tensor)| {
            OutputSpec::new(
                name,
                DType::F16,
                &[x.size(0), x.size(2), x.size(1).next_multiple_of(self.align), x.size(3)],
            )
        };
        ["out_query", "out_key", "out_value"].into_iter().zip(&self.inputs).map(padded).collect()
    }
}
