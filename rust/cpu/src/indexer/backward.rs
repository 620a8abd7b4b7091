//! The indexer's gradient, in rounds of two passes.
//!
//! The first pass runs over queries: it finds which ReLUs are open, finishes dq and dweights, and keeps one bit per
//! pick and head. The second runs over *owners*, each of which has some rows of dk and adds their terms in the order of
//! query and slot. No sum is shared between threads, so the bits do not depend on how many there are.

use std::sync::{Mutex, RwLock};

use mie_core::ops::indexer::weights_view;
use mie_core::ops::indexer_grad::IndexerGrad;
use mie_core::{Matrix, Output, Result, Sequence, Tensor, try_collect, try_with_capacity};
use mie_simd::{Isa, Simd, Vector, dispatch};

use super::heads::{HeadPanels, PackedHeads};
use crate::Machine;
use crate::padding::fill_padding;
use crate::scratch::{Arena, Scratch};
use crate::threads::claim;
use crate::tile::{Combine, Grid, Lookahead, Product, Transposer, multiply, pieces};

/// Picks gathered at a time.
const CHUNK: usize = 96;
/// Bytes of ReLU bits kept between the passes.
const ROUND_BYTES: usize = 8 << 20;
/// Adjacent keys with one owner. Stripes are short because picks cluster.
const STRIPE: usize = 8;
/// Each owner scans every index, so more than this would mostly scan.
const MAX_OWNERS: usize = 64;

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
    /// A power of two.
    owners: usize,
    /// Where each sequence's keys begin among an owner's rows.
    first_owned: Vec<usize>,
    dq: Output<'a>,
    dk: Output<'a>,
    dweights: Output<'a>,
}

struct Worker<'a> {
    transposer: Transposer<'a>,
    lookahead: Lookahead<'a>,
    /// `[slot, key]` of the picks in hand.
    picks: &'a mut [[u32; 2]],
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
            dy: Grid::new(arena, 1, top_k),
            query_panels: heads.reserve(arena, isa, 1),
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

pub fn backward(problem: &IndexerGrad, outputs: &[Output], Machine { isa, threads }: Machine) -> Result<()> {
    let sequences = &problem.sequences()?;
    let (heads, key_heads, top_k) =
        (HeadPanels::new(&problem.batch, isa), problem.batch.key_heads(), problem.indices.size(3));
    let row_count = key_heads * sequences.iter().map(|sequence| sequence.query.len).sum::<usize>();
    let workers = threads.workers_for(3.0 * row_count as f64 * top_k as f64 * heads.cost_per_key() as f64);
    let owners = if workers > 1 { (2 * workers).next_power_of_two().min(MAX_OWNERS) } else { 1 };
    let mut owned_keys = 0;
    let first_owned = try_collect(sequences.iter().map(|sequence| {
        let first = owned_keys;
        owned_keys += sequence.key.len.div_ceil(STRIPE * owners) * STRIPE;
        Ok(first)
    }))?;
    let job = Job {
        problem,
        sequences,
        isa,
        heads,
        words: heads.heads.div_ceil(isa.lanes()),
        owners,
        first_owned,
        dq: problem.args.layout.view(outputs[0], 0),
        dk: problem.args.layout.view(outputs[1], 0),
        dweights: weights_view(outputs[2], &problem.args.query),
    };

    let round_rows = (ROUND_BYTES / (2 * job.words * top_k.max(1))).clamp(workers, 4096).min(row_count);
    let mut round = try_with_capacity(round_rows)?;
    let mut scratch = Scratch::take();
    let (mut workers, open_bits, sums) = scratch.carve(|arena| {
        Ok((
            arena.each(workers, |arena, _| Worker::new(arena, isa, heads, top_k))?,
            arena.each(round_rows, |arena, _| RwLock::new(arena.slice::<u16>(&[top_k, job.words])))?,
            arena.each(owners, |arena, _| Mutex::new(Grid::new(arena, owned_keys * key_heads, heads.size)))?,
        ))
    })?;

    for output in [&job.dq, &job.dweights] {
        fill_padding(output, sequences.iter().map(|sequence| sequence.query), 0.0);
    }
    fill_padding(&job.dk, sequences.iter().map(|sequence| sequence.key), 0.0);
    threads.run(&mut workers, owners, |_, owner| claim(&sums[owner]).fill(0.0));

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
            job.query_gradients(worker, round[at], &mut open_bits[at].write().expect("unpoisoned"));
        });
        threads.run(&mut workers, owners, |worker, owner| {
            for (&row, bits) in round.iter().zip(&open_bits) {
                job.add_key_gradients(worker, row, &bits.read().expect("unpoisoned"), owner, &mut claim(&sums[owner]));
            }
        });
    }
    threads.run(&mut workers, owners, |_, owner| job.write_key_gradients(owner, &mut claim(&sums[owner])));
    Ok(())
}

