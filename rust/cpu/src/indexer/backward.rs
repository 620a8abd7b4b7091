//! The indexer's gradient, in rounds of two passes.
//!
//! The first pass runs over queries: it finds which ReLUs are open, finishes dq and dweights, and keeps one bit per
//! pick and head, with the picks sorted by owner. The second runs over *owners*, each of which has some rows of dk and
//! adds their terms in the order of query and slot. No sum is shared between threads, so the bits do not depend on how
//! many there are.

use std::sync::{Mutex, RwLock};

use mie_core::ops::indexer::weights_view;
use mie_core::ops::indexer_grad::IndexerGrad;
use mie_core::{Matrix, Output, Result, Sequence, Tensor, try_collect, try_with_capacity};
use mie_simd::{Isa, Simd, Vector, dispatch};

use super::heads::{HeadPanels, PackedHeads};
use super::picks::{Owners, Pick, STRIPE, SortedPicks};
use crate::Machine;
use crate::padding::fill_padding;
use crate::scratch::{Arena, Scratch};
use crate::threads::claim;
use crate::tile::{Combine, Grid, Lookahead, Product, Transposer, multiply, pieces};

/// Picks gathered at a time.
const CHUNK: usize = 96;
/// Bytes kept between the passes, unless that is too few lists to keep the workers busy.
const ROUND_BYTES: usize = 16 << 20;
/// Each owner widens every query, so there are more than this only if there are more workers.
const MANY_OWNERS: usize = 64;

/// One list of picks.
#[derive(Clone, Copy)]
struct Row {
    sequence: usize,
    token: usize,
    key_head: usize,
}

struct Job<'a> {
    problem: &'a IndexerGrad<'a>,
    sequences: &'a [Sequence],
    isa: Isa,
    heads: HeadPanels,
    /// Words of ReLU bits per pick: one per vector of heads.
    words: usize,
    owners: Owners,
    /// The number of each sequence's first key.
    first_keys: Vec<usize>,
    dq: Output<'a>,
    dk: Output<'a>,
    dweights: Output<'a>,
}

struct Worker<'a> {
    transposer: Transposer<'a>,
    lookahead: Lookahead<'a>,
    /// The filled slots of the list in hand, and where sorting has put each.
    picks: &'a mut [Pick],
    places: &'a mut [u32],
    /// `[1, top_k]`
    dy: Grid<'a>,
    query_panels: PackedHeads<'a>,
    /// Panels of `size + 1` rows: dq, and then dweights.
    gradient_panels: Grid<'a>,
    /// `[heads, size]` and `[1, heads]`
    query: Grid<'a>,
    weights: Grid<'a>,
    /// `[CHUNK, size]`: gathered keys, and the same as f32 if those are not. The f32 ones also hold terms of dk.
    keys: Grid<'a>,
    wide_keys: Option<Grid<'a>>,
    /// `dy * weight` where the ReLU is open: one panel in the first pass, `[CHUNK, heads]` in the second.
    gated_panel: Grid<'a>,
    gated: Grid<'a>,
}

impl<'a> Worker<'a> {
    fn new(arena: &mut Arena<'a>, isa: Isa, heads: HeadPanels, top_k: usize) -> Self {
        Self {
            transposer: Transposer::new(arena, isa),
            lookahead: Lookahead::new(arena, CHUNK),
            picks: arena.slice(&[top_k + 1]),
            places: arena.slice(&[top_k]),
            dy: Grid::new(arena, 1, top_k),
            query_panels: heads.reserve(arena, isa),
            gradient_panels: Grid::panels(arena, isa, heads.count(), heads.size + 1),
            query: Grid::new(arena, heads.heads, heads.size),
            weights: Grid::new(arena, 1, heads.heads),
            keys: heads.packing.rows(arena, CHUNK, heads.size),
            wide_keys: heads.packing.wide_rows(arena, CHUNK, heads.size),
            gated_panel: Grid::panels(arena, isa, 1, CHUNK),
            gated: Grid::new(arena, CHUNK, heads.heads),
        }
    }
}

