//! The backward passes of softmax attention, and the indexer's losses. What they take from a forward is used as given,
//! so it is mostly random here.

use std::ptr::null;

use mie_ops::*;

use crate::call::defaults;
use crate::{BF16, Case, F32, I8, I32, Memory, vary};

pub const FLASH: &str = "SparseFlashAttentionGrad";
pub const BLOCKS: &str = "BlockSparseAttentionGrad";
pub const SPARSE_LOSS: &str = "SparseLightningIndexerGradKLLoss";
pub const DENSE_LOSS: &str = "DenseLightningIndexerGradKLLoss";

/// Token `t` lists its `first + t` keys, last first, and -1 follows up to `top_k`.
fn lists(m: &mut Memory, rows: &[i64], first: usize, top_k: usize) -> *const mie_tensor {
    let tokens = *rows.last().unwrap() as usize;
    let entry = |at: usize| (first + at / top_k % tokens).saturating_sub(at % top_k) as f32 - 1.0;
    m.tensor(I32, &[rows, &[1, top_k as i64]].concat(), entry)
}

fn sums(m: &mut Memory, shape: &[i64]) -> *const mie_tensor {
    m.integers(F32, shape, 3, 9)
}

/// `items` is empty for TND.
pub(super) fn flash(m: &mut Memory, items: &[i64], heads: i64) -> mie_npu_sparse_flash_attention_grad_args {
    let shape = |rest: &[i64]| [items, rest].concat();
    mie_npu_sparse_flash_attention_grad_args {
        query: m.random(BF16, &shape(&[3, heads, 512])),
        key: m.random(BF16, &shape(&[20, 1, 512])),
        sparse_indices: lists(m, &shape(&[3]), 18, 1024),
        d_out: m.random(BF16, &shape(&[3, heads, 512])),
        out: m.random(BF16, &shape(&[3, heads, 512])),
        softmax_max: m.random(F32, &shape(&[1, 3, heads])),
        softmax_sum: sums(m, &shape(&[1, 3, heads])),
        query_rope: m.random(BF16, &shape(&[3, heads, 64])),
        key_rope: m.random(BF16, &shape(&[20, 1, 64])),
        scale_value: 0.05,
        ..defaults()
    }
}

fn with_value(args: mie_npu_sparse_flash_attention_grad_args) -> mie_npu_sparse_flash_attention_grad_args {
    mie_npu_sparse_flash_attention_grad_args { value: args.key, ..args }
}

fn blocks(m: &mut Memory, heads: i64) -> mie_npu_block_sparse_attention_backward_args {
    let (queries, keys) = ([2, heads, 5, 128], [2, 1, 140, 128]);
    mie_npu_block_sparse_attention_backward_args {
        d_out: m.random(BF16, &queries),
        query: m.random(BF16, &queries),
        key: m.random(BF16, &keys),
        value: m.random(BF16, &keys),
        attention_out: m.random(BF16, &queries),
        softmax_lse: sums(m, &[2, heads, 5, 1]),
        block_sparse_mask: m.table(I8, &[2, heads, 2, 2], &[0, 1, 1, 1, 0, 0, 0, 1]),
        block_shape: m.keep(&[3, 128]),
        block_shape_count: 2,
        scale_value: 0.125,
        ..defaults()
    }
}

pub fn shaped_blocks(m: &mut Memory, heads: i64, shape: [i64; 2]) -> mie_npu_block_sparse_attention_backward_args {
    let block_sparse_mask = m.table(I8, &[2, heads, (shape[0] + 4) / shape[0], 2], &[0, 1, 1, 1, 0, 0, 0, 1]);
    mie_npu_block_sparse_attention_backward_args { block_sparse_mask, block_shape: m.keep(&shape), ..blocks(m, heads) }
}

fn padded_blocks(m: &mut Memory) -> mie_npu_block_sparse_attention_backward_args {
    mie_npu_block_sparse_attention_backward_args {
        actual_seq_lengths: m.keep(&[4, 5]),
        actual_seq_lengths_count: 2,
        actual_seq_lengths_kv: m.keep(&[130, 135]),
        actual_seq_lengths_kv_count: 2,
        ..shaped_blocks(m, 1, [64, 128])
    }
}

/// Element `at` of the attention's query, key or rope, whose `salt` tells them apart.
fn element(salt: usize, at: usize) -> f32 {
    ((at * at / 7 + salt * at) % 17) as f32 / 8.0 - 1.0
}

fn maximum(at: usize) -> f32 {
    (at % 7) as f32 / 4.0
}

