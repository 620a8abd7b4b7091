//! The backward pass where a group is the heads of one token. The first pass keeps each pick's weights and slopes. It
//! goes over the keys twice, since the slopes need a sum over all the weights.

use std::ops::Range;

use mie_core::{Matrix, Result, Span, Write};
use mie_simd::{Isa, Simd, dispatch, inlined};
use mie_tile::{Arena, Combine, Grid, Product, Scratch, add_row_sums, multiply, pieces};

use super::deltas::Deltas;
use super::slopes::{Rows, Slopes, rope_columns};
use crate::attention::engine::description::{Description, Geometry, GroupId};
use crate::machine::Machine;
use crate::shared::keys::Chunks;
use crate::shared::owners::{self, CHUNK, List, Passes, Record, Sizes, Terms};

/// What an operator adds to its forward's description, whose output is dq.
pub trait Listed: Sync {
    fn rows(&self, list: List) -> Rows<'_>;
    /// One column.
    fn sinks(&self, list: List) -> Option<Matrix<'_>>;
    /// dq, and that of the rope.
    fn query_gradients(&self, list: List) -> (Matrix<'_, Write>, Option<Matrix<'_, Write>>);
    /// In the order of the description's runs, each key's row among all those of the keys' gradient.
    fn key_rows(&self, list: List) -> impl Iterator<Item = usize>;
    /// The gradients of a key, its rope and its value. Without the last, the value's joins the key's.
    fn key_gradients(&self, row: usize) -> [Option<Matrix<'_, Write>>; 3];
    /// Hears each key's weight, summed over heads. The kernel holds the list's deltas and normalisers.
    fn report(&self, _list: List, _weights: &[f32], _kernel: &Slopes, _tallies: &mut [f32]) {}
    /// Writes the output rows that neither the description nor a list does.
    fn fill_padding(&self);
}

pub struct Lists<'a, L> {
    pub forward: &'a dyn Description,
    pub listed: &'a L,
    pub geometry: Geometry,
    pub key_heads: usize,
    /// Query heads per key head.
    pub heads: usize,
    /// Of the keys' gradient.
    pub key_rows: usize,
    pub has_values: bool,
    pub tallies: usize,
}

struct Job<'a, L> {
    lists: Lists<'a, L>,
    isa: Isa,
    longest: usize,
    /// Where the terms of dv start in a row of terms.
    value_column: usize,
}

struct Worker<'a> {
    kernel: Slopes<'a>,
    deltas: Deltas<'a>,
    chunks: Chunks<'a>,
    dq: Grid<'a>,
    /// For each pick: where sorting has put it, and its weight over all heads.
    places: &'a mut [usize],
    weights: &'a mut [f32],
}

fn group_of(List { sequence, token, key_head }: List) -> GroupId {
    GroupId { sequence, head: key_head, index: token, count: 1 }
}

impl<L: Listed> Lists<'_, L> {
    /// Gives the sums of the tallies.
    pub fn run(self, queries: impl Iterator<Item = Span> + Clone, machine: Machine) -> Result<Vec<f64>> {
        let Self { geometry, key_heads, heads, key_rows: rows, has_values, tallies, .. } = self;
        let (mut longest, mut picks) = (0, 0.0);
        for (sequence, span) in queries.clone().enumerate() {
            for at in 0..span.len * key_heads {
                let list = List { sequence, token: at / key_heads, key_head: at % key_heads };
                let [_, keys] = self.forward.size(group_of(list));
                (longest, picks) = (longest.max(keys), picks + keys as f64);
            }
        }
        let per_score = 3 * geometry.depth() + 2 * geometry.value_size;
        let cost = picks * (heads.next_multiple_of(machine.isa.lanes()) * per_score) as f64;
        let [_, key_columns] = rope_columns(&geometry);
        let (value_column, columns) =
            if has_values { (key_columns, key_columns + geometry.value_size) } else { (0, key_columns) };
        let sizes = Sizes { cost, key_heads, longest, together: 1, rows, columns, tallies };
        let job = Job { lists: self, isa: machine.isa, longest, value_column };
        owners::run(&job, sizes, queries, &mut Scratch::take(machine.threads), machine)
    }
}

/// Adds each row of `weights` over its first `heads` columns to `sums`.
fn add_heads(isa: Isa, weights: &Grid, heads: usize, sums: &mut [f32]) {
    #[inline(always)]
    fn add<S: Simd>(simd: S, weights: &Grid, heads: usize, sums: &mut [f32]) {
        add_row_sums(simd, heads, sums, inlined!(|key, head| simd.load(weights.at(key, head))));
    }
    dispatch!(isa, add(weights, heads, sums));
}

/// Keeps each key's `d_out . value` and weights at its place.
#[inline(always)]
fn keep<S: Simd>(_: S, kernel: &Slopes, places: &[usize], kept: &mut Grid, deltas: &mut Deltas) {
    let heads = kernel.scorer.rows;
    for (key, &place) in places.iter().enumerate() {
        let (dots, weights) = kept.at_mut(place, 0)[..2 * heads].split_at_mut(heads);
        dots.copy_from_slice(&kernel.slopes.at(key, 0)[..heads]);
        weights.copy_from_slice(&kernel.weights.at(key, 0)[..heads]);
        deltas.add(weights, dots);
    }
}

