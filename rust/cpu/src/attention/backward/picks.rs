//! `npu_sparse_flash_attention_grad`.

use mie_core::ops::sparse_flash_grad::SparseFlashGrad;
use mie_core::{Matrix, Output, Result, Sequence, Tensor, Write};

use super::lists::{Listed, Lists};
use super::scorer::{Queries, Statistics};
use super::slopes::{Rows, backward_geometry};
use crate::attention::engine::description::Description;
use crate::attention::ops::picks::Picks;
use crate::machine::Machine;
use crate::shared::owners::List;
use crate::shared::padding::fill_padding;

struct Gradients<'a> {
    problem: &'a SparseFlashGrad<'a>,
    sequences: &'a [Sequence],
    /// All `[items, tokens, heads, size]`.
    query: Output<'a>,
    key: Output<'a>,
    value: Option<Output<'a>>,
    ropes: [Option<Output<'a>>; 2],
}

pub fn sparse_flash_grad(problem: &SparseFlashGrad, outputs: &[Output], machine: Machine) -> Result<()> {
    let (SparseFlashGrad { args, forward, saved, .. }, sequences) = (problem, &problem.forward.sequences()?);
    let view = |at: usize| args.layout.view(outputs[at], 0);
    let (value, ropes) = (args.value.map(|_| view(2)), [3, 4].map(|at| forward.query_rope.map(|_| view(at))));
    let listed = &Gradients { problem, sequences, query: view(0), key: view(1), value, ropes };
    let picks = Picks { problem: forward, sequences, out: listed.query, statistics: None };
    let lists = Lists {
        forward: &picks,
        listed,
        geometry: backward_geometry(picks.geometry(), saved.d_out.dtype()),
        key_heads: forward.batch.key_heads(),
        heads: forward.batch.group,
        key_rows: listed.key.shape()[..3].iter().product(),
        has_values: value.is_some(),
        tallies: 0,
    };
    lists.run(sequences.iter().map(|sequence| sequence.query), machine).map(drop)
}

impl<'a> Gradients<'a> {
    fn heads<A: Copy>(&self, view: &Tensor<'a, A>, List { sequence, token, key_head }: List) -> Matrix<'a, A> {
        let group = self.problem.forward.batch.group;
        self.sequences[sequence].query.token(view, token).slice_rows(key_head * group..(key_head + 1) * group)
    }
}

impl Listed for Gradients<'_> {
    fn rows(&self, list @ List { sequence, token, key_head }: List) -> Rows<'_> {
        let (SparseFlashGrad { forward, saved, statistics, .. }, heads) = (self.problem, |view| self.heads(view, list));
        let own =
            |view| self.sequences[sequence].query.token(view, token).slice_rows(key_head..key_head + 1).transposed();
        Rows {
            queries: Queries {
                rows: heads(&forward.batch.queries),
                rope: forward.query_rope.as_ref().map(heads),
                scale: forward.scale,
            },
            statistics: Statistics { maxima: own(&statistics[0]), sums: Some(own(&statistics[1])) },
            out: heads(&saved.out),
            d_out: heads(&saved.d_out),
            d_lse: saved.d_lse.as_ref().map(own),
        }
    }

    fn sinks(&self, List { key_head, .. }: List) -> Option<Matrix<'_>> {
        let heads = self.problem.forward.batch.group;
        self.problem
            .args
            .sinks
            .map(|sinks| sinks.line(0).transposed().slice_rows(key_head * heads..(key_head + 1) * heads))
    }

    fn query_gradients(&self, list: List) -> (Matrix<'_, Write>, Option<Matrix<'_, Write>>) {
        (self.heads(&self.query, list), self.ropes[0].map(|rope| self.heads(&rope, list)))
    }

    fn key_rows(&self, List { sequence, token, key_head }: List) -> impl Iterator<Item = usize> {
        let sequence = &self.sequences[sequence];
        let keys = self.problem.forward.list(sequence, token, key_head).keys().flatten();
        keys.map(move |key| sequence.key.row_number(&self.key, key, key_head))
    }

    fn key_gradients(&self, row: usize) -> [Option<Matrix<'_, Write>>; 3] {
        [Some(&self.key), self.ropes[1].as_ref(), self.value.as_ref()].map(|view| view.map(|view| view.line(row)))
    }

    fn fill_padding(&self) {
        self.ropes[0].inspect(|rope| fill_padding(rope, self.sequences.iter().map(|sequence| sequence.query), 0.0));
    }
}