impl<'a> Job<'a> {
    fn head_rows<A: Copy>(&self, view: &Tensor<'a, A>, row: Row) -> Matrix<'a, A> {
        self.heads.rows(view, &self.sequences[row.sequence].query, row.token, row.key_head)
    }

    /// Lists the row's filled slots whose key passes `wanted`, widens its `dy`, and gives the count.
    fn find_picks(&self, worker: &mut Worker, row: Row, wanted: impl Fn(usize) -> bool) -> usize {
        let span = &self.sequences[row.sequence].query;
        let mut count = 0;
        for (slot, key) in span.token(&self.problem.indices, row.token).ints(row.key_head).enumerate() {
            worker.picks[count] = [slot as u32, key as u32];
            count += usize::from((key >= 0) & wanted(key as usize));
        }
        if count > 0 {
            worker
                .dy
                .load(self.isa, span.token(&self.problem.dy, row.token).slice_rows(row.key_head..row.key_head + 1));
        }
        count
    }

    fn query_gradients(&self, worker: &mut Worker, row: Row, open_bits: &mut [u16]) {
        let Self { problem, heads, isa, .. } = *self;
        let inputs = [self.head_rows(&problem.batch.queries, row), self.head_rows(&problem.weights, row)];
        heads.pack(&mut worker.transposer, inputs, &mut worker.query_panels, 0);
        worker.gradient_panels.fill(0.0);

        let count = self.find_picks(worker, row, |_| true);
        let keys = self.sequences[row.sequence].key.head(&problem.batch.keys.rows, row.key_head);
        let key_of = |&[_, key]: &[u32; 2]| keys.slice_rows(key as usize..key as usize + 1);
        for chunk in pieces(0..count, CHUNK) {
            let picks = &worker.picks[chunk.clone()];
            for grid in worker.wide_keys.iter_mut().chain([&mut worker.keys]) {
                grid.gather(isa, &keys, picks.iter().map(|&[_, key]| key as usize));
            }
            worker.lookahead.clear();
            worker.picks[chunk.end..count.min(chunk.end + CHUNK)]
                .iter()
                .for_each(|pick| worker.lookahead.push(&key_of(pick)));

            for (panel, lanes) in heads.lanes() {
                let mut gradients = worker.gradient_panels.panel(panel, heads.size + 1);
                let (dots, weights) =
                    heads.product(&worker.query_panels, [0, panel], &worker.keys, [picks.len(), lanes.len()]);
                multiply(isa, dots, Combine::Overwrite, &mut worker.gated_panel, &mut worker.lookahead);

                let picked = Picked { picks, dy: worker.dy.at(0, 0), weights, words: self.words };
                let (bits, dweights) = (&mut open_bits[lanes.start / isa.lanes()..], gradients.at_mut(heads.size, 0));
                dispatch!(isa, gate_dots(picked, lanes.len(), &mut worker.gated_panel, bits, dweights));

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
        let local = ((key / STRIPE) >> self.owners.ilog2()) * STRIPE + key % STRIPE;
        (self.first_owned[sequence] + local) * self.dk.size(2) + key_head
    }

    fn add_key_gradients(&self, worker: &mut Worker, row: Row, open_bits: &[u16], owner: usize, sums: &mut Grid) {
        let Self { problem, heads, isa, .. } = *self;
        let count = self.find_picks(worker, row, |key| (key / STRIPE) & (self.owners - 1) == owner);
        if count == 0 {
            return;
        }
        worker.query.load(isa, self.head_rows(&problem.batch.queries, row));
        worker.weights.load(isa, self.head_rows(&problem.weights, row).transposed());
        let owned = |&[_, key]: &[u32; 2]| self.owned_row(row.sequence, row.key_head, key as usize);
        for picks in worker.picks[..count].chunks(CHUNK) {
            let picked = Picked { picks, dy: worker.dy.at(0, 0), weights: worker.weights.at(0, 0), words: self.words };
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
            for key in pieces(0..sequence.key.len, STRIPE).skip(owner).step_by(self.owners).flatten() {
                sums.from(self.owned_row(at, 0, key), 0).store(self.isa, sequence.key.token(&self.dk, key));
            }
        }
    }
}

#[derive(Clone, Copy)]
struct Picked<'a> {
    picks: &'a [[u32; 2]],
    /// By slot.
    dy: &'a [f32],
    /// By head.
    weights: &'a [f32],
    words: usize,
}

/// Turns one panel of dot products into `dy * weight` where they are above 0, records where, and adds to `dweights`.
#[inline(always)]
fn gate_dots<S: Simd>(
    simd: S,
    picked: Picked,
    heads: usize,
    dots: &mut Grid,
    open_bits: &mut [u16],
    dweights: &mut [f32],
) {
    let zero = simd.splat(0.0);
    for (word, lane) in (0..heads).step_by(S::LANES).enumerate() {
        let (weights, mut sum) = (simd.load(&picked.weights[lane..]), zero);
        for (vector, &[slot, _]) in dots.vectors_mut::<S>(lane, picked.picks.len()).zip(picked.picks) {
            let (dot, dy) = (simd.load(vector), simd.splat(picked.dy[slot as usize]));
            sum = sum + dy * zero.max(dot);
            open_bits[slot as usize * picked.words + word] = zero.less_bits(dot);
            zero.if_less(dot, dy * weights, zero).store(vector);
        }
        (simd.load(&dweights[lane..]) + sum).store(&mut dweights[lane..]);
    }
}

/// Rebuilds what [`gate_dots`] made, for all heads.
#[inline(always)]
fn gate_from_bits<S: Simd>(simd: S, picked: Picked, open_bits: &[u16], gated: &mut Grid) {
    for (at, &[slot, _]) in picked.picks.iter().enumerate() {
        let (dy, words) =
            (simd.splat(picked.dy[slot as usize]), &open_bits[slot as usize * picked.words..][..picked.words]);
        let vectors = gated.at_mut(at, 0).chunks_exact_mut(S::LANES).zip(picked.weights.chunks_exact(S::LANES));
        for ((vector, weights), &open) in vectors.zip(words) {
            (dy * simd.load(weights)).keep_lanes(open).store(vector);
        }
    }
}
