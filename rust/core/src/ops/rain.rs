//! `rainfusionattention`: block-sparse attention driven by lists of key blocks.

use super::qkv::{Qkv, block_shape, shared_layout};
use crate::check::{finite, heads_of, mode};
use crate::{DType, Error, Layout, OutputSpec, Result, Tensor, ensure, try_collect};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub query: Tensor<'a>,
    pub key: Tensor<'a>,
    pub value: Tensor<'a>,
    pub select_idx: Tensor<'a>,
    pub select_num_idx: Tensor<'a>,
    pub blockshape: &'a [i64],
    pub attn_mask: Option<Tensor<'a>>,
    pub actual_seq_qlen: &'a [i64],
    pub actual_seq_kvlen: &'a [i64],
    pub block_table: Option<Tensor<'a>>,
    pub q_input_layout: Layout,
    pub kv_input_layout: Layout,
    pub head_num: i64,
    pub mask_type: i64,
    pub scale: f64,
    pub inner_precise: i64,
    pub block_size: i64,
}

#[derive(Debug, Clone)]
pub struct Rain<'a> {
    pub args: Args<'a>,
    pub qkv: Qkv<'a>,
    /// Query and key block sizes.
    pub block: [usize; 2],
    /// The table row of each sequence's first query block.
    pub first_rows: Vec<usize>,
    pub scale: f32,
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<Rain<'a>> {
        if let Some(tensor) = self.attn_mask.or(self.block_table) {
            return Err(Error::Unsupported(format!("{} is given, but is unsupported and must be None", tensor.name())));
        }
        if self.mask_type != 0 {
            let value = self.mask_type;
            return Err(Error::Unsupported(format!(
                "mask_type is {value}, but values other than 0 (no mask) are unsupported"
            )));
        }
        // It is the page size of block_table, and so has no effect.
        ensure!(self.block_size >= 0, "block_size is {}, but must not be negative", self.block_size);
        mode("inner_precise", self.inner_precise, &[(0, "a float32 softmax"), (1, "a float16 one")])?;
        let qkv = Qkv::check(
            [self.query, self.key, self.value],
            DType::FLOATS,
            shared_layout(self.q_input_layout, self.kv_input_layout)?,
            [None, Some(("head_num", self.head_num))],
            [("actual_seq_qlen", self.actual_seq_qlen), ("actual_seq_kvlen", self.actual_seq_kvlen)],
        )?;
        let block = block_shape("blockshape", self.blockshape)?;
        let mut rows = 0;
        let first_rows = try_collect(qkv.sequences.iter().map(|sequence| {
            let first = rows;
            rows += sequence.query.len.div_ceil(block[0]);
            Ok(first)
        }))?;
        for (table, rank, axes) in [(self.select_idx, 3, "[rows, N, W]"), (self.select_num_idx, 2, "[rows, N]")] {
            table.expect_dtype(DType::INDICES)?;
            table.expect_rank(rank, axes)?;
            table.expect_size_for(1, "head count", qkv.heads(), heads_of(&qkv.queries))?;
            ensure!(
                table.size(0) == rows,
                "{} has {} rows, but there are {rows} query blocks with blockshape {block:?}; \
                 pass the blockshape that it was made for, and a row for each real block",
                table.name(),
                table.size(0)
            );
        }
        Ok(Rain { args: self, qkv, block, first_rows, scale: finite("scale", self.scale)? })
    }
}

impl Rain<'_> {
    fn entries(&self, row: usize, head: usize) -> impl Iterator<Item = i64> {
        let count = self.args.select_num_idx.matrix(&[]).int(row, head);
        self.args.select_idx.matrix(&[row]).ints(head).take(count as usize)
    }

    /// The key blocks of one query block, in the list's order.
    pub fn key_blocks(&self, sequence: usize, head: usize, query_block: usize) -> impl Iterator<Item = usize> {
        let entries = self.entries(self.first_rows[sequence] + query_block, head);
        entries.filter(|&entry| entry != -1).map(|entry| entry as usize)
    }

    /// Reads and checks the counts and the entries that they cover.
    pub fn check_lists(&self) -> Result<()> {
        let width = self.args.select_idx.size(2);
        let mut seen = try_collect((0..self.qkv.max_lengths()[1].div_ceil(self.block[1])).map(|_| Ok(usize::MAX)))?;
        for (sequence, &first_row) in self.qkv.sequences.iter().zip(&self.first_rows) {
            let blocks = sequence.key.len.div_ceil(self.block[1]);
            for row in first_row..first_row + sequence.query.len.div_ceil(self.block[0]) {
                for (head, count) in self.args.select_num_idx.matrix(&[]).ints(row).enumerate() {
                    ensure!(
                        (0..=width as i64).contains(&count),
                        "select_num_idx[{row}][{head}] is {count}, but must be from 0 to {width}, the width of select_idx"
                    );
                    let list = row * self.qkv.heads() + head;
                    for (slot, entry) in self.entries(row, head).enumerate().filter(|&(_, entry)| entry != -1) {
                        ensure!(
                            (0..blocks as i64).contains(&entry),
                            "select_idx[{row}][{head}][{slot}] is {entry}, but its sequence has {blocks} key blocks with blockshape {:?}",
                            self.args.blockshape
                        );
                        ensure!(
                            std::mem::replace(&mut seen[entry as usize], list) != list,
                            "select_idx[{row}][{head}][{slot}] is {entry}, a duplicate, but a block may be listed only once"
                        );
                    }
                }
            }
        }
        Ok(())
    }

    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let (dtype, shape) = (self.args.query.dtype(), self.args.query.shape());
        vec![OutputSpec::new("out", dtype, shape), OutputSpec::new("softmax_lse", dtype, &shape[..3])]
    }
}
