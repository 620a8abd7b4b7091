//! `block_sparse_attention`: attention driven by a dense block mask, on 16-bit, f32 or block-scaled FP8 inputs.

use super::qkv::{Qkv, block_shape, padded_width, shared_layout};
use crate::check::{finite, mode};
use crate::{DType, Layout, OutputSpec, Result, Tensor, ensure, invalid};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    pub query: Tensor<'a>,
    pub key: Tensor<'a>,
    pub value: Tensor<'a>,
    pub block_sparse_mask: Option<Tensor<'a>>,
    pub block_shape: &'a [i64],
    pub q_input_layout: Layout,
    pub kv_input_layout: Layout,
    pub num_key_value_heads: i64,
    pub scale_value: f64,
    pub inner_precise: i64,
    pub actual_seq_lengths: &'a [i64],
    pub actual_seq_lengths_kv: &'a [i64],
    pub softmax_lse_flag: i64,
    pub q_dequant_scale: Option<Tensor<'a>>,
    pub k_dequant_scale: Option<Tensor<'a>>,
    pub v_dequant_scale: Option<Tensor<'a>>,
    pub unrounded: bool,
}

#[derive(Debug, Clone)]
pub struct BlockSparse<'a> {
    pub args: Args<'a>,
    pub qkv: Qkv<'a>,
    /// Query and key block sizes.
    pub block: [usize; 2],
    pub scale: f32,
    /// For FP8: the multipliers of q, k and v, each `[B, heads, blocks, 1]`.
    pub dequant: Option<[Tensor<'a>; 3]>,
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<BlockSparse<'a>> {
        mode(
            "inner_precise",
            self.inner_precise,
            &[(0, "float32"), (1, "float16"), (4, "a 16-bit softmax with float32 sums")],
        )?;
        mode(
            "softmax_lse_flag",
            self.softmax_lse_flag,
            &[(0, "that the log-sum-exp is not needed"), (1, "that it is")],
        )?;
        ensure!(
            self.actual_seq_lengths.is_empty() == self.actual_seq_lengths_kv.is_empty(),
            "only one of actual_seq_lengths and actual_seq_lengths_kv is given, but both or neither must be"
        );
        let qkv = Qkv::check(
            [self.query, self.key, self.value],
            &[DType::Bf16, DType::F16, DType::F32, DType::F8E4M3],
            shared_layout(self.q_input_layout, self.kv_input_layout)?,
            [None, Some(("num_key_value_heads", self.num_key_value_heads))],
            [("actual_seq_lengths", self.actual_seq_lengths), ("actual_seq_lengths_kv", self.actual_seq_lengths_kv)],
        )?;
        let block = block_shape("block_shape", self.block_shape)?;
        let blocks = [0, 1].map(|side| qkv.max_lengths()[side].div_ceil(block[side]));
        if let Some(mask) = &self.block_sparse_mask {
            mask.expect_dtype(DType::FLAGS)?;
            mask.expect_rank(4, "[B, N, query blocks, key blocks]")?;
            let columns = if mask.size(3) == padded_width(blocks[1]) { mask.size(3) } else { blocks[1] };
            let shape = [qkv.sequences.len(), qkv.heads(), blocks[0], columns];
            mask.expect_shape(&shape, qkv.in_blocks("block_shape", self.block_shape))
                .map_err(|error| error.hint("pass the block_shape that it was made for, or slice it"))?;
        }
        let dequant = self.check_dequant(&qkv, blocks)?;
        Ok(BlockSparse { args: self, qkv, block, scale: finite("scale_value", self.scale_value)?, dequant })
    }

    fn check_dequant(&self, qkv: &Qkv, blocks: [usize; 2]) -> Result<Option<[Tensor<'a>; 3]>> {
        let dtype = self.query.dtype();
        if dtype != DType::F8E4M3 {
            return match self.q_dequant_scale.or(self.k_dequant_scale).or(self.v_dequant_scale) {
                Some(scale) => {
                    Err(invalid!("{} is given, but query has dtype {dtype}, not float8_e4m3fn", scale.name()))
                }
                None => Ok(None),
            };
        }
        let check = |name: &str, scale: Option<Tensor<'a>>, heads: usize, side: usize| {
            let scale = scale.ok_or_else(|| invalid!("{name} is missing, but float8_e4m3fn inputs need it"))?;
            scale.expect_dtype(&[DType::F32])?;
            scale.expect_rank(4, "[B, heads, blocks, 1]")?;
            let shape = [qkv.sequences.len(), heads, blocks[side], 1];
            scale.expect_shape(&shape, qkv.in_blocks("block_shape", self.block_shape))?;
            Ok(scale)
        };
        Ok(Some([
            check("q_dequant_scale", self.q_dequant_scale, qkv.heads(), 0)?,
            check("k_dequant_scale", self.k_dequant_scale, qkv.key_heads(), 1)?,
            check("v_dequant_scale", self.v_dequant_scale, qkv.key_heads(), 1)?,
        ]))
    }
}

impl BlockSparse<'_> {
    /// Reads the columns that pad the mask.
    pub fn check_mask(&self) -> Result<()> {
        let Some(mask) = &self.args.block_sparse_mask else { return Ok(()) };
        self.qkv.check_padding_columns(mask, self.block[1], ("block_shape", self.args.block_shape))
    }

    /// The key blocks of one query block, ascending.
    pub fn key_blocks(&self, sequence: usize, head: usize, query_block: usize) -> impl Iterator<Item = usize> {
        let mask = self.args.block_sparse_mask.as_ref().map(|mask| mask.matrix(&[sequence, head]));
        let blocks = self.qkv.sequences[sequence].key.len.div_ceil(self.block[1]);
        (0..blocks).filter(move |&block| mask.is_none_or(|mask| mask.int(query_block, block) != 0))
    }

    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let query = &self.args.query;
        let dtype = if self.dequant.is_some() { DType::Bf16 } else { query.dtype() };
        let dtype = if self.args.unrounded { DType::F32 } else { dtype };
        let lse = query.shape().with(query.rank() - 1, 1);
        vec![OutputSpec::new("out", dtype, query.shape()), OutputSpec::new("lse", DType::F32, &lse)]
    }
}