/// Element `at` of the attention's true sums, for rows and ropes of `sizes`. Without sinks the vendor's kernel trusts
/// them, while the CPU normalises the target.
fn true_sum(at: usize, key_heads: usize, sizes: [usize; 2]) -> f32 {
    let group = 32 / key_heads;
    let (item, key_head, token) = (at / 96, at % 96 / (3 * group), at / group % 3);
    let query = (item * 3 + token) * 32 + key_head * group + at % group;
    let score = |key: usize| {
        let key = (item * 5 + key) * key_heads + key_head;
        let part = |(size, salt)| {
            (0..size).map(move |at| element(salt, query * size + at) * element(salt + 1, key * size + at))
        };
        0.05 * sizes.into_iter().zip([1, 3]).flat_map(part).sum::<f32>()
    };
    (0..3 + token).map(|key| (score(key) - maximum(at)).exp()).sum()
}

/// The fields that both losses have, for 3 queries and 5 keys.
macro_rules! loss {
    ($args:ident, $m:ident, $items:ident, $key_heads:expr, $size:expr $(, $own:ident: $value:expr)*) => {{
        let shape = |rest: &[i64]| [$items, rest].concat();
        let (packed, statistics) = ($items.is_empty(), shape(&[$key_heads, 3, 32 / $key_heads]));
        $args {
            query: $m.tensor(BF16, &shape(&[3, 32, $size]), |at| element(1, at)),
            key: $m.tensor(BF16, &shape(&[5, $key_heads, $size]), |at| element(2, at)),
            query_index: $m.integers(BF16, &shape(&[3, 8, 128]), -1, 1),
            key_index: $m.integers(BF16, &shape(&[5, 1, 128]), -1, 1),
            weights: $m.tensor(BF16, &shape(&[3, 8]), |at| (at % 5) as f32 / 16.0 - 0.125),
            softmax_max: $m.tensor(F32, &statistics, maximum),
            softmax_sum: $m.tensor(F32, &statistics, |at| true_sum(at, $key_heads, [$size, 64])),
            query_rope: $m.tensor(BF16, &shape(&[3, 32, 64]), |at| element(3, at)),
            key_rope: $m.tensor(BF16, &shape(&[5, $key_heads, 64]), |at| element(4, at)),
            scale_value: 0.05,
            layout: if packed { MIE_LAYOUT_TND } else { MIE_LAYOUT_BSND },
            actual_seq_qlen: $m.keep(&[2]),
            actual_seq_qlen_count: packed.into(),
            actual_seq_klen: $m.keep(&[4]),
            actual_seq_klen_count: packed.into(),
            $($own: $value,)*
            ..defaults()
        }
    }};
}

/// `items` is empty for TND, whose last rows are padding.
pub fn sparse_loss(m: &mut Memory, items: &[i64]) -> mie_npu_sparse_lightning_indexer_grad_kl_loss_args {
    let lists = lists(m, &[items, &[3]].concat(), 3, 1024);
    loss!(mie_npu_sparse_lightning_indexer_grad_kl_loss_args, m, items, 1, 512, sparse_indices: lists)
}

pub fn dense_loss(m: &mut Memory, items: &[i64]) -> mie_npu_dense_lightning_indexer_grad_kl_loss_args {
    loss!(mie_npu_dense_lightning_indexer_grad_kl_loss_args, m, items, 32, 128)
}

/// Two queries on two keys, the only rows of `key`, and then a row of padding.
fn more_query_rows(m: &mut Memory) -> mie_npu_sparse_lightning_indexer_grad_kl_loss_args {
    let mut args = sparse_loss(m, &[]);
    (args.query, args.query_rope, args.key_rope) = (m.table(BF16, &[3, 32, 512], &[0]), null(), null());
    (args.key, args.key_index) = (m.random(BF16, &[2, 1, 512]), m.integers(BF16, &[2, 1, 128], -1, 1));
    args.softmax_max = m.table(F32, &[1, 3, 32], &[0]);
    args.softmax_sum = m.tensor(F32, &[1, 3, 32], |at| (1 + at / 32) as f32);
    (args.sparse_indices, args.actual_seq_klen) = (lists(m, &[3], 1, 1024), m.keep(&[2]));
    args
}

