//! Dense and block-sparse attention, and the block estimate.

use mie_ops::*;

use crate::call::defaults;
use crate::{BF16, BOOL, Case, F8, F16, F32, I8, I32, I64, Memory, vary};

fn qkv(m: &mut Memory, dtype: mie_dtype, query: &[i64], key: &[i64]) -> [*const mie_tensor; 3] {
    [query, key, key].map(|shape| m.random(dtype, shape))
}

fn laser_with(m: &mut Memory, dtype: mie_dtype, keys: i64, head_size: i64) -> mie_la_args {
    let [query, key, value] = qkv(m, dtype, &[1, 2, 256, head_size], &[1, 1, keys, head_size]);
    mie_la_args { query, key, value, scale_value: 0.25, ..defaults() }
}

pub fn laser(m: &mut Memory) -> mie_la_args {
    laser_with(m, F16, 256, 128)
}

pub fn preprocess(m: &mut Memory) -> mie_la_preprocess_args {
    let [query, key, value] = qkv(m, BF16, &[2, 5, 3, 128], &[2, 40, 3, 128]);
    mie_la_preprocess_args { query, key, value, align_len: 32, ..defaults() }
}

/// Three query blocks of two heads, and one empty list.
fn rain_with(m: &mut Memory, dtype: mie_dtype, query: &[i64], key: &[i64]) -> mie_rainfusionattention_args {
    let layout = if query.len() == 3 { MIE_LAYOUT_TND } else { MIE_LAYOUT_BNSD };
    let [query, key, value] = qkv(m, dtype, query, key);
    mie_rainfusionattention_args {
        query,
        key,
        value,
        select_idx: m.table(I64, &[3, 2, 2], &[0, 2, 1, 2, 1, -1, -1, -1, 0, -1, 0, -1]),
        select_num_idx: m.table(I64, &[3, 2], &[2, 2, 1, 0, 1, 1]),
        blockshape: m.keep(&[16, 128]),
        blockshape_count: 2,
        actual_seq_qlen: m.keep(&[20, 9]),
        actual_seq_qlen_count: 2,
        actual_seq_kvlen: m.keep(&[300, 100]),
        actual_seq_kvlen_count: 2,
        q_input_layout: layout,
        kv_input_layout: layout,
        scale: 0.25,
        ..defaults()
    }
}

pub fn rain(m: &mut Memory) -> mie_rainfusionattention_args {
    rain_with(m, BF16, &[29, 2, 64], &[400, 1, 64])
}

/// Eleven key blocks that differ widely in weight, so that rounding decides nothing.
pub fn estimate(m: &mut Memory, input_layout: i64) -> mie_sparse_block_estimate_args {
    let shape = |heads| match input_layout {
        MIE_LAYOUT_BNSD => vec![1, heads, 1400, 8],
        MIE_LAYOUT_BSND => vec![1, 1400, heads, 8],
        _ => vec![1, 1400, heads * 8],
    };
    // One head prefers the blocks that the other does not.
    let is_first_head = |at: usize| if input_layout == MIE_LAYOUT_BNSD { at < 1400 * 8 } else { at % 16 < 8 };
    let query = m.tensor(BF16, &shape(2), |at| if is_first_head(at) { 1.0 } else { -1.0 });
    let key = m.tensor(BF16, &shape(1), |at| (at / (128 * 8) * 7 % 11) as f32 / 4.0);
    mie_sparse_block_estimate_args {
        query,
        key,
        input_layout,
        num_heads: 2,
        scale_value: 1.0 / 64.0,
        threshold: 0.7,
        causal: 0,
        ..defaults()
    }
}

/// One row of blocks has a count of 0.
fn ada_with(m: &mut Memory, dtype: mie_dtype, query: &[i64], key: &[i64]) -> mie_ada_block_sparse_attention_args {
    let [query, key, value] = qkv(m, dtype, query, key);
    let sparse_mask = m.table(I8, &[1, 2, 2, 3], &[1, 0, 0, 1, 1, 0, 1, 0, 0, 0, 1, 0]);
    let sparse_count_table = m.table(I32, &[1, 2, 2], &[1, 2, 0, 1]);
    mie_ada_block_sparse_attention_args {
        query,
        key,
        value,
        sparse_mask,
        sparse_count_table,
        num_heads: 2,
        scale_value: 0.5,
        ..defaults()
    }
}

pub fn ada(m: &mut Memory) -> mie_ada_block_sparse_attention_args {
    ada_with(m, BF16, &[1, 2, 150, 16], &[1, 1, 150, 16])
}

fn ada_with_group(m: &mut Memory, key_heads: i64, group: i64) -> mie_ada_block_sparse_attention_args {
    let heads = key_heads * group;
    mie_ada_block_sparse_attention_args {
        sparse_mask: m.table(I8, &[2, heads, 1, 1], &[1]),
        sparse_count_table: m.table(I32, &[2, heads, 1], &[1]),
        num_heads: heads,
        num_key_value_heads: key_heads,
        ..ada_with(m, BF16, &[2, heads, 3, 16], &[2, key_heads, 3, 16])
    }
}

