//! The attention loop: for each chunk of keys and each panel of query rows, scores, weights and a weighted sum.

use std::ops::Range;

use mie_core::{DType, Result};
use mie_simd::Isa;

use super::chunks::{Chunks, RunLists, Widened};
use super::description::{Description, Form, Group, Softmax, Statistics};
use super::plan::Item;
use crate::scratch::Arena;
use crate::softmax::{self, MAX_ROW, STATISTICS_ROWS, SUM_ROW};
use crate::tile::{Combine, Format, Grid, Lookahead, Product, Transposer, Weights, multiply, multiply_masked, pieces};

/// A tile's running result: in each panel, the softmax statistics and then the weighted sums, transposed.
pub struct Sums<'a> {
    isa: Isa,
    value_size: usize,
    panels: Grid<'a>,
}

impl<'a> Sums<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa, form: &Form, rows: usize) -> Self {
        let panels = Grid::panels(arena, isa, rows.div_ceil(isa.panel_width()), STATISTICS_ROWS + form.value_size);
        Self { isa, value_size: form.value_size, panels }
    }

    fn panel(&mut self, index: usize) -> Grid<'_> {
        self.panels.panel(index, STATISTICS_ROWS + self.value_size)
    }

    pub fn merge(&mut self, later: &mut Sums, rows: usize) {
        let Self { isa, value_size, .. } = *self;
        for (at, lanes) in panels(isa, &(0..rows)) {
            softmax::merge(isa, &mut self.panel(at), [value_size, lanes.len()], &later.panel(at));
        }
    }
}

fn panels(isa: Isa, rows: &Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
    pieces(rows.clone(), isa.panel_width()).enumerate()
}

pub struct Worker<'a> {
    tile: Tile<'a>,
    lists: RunLists<'a>,
    total: Sums<'a>,
    /// The segment in hand, after the first.
    later: Sums<'a>,
}

struct Tile<'a> {
    isa: Isa,
    form: Form,
    chunk: usize,
    transposer: Transposer<'a>,
    lookahead: Lookahead<'a>,
    /// Panels of `depth` elements, and the part of the scale that they do not hold.
    queries: Grid<'a>,
    score_factor: f32,
    widened: Widened<'a>,
    /// Both one panel of `chunk` rows.
    scores: Grid<'a>,
    spare: Grid<'a>,
    /// For whole windows: one panel's output, `[rows, value size]`.
    results: Grid<'a>,
}

impl<'a> Worker<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa, form: Form, [rows, chunk]: [usize; 2]) -> Result<Self> {
        let format = form.format(isa);
        let tile = Tile {
            isa,
            form,
            chunk,
            transposer: Transposer::new(arena, isa),
            lookahead: Lookahead::new(arena, 3 * chunk),
            queries: Grid::operand_panels(arena, isa, format, rows.div_ceil(isa.panel_width()), form.depth()),
            score_factor: 1.0,
            widened: Widened::new(arena, &form, format, chunk),
            scores: Grid::panels(arena, isa, 1, chunk),
            spare: Grid::panels(arena, isa, 1, chunk),
            results: Grid::new(arena, isa.panel_width(), form.value_size),
        };
        let [total, later] = [(); 2].map(|()| Sums::new(arena, isa, &form, rows));
        Ok(Self { tile, lists: RunLists::new(chunk)?, total, later })
    }

    /// Runs an item, and writes its rows unless it is one `part` of them. `next` is what this worker runs next.
    pub fn run(&mut self, description: &'a dyn Description, item: &Item, next: Option<&Item>, part: Option<&mut Sums>) {
        let Self { tile, lists, total, later } = self;
        let rounded = matches!(tile.form.softmax, Softmax::Rounded { .. });
        if rounded && item.keys.len() <= tile.chunk {
            return tile.whole_window(description, item, next, total);
        }
        let (group, rows) = (&description.group(item.group), &item.rows);
        tile.pack_queries(group, rows);
        if let Some(part) = part {
            return tile.online(group, rows, item.keys.clone(), &mut Chunks::new(description, item, lists), part);
        }
        if rounded {
            tile.start(group, rows, &item.keys, total);
            tile.statistics(item, &mut Chunks::new(description, item, lists), total);
            tile.rounded(item, &mut Chunks::new(description, item, lists), total);
        } else {
            let (mut chunks, first) = (Chunks::new(description, item, lists), 0..item.segment.min(item.keys.end));
            tile.online(group, rows, first.clone(), &mut chunks, total);
            for segment in pieces(first.end..item.keys.end, item.segment) {
                tile.online(group, rows, segment, &mut chunks, later);
                total.merge(later, rows.len());
            }
        }
        tile.finish(total, group, rows);
    }

    pub fn finish(&mut self, total: &mut Sums, group: &Group, rows: Range<usize>) {
        self.tile.finish(total, group, &rows);
    }
}

