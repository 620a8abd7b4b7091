//! The attention loop: for each chunk of keys and each panel of query rows, scores, weights and a weighted sum.

use std::ops::Range;

use mie_core::{DType, Result};
use mie_simd::Isa;

use super::chunks::{Chunks, KeyChunk, RunLists};
use super::description::{Description, Geometry, Group, Softmax, Statistics};
use super::plan::Item;
use super::rounded::{RoundedWindow, SLIDE};
use super::sums::{Sums, panels};
use crate::scratch::Arena;
use crate::softmax::{self, MAX_ROW, STATISTICS_ROWS, SUM_ROW};
use crate::tile::{Combine, Grid, Lookahead, Panels, Product, Transposer, Weights, multiply, multiply_masked, pieces};

pub struct Worker<'a> {
    space: Workspace<'a>,
    lists: RunLists<'a>,
    total: Sums<'a>,
    /// The segment in hand, after the first.
    later: Sums<'a>,
    rounded: Option<RoundedWindow<'a>>,
}

/// The operands in hand, and the steps that every kind of softmax takes with them.
pub struct Workspace<'a> {
    pub isa: Isa,
    pub geometry: Geometry,
    pub chunk: usize,
    transposer: Transposer<'a>,
    pub lookahead: Lookahead<'a>,
    queries: Panels<'a>,
    pub keys: KeyChunk<'a>,
    /// Both one panel of `chunk` rows.
    pub scores: Grid<'a>,
    pub spare: Grid<'a>,
}

impl<'a> Worker<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa, geometry: Geometry, [rows, chunk]: [usize; 2]) -> Result<Self> {
        let is_rounded = matches!(geometry.softmax, Softmax::Rounded { .. });
        let space = Workspace {
            isa,
            geometry,
            chunk,
            transposer: Transposer::new(arena, isa),
            lookahead: Lookahead::new(arena, 3 * chunk),
            queries: geometry.packing(isa).panels(arena, rows, geometry.depth()),
            keys: KeyChunk::new(arena, isa, &geometry, if is_rounded { chunk + SLIDE } else { chunk }),
            scores: Grid::panels(arena, isa, 1, chunk),
            spare: Grid::panels(arena, isa, 1, chunk),
        };
        let rounded = is_rounded.then(|| RoundedWindow::new(arena, &space));
        let [total, later] = [(); 2].map(|()| Sums::new(arena, isa, &geometry, rows));
        Ok(Self { space, lists: RunLists::new(chunk)?, total, later, rounded })
    }

    /// Runs an item, and writes its rows unless it is one `part` of them. `next` is what this worker runs next.
    pub fn run(&mut self, description: &'a dyn Description, item: &Item, next: Option<&Item>, part: Option<&mut Sums>) {
        let Self { space, lists, total, later, rounded } = self;
        if let Some(rounded) = rounded {
            return rounded.run((space, lists, total), description, item, next);
        }
        let (group, rows) = (&description.group(item.group), &item.rows);
        space.pack_queries(group, rows);
        let mut chunks = Chunks::new(description, item, lists);
        if let Some(part) = part {
            return space.online(group, rows, item.keys.clone(), &mut chunks, part);
        }
        let first = 0..item.segment.min(item.keys.end);
        space.online(group, rows, first.clone(), &mut chunks, total);
        for segment in pieces(first.end..item.keys.end, item.segment) {
            space.online(group, rows, segment, &mut chunks, later);
            total.merge(later, rows.len());
        }
        space.finish(total, group, rows);
    }

    pub fn finish(&mut self, total: &mut Sums, group: &Group, rows: Range<usize>) {
        self.space.finish(total, group, &rows);
    }
}

