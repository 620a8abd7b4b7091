//! HSTU's backward pass: dq, dk and dv in one pass over the scores.

use std::ops::Range;
use std::sync::Mutex;

use mie_core::ops::hstu::{History, Hstu};
use mie_core::{Layout, Output, Result};
use mie_simd::Isa;

use super::bias_gradient::BiasGradient;
use super::plan::{Plan, Unit, batches};
use super::scores::{CHUNK, QueryTile};
use super::slopes::Slopes;
use crate::Machine;
use crate::padding::fill_padding;
use crate::scratch::{Arena, Scratch};
use crate::threads::claim;
use crate::tile::{Combine, Grid, Product, Weights, multiply_masked, pieces};

/// Where the rules cut through a chunk, this many keys at a time meet only the queries that see them.
const EDGE_KEYS: usize = 24;

struct Job<'a> {
    problem: &'a Hstu<'a>,
    histories: &'a [History],
    isa: Isa,
    tile_rows: usize,
    /// Each `[1, tokens, heads, size]`.
    dq: Output<'a>,
    dk: Output<'a>,
    dv: Output<'a>,
    /// If each of its elements is one score's gradient.
    drab: Option<Output<'a>>,
}

struct Buffers<'a> {
    slopes: Slopes<'a>,
    /// `[tile rows, size]` each.
    queries: Grid<'a>,
    grad: Grid<'a>,
}

struct Worker<'a> {
    buffers: Buffers<'a>,
    /// For whole units: one tile of dq, and all of dk and dv.
    dq: Grid<'a>,
    key_sums: KeySums<'a>,
    /// For a summed drab.
    bias_sums: Grid<'a>,
}

/// dk and dv in f32, `[keys, size]` each.
struct KeySums<'a>([Grid<'a>; 2]);

impl<'a> KeySums<'a> {
    fn new(arena: &mut Arena<'a>, problem: &Hstu, keys: usize) -> Self {
        Self([&problem.keys, &problem.values].map(|view| Grid::new(arena, keys, view.size(3))))
    }
}

