//! The gradient of the indexer's scores, for any source of picks and of their `dy`. The first pass finds which ReLUs are
//! open, finishes dq and dweights, and keeps one bit per pick and head for the owners of dk.

use std::convert::identity;
use std::ops::Range;

use mie_core::ops::indexer::weights_view;
use mie_core::ops::indexer_grad::IndexerGrad;
use mie_core::{Batch, Layout, Matrix, Output, Result, Sequence, Tensor};
use mie_simd::{Isa, Simd, Vector, dispatch, inlined};
use mie_tile::{Arena, Combine, Grid, Lookahead, Product, Scratch, Transposer, add_row_sums, multiply, pieces};

use super::gates::{Gates, Picked};
use super::heads::{HeadPanels, PackedHeads};
use crate::machine::Machine;
use crate::shared::owners::{self, CHUNK, List, Passes, Record, Sizes, Terms};
use crate::shared::padding::fill_padding;

/// Where the picks and their `dy` come from.
pub trait Source<'a>: Sync {
    type Worker: Send;
    /// Whether `dy` follows from the scores, which are then made first.
    const NEEDS_SCORES: bool;

    fn worker(&'a self, arena: &mut Arena<'a>) -> Result<Self::Worker>;
    /// Lists the keys, with their `dy` if that is given, and counts them.
    fn find_picks(&self, list: List, keys: &mut [u32], dy: &mut [f32]) -> usize;
    /// Replaces the scores with their `dy`, and gives the loss.
    fn differentiate(&'a self, _worker: &mut Self::Worker, _list: List, _keys: &[u32], _scores: &mut [f32]) -> f32 {
        0.0
    }
}

pub struct Indexer<'a> {
    pub batch: &'a Batch<'a>,
    /// As it was passed.
    pub query: &'a Tensor<'a>,
    /// `[items, tokens, heads, 1]`
    pub weights: &'a Tensor<'a>,
    pub layout: Layout,
    pub sequences: &'a [Sequence],
    /// The most picks of a list, and the tokens that a worker takes in a row.
    pub longest: usize,
    pub together: usize,
    /// The source's multiply-adds for each pick.
    pub source_cost: usize,
}

pub struct Job<'a, S> {
    indexer: Indexer<'a>,
    source: &'a S,
    isa: Isa,
    heads: HeadPanels,
    dq: Output<'a>,
    dk: Output<'a>,
    dweights: Output<'a>,
}

pub struct Worker<'a, Own> {
    source: Own,
    transposer: Transposer<'a>,
    /// Of the list in hand: each pick's key, its `dy`, and where sorting has put it.
    picks: &'a mut [u32],
    dy: &'a mut [f32],
    places: &'a mut [usize],
    keys: Gathered<'a>,
    query_panels: PackedHeads<'a>,
    /// Panels of `size + 1` rows: dq, and then dweights.
    gradient_panels: Grid<'a>,
    /// `[heads, size]` and `[1, heads]`
    query: Grid<'a>,
    weights: Grid<'a>,
    /// `[picks, heads]`, for a chunk, or for the whole list if its scores are needed. Gating replaces them.
    dots: Grid<'a>,
}

/// `[CHUNK, size]`: some keys, and the same as f32 if those are not.
struct Gathered<'a> {
    packed: Grid<'a>,
    wide: Option<Grid<'a>>,
    lookahead: Lookahead<'a>,
}

impl Gathered<'_> {
    /// Gathers the first chunk of `picks` in the forms that are wanted, and queues the next.
    fn load(&mut self, isa: Isa, keys: &Matrix, picks: &[u32], [packed, wide]: [bool; 2]) {
        let (now, later) = picks.split_at(CHUNK.min(picks.len()));
        let packed = (packed || self.wide.is_none()).then_some(&mut self.packed);
        for grid in packed.into_iter().chain(self.wide.as_mut().filter(|_| wide)) {
            grid.gather(isa, keys, now.iter().map(|&key| key as usize));
        }
        self.lookahead.clear();
        self.lookahead.push_picked(keys, later);
    }
}

pub fn backward(problem: &IndexerGrad, outputs: &[Output], machine: Machine) -> Result<()> {
    let IndexerGrad { batch, weights, indices, args, .. } = problem;
    let (sequences, longest) = (&problem.sequences()?, indices.size(3));
    let indexer = Indexer {
        batch,
        query: &args.query,
        weights,
        layout: args.layout,
        sequences,
        longest,
        together: 1,
        source_cost: 0,
    };
    let source = Given { problem, sequences, isa: machine.isa };
    indexer.job(&source, outputs, machine.isa).run(&mut Scratch::take(machine.threads), machine).map(drop)
}

