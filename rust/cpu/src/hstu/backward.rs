//! HSTU's backward pass: dq, dk and dv in one pass over the scores.

use std::ops::Range;

use mie_core::ops::hstu::{History, Hstu};
use mie_core::{Layout, Output, Result, limits, try_collect};
use mie_simd::Isa;
use mie_tile::{Combine, Grid, Product, Scratch, Weights, multiply_masked, pieces};

use super::bias_gradient::{BiasGradient, BiasSums};
use super::scores::{QueryTile, visible_scores};
use super::slopes::Slopes;
use super::visibility::CHUNK;
use crate::machine::Machine;
use crate::shared::waves::{Shape, Sums, Tile, Waves, Worker};

/// Where the rules cut through a chunk, this many keys at a time meet only the queries that see them.
const EDGE_KEYS: usize = 24;
const WHOLE_UNIT_BYTES: usize = 4 << 20;

struct Job<'a> {
    problem: &'a Hstu<'a>,
    isa: Isa,
    /// If each of its elements is one score's gradient.
    drab: Option<Output<'a>>,
}

struct Buffers<'a> {
    slopes: Slopes<'a>,
    /// `[tile rows, size]` each.
    queries: Grid<'a>,
    grad: Grid<'a>,
}

pub fn backward(
    problem: &Hstu,
    histories: &[History],
    outputs: &[Output],
    Machine { isa, threads, .. }: Machine,
) -> Result<()> {
    let (size, value_size) = (problem.keys.size(3), problem.values.size(3));
    let tile_rows = if size + value_size <= 128 { 128 } else { 64 };
    let shape = Shape {
        isa,
        sequences: &try_collect(histories.iter().map(|history| Ok(history.spans)))?,
        gradients: [0, 1, 2].map(|at| Layout::Tnd.view(outputs[at], 0)),
        tile_rows,
        block_rows: limits::TOKENS,
        chunk: CHUNK,
        whole_bytes: WHOLE_UNIT_BYTES,
    };
    let waves = Waves::new(shape, |at| visible_scores(&histories[at], 0..histories[at].spans.query.len), threads)?;
    let bias = problem.has_drab().then(|| BiasGradient::new(problem, histories, outputs[3], tile_rows)).transpose()?;
    let job = Job { problem, isa, drab: bias.as_ref().filter(|bias| !bias.is_summed()).map(|_| outputs[3]) };

    let mut scratch = Scratch::take(threads);
    let (mut workers, slots) = scratch.carve(|arena| {
        waves.reserve(arena, |arena| {
            let buffers = Buffers {
                slopes: Slopes::new(arena, problem, isa, tile_rows),
                queries: Grid::new(arena, tile_rows, size),
                grad: Grid::new(arena, tile_rows, value_size),
            };
            (buffers, bias.as_ref().map(|bias| bias.sums(arena)))
        })
    })?;
    let bias_pass = |workers: &mut [Worker<(Buffers, Option<BiasSums>)>]| {
        let Some(bias) = &bias else { return };
        threads.run(workers, bias.items(), |Worker { own: (buffers, sums), .. }, at| {
            bias.run(at, &mut buffers.slopes, sums.as_mut().expect("reserved with the bias"));
        });
    };
    if job.drab.is_some() {
        bias_pass(&mut workers);
    }
    waves.run(threads, (&mut workers, &slots), |(buffers, bias_sums), Tile { sequence, head, rows }, keys, sums| {
        let tile = &QueryTile { sequence, history: &histories[sequence], head, rows };
        if let (Some(bias), Some(bias_sums)) = (&bias, bias_sums)
            && bias.enter(bias_sums, tile, keys)
        {
            job.tile(buffers, tile, keys, sums, Some(bias_sums));
            bias.leave(bias_sums, tile, &mut buffers.slopes);
        } else {
            job.tile(buffers, tile, keys, sums, None);
        }
    });
    if bias.as_ref().is_some_and(BiasGradient::is_summed) {
        bias_pass(&mut workers);
    }
    Ok(())
}

impl Job<'_> {
    fn tile(
        &self,
        buffers: &mut Buffers,
        tile: &QueryTile,
        keys: &Range<usize>,
        Sums { mut dq, keys: [dk, dv] }: Sums,
        mut bias_sums: Option<&mut BiasSums>,
    ) {
        let Buffers { slopes, queries, grad } = buffers;
        let (isa, size, value_size) = (self.isa, self.problem.keys.size(3), self.problem.values.size(3));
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
            if let Some(sums) = &mut bias_sums {
                sums.add(slopes, tile, loaded.clone());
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