pub fn backward(
    problem: &Hstu,
    histories: &[History],
    outputs: &[Output],
    Machine { isa, threads, .. }: Machine,
) -> Result<()> {
    let sizes @ [size, value_size] = [problem.keys.size(3), problem.values.size(3)];
    let plan = Plan::new(histories, [problem.keys.size(2), problem.group], sizes, threads)?;
    let [dq, dk, dv] = [0, 1, 2].map(|at| Layout::Tnd.view(outputs[at], 0));
    let bias = problem.has_drab().then(|| BiasGradient::new(problem, histories, outputs[3], plan.tile_rows));
    let drab = bias.as_ref().filter(|bias| !bias.is_summed()).map(|_| outputs[3]);
    let job = Job { problem, histories, isa, tile_rows: plan.tile_rows, dq, dk, dv, drab };

    let batches = batches(histories, plan.whole.iter().map(|unit| unit.sequence), plan.workers)?;
    let whole_keys = plan.whole.iter().map(|unit| histories[unit.sequence].spans.key.len).max().unwrap_or(0);
    let query_slots = plan.rounds.iter().map(Vec::len).max().unwrap_or(0);
    let key_slots = plan.rounds.iter().flatten().map(|band| band.key_slots.end).max().unwrap_or(0);
    let mut scratch = Scratch::take(threads);
    let (mut workers, dq_slots, key_slots) = scratch.carve(|arena| {
        let dq_panels = |arena: &mut _, rows: usize| Grid::panels(arena, isa, rows / isa.panel_width(), size);
        let workers = arena.each(plan.workers, |arena, _| Worker {
            buffers: Buffers {
                slopes: Slopes::new(arena, problem, isa, plan.tile_rows),
                queries: Grid::new(arena, plan.tile_rows, size),
                grad: Grid::new(arena, plan.tile_rows, value_size),
            },
            dq: dq_panels(arena, plan.tile_rows),
            key_sums: KeySums::new(arena, problem, whole_keys),
            bias_sums: Grid::new(arena, bias.as_ref().map_or(0, BiasGradient::scratch_rows), plan.tile_rows),
        })?;
        let dq_slots =
            arena.each(query_slots, |arena, _| Mutex::new(dq_panels(arena, plan.query_band * problem.group)))?;
        Ok((
            workers,
            dq_slots,
            arena.each(key_slots, |arena, _| Mutex::new(KeySums::new(arena, problem, plan.key_band)))?,
        ))
    })?;

    job.fill_unreached_rows();
    if let Some(bias) = &bias {
        threads.run(&mut workers, bias.items(), |worker, at| {
            bias.run(at, &mut worker.buffers.slopes, &mut worker.bias_sums)
        });
    }
    for round in &plan.rounds {
        let waves = round.iter().map(|band| band.index + band.key_slots.len()).max().unwrap_or(0);
        for wave in 0..waves {
            threads.run(&mut workers, round.len(), |worker, slot| {
                let band = &round[slot];
                let Some(key_band) = wave.checked_sub(band.index).filter(|&at| at < band.key_slots.len()) else {
                    return;
                };
                let spans = histories[band.unit.sequence].spans;
                let rows = band.index * plan.query_band..spans.query.len.min((band.index + 1) * plan.query_band);
                let keys = key_band * plan.key_band..spans.key.len.min((key_band + 1) * plan.key_band);
                let mut key_sums = claim(&key_slots[band.key_slots.start + key_band]);
                job.block(&mut worker.buffers, band.unit, [rows, keys], &mut claim(&dq_slots[slot]), &mut key_sums);
            });
        }
    }
    threads.run(&mut workers, batches.len(), |worker, at| {
        for &unit in &plan.whole[batches[at].clone()] {
            let spans = histories[unit.sequence].spans;
            let all = [0..spans.query.len, 0..spans.key.len];
            job.block(&mut worker.buffers, unit, all, &mut worker.dq, &mut worker.key_sums);
        }
    });
    Ok(())
}

