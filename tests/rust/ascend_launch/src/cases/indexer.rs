//! The indexer and its gradient.

use mie_ops::*;

use crate::call::defaults;
use crate::{BF16, Case, F16, F32, I32, Memory, vary};

/// `queries` and `keys` are the leading sizes.
fn operands(m: &mut Memory, dtype: mie_dtype, queries: &[i64], keys: &[i64], heads: i64) -> [*const mie_tensor; 3] {
    [[queries, &[heads, 128]], [keys, &[1, 128]], [queries, &[heads, 1]]]
        .map(|shape| m.integers(dtype, &shape.concat(), -2, 2))
}

/// The last query row is padding, as under graph capture.
pub fn serving(m: &mut Memory) -> mie_npu_lightning_indexer_args {
    let [query, key, weights] = operands(m, BF16, &[5], &[6, 16], 64);
    mie_npu_lightning_indexer_args {
        query,
        key,
        weights,
        actual_seq_lengths_query: m.ints(&[2, 4]),
        actual_seq_lengths_key: m.ints(&[45, 20]),
        block_table: m.pages(2, 3),
        layout_query: MIE_LAYOUT_TND,
        selected_count: 24,
        ..defaults()
    }
}

pub fn padded_with(m: &mut Memory, dtype: mie_dtype, heads: i64, keys: i64) -> mie_lightning_indexer_args {
    let [query, key, weights] = operands(m, dtype, &[2, 3], &[2, keys], heads);
    mie_lightning_indexer_args { query, key, weights, sparse_count: 48, ..defaults() }
}

pub fn padded(m: &mut Memory) -> mie_lightning_indexer_args {
    padded_with(m, BF16, 64, 40)
}

/// Whole prompts of 11 tokens, whose shapes imply a residual of 3.
fn prompts(m: &mut Memory) -> mie_lightning_indexer_args {
    let [query, key, weights] = operands(m, BF16, &[2, 11], &[2, 2], 64);
    mie_lightning_indexer_args { query, key, weights, sparse_count: 4, cmp_ratio: 4, ..defaults() }
}

pub fn packed(m: &mut Memory) -> mie_lightning_indexer_args {
    let [query, key, weights] = operands(m, BF16, &[6], &[40], 64);
    let (actual_seq_lengths_query, actual_seq_lengths_key) = (m.ints(&[2, 2, 5]), m.ints(&[30, 34, 40]));
    let (layout_query, layout_key) = (MIE_LAYOUT_TND, MIE_LAYOUT_TND);
    mie_lightning_indexer_args {
        query,
        key,
        weights,
        actual_seq_lengths_query,
        actual_seq_lengths_key,
        layout_query,
        layout_key,
        ..padded(m)
    }
}

pub fn paged(m: &mut Memory) -> mie_lightning_indexer_args {
    mie_lightning_indexer_args {
        key: m.integers(BF16, &[6, 16, 1, 128], -2, 2),
        actual_seq_lengths_key: m.ints(&[45, 2]),
        block_table: m.pages(2, 3),
        layout_key: MIE_LAYOUT_PA_BSND,
        ..padded(m)
    }
}

/// Every slot is filled, with keys that both queries see.
pub fn gradient(m: &mut Memory) -> mie_lightning_indexer_grad_args {
    let [query, key, weights] = operands(m, BF16, &[1, 2], &[1, 2100], 64);
    let sparse_indices = m.tensor(I32, &[1, 2, 1, 2048], |at| (at * 11 % 2090) as f32);
    mie_lightning_indexer_grad_args {
        query,
        key,
        weights,
        sparse_indices,
        dy: m.random(BF16, &[1, 2, 1, 2048]),
        ..defaults()
    }
}

/// Few picks have a gradient, so that the weights' gradient is exact in bf16, as the kernel writes it.
pub fn gradient_with(m: &mut Memory, heads: i64, weights: mie_dtype) -> mie_lightning_indexer_grad_args {
    mie_lightning_indexer_grad_args {
        query: m.integers(BF16, &[1, 2, heads, 128], -2, 2),
        weights: m.integers(weights, &[1, 2, heads], -2, 2),
        dy: m.tensor(BF16, &[1, 2, 1, 2048], |at| f32::from(at % 1024 == 7)),
        ..gradient(m)
    }
}

/// Query `i` of the one sequence sees `i + 5` keys. The last query row and most keys belong to no sequence.
pub(super) fn packed_gradient(m: &mut Memory) -> mie_lightning_indexer_grad_args {
    let [query, key, weights] = operands(m, F16, &[3], &[2048], 64);
    mie_lightning_indexer_grad_args {
        query,
        key,
        weights,
        sparse_indices: m.tensor(
            I32,
            &[3, 2048],
            |at| if at % 2048 < at / 2048 + 5 { (at % 2048) as f32 } else { -1.0 },
        ),
        dy: m.random(F16, &[3, 2048]),
        actual_seq_lengths_query: m.ints(&[2]),
        actual_seq_lengths_key: m.ints(&[6]),
        layout: MIE_LAYOUT_TND,
        ..defaults()
    }
}

pub const V1: &str = "LightningIndexer";
pub const V2: &str = "LightningIndexerV2";
pub const GRAD: &str = "LightningIndexerGrad";