struct Given<'a> {
    problem: &'a IndexerGrad<'a>,
    sequences: &'a [Sequence],
    isa: Isa,
}

impl<'a> Source<'a> for Given<'a> {
    type Worker = ();
    const NEEDS_SCORES: bool = false;

    fn worker(&self, _: &mut Arena<'a>) -> Result<()> {
        Ok(())
    }

    fn find_picks(&self, List { sequence, token, key_head }: List, keys: &mut [u32], dy: &mut [f32]) -> usize {
        let (span, mut count) = (&self.sequences[sequence].query, 0);
        if self.problem.dy.size(3) > 0 {
            Grid::over(dy).load(self.isa, span.token(&self.problem.dy, token).slice_rows(key_head..key_head + 1));
        }
        for (slot, key) in span.token(&self.problem.indices, token).ints(key_head).enumerate() {
            (keys[count], dy[count]) = (key as u32, dy[slot]);
            count += usize::from(key >= 0);
        }
        count
    }
}

impl<'a> Indexer<'a> {
    /// `outputs` start with the gradients of the query, the key and the weights.
    pub fn job<S>(self, source: &'a S, outputs: &[Output<'a>], isa: Isa) -> Job<'a, S> {
        let [dq, dk] = [0, 1].map(|at| self.layout.view(outputs[at], 0));
        let (heads, dweights) = (HeadPanels::new(self.batch, isa), weights_view(outputs[2], self.query));
        Job { indexer: self, source, isa, heads, dq, dk, dweights }
    }
}

impl<'a, S: Source<'a>> Job<'a, S> {
    /// Gives the sum of the lists' losses.
    pub fn run(&'a self, scratch: &'a mut Scratch, machine: Machine) -> Result<f64> {
        let Indexer { batch, sequences, longest, together, source_cost, .. } = self.indexer;
        let (queries, key_heads) = (sequences.iter().map(|sequence| sequence.query), batch.key_heads());
        let picks = (key_heads * queries.clone().map(|span| span.len).sum::<usize>()) as f64 * longest as f64;
        let sizes = Sizes {
            cost: picks * (3 * self.heads.cost_per_key() + source_cost) as f64,
            key_heads,
            longest,
            together,
            rows: self.dk.shape()[..3].iter().product(),
            columns: self.heads.size,
            tallies: usize::from(S::NEEDS_SCORES),
        };
        owners::run(self, sizes, queries, scratch, machine).map(|totals| totals.iter().sum())
    }

    fn head_rows<A: Copy>(&self, view: &Tensor<'a, A>, list: List) -> Matrix<'a, A> {
        self.heads.rows(view, &self.indexer.sequences[list.sequence].query, list.token, list.key_head)
    }

    /// Leaves the dot products of all `count` picks in `dots`, and their scores in `dy`.
    fn score(&self, worker: &mut Worker<S::Worker>, keys: &Matrix, count: usize) {
        #[inline(always)]
        fn add_heads<S: Simd>(simd: S, dots: &Grid, weights: &[f32], heads: usize, scores: &mut [f32]) {
            let zero = simd.splat(0.0);
            let term =
                identity(inlined!(|row, head| zero.max(simd.load(dots.at(row, head))) * simd.load(&weights[head..])));
            add_row_sums(simd, heads, scores, term);
        }
        let Worker { keys: gathered, dy: scores, .. } = worker;
        scores[..count].fill(0.0);
        for chunk in pieces(0..count, CHUNK) {
            gathered.load(self.isa, keys, &worker.picks[chunk.start..count], [true, false]);
            for (panel, lanes) in self.heads.lanes() {
                let (sizes, mut dots) = ([chunk.len(), lanes.len()], worker.dots.from(chunk.start, lanes.start));
                let (operands, weights) = self.heads.product(&worker.query_panels, panel, &gathered.packed, sizes);
                multiply(self.isa, operands, Combine::Overwrite, &mut dots, &mut gathered.lookahead);
                dispatch!(self.isa, add_heads(&dots, weights, lanes.len(), &mut scores[chunk.clone()]));
            }
        }
    }
}

impl<'a, S: Source<'a>> Passes<'a> for Job<'a, S> {
    type Worker = Worker<'a, S::Worker>;
    type Kept = Gates<'a>;

