//! The indexer's forward pass. Scores go from the tile straight into a top-k, and are never stored per head.

use std::sync::RwLock;

use mie_core::ops::indexer::{Indexer, IndexerSequence};
use mie_core::{Output, Result, try_collect};
use mie_simd::{Isa, Simd, Vector, dispatch};

use super::heads::{HeadPanels, PackedHeads};
use super::plan::{CHUNK, Item, Plan, QueryTile};
use super::top_k::{Candidate, NO_CANDIDATE, TopK, candidate, index_of, score_of};
use crate::Machine;
use crate::padding::fill_padding;
use crate::scratch::Scratch;
use crate::tile::{Grid, Lookahead, Transposer, add_weighted_relu, pieces};

struct Job<'a> {
    problem: &'a Indexer<'a>,
    sequences: &'a [IndexerSequence],
    plan: &'a Plan,
    isa: Isa,
    heads: HeadPanels,
    /// Both `[items, tokens, key heads, top_k]`.
    indices: Output<'a>,
    values: Option<Output<'a>>,
}

struct Worker<'a> {
    transposer: Transposer<'a>,
    queries: PackedHeads<'a>,
    /// The tile that `queries` holds.
    packed: Option<usize>,
    /// `[CHUNK, size]`
    keys: Grid<'a>,
    /// One panel: each key's score, still spread over lanes.
    sums: Grid<'a>,
    lookahead: Lookahead<'a>,
    /// One per token.
    best: Vec<TopK<'a>>,
}

pub fn forward(problem: &Indexer, outputs: &[Output], Machine { isa, threads }: Machine) -> Result<()> {
    let sequences = &problem.sequences()?;
    let (heads, top_k) = (HeadPanels::new(&problem.batch, isa), problem.top_k);
    let plan = &Plan::new(sequences, problem.batch.key_heads(), heads.cost_per_key(), top_k, threads)?;
    let view = |output| problem.args.layout_query.view(output, 0);
    let values = problem.returns_values().then(|| view(outputs[1]));
    let job = Job { problem, sequences, plan, isa, heads, indices: view(outputs[0]), values };

    let tokens = plan.tiles.iter().map(|tile| tile.tokens.len()).max().unwrap_or(0);
    let slots = TopK::slots_for(top_k, plan.tiles.iter().map(|tile| tile.keys).max().unwrap_or(0));
    let mut scratch = Scratch::take();
    let (mut workers, parts) = scratch.carve(|arena| {
        let workers = try_collect((0..plan.workers).map(|_| {
            Ok(Worker {
                transposer: Transposer::new(arena, isa),
                queries: heads.reserve(arena, isa, tokens),
                packed: None,
                keys: heads.packing.rows(arena, CHUNK, heads.size),
                sums: Grid::panels(arena, isa, 1, CHUNK),
                lookahead: Lookahead::new(arena, CHUNK),
                best: arena.each(tokens, |arena, _| TopK::new(arena.slice(&[slots]), top_k))?,
            })
        }))?;
        Ok((workers, arena.each(plan.parts.len(), |arena, at| RwLock::new(arena.slice::<Candidate>(&plan.parts[at])))?))
    })?;

    let spans = || sequences.iter().map(|sequence| sequence.spans.query);
    fill_padding(&job.indices, spans(), -1.0);
    job.values.inspect(|values| fill_padding(values, spans(), f32::NEG_INFINITY));

    threads.run(&mut workers, plan.items.len(), |worker, at| {
        let item = &plan.items[at];
        let tile = &plan.tiles[item.tile];
        job.score(worker, item);
        for (token, best) in worker.best[..tile.tokens.len()].iter_mut().enumerate() {
            let Some(part) = item.part else {
                job.write(tile, token, best.sorted());
                continue;
            };
            let (mut kept, width, best) = (parts[part].write().expect("unpoisoned"), plan.parts[part][1], best.best());
            let (found, unused) = kept[token * width..][..width].split_at_mut(best.len());
            found.copy_from_slice(best);
            unused.fill(NO_CANDIDATE);
        }
    });
    threads.run(&mut workers, plan.merges.len(), |worker, at| {
        let (merge, best) = (&plan.merges[at], &mut worker.best[0]);
        best.clear();
        for part in merge.parts.clone() {
            let (kept, width) = (parts[part].read().expect("unpoisoned"), plan.parts[part][1]);
            best.extend(kept[merge.token * width..][..width].iter().copied());
        }
        job.write(&plan.tiles[merge.tile], merge.token, best.sorted());
    });
    Ok(())
}

