//! `sparse_flash_mla_grad`. The compressed cache's rows are numbered after those of the original.

use mie_core::ops::IndexList;
use mie_core::ops::sparse_mla_grad::WindowGrad;
use mie_core::ops::window::WindowSequence;
use mie_core::{Matrix, Output, Result, Write};

use super::lists::{Listed, Lists};
use super::scorer::{Queries, Statistics};
use super::slopes::{Rows, Slopes, backward_geometry};
use crate::attention::engine::description::Description;
use crate::attention::ops::window::Windows;
use crate::machine::Machine;
use crate::shared::owners::List;

struct Gradients<'a> {
    problem: &'a WindowGrad<'a>,
    sequences: &'a [WindowSequence],
    query: Output<'a>,
    /// For each side: its cache's gradient, and the mean weight of each slot of its lists.
    caches: [Option<Output<'a>>; 2],
    slot_weights: [Option<Output<'a>>; 2],
    original_rows: usize,
}

pub fn window_grad(problem: &WindowGrad, outputs: &[Output], machine: Machine) -> Result<()> {
    let (WindowGrad { args, forward, saved, .. }, sequences) = (problem, &problem.forward.sequences()?);
    let sides = [Some(&forward.original), forward.compressed.as_ref()];
    let caches = [0, 1].map(|at| sides[at].map(|_| args.layout_kv.view(outputs[1 + at], 0)));
    let slot_weights =
        [0, 1].map(|at| sides[at].and_then(|side| side.indices).map(|_| args.layout_q.view(outputs[4 + at], 0)));
    let rows = caches.map(|cache| cache.map_or(0, |cache| cache.size(0) * cache.size(1)));
    let (query, heads) = (args.layout_q.view(outputs[0], 0), forward.queries.size(2));
    let windows = Windows { problem: forward, sequences, out: query, lse: None };
    let lists = Lists {
        forward: &windows,
        listed: &Gradients { problem, sequences, query, caches, slot_weights, original_rows: rows[0] },
        geometry: backward_geometry(windows.geometry(), saved.d_out.dtype()),
        key_heads: 1,
        heads,
        key_rows: rows[0] + rows[1],
        has_values: false,
        tallies: forward.sinks.map_or(0, |_| heads),
    };
    let dsinks = lists.run(sequences.iter().map(|sequence| sequence.query), machine)?;
    dsinks
        .iter()
        .enumerate()
        .for_each(|(head, &sum)| outputs[3].line(0).slice_columns(head..head + 1).fill(sum as f32));
    Ok(())
}

impl Listed for Gradients<'_> {
    fn rows(&self, List { sequence, token, .. }: List) -> Rows<'_> {
        let WindowGrad { forward, saved, lse, .. } = self.problem;
        let heads = |view| self.sequences[sequence].query.token(view, token);
        Rows {
            queries: Queries { rows: heads(&forward.queries), rope: None, scale: forward.scale as f32 },
            statistics: Statistics { maxima: heads(lse), sums: None },
            out: heads(&saved.out),
            d_out: heads(&saved.d_out),
            d_lse: saved.d_lse.as_ref().map(heads),
        }
    }

    fn sinks(&self, _: List) -> Option<Matrix<'_>> {
        self.problem.forward.sinks.map(|sinks| sinks.line(0).transposed())
    }

    fn query_gradients(&self, list: List) -> (Matrix<'_, Write>, Option<Matrix<'_, Write>>) {
        (self.sequences[list.sequence].query.token(&self.query, list.token), None)
    }

    fn key_rows(&self, List { sequence, token, .. }: List) -> impl Iterator<Item = usize> {
        let (forward, sequence) = (&self.problem.forward, &self.sequences[sequence]);
        forward.sides().flat_map(move |numbered @ (at, side)| {
            let first = at * self.original_rows + sequence.stored[at].row_number(&side.cache.rows, 0, 0);
            let (positions, list) = forward.keys(numbered, sequence, token);
            let runs = list.into_iter().flat_map(IndexList::keys).chain(list.is_none().then_some(positions));
            runs.flatten().map(move |key| first + key)
        })
    }

    fn key_gradients(&self, row: usize) -> [Option<Matrix<'_, Write>>; 3] {
        let (at, row) = row.checked_sub(self.original_rows).map_or((0, row), |later| (1, later));
        [self.caches[at].as_ref().map(|cache| cache.line(row)), None, None]
    }

    fn report(&self, list @ List { sequence, token, .. }: List, weights: &[f32], kernel: &Slopes, dsinks: &mut [f32]) {
        let (forward, sequence) = (&self.problem.forward, &self.sequences[sequence]);
        let mut means = weights.iter().map(|weight| weight / forward.queries.size(2) as f32);
        for (side, out) in forward.sides().zip(&self.slot_weights) {
            match (forward.keys(side, sequence, token), out.map(|out| sequence.query.token(&out, token))) {
                ((_, Some(list)), Some(out)) => {
                    list.slots().zip(&mut means).for_each(|(slot, mean)| out.slice_columns(slot..slot + 1).fill(mean));
                }
                ((positions, _), _) => means.by_ref().take(positions.len()).for_each(drop),
            }
        }
        let (Some(sinks), lse) = (self.sinks(list), self.rows(list).statistics.maxima) else { return };
        for (head, dsink) in dsinks.iter_mut().enumerate().filter(|&(head, _)| lse.float(head, 0) != f32::NEG_INFINITY)
        {
            *dsink = -kernel.normalisers.weight(head, sinks.float(head, 0)) * kernel.deltas[head];
        }
    }

    fn fill_padding(&self) {
        self.slot_weights.iter().flatten().filter(|out| !out.is_empty()).for_each(|out| out.flat().fill(0.0));
    }
}
