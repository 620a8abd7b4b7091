//! `la`: dense attention, with optional masks and dropout.

use super::attention::broadcast_mask;
use super::qkv::Qkv;
use crate::check::{finite, in_range, one_of};
use crate::{DType, Layout, OutputSpec, Result, Tensor, ensure};

/// The value of `pre_tokens` that means no padding keys.
pub const NO_PADDING: i64 = i32::MAX as i64;

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub query: Tensor<'a>,
    pub key: Tensor<'a>,
    pub value: Tensor<'a>,
    pub atten_mask: Option<Tensor<'a>>,
    pub alibi_mask: Option<Tensor<'a>>,
    pub drop_mask: Option<Tensor<'a>>,
    pub scale_value: f64,
    pub head_num: i64,
    pub input_layout: Layout,
    pub keep_prob: f64,
    pub pre_tokens: i64,
    pub next_tokens: i64,
    pub is_high_precision: bool,
}

#[derive(Debug, Clone)]
pub struct Laser<'a> {
    pub args: Args<'a>,
    pub qkv: Qkv<'a>,
    /// Keys at the end that no query sees.
    pub padding: usize,
    pub scale: f32,
    /// Both broadcast to `[B, N, Sq, Sk]`.
    pub atten_mask: Option<Tensor<'a>>,
    pub alibi_mask: Option<Tensor<'a>>,
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<Laser<'a>> {
        let layout = ("input_layout", one_of("input_layout", self.input_layout, Layout::DENSE)?);
        let heads = [Some(("head_num", self.head_num)), None];
        let qkv = Qkv::check([self.query, self.key, self.value], DType::FLOATS, layout, heads, [("", &[]); 2])?;
        let keys = self.key.size(2);
        let padding = if self.pre_tokens == NO_PADDING { 0 } else { self.pre_tokens };
        let padding = in_range("pre_tokens, the number of padding keys,", padding, 0..=keys.saturating_sub(1))?;
        let (next_tokens, after) = (self.next_tokens, keys as i64 - 1);
        ensure!(
            next_tokens == 1 || next_tokens >= after,
            "next_tokens is {next_tokens}, but must be the default of 1 or at least {after}, as there is no band mask; \
             use atten_mask, or attention with is_causal"
        );

        let scores = self.query.shape().with(3, keys);
        let broadcast = |mask, dtypes: &[DType]| broadcast_mask(mask, dtypes, &scores);
        let atten_mask =
            self.atten_mask.map(|mask| broadcast(mask, &[DType::FLOATS, DType::FLAGS].concat())).transpose()?;
        let alibi_mask = self.alibi_mask.map(|mask| broadcast(mask, DType::FLOATS)).transpose()?;

        let keep = self.keep_prob;
        ensure!(
            keep as f32 >= f32::MIN_POSITIVE && keep <= 1.0,
            "keep_prob is {keep}, but must be above 0 and at most 1"
        );
        ensure!(keep == 1.0 || self.drop_mask.is_some(), "keep_prob is {keep}, but below 1 it needs a drop_mask");
        if let Some(mask) = &self.drop_mask {
            mask.expect_dtype(&[DType::U8])?;
            mask.expect_rank(1, "[bytes]")?;
            let needed = scores.iter().map(|&size| size as u128).product::<u128>().div_ceil(8);
            let bytes = mask.size(0);
            ensure!(bytes as u128 >= needed, "drop_mask has {bytes} bytes, but {scores:?} scores need {needed}");
        }
        Ok(Laser { args: self, qkv, padding, scale: finite("scale_value", self.scale_value)?, atten_mask, alibi_mask })
    }
}

impl Laser<'_> {
    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let shape = self.args.query.shape();
        vec![OutputSpec::new("softmax_log_max_sum", DType::F32, &shape[..3]), OutputSpec::new("out", DType::F32, shape)]
    }
}
