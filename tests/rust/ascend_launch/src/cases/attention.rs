//! DeepSeek's attention: over the indexer's picks, and over a window.

use std::ptr::null;

use mie_ops::*;

use crate::call::defaults;
use crate::{BF16, Case, F32, I32, Memory, vary};

/// `queries` and `keys` are the leading sizes.
pub(super) fn sparse_flash(
    m: &mut Memory,
    queries: &[i64],
    keys: &[i64],
    heads: i64,
) -> mie_npu_sparse_flash_attention_args {
    let key = m.random(BF16, &[keys, &[1, 512]].concat());
    mie_npu_sparse_flash_attention_args {
        query: m.random(BF16, &[queries, &[heads, 512]].concat()),
        key,
        value: key,
        query_rope: m.random(BF16, &[queries, &[heads, 64]].concat()),
        key_rope: m.random(BF16, &[keys, &[1, 64]].concat()),
        sparse_indices: m.table(I32, &[queries, &[1, 4]].concat(), &[3, 0, 9, 5, 1, 7, 4, 6, 8, 2, 4, 0]),
        scale_value: 0.125,
        ..defaults()
    }
}

pub fn padded(m: &mut Memory) -> mie_npu_sparse_flash_attention_args {
    let (actual_seq_lengths_query, actual_seq_lengths_kv) = (m.ints(&[3, 2]), m.ints(&[32, 20]));
    mie_npu_sparse_flash_attention_args {
        actual_seq_lengths_query,
        actual_seq_lengths_kv,
        ..sparse_flash(m, &[2, 3], &[2, 32], 4)
    }
}

/// The last query row is padding.
pub fn serving(m: &mut Memory) -> mie_npu_sparse_flash_attention_args {
    mie_npu_sparse_flash_attention_args {
        actual_seq_lengths_query: m.ints(&[2, 4]),
        actual_seq_lengths_kv: m.ints(&[45, 10]),
        block_table: m.pages(2, 3),
        layout_query: MIE_LAYOUT_TND,
        layout_kv: MIE_LAYOUT_PA_BSND,
        ..sparse_flash(m, &[5], &[6, 16], 4)
    }
}

/// The second sequence has more queries than keys, and the last query row is padding.
pub fn window(m: &mut Memory) -> mie_sliding_window_attention_args {
    mie_sliding_window_attention_args {
        q: m.random(BF16, &[7, 2, 512]),
        ori_block_table: m.pages(2, 3),
        ori_kv: m.random(BF16, &[6, 48, 1, 512]),
        seqused_kv: m.ints(&[141, 2]),
        sinks: m.random(F32, &[2]),
        cu_seqlens_q: m.ints(&[0, 3, 6]),
        ..defaults()
    }
}

pub fn sparse_window(m: &mut Memory) -> mie_sparse_window_attention_args {
    let mie_sliding_window_attention_args { q, ori_block_table, ori_kv, seqused_kv, sinks, cu_seqlens_q, .. } =
        window(m);
    let (cmp_block_table, cmp_kv) = (m.pages(2, 3), m.random(BF16, &[6, 48, 1, 512]));
    mie_sparse_window_attention_args {
        q,
        ori_block_table,
        ori_kv,
        seqused_kv,
        sinks,
        cu_seqlens_q,
        cmp_block_table,
        cmp_kv,
        cmp_ratio: 128,
        ..defaults()
    }
}

/// The first sequence's queries list the rows that they see, last first, and -1 follows up to `count`.
fn picked_at_ratio(m: &mut Memory, count: usize, ratio: usize) -> mie_sparse_window_attention_args {
    let visible = |row: usize| [139, 140, 141, 0, 1, 2, 0][row] / ratio;
    let pick = |at: usize| visible(at / count).saturating_sub(at % count) as f32 - 1.0;
    let cmp_sparse_indices = m.tensor(I32, &[7, 1, count as i64], pick);
    mie_sparse_window_attention_args { cmp_sparse_indices, cmp_ratio: ratio as i64, ..sparse_window(m) }
}

pub fn picked_window(m: &mut Memory, count: usize) -> mie_sparse_window_attention_args {
    picked_at_ratio(m, count, 4)
}

pub const FLASH: &str = "SparseFlashAttention";
pub const MLA: &str = "SparseFlashMla";