/// Turns what [`keep`] kept into slopes, which the kernel gets too.
#[inline(always)]
fn finish_slopes<S: Simd>(_: S, kernel: &mut Slopes, places: &[usize], kept: &mut Grid) {
    let (heads, scale) = (kernel.scorer.rows, kernel.scale);
    for (key, &place) in places.iter().enumerate() {
        let (slopes, weights) = kept.at_mut(place, 0)[..2 * heads].split_at_mut(heads);
        for ((slope, weight), delta) in slopes.iter_mut().zip(&*weights).zip(&*kernel.deltas) {
            *slope = (*slope - delta) * scale * weight;
        }
        kernel.slopes.at_mut(key, 0)[..heads].copy_from_slice(slopes);
    }
}

impl<'a, L: Listed> Passes<'a> for Job<'a, L> {
    type Worker = Worker<'a>;
    /// `[picks, 2 * heads]`: the slopes, and then the weights.
    type Kept = Grid<'a>;

    fn worker(&'a self, arena: &mut Arena<'a>) -> Result<Worker<'a>> {
        let Self { isa, longest, lists: Lists { ref geometry, heads, .. }, .. } = *self;
        Ok(Worker {
            kernel: Slopes::new(arena, isa, geometry, [CHUNK, heads]),
            deltas: Deltas::new(arena, heads),
            chunks: Chunks::new(CHUNK)?,
            dq: Grid::panels(arena, isa, heads.div_ceil(isa.panel_width()), geometry.depth()),
            places: arena.slice(&[longest]),
            weights: arena.slice(&[longest]),
        })
    }

    fn kept(&self, arena: &mut Arena<'a>) -> Grid<'a> {
        Grid::new(arena, self.longest, 2 * self.lists.heads)
    }

    fn fill_padding(&self) {
        self.lists.forward.fill_padding();
        self.lists.listed.fill_padding();
    }

    fn first_pass(&'a self, worker: &mut Worker<'a>, list: List, record: &mut Record<Grid>) {
        let (Lists { forward, listed, geometry, heads, .. }, isa) = (&self.lists, self.isa);
        let Worker { kernel, deltas, chunks, dq, places, weights } = worker;
        let count = places.iter_mut().zip(listed.key_rows(list)).map(|(place, row)| *place = row).count();
        let (places, weights) = (&mut places[..count], &mut weights[..count]);
        record.order.sort(places);
        dq.fill(0.0);
        let rows = &listed.rows(list);
        if count > 0 {
            deltas.start(isa, kernel.start(rows), geometry.value_size);
            weights.fill(0.0);
            chunks.start((forward.runs(group_of(list), 0), count));
            for chunk in pieces(0..count, CHUNK) {
                chunks.advance();
                kernel.scorer.load(chunks.current(), chunks.next());
                for (at, own) in kernel.scorer.panels() {
                    kernel.multiply_keys(chunk.len(), (at, &own));
                    kernel.normalisers.weigh(isa, &mut kernel.weights.from(0, own.start), chunk.len(), own);
                }
                add_heads(isa, &kernel.weights, *heads, &mut weights[chunk.clone()]);
                dispatch!(isa, keep(kernel, &places[chunk], &mut record.kept, deltas));
            }
            deltas.settle(kernel, rows, listed.sinks(list));
            kernel.subtract_from_deltas(rows.d_lse);
            chunks.start((forward.runs(group_of(list), 0), count));
            for chunk in pieces(0..count, CHUNK) {
                chunks.advance();
                let keys = kernel.scorer.load(chunks.current(), chunks.next());
                dispatch!(isa, finish_slopes(kernel, &places[chunk], &mut record.kept));
                kernel.scorer.panels().for_each(|(at, own)| kernel.add_to_dq(keys, (at, &own), None, dq));
            }
            listed.report(list, weights, kernel, record.tallies);
        } else if rows.d_lse.is_some() {
            // The log-sum-exp of such a row is its sink.
            kernel.normalisers.load(rows.statistics);
            kernel.deltas.fill(0.0);
            kernel.subtract_from_deltas(rows.d_lse);
            listed.report(list, weights, kernel, record.tallies);
        }
        let (rows, rope) = listed.query_gradients(list);
        for (at, own) in pieces(0..*heads, isa.panel_width()).enumerate() {
            let mut panel = dq.panel(at, geometry.depth());
            kernel.scorer.transposer.store(&mut panel, rows.slice_rows(own.clone()));
            if let Some(rope) = rope {
                kernel.scorer.transposer.store(&mut panel.from(geometry.key_size, 0), rope.slice_rows(own));
            }
        }
    }

    fn load_queries(&self, worker: &mut Worker, list: List) {
        let rows = self.lists.listed.rows(list);
        worker.kernel.load_queries(rows.queries);
        worker.kernel.d_out.load(self.isa, rows.d_out);
    }

    fn terms(&self, Worker { kernel, .. }: &mut Worker, kept: &Grid, picks: Range<usize>, terms: &mut Terms) {
        let (Lists { geometry, heads, has_values, .. }, Terms { rows, lookahead }) = (&self.lists, terms);
        let dk = Product::new(kept, &kernel.queries, [picks.len(), *heads, rope_columns(geometry)[1]]);
        multiply(self.isa, dk.left_from(picks.start, 0), Combine::Overwrite, rows, lookahead);
        let dv = Product::new(kept, &kernel.d_out, [picks.len(), *heads, geometry.value_size]);
        let combine = if *has_values { Combine::Overwrite } else { Combine::Add };
        multiply(self.isa, dv.left_from(picks.start, *heads), combine, &mut rows.from(0, self.value_column), lookahead);
    }

    fn write(&self, row: usize, sums: &mut Grid) {
        let columns = [0, rope_columns(&self.lists.geometry)[0], self.value_column];
        for (out, column) in self.lists.listed.key_gradients(row).into_iter().zip(columns) {
            out.inspect(|&out| sums.from(0, column).store(self.isa, out));
        }
    }
}
