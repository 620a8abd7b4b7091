//! The indexer's forward pass. Scores go from the tile straight into a top-k, and are never stored per head.

use std::sync::RwLock;

use mie_core::ops::indexer::{Indexer, IndexerSequence};
use mie_core::{DType, Output, Result, try_with_capacity};
use mie_simd::{Isa, MAX_LANES, Simd, Vector, dispatch};
use mie_tile::{Arena, Encoding, Grid, Integers, MAX_BLOCK, Scratch, Threads, pieces, prefetch_rows};

use super::heads::HeadPanels;
use super::operands::Floats;
use super::plan::{CHUNK, Item, Plan, QueryTile};
use super::scores::{Few, Keys, Scorer, Tiled};
use crate::machine::Machine;
use crate::shared::padding::fill_padding;
use crate::shared::top_k::{Candidate, NO_CANDIDATE, TopK, candidate, index_of, score_of};

#[derive(Clone, Copy)]
struct Job<'a> {
    problem: &'a Indexer<'a>,
    sequences: &'a [IndexerSequence],
    isa: Isa,
    heads: HeadPanels,
    /// Both `[items, tokens, key heads, top_k]`.
    indices: Output<'a>,
    values: Option<Output<'a>>,
}

struct Worker<'a, S> {
    scorer: S,
    /// The tile that `scorer` holds.
    packed: Option<usize>,
    /// One per token.
    best: Vec<TopK<'a>>,
}

pub fn forward(problem: &Indexer, outputs: &[Output], Machine { isa, threads, .. }: Machine) -> Result<()> {
    let (sequences, scratch) = (&problem.sequences()?, &mut Scratch::take(threads));
    let heads = HeadPanels::new(&problem.batch, isa);
    let view = |output| problem.args.layout_query.view(output, 0);
    let (indices, values) = (view(outputs[0]), problem.returns_values().then(|| view(outputs[1])));
    let job = Job { problem, sequences, isa, heads, indices, values };
    match heads.heads {
        _ if problem.batch.queries.dtype() == DType::I8 => run::<Tiled<Integers>>(&job, scratch, threads),
        ..=MAX_BLOCK => run::<Few>(&job, scratch, threads),
        _ => run::<Tiled<Floats>>(&job, scratch, threads),
    }
}