pub fn for_a2() -> Vec<Case> {
    vec![
        vary!(FLASH, |m| serving(m)),
        vary!(FLASH, |m| serving(m), query_rope = null(), key_rope = null()),
        vary!(FLASH, |m| padded(m), return_softmax_lse = 1),
        vary!(FLASH, |m| padded(m), sparse_block_size = 2, sparse_mode = 0, attention_mode = 2),
        vary!(
            FLASH,
            |m| sparse_flash(m, &[5], &[40], 1),
            layout_query = MIE_LAYOUT_TND,
            layout_kv = MIE_LAYOUT_TND,
            actual_seq_lengths_query = m.ints(&[2, 4]),
            actual_seq_lengths_kv = m.ints(&[25, 37]),
            return_softmax_lse = 1
        ),
        vary!(MLA, |m| window(m)),
        vary!(MLA, |m| window(m), sinks = m.random(BF16, &[2])),
        vary!(MLA, |m| sparse_window(m)),
        vary!(MLA, |m| picked_window(m, 144), has_scale = 1, scale = 0.1),
        vary!(MLA, |m| picked_window(m, 512)),
        vary!(MLA, |m| picked_window(m, 512), skip_holes = 0),
        vary!(FLASH, |m| serving(m), skip_holes = 0),
        vary!(MLA, |m| picked_window(m, 513)),
        vary!(MLA, |m| sparse_window(m), cmp_sparse_indices = m.random(I32, &[7, 1, 0])),
    ]
}

pub fn for_950() -> Vec<Case> {
    vec![
        vary!(FLASH, |m| sparse_flash(m, &[1, 2], &[1, 12], 3)),
        vary!("SparseFlashAttentionV2", |m| serving(m), sinks = m.random(BF16, &[4])),
        vary!("SparseFlashAttentionV2", |m| padded(m), sinks = m.random(F32, &[4]), return_softmax_lse = 1),
        vary!(MLA, |m| window(m), win_size = 40),
        vary!(MLA, |m| sparse_window(m), win_size = 1 << 40),
        vary!(MLA, |m| sparse_window(m), cmp_ratio = 1),
        vary!(MLA, |m| sparse_window(m), cmp_ratio = 4),
        vary!(MLA, |m| picked_at_ratio(m, 1025, 2)),
        vary!(MLA, |m| picked_at_ratio(m, 3, 1)),
    ]
}

pub fn empty() -> Vec<Case> {
    vec![
        vary!("", |m| padded(m), sparse_indices = m.random(I32, &[2, 3, 1, 0]), return_softmax_lse = 1),
        vary!("", |m| window(m), ori_kv = m.random(BF16, &[0, 16, 1, 512]), seqused_kv = m.ints(&[0, 0])),
    ]
}

pub fn refused() -> Vec<Case> {
    vec![
        vary!("value is not the same tensor as key", |m| padded(m), value = m.random(BF16, &[2, 32, 1, 512])),
        vary!("head count of 3, but Ascend needs a power of two", |m| sparse_flash(m, &[1, 2], &[1, 12], 3)),
        vary!("head count of 256, but Ascend needs at most 128", |m| sparse_flash(m, &[1, 1], &[1, 12], 256)),
        vary!(
            "query_rope has a head size of 32",
            |m| padded(m),
            query_rope = m.random(BF16, &[2, 3, 4, 32]),
            key_rope = m.random(BF16, &[2, 32, 1, 32])
        ),
        vary!(
            "sparse_block_size is 3",
            |m| padded(m),
            sparse_block_size = 3,
            sparse_indices = m.table(I32, &[2, 3, 1, 1], &[0])
        ),
        vary!(
            "a multiple of sparse_block_size",
            |m| serving(m),
            sparse_block_size = 32,
            sparse_indices = m.table(I32, &[5, 1, 1], &[0])
        ),
        vary!("sinks is given, but Ascend A2 takes none", |m| padded(m), sinks = m.random(F32, &[4])),
        vary!("no statistics for paged keys", |m| serving(m), return_softmax_lse = 1),
        vary!("win_size is 40, but Ascend A2 needs 128", |m| window(m), win_size = 40),
        vary!(
            "q has a head size of 64",
            |m| window(m),
            q = m.random(BF16, &[7, 2, 64]),
            ori_kv = m.random(BF16, &[6, 48, 1, 64])
        ),
        vary!("cmp_kv has a block size of 20", |m| sparse_window(m), cmp_kv = m.random(BF16, &[6, 20, 1, 512])),
        vary!("cmp_ratio is 256, but Ascend needs at most 128", |m| sparse_window(m), cmp_ratio = 256),
        vary!(
            "cmp_ratio is 4, but without cmp_sparse_indices Ascend A2 needs 128",
            |m| sparse_window(m),
            cmp_ratio = 4
        ),
        vary!("cmp_ratio is 2, but with cmp_sparse_indices Ascend A2 needs 4", |m| picked_window(m, 3), cmp_ratio = 2),
        vary!("top-k of 1025, but Ascend needs at most 1024 on A2 and A3", |m| picked_window(m, 1025)),
    ]
}