pub fn for_a2() -> Vec<Case> {
    vec![
        vary!(FLASH, |m| flash(m, &[2], 4)),
        vary!(
            FLASH,
            |m| with_value(flash(m, &[1], 2)),
            sparse_block_size = 8,
            sparse_mode = 0,
            sparse_indices = m.tensor(I32, &[1, 3, 1, 1024], |at| (2.0 - (at % 1024) as f32).max(-1.0))
        ),
        vary!(FLASH, |m| flash(m, &[1], 1), skip_holes = 0),
        vary!(
            FLASH,
            |m| flash(m, &[], 1),
            layout = MIE_LAYOUT_TND,
            actual_seq_qlen = m.ints(&[2, 2]),
            actual_seq_kvlen = m.ints(&[9, 17]),
            sparse_indices = lists(m, &[3], 8, 1024),
            query_rope = null(),
            key_rope = null()
        ),
        vary!(BLOCKS, |m| padded_blocks(m)),
        vary!(BLOCKS, |m| blocks(m, 1), block_sparse_mask = null()),
        vary!(SPARSE_LOSS, |m| sparse_loss(m, &[2])),
        vary!(SPARSE_LOSS, |m| sparse_loss(m, &[1]), skip_holes = 0),
        vary!(SPARSE_LOSS, |m| more_query_rows(m)),
        vary!(
            SPARSE_LOSS,
            |m| sparse_loss(m, &[]),
            query_rope = null(),
            key_rope = null(),
            softmax_sum = m.tensor(F32, &[1, 3, 32], |at| true_sum(at, 1, [512, 0]))
        ),
        vary!(
            DENSE_LOSS,
            |m| dense_loss(m, &[2]),
            weights = m.tensor(BF16, &[2, 3, 8, 1], |at| f32::from(at % 3 == 2) / 8.0)
        ),
        vary!(DENSE_LOSS, |m| dense_loss(m, &[])),
    ]
}

pub fn for_950() -> Vec<Case> {
    vec![
        vary!(FLASH, |m| flash(m, &[1], 3)),
        vary!(BLOCKS, |m| shaped_blocks(m, 2, [64, 128])),
        vary!("SparseLightningIndexerGradKLLossV2", |m| sparse_loss(m, &[1]), sinks = m.random(BF16, &[32])),
    ]
}

pub fn empty() -> Vec<Case> {
    vec![
        vary!("", |m| flash(m, &[2], 4), sparse_indices = m.random(I32, &[2, 3, 1, 0])),
        vary!("", |m| sparse_loss(m, &[2]), sparse_indices = m.random(I32, &[2, 3, 1, 0])),
    ]
}

pub fn refused() -> Vec<Case> {
    vec![
        vary!("a multiple of 1024 up to 8192", |m| flash(m, &[1], 4), sparse_indices = lists(m, &[1, 3], 1, 100)),
        vary!("value is not the same tensor", |m| flash(m, &[1], 4), value = m.random(BF16, &[1, 20, 1, 512])),
        vary!("actual_seq_qlen is given", |m| flash(m, &[1], 4), actual_seq_qlen = m.ints(&[2])),
        vary!(
            "sparse_block_size is 2",
            |m| flash(m, &[1], 4),
            sparse_block_size = 2,
            sparse_indices = lists(m, &[1, 3], 1, 1024)
        ),
        vary!("out has dtype float32", |m| flash(m, &[1], 4), out = m.random(F32, &[1, 3, 4, 512])),
        vary!("d_lse is given", |m| flash(m, &[1], 4), d_lse = m.random(F32, &[1, 1, 3, 4])),
        vary!("d_lse is given", |m| blocks(m, 1), d_lse = m.random(F32, &[2, 1, 5, 1])),
        vary!("unrounded is true", |m| sparse_loss(m, &[1]), unrounded = 1),
        vary!("unrounded is true", |m| dense_loss(m, &[1]), unrounded = 1),
        vary!("takes no grouped heads", |m| blocks(m, 2)),
        vary!("sparse_mode is 0", |m| sparse_loss(m, &[1]), sparse_mode = 0),
        vary!("sinks is given", |m| sparse_loss(m, &[1]), sinks = m.random(F32, &[32])),
        vary!("leaves padding", |m| sparse_loss(m, &[1]), actual_seq_qlen_count = 1),
        vary!("no more queries than keys", |m| dense_loss(m, &[]), actual_seq_klen = m.keep(&[1])),
        vary!("needs the attention's statistics", |m| dense_loss(m, &[1]), softmax_max = null(), softmax_sum = null()),
    ]
}

pub fn refused_on_950() -> Vec<Case> {
    vec![
        vary!("ignores them outside TND", |m| padded_blocks(m)),
        vary!("block_shape is [3, 128], but the gradient on Ascend 950", |m| blocks(m, 1)),
        vary!("needs multiples of 64", |m| shaped_blocks(m, 1, [64, 80])),
    ]
}
