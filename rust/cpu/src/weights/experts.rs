//! `experts` and its backward pass. A slab of tokens takes two phases. The first fills a row for each pick, by blocks of
//! one expert's picks and bands of its width. In the second an item is a band of the hidden size, through which all the
//! experts pass in order.

use std::ops::Range;
use std::sync::RwLock;

use mie_core::ops::experts::{Activation, Experts};
use mie_core::{Output, Result, Tensor, try_collect};
use mie_simd::Isa;
use mie_tile::{Arena, Grid, Scratch, TOKENS_AT_ONCE, Tokens, TransposedProduct, WeightProduct, pieces};

use super::activation::{self, GATE, Gating, HIDDEN, PULL, UP};
use super::routing::{Pick, Routing};
use super::{COST_OF_READING, WIDEST_BAND, add_bias, band, band_width};
use crate::machine::{Machine, Precision};

/// Every slab reads its experts again, so it is as long as this much scratch for its picks allows.
const SLAB_BYTES: usize = 48 << 20;
const BYTES_BESIDE_A_ROW: usize = 64;
const SLAB_TOKENS: usize = 1024;

/// A pick's `h`. In the backward pass: the gradient of `gate_up`'s result, and then the terms of `r . h`. Items write
/// different bands, so the lock is held only while one is copied.
type PickRow<'a> = RwLock<&'a mut [f32]>;

#[derive(Clone, Copy)]
struct Slab<'a, 'r> {
    problem: &'a Experts<'a>,
    isa: Isa,
    routing: &'a Routing<'r>,
    rows: &'a [PickRow<'r>],
}

struct Worker<'a> {
    plain: WeightProduct<'a>,
    transposed: Option<TransposedProduct<'a>>,
    /// A row for each pick of a block: a band of both halves of `gate_up`, and one of any other product.
    both: Grid<'a>,
    sums: Grid<'a>,
    bias: Grid<'a>,
    gated: Grid<'a>,
    /// A band of the result for each token of the slab.
    totals: Grid<'a>,
}

pub fn experts(problem: &Experts, outputs: &[Output], Machine { isa, precision, threads }: Machine) -> Result<()> {
    problem.check_ids()?;
    let (args, is_backward) = (&problem.args, problem.args.grad.is_some());
    let (tokens, slots, hidden, width) = (args.x.size(0), args.topk_ids.size(1), args.x.size(1), problem.down.columns);
    if outputs.iter().all(Tensor::is_empty) {
        return Ok(());
    }
    let row = if is_backward { 3 * width } else { width };
    let longest = SLAB_BYTES / (slots * (row * size_of::<f32>() + BYTES_BESIDE_A_ROW)).max(1);
    let slab = tokens.div_ceil(tokens.div_ceil(longest.clamp(1, SLAB_TOKENS)));
    let (picks, count) = (slab * slots, problem.down.count());
    let workers = threads.workers_for((hidden * width) as f64 * (picks + COST_OF_READING * picks.min(count)) as f64);
    let unit = if is_backward { TransposedProduct::ALIGNMENT } else { WeightProduct::OVERHANG };
    let (last_band, mut scratch) = (band_width(hidden, unit, 1, workers), Scratch::take(threads));
    let (mut routing, rows, mut workers) = scratch.carve(|arena| {
        let (routing, mut rest) = (Routing::new(arena, picks, count), arena.slice::<f32>(&[picks, row]));
        let rows = try_collect((0..picks).map(|_| Ok(RwLock::new(rest.split_off_mut(..row).unwrap_or_default()))))?;
        let sizes = [picks.min(TOKENS_AT_ONCE), slab, last_band];
        let may_round = precision == Precision::Fast && !is_backward;
        Ok((routing, rows, arena.alike(workers, |arena| Ok(Worker::new(arena, isa, [may_round, is_backward], sizes)))?))
    })?;
    if let Some(gradient) = outputs.get(1).filter(|gradient| !gradient.is_empty()) {
        gradient.flat().fill(0.0);
    }
    for tokens in pieces(0..tokens, slab) {
        routing.sort(&args.topk_ids, tokens);
        let (slab, blocks) = (Slab { problem, isa, routing: &routing, rows: &rows }, routing.blocks());
        let first_band = band_width(width, unit, blocks, workers.len());
        let bands = width.div_ceil(first_band);
        threads.run(&mut workers, blocks * bands, |worker, item| {
            slab.fill_rows(worker, routing.block(item / bands), band(item % bands, first_band, width));
        });
        let bands = hidden.div_ceil(last_band);
        threads.run(&mut workers, bands + if is_backward { blocks } else { 0 }, |worker, item| {
            match item.checked_sub(bands) {
                None => slab.add_experts(worker, band(item, last_band, hidden), &outputs[0]),
                Some(block) => routing.block(block).for_each(|at| slab.weight_gradient(worker, at, &outputs[1])),
            }
        });
    }
    Ok(())
}