impl Job<'_> {
    /// Leaves the item's best keys for each token in `worker.best`.
    fn score(&self, worker: &mut Worker, item: &Item) {
        let Self { problem, heads, isa, .. } = *self;
        let QueryTile { sequence, key_head, ref tokens, .. } = self.plan.tiles[item.tile];
        let (sequence, cache) = (&self.sequences[sequence], &problem.batch.keys);
        if worker.packed.replace(item.tile) != Some(item.tile) {
            for (at, token) in tokens.clone().enumerate() {
                let rows = |view| heads.rows(view, &sequence.spans.query, token, key_head);
                heads.pack(
                    &mut worker.transposer,
                    [rows(&problem.batch.queries), rows(&problem.weights)],
                    &mut worker.queries,
                    at,
                );
            }
        }
        worker.best.iter_mut().for_each(TopK::clear);
        worker.sums.fill(0.0);

        let key_rows = |keys| {
            cache
                .runs(sequence.spans.key, keys)
                .map(|(page, rows)| cache.rows.head_rows(page, key_head).slice_rows(rows))
        };
        for chunk in pieces(item.keys.clone(), CHUNK) {
            let mut loaded = 0;
            for rows in key_rows(chunk.clone()) {
                worker.keys.from(loaded, 0).load(isa, rows);
                loaded += rows.rows();
            }
            worker.lookahead.clear();
            key_rows(chunk.end..item.keys.end.min(chunk.end + CHUNK)).for_each(|rows| worker.lookahead.push(&rows));

            for (at, token) in tokens.clone().enumerate() {
                let visible = sequence.visible_keys(token).min(chunk.end).saturating_sub(chunk.start);
                for (panel, lanes) in heads.lanes() {
                    let (operands, weights) =
                        heads.product(&worker.queries, [at, panel], &worker.keys, [visible, lanes.len()]);
                    add_weighted_relu(isa, operands, weights, &mut worker.sums, &mut worker.lookahead);
                }
                dispatch!(isa, offer(&mut worker.sums, chunk.start, visible, &mut worker.best[at]));
            }
        }
    }

    fn write(&self, tile: &QueryTile, token: usize, best: &[Candidate]) {
        let (span, token) = (self.sequences[tile.sequence].spans.query, tile.tokens.start + token);
        let indices = span.token(&self.indices, token).slice_rows(tile.key_head..tile.key_head + 1);
        indices.set_ints(0, best.iter().map(|&best| index_of(best)));
        indices.slice_columns(best.len()..indices.columns()).fill(-1.0);

        if let Some(values) = &self.values {
            let values = span.token(values, token).slice_rows(tile.key_head..tile.key_head + 1);
            let mut scores = [0.0; 256];
            for slots in pieces(0..best.len(), scores.len()) {
                scores.iter_mut().zip(&best[slots.clone()]).for_each(|(score, &best)| *score = score_of(best));
                Grid::over(&mut scores).store(self.isa, values.slice_columns(slots));
            }
            values.slice_columns(best.len()..values.columns()).fill(f32::NEG_INFINITY);
        }
    }
}

/// Offers the scores of `count` keys from `first` on, and leaves `sums` zeroed for the next.
#[inline(always)]
fn offer<S: Simd>(simd: S, sums: &mut Grid, first: usize, count: usize, best: &mut TopK) {
    let width = S::LANES * S::TILE_VECTORS;
    let mut scores = [0.0; CHUNK];
    for (score, lanes) in scores[..count].iter_mut().zip(sums.at_mut(0, 0).chunks_exact_mut(width)) {
        let mut sum = simd.load(lanes);
        for vector in 1..S::TILE_VECTORS {
            sum = sum + simd.load(&lanes[vector * S::LANES..]);
        }
        *score = sum.sum();
        lanes.fill(0.0);
    }
    let mut candidates = [0; CHUNK];
    for (at, (slot, &score)) in candidates.iter_mut().zip(&scores).enumerate() {
        *slot = candidate(score, first + at);
    }
    best.extend(candidates[..count].iter().copied());
}