pub fn backward(problem: &IndexerGrad, outputs: &[Output], Machine { isa, threads, .. }: Machine) -> Result<()> {
    let sequences = &problem.sequences()?;
    let (heads, key_heads, top_k) =
        (HeadPanels::new(&problem.batch, isa), problem.batch.key_heads(), problem.indices.size(3));
    let row_count = key_heads * sequences.iter().map(|sequence| sequence.query.len).sum::<usize>();
    let workers = threads.workers_for(3.0 * row_count as f64 * top_k as f64 * heads.cost_per_key() as f64);
    let owners = Owners(if workers > 1 { (2 * workers).min(workers.max(MANY_OWNERS)).next_power_of_two() } else { 1 });
    let mut all_keys = 0;
    let first_keys = try_collect(sequences.iter().map(|sequence| {
        all_keys += sequence.key.len;
        Ok(all_keys - sequence.key.len)
    }))?;
    let owned_keys = all_keys.div_ceil(STRIPE * owners.0) * STRIPE;
    let job = Job {
        problem,
        sequences,
        isa,
        heads,
        words: heads.heads.div_ceil(isa.lanes()),
        owners,
        first_keys,
        dq: problem.args.layout.view(outputs[0], 0),
        dk: problem.args.layout.view(outputs[1], 0),
        dweights: weights_view(outputs[2], &problem.args.query),
    };

    let round_rows = (ROUND_BYTES / SortedPicks::bytes(top_k, job.words, owners))
        .clamp(1, 4096)
        .next_multiple_of(workers)
        .min(row_count);
    let mut round = try_with_capacity(round_rows)?;
    let mut scratch = Scratch::take(threads);
    let (mut workers, sorted, sums) = scratch.carve(|arena| {
        Ok((
            arena.each(workers, |arena, _| Worker::new(arena, isa, heads, top_k))?,
            arena.each(round_rows, |arena, _| RwLock::new(SortedPicks::new(arena, top_k, job.words, owners)))?,
            arena.each(owners.0, |arena, _| Mutex::new(Grid::new(arena, owned_keys * key_heads, heads.size)))?,
        ))
    })?;

    for output in [&job.dq, &job.dweights] {
        fill_padding(output, sequences.iter().map(|sequence| sequence.query), 0.0);
    }
    fill_padding(&job.dk, sequences.iter().map(|sequence| sequence.key), 0.0);
    threads.run(&mut workers, owners.0, |_, owner| claim(&sums[owner]).fill(0.0));

    let mut rows = sequences.iter().enumerate().flat_map(|(sequence, spans)| {
        (0..spans.query.len * key_heads).map(move |at| Row {
            sequence,
            token: at / key_heads,
            key_head: at % key_heads,
        })
    });
    for _ in pieces(0..row_count, round_rows.max(1)) {
        round.clear();
        round.extend(rows.by_ref().take(round_rows));
        threads.run(&mut workers, round.len(), |worker, at| {
            job.query_gradients(worker, round[at], &mut sorted[at].write().expect("unpoisoned"));
        });
        threads.run(&mut workers, owners.0, |worker, owner| {
            let sums = &mut claim(&sums[owner]);
            for (&row, sorted) in round.iter().zip(&sorted) {
                job.add_key_gradients(worker, row, &sorted.read().expect("unpoisoned"), owner, sums);
            }
        });
    }
    threads.run(&mut workers, owners.0, |_, owner| job.write_key_gradients(owner, &mut claim(&sums[owner])));
    Ok(())
}