impl<'a> Worker<'a> {
    fn new(
        arena: &mut Arena<'a>,
        isa: Isa,
        [may_round, is_backward]: [bool; 2],
        [block, slab, band]: [usize; 3],
    ) -> Self {
        Self {
            plain: WeightProduct::new(arena, isa, may_round),
            transposed: is_backward.then(|| TransposedProduct::new(arena, isa)),
            both: Grid::new(arena, block, 2 * WIDEST_BAND + WeightProduct::OVERHANG),
            sums: Grid::new(arena, block, WIDEST_BAND),
            bias: Grid::new(arena, 1, 2 * WIDEST_BAND),
            gated: Grid::new(arena, activation::ROWS, WIDEST_BAND),
            totals: Grid::new(arena, slab, band),
        }
    }
}

impl Slab<'_, '_> {
    /// The parts of `gate_up` that give a band of the width: each one's number, and its rows.
    fn gate_up_rows(&self, band: &Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let (parts, rows) = match self.problem.activation {
            Activation::Silu => (2, band.clone()),
            Activation::SwigluOai => (1, 2 * band.start..2 * band.end),
        };
        (0..parts).map(move |part| (part, rows.clone()))
    }

    /// Where the gate and the up value of a column lie among `width` of each, in the order of `gate_up`'s rows.
    fn places(&self, column: usize, width: usize) -> [usize; 2] {
        match self.problem.activation {
            Activation::Silu => [column, width + column],
            Activation::SwigluOai => [2 * column, 2 * column + 1],
        }
    }

    fn weight(&self, pick: Pick) -> f32 {
        self.problem.args.topk_weights.line(pick.token).float(0, pick.slot)
    }