/// Some rows are empty, and zeros pad all of them to the width of the estimate's mask.
fn block_mask(m: &mut Memory, rows: i64, columns: usize) -> *const mie_tensor {
    let flags = [[1, 0, 1, 1], [0, 0, 0, 1], [0, 1, 1, 0], [1, 1, 0, 0], [0; 4]];
    m.tensor(BOOL, &[2, 2, rows, 32], |at| f32::from(at % 32 < columns && flags[at / 32 % 5][at % 32] == 1))
}

fn block_sparse_with(m: &mut Memory, dtype: mie_dtype, query: &[i64], key: &[i64]) -> mie_block_sparse_attention_args {
    let [query, key, value] = qkv(m, dtype, query, key);
    mie_block_sparse_attention_args {
        query,
        key,
        value,
        block_sparse_mask: block_mask(m, 2, 3),
        block_shape: m.keep(&[16, 128]),
        block_shape_count: 2,
        scale_value: 0.25,
        softmax_lse_flag: 1,
        ..defaults()
    }
}

pub fn block_sparse(m: &mut Memory) -> mie_block_sparse_attention_args {
    block_sparse_with(m, BF16, &[2, 2, 24, 64], &[2, 1, 300, 64])
}

fn jagged(m: &mut Memory, layout: i64, query: &[i64], key: &[i64]) -> mie_block_sparse_attention_args {
    mie_block_sparse_attention_args {
        q_input_layout: layout,
        kv_input_layout: layout,
        actual_seq_lengths: m.keep(&[20, 9]),
        actual_seq_lengths_count: 2,
        actual_seq_lengths_kv: m.keep(&[300, 100]),
        actual_seq_lengths_kv_count: 2,
        ..block_sparse_with(m, F16, query, key)
    }
}

pub fn fp8(m: &mut Memory) -> mie_block_sparse_attention_args {
    mie_block_sparse_attention_args {
        q_dequant_scale: m.random(F32, &[2, 2, 2, 1]),
        k_dequant_scale: m.random(F32, &[2, 1, 3, 1]),
        v_dequant_scale: m.random(F32, &[2, 1, 3, 1]),
        ..block_sparse_with(m, F8, &[2, 2, 24, 64], &[2, 1, 300, 64])
    }
}

const ESTIMATE: &str = "SparseBlockEstimate";
const ADA: &str = "AdaBlockSparseAttention";
pub const BLOCK: &str = "BlockSparseAttention";

pub fn for_a2() -> Vec<Case> {
    vec![
        vary!("LaserAttention", |m| laser(m), pre_tokens = 37).all_nan(&[0]),
        vary!("LaPreprocess", |m| preprocess(m)),
        vary!("RainFusionAttention", |m| rain(m)).all_nan(&[1]),
        vary!("RainFusionAttention", |m| rain_with(m, F16, &[2, 2, 24, 64], &[2, 1, 300, 64])).all_nan(&[1]),
        vary!(
            "RainFusionAttention",
            |m| rain_with(m, BF16, &[1, 2, 40, 64], &[1, 1, 300, 64]),
            actual_seq_qlen_count = 0,
            actual_seq_kvlen_count = 0
        )
        .all_nan(&[1]),
        vary!(ESTIMATE, |m| estimate(m, MIE_LAYOUT_BNSD)),
        vary!(ESTIMATE, |m| estimate(m, MIE_LAYOUT_BSH), threshold = 1.0, row_sparse = 0.4),
        vary!(
            ESTIMATE,
            |m| estimate(m, MIE_LAYOUT_BSND),
            causal = 1,
            keep_sink = 0,
            actual_seq_lengths = m.keep(&[1100]),
            actual_seq_lengths_count = 1,
            actual_seq_lengths_kv = m.keep(&[1100]),
            actual_seq_lengths_kv_count = 1
        ),
        vary!(ADA, |m| ada(m)),
        vary!(ADA, |m| ada_with(m, BF16, &[1, 2, 150, 24], &[1, 1, 150, 24])),
        vary!(ADA, |m| ada(m), actual_seq_lengths = m.keep(&[140]), actual_seq_lengths_count = 1, causal = 0),
        vary!(
            ADA,
            |m| ada_with(m, F16, &[1, 150, 2, 16], &[1, 150, 1, 16]),
            input_layout = MIE_LAYOUT_BSND,
            inner_precise = 0
        ),
        vary!(
            ADA,
            |m| ada_with(m, BF16, &[1, 150, 32], &[1, 150, 16]),
            input_layout = MIE_LAYOUT_BSH,
            actual_seq_lengths = m.keep(&[100]),
            actual_seq_lengths_count = 1
        ),
        vary!(ADA, |m| ada_with_group(m, 2, 66)),
        vary!(ADA, |m| ada_with_group(m, 1, 67)),
        vary!(BLOCK, |m| block_sparse(m)),
        vary!(BLOCK, |m| block_sparse(m), block_sparse_mask = std::ptr::null(), inner_precise = 4),
        vary!(BLOCK, |m| block_sparse(m), block_sparse_mask = m.table(BOOL, &[2, 2, 2, 3], &[1, 0, 1, 1, 0])),
        vary!(
            BLOCK,
            |m| block_sparse(m),
            block_sparse_mask = m.tensor(I8, &[2, 2, 2, 32], |at| f32::from(at % 32 == at / 32 % 3))
        ),
        vary!(BLOCK, |m| block_sparse(m), softmax_lse_flag = 0, inner_precise = 1),
        vary!(BLOCK, |m| jagged(m, MIE_LAYOUT_TND, &[29, 2, 64], &[400, 1, 64]), inner_precise = 1),
        vary!(BLOCK, |m| jagged(m, MIE_LAYOUT_BNSD, &[2, 2, 24, 64], &[2, 1, 300, 64])),
    ]
}

