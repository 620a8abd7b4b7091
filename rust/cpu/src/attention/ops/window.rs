//! `sparse_flash_mla` and the two window operators: a group is the heads of one token.

use mie_core::ops::IndexList;
use mie_core::ops::window::{Side, Window, WindowSequence};
use mie_core::{Operator, Output, Result};
use mie_tile::Encoding;

use crate::attention::engine::description::{
    DECODING_SEGMENT, Description, Geometry, Group, GroupId, Softmax, Statistics,
};
use crate::attention::engine::driver::attend;
use crate::attention::engine::masks::Masks;
use crate::machine::Machine;
use crate::shared::keys::{KeyRuns, Stored, joined};
use crate::shared::padding::fill_padding;

pub struct Windows<'a> {
    pub problem: &'a Window<'a>,
    pub sequences: &'a [WindowSequence],
    pub out: Output<'a>,
    /// `[items, tokens, heads, 1]`
    pub lse: Option<Output<'a>>,
}

pub fn window(problem: &Window, outputs: &[Output], machine: Machine) -> Result<()> {
    let sequences = &problem.sequences()?;
    let groups = sequences.iter().enumerate().flat_map(|(sequence, spans)| {
        (0..spans.query.len).map(move |index| GroupId { sequence, head: 0, index, count: 1 })
    });
    let view = |at: usize| problem.layouts[0].view(outputs[at], 0);
    let lse = problem.returns_lse.then(|| view(1).select(1, 0).unsqueeze(3));
    attend(&Windows { problem, sequences, out: view(0), lse }, groups, machine)
}

impl<'a> Windows<'a> {
    fn count(&self, side: (usize, &Side<'a>), id: GroupId) -> usize {
        let (positions, list) = self.problem.keys(side, &self.sequences[id.sequence], id.index);
        list.map_or(positions.len(), IndexList::key_count)
    }

    fn side_runs(&self, numbered @ (at, side): (usize, &'a Side<'a>), id: GroupId, skipped: usize) -> KeyRuns<'a> {
        let sequence = &self.sequences[id.sequence];
        let stored = Stored::shared(&side.cache, sequence.stored[at], 0);
        match self.problem.keys(numbered, sequence, id.index) {
            (_, Some(list)) => stored.listed(list, skipped),
            (positions, None) => stored.range(positions.start + skipped..positions.end),
        }
    }
}

impl Description for Windows<'_> {
    fn geometry(&self) -> Geometry {
        let Window { queries, original, operator, .. } = self.problem;
        let softmax = match original.window.filter(|_| *operator == Operator::SlidingWindowAttention) {
            Some(max_keys) => Softmax::Rounded { max_keys },
            None => Softmax::Online { segment: DECODING_SEGMENT },
        };
        let is_plain = self.problem.sides().all(|(_, side)| side.cache.scale.is_none() && side.cache.rope.is_none());
        let (encoding, size) =
            (if is_plain { Encoding::of(queries.dtype()) } else { Encoding::Decoded }, queries.size(3));
        Geometry { encoding, key_size: size, rope_size: 0, value_size: size, shared: true, softmax }
    }

    fn size(&self, id: GroupId) -> [usize; 2] {
        [self.out.size(2), self.problem.sides().map(|side| self.count(side, id)).sum()]
    }

    fn group(&self, id: GroupId) -> Group<'_> {
        let span = self.sequences[id.sequence].query;
        let lse = |lse| Statistics::LogSumExp(span.token(lse, id.index).into());
        Group {
            queries: span.token(&self.problem.queries, id.index).into(),
            rope: None,
            scale: self.problem.scale as f32,
            sinks: self.problem.sinks.as_ref().map(|sinks| sinks.line(0).transposed()),
            masks: Masks::default(),
            out: span.token(&self.out, id.index).into(),
            statistics: self.lse.as_ref().map_or(Statistics::None, lse),
        }
    }

    fn runs(&self, id: GroupId, skipped: usize) -> KeyRuns<'_> {
        let original = (0, &self.problem.original);
        let Some(compressed) = &self.problem.compressed else { return self.side_runs(original, id, skipped) };
        let count = self.count(original, id);
        let (first, beyond) = (skipped.min(count), skipped.saturating_sub(count));
        joined(self.side_runs(original, id, first), count - first, self.side_runs((1, compressed), id, beyond))
    }

    fn fill_padding(&self) {
        let spans = || self.sequences.iter().map(|sequence| sequence.query);
        fill_padding(&self.out, spans(), 0.0);
        self.lse.inspect(|lse| fill_padding(lse, spans(), f32::NEG_INFINITY));
    }
}
