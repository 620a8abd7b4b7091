//! Divides the indexer's work. A key's score is the same wherever it is computed, and so is the set of the best, so
//! any division gives the same bits.

use std::ops::Range;

use mie_core::ops::indexer::IndexerSequence;
use mie_core::{Result, try_push};
use mie_tile::{HOT_BYTES, Threads, pieces};

/// Keys widened at a time.
pub const CHUNK: usize = 192;
const MAX_TOKENS: usize = 16;
/// Enough items that the last ones finish close together.
const ITEMS_PER_WORKER: usize = 8;

/// Query tokens that share each widened chunk of keys.
#[derive(Debug, Clone)]
pub struct QueryTile {
    pub sequence: usize,
    pub key_head: usize,
    pub tokens: Range<usize>,
    /// The most that any of the tokens sees.
    pub keys: usize,
}

#[derive(Debug, Clone)]
pub struct Item {
    pub tile: usize,
    pub keys: Range<usize>,
    /// If the tile's keys are divided: where this item leaves its best for the merge.
    pub part: Option<usize>,
}

/// One token of a divided tile.
#[derive(Debug, Clone)]
pub struct Merge {
    pub tile: usize,
    pub token: usize,
    pub parts: Range<usize>,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub workers: usize,
    /// Costliest first.
    pub tiles: Vec<QueryTile>,
    pub items: Vec<Item>,
    /// Tokens and candidates per token of each part.
    pub parts: Vec<[usize; 2]>,
    pub merges: Vec<Merge>,
}

impl Plan {
    /// `cost_per_key` is in multiply-adds, which is also the number of packed values per token.
    pub fn new(
        sequences: &[IndexerSequence],
        key_heads: usize,
        cost_per_key: usize,
        top_k: usize,
        threads: &Threads,
    ) -> Result<Self> {
        let mut plan = Self::default();
        let candidates_fit = 16 * HOT_BYTES / (4 * top_k * size_of::<u64>());
        let tile_tokens = (HOT_BYTES / (cost_per_key * size_of::<f32>())).min(candidates_fit).clamp(1, MAX_TOKENS);
        for (at, sequence) in sequences.iter().enumerate() {
            for tokens in pieces(0..sequence.spans.query.len, tile_tokens) {
                let keys = sequence.visible_keys(tokens.end - 1);
                for key_head in 0..key_heads {
                    try_push(&mut plan.tiles, QueryTile { sequence: at, key_head, tokens: tokens.clone(), keys })?;
                }
            }
        }
        let scores = |tile: &QueryTile| tile.tokens.len() * tile.keys;
        plan.tiles.sort_unstable_by_key(|tile| std::cmp::Reverse(scores(tile)));
        let total: f64 = plan.tiles.iter().map(|tile| scores(tile) as f64).sum();
        plan.workers = threads.workers_for(total * cost_per_key as f64);

        let share = if plan.workers > 1 { total / (plan.workers * ITEMS_PER_WORKER) as f64 } else { f64::INFINITY };
        for (at, tile) in plan.tiles.iter().enumerate() {
            let part_keys =
                ((share / tile.tokens.len() as f64) as usize).min(tile.keys).max(2 * CHUNK).next_multiple_of(CHUNK);
            if tile.keys < 2 * part_keys {
                try_push(&mut plan.items, Item { tile: at, keys: 0..tile.keys, part: None })?;
                continue;
            }
            let first = plan.parts.len();
            for keys in pieces(0..tile.keys, part_keys) {
                try_push(&mut plan.parts, [tile.tokens.len(), top_k.min(keys.len())])?;
                try_push(&mut plan.items, Item { tile: at, keys, part: Some(plan.parts.len() - 1) })?;
            }
            for token in 0..tile.tokens.len() {
                try_push(&mut plan.merges, Merge { tile: at, token, parts: first..plan.parts.len() })?;
            }
        }
        plan.workers = plan.workers.min(plan.items.len());
        Ok(plan)
    }
}
