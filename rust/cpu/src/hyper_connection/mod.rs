//! `hyper_connection`, a *slab* of tokens at a time, so that its second phase finds them in the cache.
//!
//! In the first, an item multiplies one stream of a block of tokens with its columns of a band of the weight's rows. So
//! even one token's weight is shared out, and no thread packs what another does. In the second, an item adds up those
//! parts for a few tokens, in the streams' order, and writes their outputs.

mod gates;

use std::ops::Range;
use std::sync::RwLock;

use gates::Gates;
use mie_core::ops::hyper_connection::HyperConnection;
use mie_core::{Output, Result, WeightMatrix};
use mie_simd::{Isa, MAX_LANES, Simd, Vector, dispatch};
use mie_tile::{Grid, Scratch, TOKENS_AT_ONCE, Tokens, WeightProduct, pieces};

use crate::machine::Machine;
use crate::shared::squares::sum_of_squares;
use crate::weights::COST_OF_READING;

/// Columns of the streams that are widened at a time.
const PIECE: usize = 1024;
/// Vectors of a piece that are collapsed together.
const RUN: usize = 8;
/// Collapsing an element of a stream takes about as long as this many multiply-adds.
const COST_OF_COLLAPSING: usize = 8;

/// What an item of the first phase leaves for each of its tokens.
struct Part<'a> {
    sums: Grid<'a>,
    /// Only the first band has these.
    squares: &'a mut [f64],
}

struct Worker<'a> {
    product: WeightProduct<'a>,
    /// A piece of each stream.
    streams: Grid<'a>,
    gates: Gates<'a>,
}

struct Job<'a> {
    problem: &'a HyperConnection<'a>,
    isa: Isa,
    /// Rows of the weight in a band, and the number of bands.
    band: usize,
    bands: usize,
    /// `[blocks, streams, bands]`
    parts: Vec<RwLock<Part<'a>>>,
}

pub fn hyper_connection(problem: &HyperConnection, outputs: &[Output], machine: Machine) -> Result<()> {
    let (Machine { isa, threads, .. }, streams) = (machine, &problem.args.streams);
    let (tokens, count, rows) = (streams.size(0), streams.size(1), problem.args.weight.size(0));
    if tokens == 0 {
        return Ok(());
    }
    let width = (count * streams.size(2)) as f64;
    let workers = threads.workers_for(width * (rows * (tokens + COST_OF_READING)) as f64);
    let (blocks, height) = (tokens.div_ceil(TOKENS_AT_ONCE).min(workers), tokens.min(TOKENS_AT_ONCE));
    let band = rows.div_ceil(workers.div_ceil(blocks * count)).next_multiple_of(WeightProduct::OVERHANG);
    let (bands, mut scratch) = (rows.div_ceil(band), Scratch::take(threads));
    let (mut workers, parts) = scratch.carve(|arena| {
        let workers = arena.alike(workers.min(blocks * count * bands), |arena| {
            let (product, streams) = (WeightProduct::new(arena, isa, false), Grid::new(arena, count, PIECE));
            Ok(Worker { product, streams, gates: Gates::new(arena, isa, problem) })
        })?;
        let parts = arena.alike(blocks * count * bands, |arena| {
            Ok(RwLock::new(Part { sums: Grid::new(arena, height, band), squares: arena.slice(&[height]) }))
        })?;
        Ok((workers, parts))
    })?;
    let job = Job { problem, isa, band, bands, parts };
    for slab in pieces(0..tokens, blocks * TOKENS_AT_ONCE) {
        let items = slab.len().div_ceil(TOKENS_AT_ONCE) * count * bands;
        threads.run(&mut workers, items, |worker, item| job.project(worker, &slab, item));
        let sharing = threads.workers_for(width * (slab.len() * COST_OF_COLLAPSING) as f64).min(workers.len());
        let group = slab.len().div_ceil(sharing).min(isa.lanes());
        threads.run(&mut workers[..sharing], slab.len().div_ceil(group), |worker, item| {
            job.finish(worker, slab.start, item * group..slab.len().min((item + 1) * group), outputs);
        });
    }
    Ok(())
}

