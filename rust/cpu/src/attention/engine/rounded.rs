//! Windows whose probabilities are rounded after normalising, so that the statistics must come first.

use std::ops::Range;

use mie_tile::{Arena, Combine, Grid, Product, Stack, multiply};

use super::description::Description;
use super::plan::Item;
use super::sums::{Sums, panels};
use super::workspace::Workspace;
use crate::shared::softmax::{self, MAX_ROW, STATISTICS_ROWS, SUM_ROW};

/// Positions that a window can slide before it is packed afresh.
pub const SLIDE: usize = 32;

pub struct RoundedWindow<'a> {
    /// The sequence and positions that the workspace's keys hold.
    held: (usize, Range<usize>),
    /// For a window in hand whole: the operands of its second product, and one panel's output, `[rows, value size]`.
    weights: Stack<'a>,
    values: Stack<'a>,
    results: Grid<'a>,
}

impl<'a> RoundedWindow<'a> {
    pub fn new(arena: &mut Arena<'a>, space: &Workspace) -> Self {
        let (packing, width, size) =
            (space.geometry.packing(space.isa), space.isa.panel_width(), space.geometry.value_size);
        let [weights, values] = [width, size].map(|columns| Stack::new(arena, packing, space.chunk, columns));
        Self { held: (0, 0..0), weights, values, results: Grid::new(arena, width, size) }
    }

    /// Runs an item and writes its rows. `next` is what this worker runs next.
    pub fn run<'d>(
        &mut self,
        space: &mut Workspace<'d>,
        description: &'d dyn Description,
        item: &Item,
        next: Option<&Item>,
        sums: &mut Sums,
    ) {
        if item.keys.len() <= space.chunk {
            return self.whole(space, description, item, next, sums);
        }
        self.held.1 = 0..0;
        let group = &description.group(item.group);
        space.pack_queries(group, &item.rows);
        sums.start(group, &item.rows, &item.keys);
        space.chunks.start(item.runs(description));
        gather_statistics(space, item, sums);
        space.chunks.start(item.runs(description));
        add_rounded(space, item, sums);
        space.finish(sums, group, &item.rows);
    }

    /// Both phases at once, for a window that is in hand whole. Each panel goes from queries to output before the next
    /// begins, which leaves the cache to the window.
    fn whole<'d>(
        &mut self,
        space: &mut Workspace<'d>,
        description: &'d dyn Description,
        item: &Item,
        next: Option<&Item>,
        sums: &mut Sums,
    ) {
        let (isa, group, keys) = (space.isa, &description.group(item.group), item.keys.len());
        if keys == 0 {
            return group.out.slice_rows(item.rows.clone()).pieces().for_each(|(_, out)| out.fill(0.0));
        }
        let (first, size) = (self.slide(space, description, item), space.geometry.value_size);
        self.values.load(&space.keys.packed.from(first, 0), [keys, size]);
        for (_, rows) in panels(isa, &item.rows) {
            let (sizes, out) = ([keys, rows.len()], group.out.slice_rows(rows.clone()));
            let after = rows.end..item.rows.end.min(rows.end + rows.len());
            space.lookahead.clear();
            match next.filter(|_| after.is_empty()) {
                Some(next) => look_ahead_to(space, description, next, item),
                None => space.lookahead.push_all(group.queries.slice_rows(after)),
            }
            space.lookahead.push_all(out);

            space.pack_queries(group, &rows);
            sums.start(group, &rows, &item.keys);
            space.score(first, 0, sizes);
            softmax::weigh(isa, &mut space.scores, sizes, &mut sums.panel(0));
            softmax::normalise(
                isa,
                &mut space.scores,
                sizes,
                sums.panel(0).at(SUM_ROW, 0),
                space.geometry.encoding.dtype(),
            );
            // Nothing is rescaled, so the value's columns can fill the lanes, and the result needs no transposing.
            self.weights.load(&space.scores, sizes);
            let window = space.keys.packed.from(first, 0);
            let (weights, values) = (self.weights.operand(&space.scores), self.values.operand(&window));
            let operands = Product::transposed(weights, values, [rows.len(), keys, size]);
            multiply(isa, operands, Combine::Overwrite, &mut self.results, &mut space.lookahead);
            out.pieces().for_each(|(row, out)| self.results.from(row, 0).store(isa, out));
        }
    }

    /// Takes up an item's window, and gives the row at which it starts. Of one that has only slid on, just the new rows
    /// are read.
    fn slide<'d>(&mut self, space: &mut Workspace<'d>, description: &'d dyn Description, item: &Item) -> usize {
        assert!(space.geometry.shared);
        let runs = space.chunks.start(item.runs(description));
        let start = runs[0].position;
        let (sequence, held) = &mut self.held;
        let fits = held.contains(&start) && start + item.keys.len() <= held.start + space.chunk + SLIDE;
        if *sequence != item.group.sequence || !fits {
            (*sequence, *held) = (item.group.sequence, start..start);
        }
        for run in runs {
            let new = run.keys.slice(held.end.saturating_sub(run.position).min(run.len())..run.len());
            if !new.is_empty() {
                space.keys.packed.from(held.len(), 0).load(space.isa, new);
                held.end += new.len();
            }
        }
        start - held.start
    }
}

/// Queues the first panel of the next item, and its keys unless they are likely in hand.
fn look_ahead_to<'d>(space: &mut Workspace<'d>, description: &'d dyn Description, next: &Item, current: &Item) {
    let rows = next.rows.start..next.rows.end.min(next.rows.start + space.isa.panel_width());
    space.lookahead.push_all(description.group(next.group).queries.slice_rows(rows));
    if next.group.sequence != current.group.sequence {
        space.chunks.start(next.runs(description)).iter().for_each(|run| space.lookahead.push(&run.keys.values()));
    }
}

/// The first of two phases, for keys that do not fit one chunk.
fn gather_statistics(space: &mut Workspace, item: &Item, sums: &mut Sums) {
    for _ in 0..item.keys.len().div_ceil(space.chunk) {
        let keys = space.advance();
        for (at, rows) in panels(space.isa, &item.rows) {
            space.score(0, at, [keys, rows.len()]);
            softmax::weigh(space.isa, &mut space.scores, [keys, rows.len()], &mut sums.panel(at));
        }
    }
}

/// The second phase.
fn add_rounded(space: &mut Workspace, item: &Item, sums: &mut Sums) {
    let (isa, width, dtype) = (space.isa, space.isa.panel_width(), space.geometry.encoding.dtype());
    for number in 0..item.keys.len().div_ceil(space.chunk) {
        let keys = space.advance();
        for (at, rows) in panels(isa, &item.rows) {
            let (sizes, mut panel) = ([keys, rows.len()], sums.panel(at));
            space.score(0, at, sizes);
            // The maximum is final already, and the real sum must not count these keys again.
            space.spare.at_mut(MAX_ROW, 0)[..width].copy_from_slice(&panel.at(MAX_ROW, 0)[..width]);
            softmax::weigh(isa, &mut space.scores, sizes, &mut space.spare);
            softmax::normalise(isa, &mut space.scores, sizes, panel.at(SUM_ROW, 0), dtype);
            let combine = if number == 0 { Combine::Overwrite } else { Combine::Add };
            space.add_values(sizes, None, combine, &mut panel.from(STATISTICS_ROWS, 0));
        }
    }
}