impl Tile<'_> {
    /// Queues the first panel of the next item, and its keys unless they are likely in hand.
    fn look_ahead_to(&mut self, description: &dyn Description, next: &Item, current: &Item) {
        let rows = next.rows.start..next.rows.end.min(next.rows.start + self.isa.panel_width());
        self.lookahead.push(&description.group(next.group).queries.slice_rows(rows));
        if next.group.sequence != current.group.sequence {
            description.runs(next.group).for_each(|run| self.lookahead.push(&run.keys));
        }
    }

    fn pack_queries(&mut self, group: &Group, rows: &Range<usize>) {
        let format = self.queries.format();
        let factors = format.factors(group.scale);
        self.score_factor = factors.product;
        for (at, rows) in panels(self.isa, rows) {
            let mut panel = self.queries.panel(at, self.form.depth());
            self.transposer.load(&group.queries.slice_rows(rows.clone()), factors.packing, &mut panel);
            if let Some(rope) = group.rope {
                let mut rest = panel.from(format.slots(self.form.key_size), 0);
                self.transposer.load(&rope.slice_rows(rows), factors.packing, &mut rest);
            }
        }
    }

    /// Sets the state before any of `keys`. The sink counts as a key that comes before all others.
    fn start(&self, group: &Group, rows: &Range<usize>, keys: &Range<usize>, sums: &mut Sums) {
        for (at, rows) in panels(self.isa, rows) {
            let mut panel = sums.panel(at);
            if keys.is_empty() {
                panel.fill(0.0);
            }
            softmax::reset(&mut panel);
            if let Some(sinks) = group.sinks.filter(|_| keys.start == 0) {
                for (lane, row) in rows.enumerate() {
                    panel.at_mut(MAX_ROW, lane)[0] = sinks.float(row, 0);
                    panel.at_mut(SUM_ROW, lane)[0] = 1.0;
                }
            }
        }
    }

    /// Leaves the chunk's scores against panel `at` in `self.scores`.
    fn score(&mut self, at: usize, [keys, lanes]: [usize; 2]) {
        let depth = self.form.depth();
        let (keys_in_hand, queries) = (self.widened.keys(), self.queries.panel(at, depth));
        let operands = Product::new(&keys_in_hand, &queries, [keys, depth, lanes]).times(self.score_factor);
        multiply(self.isa, operands, Combine::Overwrite, &mut self.scores, &mut self.lookahead);
    }

    /// Joins the chunk's values to `sums`, with the weights in `self.scores`.
    fn add_values(&mut self, [keys, lanes]: [usize; 2], skip_zero: Option<Weights>, combine: Combine, sums: &mut Grid) {
        let values = self.widened.values();
        let operands = Product::transposed(&values, &self.scores, [self.form.value_size, keys, lanes]);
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
        let (isa, masks, value_size) = (self.isa, &group.masks, self.form.value_size);
        self.start(group, rows, &segment, sums);
        for number in 0..segment.len().div_ceil(self.chunk) {
            let keys = chunks.advance(isa, &mut self.widened, &mut self.lookahead);
            let masked = chunks.runs().any(|(_, run)| masks.may_hide(rows, run));
            let skip_zero =
                (masked && self.widened.values().has_non_finite(isa, [keys, value_size])).then_some(Weights::Right);

            for (at, rows) in panels(isa, rows) {
                let (sizes, mut panel) = ([keys, rows.len()], sums.panel(at));
                self.score(at, sizes);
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

    /// The first of two phases, for keys that do not fit one chunk.
    fn statistics(&mut self, item: &Item, chunks: &mut Chunks, sums: &mut Sums) {
        for _ in 0..item.keys.len().div_ceil(self.chunk) {
            let keys = chunks.advance(self.isa, &mut self.widened, &mut self.lookahead);
            for (at, rows) in panels(self.isa, &item.rows) {
                self.score(at, [keys, rows.len()]);
                softmax::weigh(self.isa, &mut self.scores, [keys, rows.len()], &mut sums.panel(at));
            }
        }
    }

    /// The second phase.
    fn rounded(&mut self, item: &Item, chunks: &mut Chunks, sums: &mut Sums) {
        let (isa, width, dtype) = (self.isa, self.isa.panel_width(), self.form.dtype);
        for number in 0..item.keys.len().div_ceil(self.chunk) {
            let keys = chunks.advance(isa, &mut self.widened, &mut self.lookahead);
            for (at, rows) in panels(isa, &item.rows) {
                let (sizes, mut panel) = ([keys, rows.len()], sums.panel(at));
                self.score(at, sizes);
                // The maximum is final already, and the real sum must not count these keys again.
                self.spare.at_mut(MAX_ROW, 0)[..width].copy_from_slice(&panel.at(MAX_ROW, 0)[..width]);
                softmax::weigh(isa, &mut self.scores, sizes, &mut self.spare);
                softmax::normalise(isa, &mut self.scores, sizes, panel.at(SUM_ROW, 0), dtype);
                let combine = if number == 0 { Combine::Overwrite } else { Combine::Add };
                self.add_values(sizes, None, combine, &mut panel.from(STATISTICS_ROWS, 0));
            }
        }
    }

    /// Both phases at once, for a window that is in hand whole. Each panel goes from queries to output before the next
    /// begins, which leaves the cache to the window.
    fn whole_window(&mut self, description: &dyn Description, item: &Item, next: Option<&Item>, sums: &mut Sums) {
        let (isa, group, keys) = (self.isa, &description.group(item.group), item.keys.len());
        if keys == 0 {
            return group.out.slice_rows(item.rows.clone()).fill(0.0);
        }
        self.widened.slide(isa, item.group.sequence, description.runs(item.group), [keys, self.form.value_size]);
        for (_, rows) in panels(isa, &item.rows) {
            let (sizes, out) = ([keys, rows.len()], group.out.slice_rows(rows.clone()));
            let after = rows.end..item.rows.end.min(rows.end + rows.len());
            self.lookahead.clear();
            match next.filter(|_| after.is_empty()) {
                Some(next) => self.look_ahead_to(description, next, item),
                None => self.lookahead.push(&group.queries.slice_rows(after)),
            }
            self.lookahead.push(&out);

            self.pack_queries(group, &rows);
            self.start(group, &rows, &item.keys, sums);
            self.score(0, sizes);
            softmax::weigh(isa, &mut self.scores, sizes, &mut sums.panel(0));
            softmax::normalise(isa, &mut self.scores, sizes, sums.panel(0).at(SUM_ROW, 0), self.form.dtype);
            // Nothing is rescaled, so the value's columns can fill the lanes, and the result needs no transposing.
            let (values, mut weights) = (self.widened.window_values(), self.scores.from(0, 0));
            if values.format() == Format::Pairs {
                let mut pairs = self.spare.from(0, 0).holding(Format::Pairs);
                pairs.pair_rows(isa, &weights, sizes);
                weights = pairs;
            }
            let operands = Product::transposed(&weights, &values, [rows.len(), keys, self.form.value_size]);
            multiply(isa, operands, Combine::Overwrite, &mut self.results, &mut self.lookahead);
            self.results.store(isa, out);
        }
    }

    fn finish(&mut self, total: &mut Sums, group: &Group, rows: &Range<usize>) {
        for (at, rows) in panels(self.isa, rows) {
            let mut panel = total.panel(at);
            let (statistics, mut values) = panel.split(STATISTICS_ROWS);
            if let Softmax::Online { .. } = self.form.softmax {
                let sizes = [self.form.value_size, rows.len()];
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
