//! `sparse_block_estimate`: which key blocks matter, judged by antidiagonal sums of the score matrix.

use super::qkv::{Qkv, padded_width};
use crate::check::{finite, in_range};
use crate::{DType, Layout, OutputSpec, Result, Tensor, ensure, limits};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub query: Tensor<'a>,
    pub key: Tensor<'a>,
    pub actual_seq_lengths: &'a [i64],
    pub actual_seq_lengths_kv: &'a [i64],
    pub input_layout: Layout,
    pub stride: i64,
    pub sparse_size: i64,
    pub num_heads: i64,
    pub num_key_value_heads: i64,
    pub scale_value: f64,
    pub threshold: f64,
    pub causal: bool,
    pub keep_sink: bool,
    pub keep_recent: bool,
    pub row_sparse: f64,
}

#[derive(Debug, Clone)]
pub struct Estimate<'a> {
    pub args: Args<'a>,
    /// The keys stand in for the values.
    pub qkv: Qkv<'a>,
    pub stride: usize,
    pub block: usize,
    pub scale: f32,
    pub threshold: f32,
    pub row_sparse: f32,
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<Estimate<'a>> {
        let qkv = Qkv::check_padded(
            [self.query, self.key, self.key],
            self.input_layout,
            [self.num_heads, self.num_key_value_heads],
            [self.actual_seq_lengths, self.actual_seq_lengths_kv],
        )?;
        let stride = in_range("stride", self.stride, 1..=limits::STRIDED_ROW / qkv.head_size())?;
        let block = in_range("sparse_size", self.sparse_size, 1..=limits::TOKENS)?;
        ensure!(block % stride == 0, "sparse_size is {block}, but must be a multiple of stride, {stride}");
        let (threshold, row_sparse) = (finite("threshold", self.threshold)?, finite("row_sparse", self.row_sparse)?);
        ensure!(threshold >= 0.0, "threshold is {threshold}, but must not be negative");
        ensure!(row_sparse > 0.0, "row_sparse is {row_sparse}, but must be above 0");
        for (at, sequence) in qkv.sequences.iter().enumerate() {
            let (queries, keys) = (sequence.query.len, sequence.key.len);
            ensure!(
                !self.causal || queries == keys,
                "sequence {at} has {queries} queries and {keys} keys, but causal needs equal lengths"
            );
        }
        let scale = finite("scale_value", self.scale_value)?;
        Ok(Estimate { args: self, qkv, stride, block, scale, threshold, row_sparse })
    }
}

impl Estimate<'_> {
    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let [query_blocks, key_blocks] = self.qkv.max_lengths().map(|tokens| tokens.div_ceil(self.block));
        let mask = [self.qkv.sequences.len(), self.qkv.heads(), query_blocks, padded_width(key_blocks)];
        vec![
            OutputSpec::new("sparse_mask", DType::I8, &mask),
            OutputSpec::new("sparse_count_table", DType::I32, &mask[..3]),
        ]
    }
}
