//! `npu_sparse_flash_attention`: a group is the heads of one token that share a key head.

use mie_core::ops::IndexList;
use mie_core::ops::sparse_flash::SparseFlash;
use mie_core::{Output, Result, Sequence, Tensor};

use super::description::{
    DECODING_SEGMENT, Description, Geometry, Group, GroupId, KeyRun, KeyRuns, Softmax, Statistics, token_groups,
    values_lie_in_keys,
};
use super::driver::attend;
use super::masks::Masks;
use crate::Machine;
use crate::padding::fill_padding;

struct Picks<'a> {
    problem: &'a SparseFlash<'a>,
    sequences: &'a [Sequence],
    out: Output<'a>,
    /// Both `[items, tokens, key heads, group]`.
    statistics: Option<[Output<'a>; 2]>,
}

pub fn sparse_flash(problem: &SparseFlash, outputs: &[Output], machine: Machine) -> Result<()> {
    let sequences = &problem.sequences()?;
    let view = |at: usize| problem.args.layout_query.view(outputs[at], 0);
    let statistics = problem.args.return_softmax_lse.then(|| [1, 2].map(|at| view(at).transpose(1, 2)));
    attend(
        &Picks { problem, sequences, out: view(0), statistics },
        token_groups(sequences, problem.batch.key_heads()),
        machine,
    )
}

impl Picks<'_> {
    fn list(&self, id: GroupId) -> IndexList<'_> {
        self.problem.list(&self.sequences[id.sequence], id.index, id.head)
    }
}

impl Description for Picks<'_> {
    fn geometry(&self) -> Geometry {
        let SparseFlash { batch, values, rope, .. } = self.problem;
        Geometry {
            dtype: values.dtype(),
            key_size: batch.head_size(),
            rope_size: rope.map_or(0, |[query, _]| query.size(3)),
            value_size: values.size(3),
            shared: values_lie_in_keys(&batch.keys.rows, values),
            softmax: Softmax::Online { segment: DECODING_SEGMENT },
        }
    }

    fn size(&self, id: GroupId) -> [usize; 2] {
        [self.problem.batch.group, self.list(id).keys().map(|keys| keys.len()).sum()]
    }

    fn group(&self, id: GroupId) -> Group<'_> {
        let SparseFlash { args, batch, rope, scale, causal, .. } = self.problem;
        let (sequence, heads) = (&self.sequences[id.sequence], id.head * batch.group..(id.head + 1) * batch.group);
        let span = sequence.query;
        // A query that lies before every key is not a real row, and has no sink either.
        let sinks = args.sinks.as_ref().filter(|_| !causal || sequence.causal_keys(id.index) > 0);
        Group {
            queries: span.token(&batch.queries, id.index).slice_rows(heads.clone()),
            rope: rope.as_ref().map(|[query, _]| span.token(query, id.index).slice_rows(heads.clone())),
            scale: *scale,
            sinks: sinks.map(|sinks| sinks.line(0).transposed().slice_rows(heads.clone())),
            masks: Masks::default(),
            out: span.token(&self.out, id.index).slice_rows(heads),
            statistics: self.statistics.map_or(Statistics::None, |both| {
                Statistics::MaxAndSum(
                    both.map(|view| span.token(&view, id.index).slice_rows(id.head..id.head + 1).transposed()),
                )
            }),
        }
    }

    fn runs(&self, id: GroupId) -> KeyRuns<'_> {
        let SparseFlash { batch, values, rope, .. } = self.problem;
        let span = self.sequences[id.sequence].key;
        Box::new(self.list(id).keys().flat_map(move |keys| batch.keys.runs(span, keys)).map(move |(item, tokens)| {
            let rows = |view| Tensor::head_rows(view, item, id.head).slice_rows(tokens.clone());
            KeyRun {
                rope: rope.as_ref().map(|[_, key]| rows(key)),
                ..KeyRun::new(rows(&batch.keys.rows), rows(values))
            }
        }))
    }

    fn fill_padding(&self) {
        for view in self.statistics.iter().flatten().chain([&self.out]) {
            fill_padding(view, self.sequences.iter().map(|sequence| sequence.query), 0.0);
        }
    }
}
