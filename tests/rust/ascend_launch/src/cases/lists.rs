//! Lists of keys that the indexer would not make. Each row comes out as on the CPU, or as NaN.

use mie_ops::*;

use super::attention::{self, FLASH, MLA};
use super::{caches, indexer, training};
use crate::{Case, I8, I32, Memory, vary};

/// Of the output of `attention::serving`, and of the windows.
const FLASH_ROW: usize = 4 * 512;
const WINDOW_ROW: usize = 2 * 512;
const QUANTISED: &str = "KvQuantSparseFlashAttention";

/// `[tokens, 1, top_k]`, where -1 follows the given entries.
fn listing(m: &mut Memory, tokens: &[i64], top_k: usize, lists: &[Vec<i32>]) -> *const mie_tensor {
    let entry = |at: usize| lists.get(at / top_k).and_then(|list| list.get(at % top_k)).map_or(-1.0, |&key| key as f32);
    m.tensor(I32, &[tokens, &[1, top_k as i64]].concat(), entry)
}

/// The first `count` keys, each after a hole.
fn scattered(count: i32) -> Vec<i32> {
    (0..count).rev().flat_map(|key| [-1, key]).collect()
}

/// For queries that see 44, 45, 9 and 10 keys: a short list, an empty one, a whole one with holes and a later key, and
/// one with more entries than keys. The padding row's is not read.
fn serving_lists(m: &mut Memory) -> *const mie_tensor {
    listing(m, &[5], 20, &[vec![5, -1, 40], vec![], [vec![9], scattered(9)].concat(), vec![3; 11], vec![7, 99]])
}

/// For queries that see 34, 35 and 35 rows: a whole list with holes and a later row, a short one and a whole one.
fn window_lists(m: &mut Memory) -> *const mie_tensor {
    listing(m, &[7], 512, &[[vec![34], scattered(34)].concat(), vec![4, 2], scattered(35)])
}

/// Its queries see 3, 4 and 5 keys, and then 4 and 5 before a row of padding.
fn few_keys(m: &mut Memory, lists: &[Vec<i32>]) -> mie_npu_sparse_flash_attention_args {
    mie_npu_sparse_flash_attention_args {
        sparse_indices: listing(m, &[2, 3], 10, lists),
        actual_seq_lengths_kv: m.ints(&[5, 5]),
        return_softmax_lse: 1,
        ..attention::padded(m)
    }
}

fn packed_keys(m: &mut Memory) -> mie_npu_sparse_flash_attention_args {
    mie_npu_sparse_flash_attention_args {
        sparse_indices: listing(m, &[5], 12, &[4, 5, 0, 1, 2].map(scattered)),
        layout_query: MIE_LAYOUT_TND,
        layout_kv: MIE_LAYOUT_TND,
        actual_seq_lengths_query: m.ints(&[2, 2, 5]),
        actual_seq_lengths_kv: m.ints(&[5, 5, 7]),
        ..attention::sparse_flash(m, &[5], &[7], 4)
    }
}

fn for_any_chip() -> Vec<Case> {
    let whole = |m: &mut Memory| few_keys(m, &[3, 4, 5, 4, 5, 1].map(scattered));
    let grad = |m: &mut Memory, counts: [i32; 3]| mie_npu_sparse_flash_attention_grad_args {
        sparse_indices: listing(m, &[1, 3], 1024, &counts.map(scattered)),
        ..training::flash(m, &[1], 2)
    };
    let loss = |m: &mut Memory, counts: [i32; 3]| mie_npu_sparse_lightning_indexer_grad_kl_loss_args {
        sparse_indices: listing(m, &[1, 3], 1024, &counts.map(scattered)),
        ..training::sparse_loss(m, &[1])
    };
    // The two queries see 5 and 6 keys.
    let picks = |m: &mut Memory, second: Vec<i32>| mie_lightning_indexer_grad_args {
        sparse_indices: listing(m, &[3], 2048, &[vec![-1, 4, -1, 2], second, vec![0; 9]]),
        dy: m.random(crate::F16, &[3, 1, 2048]),
        ..indexer::packed_gradient(m)
    };
    vec![
        vary!(FLASH, |m| whole(m), skip_holes = 1),
        vary!(FLASH, |m| few_keys(m, &[5; 5].map(scattered)), sparse_mode = 0),
        vary!(FLASH, |m| packed_keys(m)),
        vary!(MLA, |m| attention::picked_window(m, 512), cmp_sparse_indices = window_lists(m)).nan_for(
            &[1],
            0,
            WINDOW_ROW,
        ),
        vary!(MLA, |m| caches::mla(m), cmp_sparse_indices = window_lists(m)).nan_for(&[1], 0, WINDOW_ROW),
        vary!(training::FLASH, |m| grad(m, [20, 19, 20])),
        vary!(training::FLASH, |m| grad(m, [18, 3, 20]))
            .nan_for(&[1], 0, 2 * 512)
            .nan_for(&[1], 3, 2 * 64)
            .all_nan(&[1, 4]),
        vary!(training::SPARSE_LOSS, |m| loss(m, [5, 4, 5])),
        vary!(training::SPARSE_LOSS, |m| loss(m, [3, 4, 2]))
            .nan_for(&[2], 0, 8 * 128)
            .nan_for(&[2], 2, 8)
            .all_nan(&[1, 3]),
        vary!(indexer::GRAD, |m| picks(m, vec![])),
        vary!(indexer::GRAD, |m| picks(m, scattered(4))).nan_for(&[1], 0, 64 * 128).nan_for(&[1], 2, 64).all_nan(&[1]),
    ]
}

/// Here sparse flash attention masks the slots that are left over.
pub fn for_a2() -> Vec<Case> {
    let blocks = [vec![1, 0], vec![-1, 1], vec![2, 1, 0], vec![], vec![0, 1, 0]];
    let mut cases = vec![
        vary!(FLASH, |m| attention::serving(m), sparse_indices = serving_lists(m)).nan_for(&[3], 0, FLASH_ROW),
        vary!(QUANTISED, |m| caches::flash(m, I8), sparse_indices = serving_lists(m)).nan_for(&[3], 0, FLASH_ROW),
        vary!(FLASH, |m| few_keys(m, &blocks), sparse_block_size = 2)
            .nan_for(&[4], 0, FLASH_ROW)
            .nan_for(&[4], 1, 4)
            .nan_for(&[4], 2, 4),
    ];
    cases.extend(for_any_chip());
    cases
}

pub fn for_950() -> Vec<Case> {
    let mut cases = vec![
        vary!(FLASH, |m| attention::serving(m), sparse_indices = serving_lists(m)).nan_for(&[0, 1, 3], 0, FLASH_ROW),
        vary!(QUANTISED, |m| caches::flash(m, I8), sparse_indices = serving_lists(m)).nan_for(&[0, 1, 3], 0, FLASH_ROW),
    ];
    cases.extend(for_any_chip());
    cases
}
