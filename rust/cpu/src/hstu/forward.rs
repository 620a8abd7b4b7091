//! HSTU's forward pass.

use std::cmp::Reverse;
use std::mem::replace;

use mie_core::ops::hstu::{History, Hstu};
use mie_core::{Layout, Output, Result, try_push};
use mie_simd::dispatch;
use mie_tile::{Combine, Grid, HOT_BYTES, Product, Scratch, Weights, multiply_masked, pieces};

use super::activation::weights;
use super::few::{self, Few};
use super::scores::{QueryTile, Scorer, visible_scores};
use super::visibility::CHUNK;
use crate::machine::Machine;
use crate::shared::padding::fill_padding;
use crate::shared::waves::batches;

const MAX_TILE_ROWS: usize = 256;
const ITEMS_PER_WORKER: usize = 8;
const RUNS_PER_WORKER: usize = 64;
/// A score of few queries waits for memory, and takes about as long as this many in the tile.
const FEW_COST: f64 = 8.0;

struct Worker<'a> {
    few: Option<Few<'a>>,
    scorer: Scorer<'a>,
    /// One panel of `CHUNK` rows.
    weights: Grid<'a>,
    /// Panels of `value size` rows.
    sums: Grid<'a>,
}

pub fn forward(
    problem: &Hstu,
    histories: &[History],
    outputs: &[Output],
    Machine { isa, threads, .. }: Machine,
) -> Result<()> {
    let (heads, value_size, width) = (problem.queries.size(2), problem.values.size(3), isa.panel_width());
    let row_size = problem.queries.size(3) + value_size;
    let is_few = |history: &History| few::suits(isa, problem, history);
    let cost = |history: &History| {
        visible_scores(history, 0..history.spans.query.len) * if is_few(history) { FEW_COST } else { 1.0 }
    };
    let scores = heads as f64 * histories.iter().map(cost).sum::<f64>();
    let workers = threads.workers_for(scores * row_size as f64);
    let max_rows = (HOT_BYTES / (row_size * size_of::<f32>())).clamp(1, MAX_TILE_ROWS);

    let mut tiles = Vec::new();
    for (sequence, history) in histories.iter().enumerate() {
        let queries = history.spans.query.len;
        let last_row = visible_scores(history, queries.saturating_sub(1)..queries);
        let fair_rows = scores / ((workers * ITEMS_PER_WORKER) as f64 * last_row);
        let tile_rows = if workers > 1 { (fair_rows as usize).clamp(1, max_rows) } else { max_rows };
        for rows in pieces(0..queries, tile_rows.next_multiple_of(width)) {
            let scores = visible_scores(history, rows.clone()) as u64;
            for head in (0..heads).step_by(if is_few(history) { problem.group } else { 1 }) {
                try_push(&mut tiles, (scores, QueryTile { sequence, history, head, rows: rows.clone() }))?;
            }
        }
    }
    tiles.sort_unstable_by_key(|(scores, tile)| {
        (Reverse(scores.checked_ilog2()), tile.sequence, tile.head, tile.rows.start)
    });

    // Short sequences form runs, so that each can fetch the rows of the next.
    let (run_scores, mut done, mut last) =
        ((scores as u64 / (workers * RUNS_PER_WORKER) as u64).max(1), 0u64, [usize::MAX, 0]);
    let items = tiles.iter().map(|(scores, tile)| {
        if tile.sequence != last[0] {
            last = [tile.sequence, (done / run_scores) as usize];
        }
        done = done.saturating_add(*scores);
        [last[1], tile.history.spans.key.len]
    });
    let batches = batches(items, histories.len(), workers)?;
    let rows = tiles.iter().map(|(_, tile)| tile.rows.len()).max().unwrap_or(0);
    let has_few = histories.iter().any(is_few);
    let mut scratch = Scratch::take(threads);
    let mut workers = scratch.carve(|arena| {
        arena.alike(workers, |arena| {
            Ok(Worker {
                few: has_few.then(|| Few::new(arena, problem, isa)).transpose()?,
                scorer: Scorer::new(arena, problem, isa, rows),
                weights: Grid::panels(arena, isa, 1, CHUNK),
                sums: Grid::panels(arena, isa, rows.div_ceil(width), value_size),
            })
        })
    })?;

    let out = Layout::Tnd.view(outputs[0], 0);
    fill_padding(&out, histories.iter().map(|history| history.spans.query), 0.0);
    threads.run(&mut workers, batches.len(), |worker, at| {
        let batch = &tiles[batches[at].clone()];
        for (at, (_, tile)) in batch.iter().enumerate() {
            worker.scorer.next_sequence = batch.get(at + 1).map(|(_, next)| next.clone());
            match &mut worker.few {
                Some(few) if is_few(tile.history) => few.run(tile, &out),
                _ => worker.run(tile, &out),
            }
        }
    });
    Ok(())
}

impl Worker<'_> {
    fn run(&mut self, tile: &QueryTile, out: &Output) {
        let Self { scorer, sums, .. } = self;
        let (isa, value_size, all_keys) = (scorer.isa, out.size(3), 0..tile.history.spans.key.len);
        // Whether each panel has sums yet.
        let mut started = [false; MAX_TILE_ROWS];
        if let Some(seen) = scorer.start(tile, &all_keys) {
            for chunk in pieces(seen.clone(), CHUNK) {
                let loaded = scorer.load(tile, &chunk, seen.end);
                if all_keys.end <= CHUNK {
                    scorer.lookahead.push(&tile.of(out, &tile.rows));
                }
                let hides_non_finite =
                    scorer.may_hide(&loaded) && scorer.values.has_non_finite(isa, [loaded.len(), value_size]);
                let skip_zero = hides_non_finite.then_some(Weights::Right);
                for panel in tile.panels(isa) {
                    let keys = scorer.visibility.reach(&panel.1, &loaded);
                    if keys.is_empty() {
                        continue;
                    }
                    let activation = scorer.score(tile, &panel, &keys, loaded.start, &mut self.weights);
                    dispatch!(isa, weights(&activation, &mut self.weights));
                    let values = scorer.values.from(keys.start - loaded.start, 0);
                    let operands = Product::transposed(&values, &self.weights, [value_size, keys.len(), panel.1.len()]);
                    let combine = if replace(&mut started[panel.0], true) { Combine::Add } else { Combine::Overwrite };
                    multiply_masked(
                        isa,
                        operands,
                        skip_zero,
                        combine,
                        &mut sums.panel(panel.0, value_size),
                        &mut scorer.lookahead,
                    );
                }
            }
        }
        for (at, rows) in tile.panels(isa) {
            if started[at] {
                scorer.transposer.store(&mut sums.panel(at, value_size), tile.of(out, &rows));
            } else {
                tile.of(out, &rows).fill(0.0);
            }
        }
    }
}