impl Job<'_> {
    /// Padding, and sequences that have only queries or only keys.
    fn fill_unreached_rows(&self) {
        for (view, is_query) in [(&self.dq, true), (&self.dk, false), (&self.dv, false)] {
            let sides =
                self.histories.iter().map(
                    |History { spans, .. }| if is_query { [spans.query, spans.key] } else { [spans.key, spans.query] },
                );
            fill_padding(view, sides.clone().map(|[own, _]| own), 0.0);
            for [own, _] in sides.filter(|[_, other]| other.len == 0) {
                (0..own.len).for_each(|token| own.token(view, token).fill(0.0));
            }
        }
    }

    /// Adds the terms of `rows` against `keys`. A sum starts with the block that has its first terms, and is written by
    /// the one that has its last.
    fn block(
        &self,
        buffers: &mut Buffers,
        unit: Unit,
        [rows, keys]: [Range<usize>; 2],
        dq: &mut Grid,
        key_sums: &mut KeySums,
    ) {
        let (history, size, group) = (&self.histories[unit.sequence], self.dq.size(3), self.problem.group);
        if rows.start == 0 {
            key_sums.0.iter_mut().for_each(|sums| sums.rows(0..keys.len()).fill(0.0));
        }
        let (first_keys, last_keys) = (keys.start == 0, keys.end == history.spans.key.len);
        let heads = unit.key_head * group..(unit.key_head + 1) * group;
        let tiles = pieces(rows.clone(), self.tile_rows).flat_map(|rows| {
            heads.clone().map(move |head| QueryTile { sequence: unit.sequence, history, head, rows: rows.clone() })
        });
        for (at, tile) in tiles.enumerate() {
            // With all keys in this block, a tile's dq need not outlast the tile.
            let mut dq =
                dq.panel(if first_keys && last_keys { 0 } else { at }, self.tile_rows / self.isa.panel_width() * size);
            if first_keys {
                dq.rows(0..tile.panels(self.isa).count() * size).fill(0.0);
            }
            self.tile(buffers, &tile, &keys, &mut dq, key_sums);
            if last_keys {
                for (at, rows) in tile.panels(self.isa) {
                    buffers.slopes.scorer.transposer.store(&mut dq.panel(at, size), tile.of(&self.dq, &rows));
                }
            }
        }
        if rows.end == history.spans.query.len {
            for (sums, view) in key_sums.0.iter().zip([&self.dk, &self.dv]) {
                sums.store(self.isa, history.spans.key.head(view, unit.key_head).slice_rows(keys.clone()));
            }
        }
    }

    fn tile(
        &self,
        buffers: &mut Buffers,
        tile: &QueryTile,
        keys: &Range<usize>,
        dq: &mut Grid,
        KeySums([dk, dv]): &mut KeySums,
    ) {
        let Buffers { slopes, queries, grad } = buffers;
        let (isa, size, value_size) = (self.isa, self.dk.size(3), self.dv.size(3));
        let Some(reach) = slopes.start(tile, keys) else { return };
        queries.load(isa, tile.of(&self.problem.queries, &tile.rows));
        grad.load(isa, tile.of(&slopes.grad, &tile.rows));
        let may_hide = slopes.scorer.may_hide(&reach);
        let [skip_for_dk, skip_for_dv] = [(&*queries, size), (&*grad, value_size)].map(|(grid, columns)| {
            (may_hide && grid.has_non_finite(isa, [tile.rows.len(), columns])).then_some(Weights::Left)
        });

        for chunk in pieces(reach.clone(), CHUNK) {
            let loaded = slopes.scorer.load(tile, &chunk, reach.end);
            if loaded.is_empty() {
                continue;
            }
            let may_hide = slopes.scorer.may_hide(&loaded);
            let skip_zero = (may_hide && slopes.scorer.wide_keys().0.has_non_finite(isa, [loaded.len(), size]))
                .then_some(Weights::Right);
            for panel in tile.panels(isa) {
                let seen = slopes.compute(tile, &panel, &loaded);
                let (wide_keys, lookahead) = slopes.scorer.wide_keys();
                let (left, right) =
                    (wide_keys.from(seen.start, 0), slopes.slopes.from(seen.start, panel.1.start - tile.rows.start));
                let operands = Product::transposed(&left, &right, [size, seen.len(), panel.1.len()]);
                multiply_masked(isa, operands, skip_zero, Combine::Add, &mut dq.panel(panel.0, size), lookahead);
            }
            for part in
                pieces(loaded.clone(), if slopes.scorer.visibility.has_edge(&loaded) { EDGE_KEYS } else { CHUNK })
            {
                let rows = slopes.scorer.visibility.readers(&part);
                for (left, right, columns, skip_zero, sums) in [
                    (&mut slopes.slopes, &mut *queries, size, skip_for_dk, &mut *dk),
                    (&mut slopes.weights, &mut *grad, value_size, skip_for_dv, &mut *dv),
                ] {
                    let (left, right) = (left.from(part.start - loaded.start, rows.start), right.from(rows.start, 0));
                    let operands = Product::new(&left, &right, [part.len(), rows.len(), columns]);
                    let mut sums = sums.from(part.start - keys.start, 0);
                    multiply_masked(isa, operands, skip_zero, Combine::Add, &mut sums, &mut slopes.scorer.lookahead);
                }
            }
            if let Some(drab) = &self.drab {
                store_drab(slopes, drab, tile, loaded);
            }
        }
    }
}

/// Inlined, its bounds checks move above the test for `drab`, and Valgrind reports a branch on unset bytes.
#[inline(never)]
fn store_drab(slopes: &mut Slopes, drab: &Output, tile: &QueryTile, keys: Range<usize>) {
    let part = drab.matrix(&[tile.sequence, tile.head]).slice_rows(tile.rows.clone()).slice_columns(keys);
    slopes.scorer.transposer.store(&mut slopes.slopes, part);
}