impl Workspace<'_> {
    pub fn pack_queries(&mut self, group: &Group, rows: &Range<usize>) {
        for (at, rows) in panels(self.isa, rows) {
            self.queries.load(&mut self.transposer, [at, 0], &group.queries.slice_rows(rows.clone()), group.scale);
            if let Some(rope) = group.rope {
                self.queries.load(
                    &mut self.transposer,
                    [at, self.geometry.key_size],
                    &rope.slice_rows(rows),
                    group.scale,
                );
            }
        }
    }

    /// Leaves in `self.scores` those of the keys from row `first` on against panel `at`. `sizes` count keys and lanes.
    pub fn score(&mut self, first: usize, at: usize, sizes: [usize; 2]) {
        let keys = self.keys.packed.from(first, 0);
        multiply(
            self.isa,
            self.queries.product(at, &keys, sizes),
            Combine::Overwrite,
            &mut self.scores,
            &mut self.lookahead,
        );
    }

    /// Joins the chunk's values to `sums`, with the weights in `self.scores`.
    pub fn add_values(
        &mut self,
        [keys, lanes]: [usize; 2],
        skip_zero: Option<Weights>,
        combine: Combine,
        sums: &mut Grid,
    ) {
        let operands = Product::transposed(self.keys.values(), &self.scores, [self.geometry.value_size, keys, lanes]);
        multiply_masked(self.isa, operands, skip_zero, combine, sums, &mut self.lookahead);
    }

    /// One segment in one pass. The sums are left unnormalised.
    fn online(
        &mut self,
        group: &Group,
        rows: &Range<usize>,
        segment: Range<usize>,
        chunks: &mut Chunks,
        sums: &mut Sums,
    ) {
        let (isa, masks, value_size) = (self.isa, &group.masks, self.geometry.value_size);
        sums.start(group, rows, &segment);
        for number in 0..segment.len().div_ceil(self.chunk) {
            let keys = chunks.advance(isa, &mut self.keys, &mut self.lookahead);
            let masked = chunks.runs().any(|(_, run)| masks.may_hide(rows, run));
            let skip_zero =
                (masked && self.keys.values().has_non_finite(isa, [keys, value_size])).then_some(Weights::Right);

            for (at, rows) in panels(isa, rows) {
                let (sizes, mut panel) = ([keys, rows.len()], sums.panel(at));
                self.score(0, at, sizes);
                if masked {
                    for (row, run) in chunks.runs() {
                        masks.apply(
                            isa,
                            &rows,
                            run,
                            &mut self.scores.from(row, 0),
                            (&mut self.transposer, &mut self.spare),
                        );
                    }
                }
                let rescale = softmax::weigh(isa, &mut self.scores, sizes, &mut panel);
                if let Some(dropout) = &masks.dropout {
                    chunks.runs().for_each(|(row, run)| dropout.apply(&rows, run, &mut self.scores.from(row, 0)));
                }
                let combine = if number == 0 { Combine::Overwrite } else { Combine::Rescale(&rescale) };
                self.add_values(sizes, skip_zero, combine, &mut panel.from(STATISTICS_ROWS, 0));
            }
        }
    }

    pub fn finish(&mut self, total: &mut Sums, group: &Group, rows: &Range<usize>) {
        for (at, rows) in panels(self.isa, rows) {
            let mut panel = total.panel(at);
            let (statistics, mut values) = panel.split(STATISTICS_ROWS);
            if let Softmax::Online { .. } = self.geometry.softmax {
                let sizes = [self.geometry.value_size, rows.len()];
                softmax::normalise(self.isa, &mut values, sizes, statistics.at(SUM_ROW, 0), DType::F32);
            }
            self.transposer.store(&mut values, group.out.slice_rows(rows.clone()));

            for ((row, &max), &sum) in rows.zip(statistics.at(MAX_ROW, 0)).zip(statistics.at(SUM_ROW, 0)) {
                match group.statistics {
                    Statistics::None => break,
                    Statistics::LogSumExp(out) => out.slice_rows(row..row + 1).fill(max + sum.ln()),
                    Statistics::MaxAndSum([maxima, sums]) => {
                        maxima.set(row, 0, if sum == 0.0 { 0.0 } else { max });
                        sums.set(row, 0, sum);
                    }
                }
            }
        }
    }
}