    fn fill_rows(&self, worker: &mut Worker, picks: Range<usize>, band: Range<usize>) {
        let (Self { isa, problem: Experts { args, gate_up, down, .. }, .. }, count) = (*self, picks.len());
        let expert = self.routing.pick(picks.start).expert;
        let lines_of = |source: Tensor<'_>, at: usize, columns, out: &mut Grid| {
            out.load(isa, source.line(self.routing.pick(picks.start + at).token).slice_columns(columns));
        };
        for (part, rows) in self.gate_up_rows(&band) {
            let tokens = Tokens { count, load: &|at, columns, out| lines_of(args.x, at, columns, out) };
            let (first, mut sums) = (part * gate_up.rows + rows.start, worker.both.from(0, part * band.len()));
            worker.plain.multiply(tokens, &gate_up.matrix(expert, part), rows.clone(), &mut sums);
            if let Some(bias) = &args.gate_up_bias {
                let own = bias.line(expert).slice_columns(first..first + rows.len());
                add_bias(isa, own, &mut worker.bias, &mut sums, count);
            }
        }
        if let (Some(grad), Some(product)) = (args.grad, &mut worker.transposed) {
            let tokens = Tokens { count, load: &|at, columns, out| lines_of(grad, at, columns, out) };
            product.multiply(tokens, &down.matrix(expert, 0), band.clone(), &mut worker.sums);
        }
        for (at, pick) in picks.enumerate() {
            self.gate(&mut worker.gated, [worker.both.at(at, 0), worker.sums.at(at, 0)], pick, &band);
        }
    }

    /// Takes a band of one pick through the activation, and into the pick's row.
    fn gate(&self, gated: &mut Grid, [both, pull]: [&[f32]; 2], pick: usize, band: &Range<usize>) {
        let (size, width) = (band.len(), self.problem.down.columns);
        for (row, side) in [(GATE, 0), (UP, 1)] {
            let values = gated.at_mut(row, 0)[..size].iter_mut().enumerate();
            values.for_each(|(column, value)| *value = both[self.places(column, size)[side]]);
        }
        let weight = self.problem.args.grad.map(|_| self.weight(self.routing.pick(pick)));
        if weight.is_some() {
            gated.at_mut(PULL, 0)[..size].copy_from_slice(&pull[..size]);
        }
        Gating::of(self.problem).apply(self.isa, gated, size, weight);
        let mut row = self.rows[pick].write().expect("a panic ends the call");
        if weight.is_none() {
            return row[band.clone()].copy_from_slice(&gated.at(HIDDEN, 0)[..size]);
        }
        for (at, column) in band.clone().enumerate() {
            let [gate, up] = self.places(column, width);
            (row[gate], row[up]) = (gated.at(GATE, at)[0], gated.at(UP, at)[0]);
            row[2 * width + column] = gated.at(HIDDEN, at)[0] * pull[at];
        }
    }

    fn add_experts(&self, worker: &mut Worker, band: Range<usize>, out: &Output) {
        let (Self { isa, problem: Experts { args, gate_up, down, .. }, routing, .. }, size) = (*self, band.len());
        worker.totals.rows(0..routing.tokens.len()).fill(0.0);
        for picks in (0..routing.blocks()).map(|at| routing.block(at)) {
            let (expert, count) = (routing.pick(picks.start).expert, picks.len());
            let rows_from = |first: usize, at: usize, columns: Range<usize>, out: &mut Grid| {
                let row = self.rows[picks.start + at].read().expect("a panic ends the call");
                out.at_mut(0, 0)[..columns.len()].copy_from_slice(&row[first..][columns]);
            };
            if let Some(product) = &mut worker.transposed {
                for (part, _) in self.gate_up_rows(&band) {
                    let tokens =
                        Tokens { count, load: &|at, columns, out| rows_from(part * gate_up.rows, at, columns, out) };
                    let sums = if part == 0 { &mut worker.sums } else { &mut worker.both };
                    product.multiply(tokens, &gate_up.matrix(expert, part), band.clone(), sums);
                    if part > 0 {
                        worker.sums.add(isa, [count, size], &worker.both);
                    }
                }
            } else {
                let tokens = Tokens { count, load: &|at, columns, out| rows_from(0, at, columns, out) };
                worker.plain.multiply(tokens, &down.matrix(expert, 0), band.clone(), &mut worker.sums);
                if let Some(bias) = &args.down_bias {
                    let own = bias.line(expert).slice_columns(band.clone());
                    add_bias(isa, own, &mut worker.bias, &mut worker.sums, count);
                }
            }
            for (at, pick) in picks.map(|pick| routing.pick(pick)).enumerate() {
                let weight = if args.grad.is_some() { 1.0 } else { self.weight(pick) };
                let totals = &mut worker.totals.at_mut(pick.token - routing.tokens.start, 0)[..size];
                totals.iter_mut().zip(worker.sums.at(at, 0)).for_each(|(total, term)| *total += weight * term);
            }
        }
        worker.totals.store(isa, out.matrix(&[]).slice_rows(routing.tokens.clone()).slice_columns(band));
    }

    /// `r . h + grad . down_bias`. It is a tiny share of the work, and is added up in f64.
    fn weight_gradient(&self, worker: &mut Worker, at: usize, out: &Output) {
        let (Experts { args, down, .. }, Pick { expert, token, slot }) = (self.problem, self.routing.pick(at));
        let row = self.rows[at].read().expect("a panic ends the call");
        let mut sum: f64 = row[2 * down.columns..].iter().map(|&term| f64::from(term)).sum();
        if let (Some(bias), Some(grad)) = (&args.down_bias, &args.grad) {
            for band in pieces(0..down.rows, WIDEST_BAND) {
                worker.bias.load(self.isa, bias.line(expert).slice_columns(band.clone()));
                worker.sums.load(self.isa, grad.line(token).slice_columns(band.clone()));
                let pairs = worker.bias.at(0, 0).iter().zip(worker.sums.at(0, 0)).take(band.len());
                sum += pairs.map(|(&bias, &grad)| f64::from(bias) * f64::from(grad)).sum::<f64>();
            }
        }
        out.line(token).slice_columns(slot..slot + 1).set_floats(0, &[sum as f32]);
    }
}
