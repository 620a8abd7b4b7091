//! Divides the estimate into work items.

use std::ops::Range;

use mie_core::ops::estimate::Estimate;
use mie_core::{Result, try_push};
use mie_tile::pieces;

/// Causal queries go in chunks of this many strided rows, and each chunk sees the keys up to its end.
pub const CAUSAL_ROWS: usize = 128;

/// Query blocks of one head that see the same keys.
pub struct Item {
    pub sequence: usize,
    pub head: usize,
    pub blocks: Range<usize>,
    /// Strided rows of keys.
    pub keys: usize,
}

pub fn plan(problem: &Estimate, tile_rows: usize) -> Result<Vec<Item>> {
    let (rows_per_block, mut items) = (problem.block / problem.stride, Vec::new());
    for (sequence, spans) in problem.qkv.sequences.iter().enumerate().filter(|(_, spans)| spans.query.len > 0) {
        for head in 0..problem.qkv.heads() {
            for chunk in pieces(0..spans.query.len.div_ceil(problem.block), CAUSAL_ROWS.div_ceil(rows_per_block)) {
                let tokens =
                    if problem.args.causal { spans.key.len.min(chunk.end * problem.block) } else { spans.key.len };
                for blocks in pieces(chunk, (tile_rows / rows_per_block).max(1)) {
                    try_push(&mut items, Item { sequence, head, blocks, keys: tokens / problem.stride })?;
                }
            }
        }
    }
    // Backwards, the costly causal items of each head come first.
    items.reverse();
    Ok(items)
}
