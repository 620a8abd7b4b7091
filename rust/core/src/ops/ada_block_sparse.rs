//! `ada_block_sparse_attention`: attention over the blocks that `sparse_block_estimate` kept.

use super::qkv::Qkv;
use crate::check::{finite, mode, piece_size, shape_of};
use crate::{DType, Layout, OutputSpec, Result, Tensor, ensure};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub query: Tensor<'a>,
    pub key: Tensor<'a>,
    pub value: Tensor<'a>,
    pub sparse_mask: Tensor<'a>,
    pub sparse_count_table: Tensor<'a>,
    pub input_layout: Layout,
    pub sparse_size: i64,
    pub num_heads: i64,
    pub num_key_value_heads: i64,
    pub scale_value: f64,
    pub causal: bool,
    pub inner_precise: i64,
    pub pre_tokens: i64,
    pub next_tokens: i64,
    pub actual_seq_lengths: &'a [i64],
    pub actual_seq_lengths_kv: &'a [i64],
}

#[derive(Debug, Clone)]
pub struct AdaBlockSparse<'a> {
    pub args: Args<'a>,
    pub qkv: Qkv<'a>,
    pub block: usize,
    pub scale: f32,
}

/// The default of `pre_tokens`, which is a digit short of `i32::MAX` upstream too.
pub const NO_BAND: i64 = 214_748_647;

impl<'a> Args<'a> {
    /// There is no band mask, so the band must hide nothing. A `next_tokens` of 0 is the schema's default.
    fn check_band(&self, [queries, keys]: [usize; 2]) -> Result<()> {
        let (Self { pre_tokens, next_tokens, .. }, [before, after]) = (*self, [queries, keys].map(|n| n as i64 - 1));
        let way_out = "there is no band mask; use causal, or attention with a mask";
        ensure!(
            pre_tokens >= before.min(NO_BAND),
            "pre_tokens is {pre_tokens}, but must be at least {before}, as {way_out}"
        );
        ensure!(
            next_tokens == 0 || next_tokens >= after.min(if self.causal { 0 } else { NO_BAND }),
            "next_tokens is {next_tokens}, but must be at least {after}, as {way_out}"
        );
        Ok(())
    }

    pub fn check(self) -> Result<AdaBlockSparse<'a>> {
        let precisions = [(0, "a float32 softmax"), (1, "a float16 one"), (2, "the same as 0"), (3, "the same as 1")];
        mode("inner_precise", self.inner_precise, &precisions)?;
        let qkv = Qkv::check_padded(
            [self.query, self.key, self.value],
            self.input_layout,
            [self.num_heads, self.num_key_value_heads],
            [self.actual_seq_lengths, self.actual_seq_lengths_kv],
        )?;
        self.check_band(qkv.max_lengths())?;
        let block = piece_size("sparse_size", self.sparse_size)?;
        let [query_blocks, key_blocks] = qkv.max_lengths().map(|tokens| tokens.div_ceil(block));
        let (mask, counts) = (self.sparse_mask, self.sparse_count_table);
        mask.expect_dtype(DType::FLAGS)?;
        mask.expect_rank(4, "[B, N, query blocks, key blocks]")?;
        let shape = [qkv.sequences.len(), qkv.heads(), query_blocks, mask.size(3).max(key_blocks)];
        mask.expect_shape(&shape, qkv.in_blocks("sparse_size", self.sparse_size))
            .map_err(|error| error.hint("pass the sparse_size that the estimate had"))?;
        counts.expect_dtype(DType::INDICES)?;
        counts.expect_shape(&mask.shape()[..3], shape_of(&mask))?;
        Ok(AdaBlockSparse { args: self, qkv, block, scale: finite("scale_value", self.scale_value)? })
    }
}

impl AdaBlockSparse<'_> {
    fn count(&self, sequence: usize, head: usize, query_block: usize) -> i64 {
        self.args.sparse_count_table.matrix(&[sequence]).int(head, query_block)
    }

    /// The set columns of a mask row among the blocks of `keys` keys.
    fn set_columns(&self, [sequence, head, query_block]: [usize; 3], keys: usize) -> impl Iterator<Item = usize> {
        let mask = self.args.sparse_mask.matrix(&[sequence, head]);
        (0..keys.div_ceil(self.block)).filter(move |&block| mask.int(query_block, block) != 0)
    }

    /// The key blocks of one query block: the first `count` set columns that hold a key it may see.
    pub fn key_blocks(&self, sequence: usize, head: usize, query_block: usize) -> impl Iterator<Item = usize> {
        let mut keys = self.qkv.sequences[sequence].key.len;
        if self.args.causal {
            keys = keys.min((query_block + 1) * self.block);
        }
        self.set_columns([sequence, head, query_block], keys).take(self.count(sequence, head, query_block) as usize)
    }

    /// Reads and checks the counts of the query blocks in use, and the columns that pad the mask.
    pub fn check_counts(&self) -> Result<()> {
        self.qkv.check_padding_columns(&self.args.sparse_mask, self.block, ("sparse_size", self.args.sparse_size))?;
        for (at, sequence) in self.qkv.sequences.iter().enumerate() {
            for block in 0..sequence.query.len.div_ceil(self.block) {
                for head in 0..self.qkv.heads() {
                    let count = self.count(at, head, block);
                    let set = self.set_columns([at, head, block], self.qkv.keys.size(1)).count();
                    ensure!(
                        (0..=set as i64).contains(&count),
                        "sparse_count_table[{at}][{head}][{block}] is {count}, but must be from 0 to {set}, \
                         the blocks set in that row of sparse_mask for a sparse_size of {}",
                        self.args.sparse_size
                    );
                }
            }
        }
        Ok(())
    }

    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        vec![OutputSpec::new("out", self.args.query.dtype(), self.args.query.shape())]
    }
}