impl Job<'_> {
    fn project(&self, worker: &mut Worker, slab: &Range<usize>, item: usize) {
        let (args, isa) = (&self.problem.args, self.isa);
        let (count, hidden) = (args.streams.size(1), args.streams.size(2));
        let (block, stream, band) = (item / self.bands / count, item / self.bands % count, item % self.bands);
        let first = slab.start + block * TOKENS_AT_ONCE;
        let own = args.streams.select(1, stream).matrix(&[]).slice_rows(first..slab.end.min(first + TOKENS_AT_ONCE));
        let load =
            |at: usize, columns, out: &mut Grid| out.load(isa, own.slice_rows(at..at + 1).slice_columns(columns));
        let weight = args.weight.matrix(&[]).slice_columns(stream * hidden..(stream + 1) * hidden);
        let rows = band * self.band..weight.rows().min((band + 1) * self.band);
        let part = &mut *self.parts[item].try_write().expect("a part has one item");
        let tokens = Tokens { count: own.rows(), load: &load };
        worker.product.multiply(tokens, &WeightMatrix::of_floats(weight), rows, &mut part.sums);
        for token in (0..own.rows()).filter(|_| band == 0) {
            let of_piece = |columns: Range<usize>| {
                load(token, columns.clone(), &mut worker.streams);
                sum_of_squares(isa, &worker.streams.at(0, 0)[..columns.len()])
            };
            part.squares[token] = pieces(0..hidden, PIECE).map(of_piece).sum();
        }
    }

    /// `group` counts from the slab's `first` token.
    fn finish(&self, worker: &mut Worker, first: usize, group: Range<usize>, outputs: &[Output]) {
        let (args, isa, Worker { streams, gates, .. }) = (&self.problem.args, self.isa, worker);
        let (count, hidden, rows) = (args.streams.size(1), args.streams.size(2), args.weight.size(0));
        let mut factors = [0.0; MAX_LANES];
        gates.clear();
        for (lane, token) in group.clone().enumerate() {
            let (block, at, mut squares) = (token / TOKENS_AT_ONCE, token % TOKENS_AT_ONCE, 0.0);
            for (number, part) in self.parts[block * count * self.bands..][..count * self.bands].iter().enumerate() {
                let (part, start) =
                    (part.try_read().expect("the first phase is over"), number % self.bands * self.band);
                gates.add(lane, start, &part.sums.at(at, 0)[..self.band.min(rows - start)]);
                squares += if start == 0 { part.squares[at] } else { 0.0 };
            }
            factors[lane] = (squares / (count * hidden) as f64 + args.norm_epsilon).sqrt().recip() as f32;
        }
        gates.activate(&factors);
        for (lane, token) in (first + group.start..first + group.end).enumerate() {
            let (pre, others) = gates.of_lane(lane).split_at(count);
            if !self.problem.is_head {
                outputs[1].line(token).set_floats(0, others);
                outputs[2].merge_trailing(1).line(token).set_floats(0, &others[count..]);
            }
            for columns in pieces(0..hidden, PIECE) {
                streams.load(isa, args.streams.matrix(&[token]).slice_columns(columns.clone()));
                dispatch!(isa, collapse(streams, pre, columns.len()));
                streams.store(isa, outputs[0].line(token).slice_columns(columns));
            }
        }
    }
}

/// Leaves the rows' weighted sum in the first.
#[inline(always)]
fn collapse<S: Simd>(simd: S, streams: &mut Grid, pre: &[f32], columns: usize) {
    for first in (0..columns).step_by(RUN * S::LANES) {
        let mut sums = [simd.splat(0.0); RUN];
        for (row, &gate) in pre.iter().enumerate() {
            let values = &streams.at(row, first)[..RUN * S::LANES];
            for (at, sum) in sums.iter_mut().enumerate() {
                *sum = simd.load(&values[at * S::LANES..]).mul_add(simd.splat(gate), *sum);
            }
        }
        let out = &mut streams.at_mut(0, first)[..RUN * S::LANES];
        for (at, sum) in sums.iter().enumerate() {
            sum.store(&mut out[at * S::LANES..]);
        }
    }
}