pub fn for_a2() -> Vec<Case> {
    vec![
        vary!(V1, |m| serving(m)),
        vary!(V1, |m| padded(m), actual_seq_lengths_query = m.ints(&[3, 2]), actual_seq_lengths_key = m.ints(&[40, 1])),
        vary!(V1, |m| packed(m)),
        vary!(V1, |m| paged(m), return_value = 0, sparse_count = 3072),
        vary!(V1, |m| padded_with(m, F16, 5, 40), weights = m.integers(F32, &[2, 3, 5], -2, 2)),
        vary!(V1, |m| padded(m), sparse_mode = 0, cmp_ratio = 4, cmp_residual = m.ints(&[1, 3])),
        vary!(V2, |m| padded(m), cmp_ratio = 3),
        vary!(V2, |m| prompts(m)),
        vary!(V2, |m| packed(m), cmp_ratio = 2, cmp_residual = m.ints(&[1, 0, 1])),
        vary!(V2, |m| paged(m), cmp_ratio = 4, cmp_residual = m.ints(&[3, 1]), return_value = 0),
        vary!(V2, |m| paged(m)),
        vary!(GRAD, |m| gradient(m)),
        vary!(GRAD, |m| packed_gradient(m)),
        vary!(GRAD, |m| gradient_with(m, 64, F32)),
        vary!(GRAD, |m| gradient_with(m, 5, BF16)),
    ]
}

pub fn for_950() -> Vec<Case> {
    vec![
        vary!(V1, |m| padded_with(m, BF16, 24, 40)),
        vary!(V2, |m| padded_with(m, BF16, 5, 40)),
        vary!(V2, |m| padded(m), weights = m.integers(F32, &[2, 3, 64], -2, 2)),
        vary!(V2, |m| serving(m), selected_count = 2049),
        vary!(GRAD, |m| gradient_with(m, 5, F32)),
    ]
}

pub fn for_mindspeed() -> Vec<Case> {
    vec![
        vary!(V1, |m| serving(m)),
        vary!(V1, |m| padded(m), cmp_ratio = 3),
        vary!(V1, |m| prompts(m)),
        vary!(V1, |m| padded(m), cmp_ratio = 2, cmp_residual = m.ints(&[1, 0])),
        vary!(V1, |m| packed(m)),
        vary!(V1, |m| paged(m), cmp_ratio = 4, cmp_residual = m.ints(&[3, 1])),
        vary!(GRAD, |m| gradient(m), cmp_ratio = 4),
    ]
}

pub fn empty() -> Vec<Case> {
    vec![
        vary!("", |m| padded_with(m, BF16, 64, 0)),
        vary!(
            "",
            |m| serving(m),
            query = m.random(BF16, &[0, 64, 128]),
            weights = m.random(BF16, &[0, 64]),
            actual_seq_lengths_query = m.ints(&[0, 0])
        ),
        vary!("", |m| serving(m), block_table = m.pages(2, 0), actual_seq_lengths_key = m.ints(&[0, 0])),
        vary!("", |m| gradient(m), sparse_indices = m.random(I32, &[1, 2, 0]), dy = m.random(BF16, &[1, 2, 0])),
    ]
}

pub fn refused() -> Vec<Case> {
    vec![
        vary!("query has dtype float32, but Ascend needs bfloat16 or float16", |m| padded_with(m, F32, 64, 40)),
        vary!("query has a head count of 65, but Ascend needs at most 64", |m| padded_with(m, BF16, 65, 40)),
        vary!(
            "head size of 64, but Ascend needs 128",
            |m| padded(m),
            query = m.random(BF16, &[2, 3, 64, 64]),
            key = m.random(BF16, &[2, 9, 1, 64])
        ),
        vary!("key has a head count of 2, but Ascend needs 1", |m| padded(m), key = m.random(BF16, &[2, 9, 2, 128])),
        vary!("key has a block size of 24", |m| serving(m), key = m.random(BF16, &[6, 24, 1, 128])),
        vary!("selected_count is 2049, but past 2048", |m| serving(m), selected_count = 2049),
        vary!("sparse_count is 9216, but Ascend needs at most 8192", |m| padded(m), sparse_count = 9216),
        vary!(
            "cmp_ratio is 129, but Ascend needs at most 128",
            |m| padded(m),
            cmp_ratio = 129,
            cmp_residual = m.ints(&[0, 0])
        ),
        vary!("cmp_residual is missing, but Ascend needs it", |m| prompts(m), actual_seq_lengths_key = m.ints(&[2, 2])),
        vary!("cmp_ratio is 4, but CANN's gradient needs 1", |m| gradient(m), cmp_ratio = 4),
        vary!("actual_seq_lengths_key is given", |m| gradient(m), actual_seq_lengths_key = m.ints(&[2095])),
        vary!("sparse_mode is 0, but with layout TND", |m| packed_gradient(m), sparse_mode = 0),
        vary!("dy has dtype float32", |m| gradient(m), dy = m.random(F32, &[1, 2, 2048])),
        vary!(
            "top-k of 8, but Ascend needs 2048",
            |m| gradient(m),
            sparse_indices = m.table(I32, &[1, 2, 8], &[0]),
            dy = m.random(BF16, &[1, 2, 8])
        ),
        vary!(
            "sequence length of 9, but Ascend needs at least 2048",
            |m| gradient(m),
            key = m.random(BF16, &[1, 9, 1, 128]),
            sparse_indices = m.table(I32, &[1, 2, 2048], &[-1])
        ),
    ]
}