fn run<'a, S: Scorer<'a>>(job: &Job<'a>, scratch: &'a mut Scratch, threads: &Threads) -> Result<()> {
    let (Job { problem, sequences, isa, heads, .. }, top_k) = (*job, job.problem.top_k);
    let plan = &Plan::new(sequences, problem.batch.key_heads(), S::cost_per_key(heads), top_k, threads)?;
    let tokens = plan.tiles.iter().map(|tile| tile.tokens.len()).max().unwrap_or(0);
    let slots = TopK::slots_for(top_k, plan.tiles.iter().map(|tile| tile.keys).max().unwrap_or(0));
    let layout = |arena: &mut Arena<'a>| {
        Ok(Worker {
            scorer: S::new(arena, isa, heads, Encoding::of(problem.batch.keys.rows.dtype()), tokens)?,
            packed: None,
            best: arena.each(tokens, |arena, _| TopK::new(arena.slice(&[slots]), top_k))?,
        })
    };
    let (mut workers, parts) = scratch.carve(|arena| {
        let workers = arena.deferred(plan.workers, layout)?;
        Ok((workers, arena.each(plan.parts.len(), |arena, at| RwLock::new(arena.slice::<Candidate>(&plan.parts[at])))?))
    })?;
    let mut filled: Vec<&[Candidate]> = try_with_capacity(parts.len())?;

    let spans = || sequences.iter().map(|sequence| sequence.spans.query);
    fill_padding(&job.indices, spans(), -1.0);
    job.values.inspect(|values| fill_padding(values, spans(), f32::NEG_INFINITY));

    threads.run_deferred(&mut workers, layout, plan.items.len(), |worker, at| {
        let item = &plan.items[at];
        let tile = &plan.tiles[item.tile];
        job.score(worker, tile, item);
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
    filled.extend(parts.into_iter().map(|part| &*part.into_inner().expect("unpoisoned")));
    threads.run_deferred(&mut workers, layout, plan.merges.len(), |worker, at| {
        let (merge, best) = (&plan.merges[at], &mut worker.best[0]);
        let own =
            merge.parts.clone().map(|part| &filled[part][merge.token * plan.parts[part][1]..][..plan.parts[part][1]]);
        best.gather(own);
        job.write(&plan.tiles[merge.tile], merge.token, best.sorted());
    });
    Ok(())
}

impl<'a> Job<'a> {
    /// Leaves the item's best keys for each token in `worker.best`.
    fn score(&self, worker: &mut Worker<impl Scorer<'a>>, tile: &QueryTile, item: &Item) {
        let Self { problem, heads, isa, .. } = *self;
        let QueryTile { sequence, key_head, ref tokens, .. } = *tile;
        let (sequence, cache) = (&self.sequences[sequence], &problem.batch.keys);
        if worker.packed.replace(item.tile) != Some(item.tile) {
            for (at, token) in tokens.clone().enumerate() {
                let rows = |view| heads.rows(view, &sequence.spans.query, token, key_head);
                let (weights, scales) = (rows(&problem.weights), problem.query_scale.as_ref().map(rows));
                let weight = |head| weights.float(head, 0) * scales.map_or(1.0, |scales| scales.float(head, 0));
                worker.scorer.pack(at, rows(&problem.batch.queries), weight);
            }
        }
        worker.best.iter_mut().for_each(TopK::clear);

        let keys = &Keys { cache, span: sequence.spans.key, head: key_head, positions: item.keys.clone() };
        let (mut scores, mut scales) = ([0.0; CHUNK], [1.0; CHUNK]);
        worker.scorer.start(keys);
        for chunk in pieces(item.keys.clone(), CHUNK) {
            worker.scorer.advance(keys, chunk.clone());
            if let Some(view) = &cache.scale {
                for (first, own) in keys.runs(view, chunk.clone()) {
                    Grid::over(&mut scales[first..]).load(isa, own.transposed());
                }
                keys.runs(view, keys.after(&chunk)).for_each(|(_, later)| prefetch_rows(&later));
            }
            for (at, token) in tokens.clone().enumerate() {
                let visible = sequence.visible_keys(token).min(chunk.end).saturating_sub(chunk.start);
                worker.scorer.score(at, visible, &mut scores);
                dispatch!(isa, offer([&scores, &scales], chunk.start, visible, &mut worker.best[at]));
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

/// Offers the scores of `count` keys from `first` on. Late in a long row, whole vectors fall short.
#[inline(always)]
fn offer<S: Simd>(simd: S, [scores, scales]: [&[f32; CHUNK]; 2], first: usize, count: usize, best: &mut TopK) {
    let (floor, all_lanes) = (simd.splat(best.floor()), u16::MAX >> (16 - S::LANES));
    // Listed first, as whether a vector falls short is hard to predict.
    let (mut hopeful, mut listed) = ([0; CHUNK / 4], 0);
    for at in (0..count.div_ceil(S::LANES)).map(|vector| vector * S::LANES) {
        hopeful[listed] = at;
        listed += usize::from((simd.load(&scores[at..]) * simd.load(&scales[at..])).less_bits(floor) != all_lanes);
    }
    for &at in &hopeful[..listed] {
        let (scores, scales, mut candidates) = (&scores[at..][..S::LANES], &scales[at..][..S::LANES], [0; MAX_LANES]);
        for lane in 0..S::LANES {
            let own = candidate(scores[lane] * scales[lane], first + at + lane);
            candidates[lane] = if at + lane < count { own } else { NO_CANDIDATE };
        }
        best.extend_by(&candidates[..S::LANES]);
    }
}