pub fn for_950() -> Vec<Case> {
    vec![
        vary!(BLOCK, |m| block_sparse(m), block_shape = m.keep(&[8, 80]), block_sparse_mask = block_mask(m, 3, 4)),
        vary!(BLOCK, |m| jagged(m, MIE_LAYOUT_TND, &[29, 2, 64], &[400, 1, 64]), inner_precise = 1),
        vary!("BlockSparseAttentionV2", |m| fp8(m)),
    ]
}

pub fn empty() -> Vec<Case> {
    vec![
        vary!("", |m| laser_with(m, F16, 0, 128)).all_nan(&[0]),
        vary!("", |m| estimate(m, MIE_LAYOUT_BNSD), key = m.random(BF16, &[1, 1, 0, 8])),
        vary!("", |m| rain(m), select_idx = m.random(I64, &[3, 2, 0]), select_num_idx = m.table(I64, &[3, 2], &[0]))
            .all_nan(&[1]),
        vary!(
            "",
            |m| ada_with(m, BF16, &[1, 2, 150, 16], &[1, 1, 0, 16]),
            sparse_mask = m.table(I8, &[1, 2, 2, 3], &[0]),
            sparse_count_table = m.table(I32, &[1, 2, 2], &[0])
        ),
        vary!(
            "",
            |m| block_sparse_with(m, BF16, &[2, 2, 24, 64], &[2, 1, 0, 64]),
            block_sparse_mask = m.random(BOOL, &[2, 2, 2, 0])
        ),
    ]
}

pub fn refused() -> Vec<Case> {
    vec![
        vary!("query has dtype bfloat16, but Ascend needs float16", |m| laser_with(m, BF16, 256, 128)),
        vary!("key has a sequence length of 100", |m| laser_with(m, F16, 100, 128)),
        vary!("query has a head size of 8", |m| laser_with(m, F16, 256, 8)),
        vary!("pre_tokens is 256", |m| laser_with(m, F16, 512, 128), pre_tokens = 256),
        vary!("atten_mask is given", |m| laser(m), atten_mask = m.random(F16, &[256, 256])),
        vary!("value has a head count of 1", |m| preprocess(m), value = m.random(BF16, &[2, 40, 1, 128])),
        vary!("key has dtype float16", |m| preprocess(m), key = m.random(F16, &[2, 40, 3, 128])),
        vary!(
            "blockshape[1] is 64, but Ascend A2 needs a multiple of 128",
            |m| rain(m),
            blockshape = m.keep(&[16, 64])
        ),
        vary!(
            "query has 3 heads for each of key",
            |m| rain_with(m, BF16, &[29, 3, 64], &[400, 1, 64]),
            select_idx = m.table(I64, &[3, 3, 1], &[0]),
            select_num_idx = m.table(I64, &[3, 3], &[1])
        ),
        vary!("stride is 4, but Ascend needs 8", |m| estimate(m, MIE_LAYOUT_BNSD), stride = 4),
        vary!("sparse_size is 64, but Ascend needs 128", |m| estimate(m, MIE_LAYOUT_BNSD), sparse_size = 64),
        vary!("row_sparse is 0.05", |m| estimate(m, MIE_LAYOUT_BNSD), row_sparse = 0.05),
        vary!(
            "at most 131072",
            |m| estimate(m, MIE_LAYOUT_BNSD),
            query = m.random(BF16, &[1, 2, 8, 1]),
            key = m.random(BF16, &[1, 1, 131_073, 1])
        ),
        vary!("sparse_size is 100, but Ascend needs 128", |m| ada(m), sparse_size = 100),
        vary!("query has dtype float32", |m| ada_with(m, F32, &[1, 2, 150, 16], &[1, 1, 150, 16])),
        vary!("head size of 40, but Ascend needs 64 or 128", |m| block_sparse_with(
            m,
            BF16,
            &[2, 2, 24, 40],
            &[2, 1, 300, 40]
        )),
        vary!("unrounded is true", |m| block_sparse(m), unrounded = 1),
        vary!("query has dtype float8_e4m3fn, but Ascend A2", |m| fp8(m)),
    ]
}