impl<'a> Job<'a> {
    fn head_rows<A: Copy>(&self, view: &Tensor<'a, A>, row: Row) -> Matrix<'a, A> {
        self.heads.rows(view, &self.sequences[row.sequence].query, row.token, row.key_head)
    }

    /// Lists the row's filled slots, and gives the count.
    fn find_picks(&self, worker: &mut Worker, row: Row) -> usize {
        let (span, mut count) = (&self.sequences[row.sequence].query, 0);
        if self.problem.dy.size(3) > 0 {
            worker
                .dy
                .load(self.isa, span.token(&self.problem.dy, row.token).slice_rows(row.key_head..row.key_head + 1));
        }
        for (key, dy) in span.token(&self.problem.indices, row.token).ints(row.key_head).zip(worker.dy.at(0, 0)) {
            worker.picks[count] = [key as u32, dy.to_bits()];
            count += usize::from(key >= 0);
        }
        count
    }

    fn query_gradients(&self, worker: &mut Worker, row: Row, sorted: &mut SortedPicks) {
        let Self { problem, heads, isa, .. } = *self;
        let inputs = [self.head_rows(&problem.batch.queries, row), self.head_rows(&problem.weights, row)];
        heads.pack(&mut worker.transposer, inputs, &mut worker.query_panels);
        worker.gradient_panels.fill(0.0);

        let count = self.find_picks(worker, row);
        sorted.sort(&worker.picks[..count], self.first_keys[row.sequence], worker.places);
        let keys = self.sequences[row.sequence].key.head(&problem.batch.keys.rows, row.key_head);
        let key_of = |&[key, _]: &Pick| keys.slice_rows(key as usize..key as usize + 1);
        for chunk in pieces(0..count, CHUNK) {
            let picks = &worker.picks[chunk.clone()];
            for grid in worker.wide_keys.iter_mut().chain([&mut worker.keys]) {
                grid.gather(isa, &keys, picks.iter().map(|&[key, _]| key as usize));
            }
            worker.lookahead.clear();
            worker.picks[chunk.end..count.min(chunk.end + CHUNK)]
                .iter()
                .for_each(|pick| worker.lookahead.push(&key_of(pick)));

            for (panel, lanes) in heads.lanes() {
                let mut gradients = worker.gradient_panels.panel(panel, heads.size + 1);
                let (dots, weights) =
                    heads.product(&worker.query_panels, panel, &worker.keys, [picks.len(), lanes.len()]);
                multiply(isa, dots, Combine::Overwrite, &mut worker.gated_panel, &mut worker.lookahead);

                let picked = Picked { picks, weights, words: self.words };
                let (bits, dweights) =
                    (&mut sorted.open_bits[lanes.start / isa.lanes()..], gradients.at_mut(heads.size, 0));
                dispatch!(
                    isa,
                    gate_dots(
                        picked,
                        &worker.places[chunk.clone()],
                        lanes.len(),
                        &mut worker.gated_panel,
                        bits,
                        dweights
                    )
                );

                let keys = worker.wide_keys.as_ref().unwrap_or(&worker.keys);
                let dq = Product::transposed(keys, &worker.gated_panel, [heads.size, picks.len(), lanes.len()]);
                multiply(isa, dq, Combine::Add, &mut gradients, &mut worker.lookahead);
            }
        }
        for (panel, lanes) in heads.lanes() {
            let mut gradients = worker.gradient_panels.panel(panel, heads.size + 1);
            worker.transposer.store(&mut gradients, self.head_rows(&self.dq, row).slice_rows(lanes.clone()));
            gradients
                .from(heads.size, 0)
                .store(isa, self.head_rows(&self.dweights, row).slice_rows(lanes).transposed());
        }
    }

    /// The row of its owner's sums that a key has.
    fn owned_row(&self, sequence: usize, key_head: usize, key: usize) -> usize {
        self.owners.place(self.first_keys[sequence] + key) * self.dk.size(2) + key_head
    }

    fn add_key_gradients(&self, worker: &mut Worker, row: Row, sorted: &SortedPicks, owner: usize, sums: &mut Grid) {
        let (&Self { problem, heads, isa, .. }, own) = (self, sorted.of(owner));
        if own.is_empty() {
            return;
        }
        worker.query.load(isa, self.head_rows(&problem.batch.queries, row));
        worker.weights.load(isa, self.head_rows(&problem.weights, row).transposed());
        let owned = |&[key, _]: &Pick| self.owned_row(row.sequence, row.key_head, key as usize);
        for chunk in pieces(own, CHUNK) {
            let (picks, open_bits) = (&sorted.picks[chunk.clone()], &sorted.open_bits[chunk.start * self.words..]);
            let picked = Picked { picks, weights: worker.weights.at(0, 0), words: self.words };
            dispatch!(isa, gate_from_bits(picked, open_bits, &mut worker.gated));

            worker.lookahead.clear();
            picks.iter().for_each(|pick| worker.lookahead.push_slice(&sums.at(owned(pick), 0)[..heads.size]));
            let terms = Product::new(&worker.gated, &worker.query, [picks.len(), heads.heads, heads.size]);
            let rows = worker.wide_keys.as_mut().unwrap_or(&mut worker.keys);
            multiply(isa, terms, Combine::Overwrite, rows, &mut worker.lookahead);
            sums.scatter_add(isa, picks.iter().map(owned), heads.size, rows);
        }
    }

    fn write_key_gradients(&self, owner: usize, sums: &mut Grid) {
        for (at, sequence) in self.sequences.iter().enumerate() {
            let keys = self.first_keys[at]..self.first_keys[at] + sequence.key.len;
            let own_start = keys.start - keys.start % (STRIPE * self.owners.0) + owner * STRIPE;
            let stripes = pieces(own_start..keys.end, STRIPE).step_by(self.owners.0);
            for key in stripes.flatten().filter_map(|key| key.checked_sub(keys.start)) {
                sums.from(self.owned_row(at, 0, key), 0).store(self.isa, sequence.key.token(&self.dk, key));
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Picked<'a> {
    picks: &'a [Pick],
    /// By head.
    weights: &'a [f32],
    words: usize,
}

/// Turns one panel of dot products into `dy * weight` where they are above 0, records where, and adds to `dweights`.
#[inline(always)]
fn gate_dots<S: Simd>(
    simd: S,
    picked: Picked,
    places: &[u32],
    heads: usize,
    dots: &mut Grid,
    open_bits: &mut [u16],
    dweights: &mut [f32],
) {
    let zero = simd.splat(0.0);
    for (word, lane) in (0..heads).step_by(S::LANES).enumerate() {
        let (weights, mut sum) = (simd.load(&picked.weights[lane..]), zero);
        for ((vector, &[_, dy]), &place) in
            dots.vectors_mut::<S>(lane, picked.picks.len()).zip(picked.picks).zip(places)
        {
            let (dot, dy) = (simd.load(vector), simd.splat(f32::from_bits(dy)));
            sum = sum + dy * zero.max(dot);
            open_bits[place as usize * picked.words + word] = zero.less_bits(dot);
            zero.if_less(dot, dy * weights, zero).store(vector);
        }
        (simd.load(&dweights[lane..]) + sum).store(&mut dweights[lane..]);
    }
}

/// Rebuilds what [`gate_dots`] made, for all heads.
#[inline(always)]
fn gate_from_bits<S: Simd>(simd: S, picked: Picked, open_bits: &[u16], gated: &mut Grid) {
    for (at, &[_, dy]) in picked.picks.iter().enumerate() {
        let (dy, words) = (simd.splat(f32::from_bits(dy)), &open_bits[at * picked.words..][..picked.words]);
        let vectors = gated.at_mut(at, 0).chunks_exact_mut(S::LANES).zip(picked.weights.chunks_exact(S::LANES));
        for ((vector, weights), &open) in vectors.zip(words) {
            (dy * simd.load(weights)).keep_lanes(open).store(vector);
        }
    }
}
