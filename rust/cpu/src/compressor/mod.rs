//! `compressor`. Channels are independent, so an item is some channels of every token, in order. It alone reads and writes
//! those channels of the state.

mod pool;

use std::ops::Range;

use mie_core::ops::compressor::{Compressor, CompressorSequence};
use mie_core::{Matrix, Output, Result, WeightMatrix, Write, try_with_capacity};
use mie_simd::{Isa, MAX_LANES};
use mie_tile::{Grid, Scratch, TOKENS_AT_ONCE, Tokens, WeightProduct};
use pool::Pool;

use crate::machine::Machine;
use crate::shared::padding::fill_padding;

/// Rows of the weights in an item: enough to pay for packing the tokens, and few enough for L2.
const WEIGHT_ROWS: usize = 128;
/// A channel of a member takes about as long as this many multiply-adds in the tile.
const COST_PER_MEMBER: usize = 64;

struct Job<'a> {
    problem: &'a Compressor<'a>,
    sequences: &'a [CompressorSequence],
    isa: Isa,
    /// `[items, rows, 1, size]`
    out: Output<'a>,
}

struct Worker<'a> {
    projector: Option<WeightProduct<'a>>,
    /// The tokens in hand, and the sequence and token of each.
    tokens: Vec<Matrix<'a>>,
    places: Vec<[usize; 2]>,
    /// A row for each, and a last one for a member from the state. Each is `[kv or gate, coff, padded channels]`.
    members: Grid<'a>,
    /// The row that is being completed, and the one after it.
    pools: [Pool<'a>; 2],
}

pub fn compressor(problem: &Compressor, outputs: &[Output], Machine { isa, threads, .. }: Machine) -> Result<()> {
    let (sequences, Compressor { weights, coff, size, .. }) = (&problem.sequences()?, problem);
    let out = if outputs[0].rank() == 2 { outputs[0].unsqueeze(0) } else { outputs[0] }.unsqueeze(2);
    let tokens: usize = sequences.iter().map(|sequence| sequence.tokens.len).sum();
    let cost = COST_PER_MEMBER + weights.map_or(0, |_| 2 * problem.tokens.size(3));
    // Fetching the weights takes as long as four tokens' products.
    let workers = threads.workers_for((tokens + 4) as f64 * (coff * size * cost) as f64);
    // Every item packs the tokens anew, so few workers take more rows at once.
    let rows = (coff * size / (workers * WEIGHT_ROWS)).clamp(1, 4) * WEIGHT_ROWS;
    let channels = weights.map_or(size.div_ceil(workers).next_multiple_of(MAX_LANES), |_| rows / (2 * coff));
    let (items, row, mut scratch) = (size.div_ceil(channels), 2 * coff * channels, Scratch::take(threads));
    let mut workers = scratch.carve(|arena| {
        arena.alike(workers.min(items), |arena| {
            Ok(Worker {
                projector: weights.is_some().then(|| WeightProduct::new(arena, isa, false)),
                tokens: try_with_capacity(TOKENS_AT_ONCE)?,
                places: try_with_capacity(TOKENS_AT_ONCE)?,
                members: Grid::new(arena, TOKENS_AT_ONCE + 1, row + MAX_LANES),
                pools: [(); 2].map(|()| Pool::new(arena, isa, channels)),
            })
        })
    })?;
    fill_padding(&out, sequences.iter().map(|sequence| sequence.rows), 0.0);
    let job = Job { problem, sequences, isa, out };
    threads
        .run(&mut workers, items, |worker, item| job.run(worker, item * channels..(*size).min((item + 1) * channels)));
    Ok(())
}

fn padded(channels: usize) -> usize {
    channels.next_multiple_of(WeightProduct::OVERHANG)
}

impl<'a> Job<'a> {
    fn run(&self, worker: &mut Worker<'a>, channels: Range<usize>) {
        for (at, CompressorSequence { tokens, .. }) in self.sequences.iter().enumerate() {
            for token in 0..tokens.len {
                worker.tokens.push(tokens.token(&self.problem.tokens, token));
                worker.places.push([at, token]);
                if worker.tokens.len() == TOKENS_AT_ONCE {
                    self.take_tokens(worker, &channels);
                }
            }
        }
        if !worker.tokens.is_empty() {
            self.take_tokens(worker, &channels);
        }
    }