    fn worker(&'a self, arena: &mut Arena<'a>) -> Result<Self::Worker> {
        let Self { isa, heads, indexer: Indexer { longest, .. }, .. } = *self;
        Ok(Worker {
            source: self.source.worker(arena)?,
            transposer: Transposer::new(arena, isa),
            picks: arena.slice(&[longest]),
            dy: arena.slice(&[longest.next_multiple_of(isa.panel_width())]),
            places: arena.slice(&[longest]),
            keys: Gathered {
                packed: heads.packing.rows(arena, CHUNK, heads.size),
                wide: heads.packing.wide_rows(arena, CHUNK, heads.size),
                lookahead: Lookahead::new(arena, CHUNK),
            },
            query_panels: heads.reserve(arena, isa),
            gradient_panels: Grid::panels(arena, isa, heads.count(), heads.size + 1),
            query: Grid::new(arena, heads.heads, heads.size),
            weights: Grid::new(arena, 1, heads.heads),
            dots: Grid::new(arena, if S::NEEDS_SCORES { longest } else { CHUNK }, heads.heads),
        })
    }

    fn kept(&self, arena: &mut Arena<'a>) -> Gates<'a> {
        Gates::new(arena, self.isa, self.indexer.longest, self.heads.heads)
    }

    fn fill_padding(&self) {
        for output in [&self.dq, &self.dweights] {
            fill_padding(output, self.indexer.sequences.iter().map(|sequence| sequence.query), 0.0);
        }
    }

    fn first_pass(&'a self, worker: &mut Self::Worker, list: List, record: &mut Record<Gates>) {
        let Self { indexer: Indexer { batch, weights, sequences, .. }, heads, isa, .. } = *self;
        let inputs = [self.head_rows(&batch.queries, list), self.head_rows(weights, list)];
        heads.pack(&mut worker.transposer, inputs, &mut worker.query_panels);
        worker.gradient_panels.fill(0.0);

        let (span, count) = (sequences[list.sequence].key, self.source.find_picks(list, worker.picks, worker.dy));
        let keys = &span.head(&batch.keys.rows, list.key_head);
        if S::NEEDS_SCORES {
            self.score(worker, keys, count);
            record.tallies[0] =
                self.source.differentiate(&mut worker.source, list, &worker.picks[..count], &mut worker.dy[..count]);
        }
        let (picks, places, dy) = (&worker.picks[..count], &mut worker.places[..count], &worker.dy[..count]);
        places
            .iter_mut()
            .zip(picks)
            .for_each(|(row, &key)| *row = span.row_number(&self.dk, key as usize, list.key_head));
        record.order.sort(places);
        record.kept.keep(Picked { dy, places });

        for chunk in pieces(0..count, CHUNK) {
            worker.keys.load(isa, keys, &picks[chunk.start..], [!S::NEEDS_SCORES, true]);
            let Gathered { packed, wide, lookahead } = &mut worker.keys;
            let picked = Picked { dy: &dy[chunk.clone()], places: &places[chunk.clone()] };
            for (panel, lanes) in heads.lanes() {
                let mut dots = worker.dots.from(if S::NEEDS_SCORES { chunk.start } else { 0 }, lanes.start);
                let (operands, weights) =
                    heads.product(&worker.query_panels, panel, packed, [chunk.len(), lanes.len()]);
                if !S::NEEDS_SCORES {
                    multiply(isa, operands, Combine::Overwrite, &mut dots, lookahead);
                }
                let mut gradients = worker.gradient_panels.panel(panel, heads.size + 1);
                record.kept.gate(isa, picked, (lanes.clone(), weights), &mut dots, gradients.at_mut(heads.size, 0));
                let dq =
                    Product::transposed(wide.as_ref().unwrap_or(packed), &dots, [heads.size, chunk.len(), lanes.len()]);
                multiply(isa, dq, Combine::Add, &mut gradients, lookahead);
            }
        }
        for (panel, lanes) in heads.lanes() {
            let mut gradients = worker.gradient_panels.panel(panel, heads.size + 1);
            worker.transposer.store(&mut gradients, self.head_rows(&self.dq, list).slice_rows(lanes.clone()));
            gradients
                .from(heads.size, 0)
                .store(isa, self.head_rows(&self.dweights, list).slice_rows(lanes).transposed());
        }
    }

    fn load_queries(&self, worker: &mut Self::Worker, list: List) {
        worker.query.load(self.isa, self.head_rows(&self.indexer.batch.queries, list));
        worker.weights.load(self.isa, self.head_rows(self.indexer.weights, list).transposed());
    }

    fn terms(&self, worker: &mut Self::Worker, gates: &Gates, picks: Range<usize>, terms: &mut Terms) {
        gates.rebuild(self.isa, picks.clone(), worker.weights.at(0, 0), &mut worker.dots);
        let operands = Product::new(&worker.dots, &worker.query, [picks.len(), self.heads.heads, self.heads.size]);
        multiply(self.isa, operands, Combine::Overwrite, &mut terms.rows, &mut terms.lookahead);
    }

    fn write(&self, row: usize, sums: &mut Grid) {
        sums.store(self.isa, self.dk.line(row));
    }
}