    /// The parts of a member: where each starts in the worker's row, and its columns in a row of the state.
    fn parts(&self, channels: &Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let (size, Range { start, end }) = (self.problem.size, channels.clone());
        (0..2 * self.problem.coff).map(move |part| (part * padded(end - start), part * size + start..part * size + end))
    }

    /// `None` where the table has no block.
    fn state(&self, sequence: usize, position: usize) -> Option<Matrix<'a, Write>> {
        let state = &self.problem.args.state_cache;
        let (block, row) =
            (self.problem.table.matrix(&[]).int(sequence, position / state.size(1)), position % state.size(1));
        (block > 0).then(|| state.matrix(&[block as usize]).slice_rows(row..row + 1))
    }

    fn take_tokens(&self, worker: &mut Worker<'a>, channels: &Range<usize>) {
        let (Worker { projector, tokens, places, members, pools }, Compressor { args, ratio, coff, size, .. }) =
            (worker, self.problem);
        if let (Some(projector), Some(weights)) = (projector.as_mut(), &self.problem.weights) {
            let matrices = [0, 1, 2, 3].map(|part| {
                let rows = part % coff * size + channels.start..part % coff * size + channels.end;
                WeightMatrix::of_floats(weights[part / coff % 2].matrix(&[]).slice_rows(rows))
            });
            let load = |at: usize, columns, out: &mut Grid| out.load(self.isa, tokens[at].slice_columns(columns));
            let tokens = Tokens { count: tokens.len(), load: &load };
            projector.multiply_each(tokens, &matrices[..2 * coff], 0..channels.len(), members);
        }
        for (row, (token, &[at, number])) in tokens.iter().zip(&*places).enumerate() {
            let (sequence, (mut new, mut spare)) = (&self.sequences[at], members.split(TOKENS_AT_ONCE));
            if number == 0 {
                pools.iter_mut().for_each(Pool::clear);
                for position in sequence.earlier.clone() {
                    let state = self.state(at, position).expect("checked with the sequence");
                    self.parts(channels)
                        .for_each(|(first, columns)| state.slice_columns(columns).read_back(0, spare.at_mut(0, first)));
                    self.pool(pools, spare.at(0, 0), (sequence, position), channels);
                }
            }
            let (position, mut member) = (sequence.start + number, new.from(row, 0));
            let (ape, state) = (args.ape.line(position % ratio), self.state(at, position));
            for (first, columns) in self.parts(channels) {
                if projector.is_none() {
                    member.from(0, first).load(self.isa, token.slice_columns(columns.clone()));
                }
                if let Some(start) = columns.start.checked_sub(coff * size) {
                    spare.load(self.isa, ape.slice_columns(start..start + columns.len()));
                    member.from(0, first).add(self.isa, [1, columns.len()], &spare);
                }
                state.inspect(|state| member.from(0, first).store(self.isa, state.slice_columns(columns)));
            }
            self.pool(pools, member.at(0, 0), (sequence, position), channels);
        }
        tokens.clear();
        places.clear();
    }

    /// Takes in the member at a position, and writes the row that it completes.
    fn pool(
        &self,
        pools: &mut [Pool; 2],
        member: &[f32],
        (sequence, position): (&CompressorSequence, usize),
        channels: &Range<usize>,
    ) {
        let (ratio, coff, count) = (self.problem.ratio, self.problem.coff, channels.len());
        // The last part belongs to the position's own row, and one before it to the next.
        for (pool, part) in pools.iter_mut().zip((0..coff).rev()) {
            pool.add(count, &member[part * padded(count)..], &member[(coff + part) * padded(count)..]);
        }
        if (position + 1).is_multiple_of(ratio) {
            if position >= sequence.start {
                let out = sequence.rows.token(&self.out, position / ratio - sequence.start / ratio);
                pools[0].finish(count).store(self.isa, out.slice_columns(channels.clone()));
            }
            pools[0].clear();
            pools.swap(0, 1);
        }
    }
}
