//! `sliding_window_attention` and `sparse_window_attention`: a group is the heads of one token.

use std::ops::Range;

use mie_core::ops::IndexList;
use mie_core::ops::window::Window;
use mie_core::{Layout, Output, Result, Sequence};

use super::description::{DECODING_SEGMENT, Description, Geometry, Group, GroupId, Softmax, Statistics};
use super::driver::attend;
use super::masks::Masks;
use crate::Machine;
use crate::keys::{KeyRuns, Stored, joined};
use crate::padding::fill_padding;

struct Windows<'a> {
    problem: &'a Window<'a>,
    sequences: &'a [Sequence],
    out: Output<'a>,
}

pub fn window(problem: &Window, outputs: &[Output], machine: Machine) -> Result<()> {
    let sequences = &problem.sequences()?;
    let groups = sequences.iter().enumerate().flat_map(|(sequence, spans)| {
        (0..spans.query.len).map(move |index| GroupId { sequence, head: 0, index, count: 1 })
    });
    attend(&Windows { problem, sequences, out: Layout::Tnd.view(outputs[0], 0) }, groups, machine)
}

impl Windows<'_> {
    /// A token's picks, or else all the compressed rows that it sees.
    fn compressed_rows(&self, id: GroupId) -> (Option<IndexList<'_>>, Range<usize>) {
        let Some(compressed) = &self.problem.compressed else { return (None, 0..0) };
        let sequence = &self.sequences[id.sequence];
        let list = compressed.list(sequence, id.index);
        (list, 0..if list.is_some() { 0 } else { compressed.visible(sequence, id.index) })
    }
}

impl Description for Windows<'_> {
    fn geometry(&self) -> Geometry {
        let Window { queries, cache, window, compressed, .. } = self.problem;
        let softmax = match compressed {
            Some(_) => Softmax::Online { segment: DECODING_SEGMENT },
            None => Softmax::Rounded { max_keys: *window },
        };
        let size = cache.rows.size(3);
        Geometry {
            dtype: queries.dtype(),
            key_size: size,
            rope_size: 0,
            value_size: size,
            shared: true,
            masked: false,
            softmax,
        }
    }

    fn size(&self, id: GroupId) -> [usize; 2] {
        let window = self.problem.keys(&self.sequences[id.sequence], id.index);
        let (list, all) = self.compressed_rows(id);
        [self.out.size(2), window.len() + list.map_or(all.len(), IndexList::key_count)]
    }

    fn group(&self, id: GroupId) -> Group<'_> {
        let span = self.sequences[id.sequence].query;
        Group {
            queries: span.token(&self.problem.queries, id.index).into(),
            rope: None,
            scale: self.problem.scale as f32,
            sinks: Some(self.problem.args.sinks.line(0).transposed()),
            masks: Masks::default(),
            out: span.token(&self.out, id.index).into(),
            statistics: Statistics::None,
        }
    }

    fn runs(&self, id: GroupId, skipped: usize) -> KeyRuns<'_> {
        let sequence = &self.sequences[id.sequence];
        let mut positions = self.problem.keys(sequence, id.index);
        let beyond = skipped.saturating_sub(positions.len());
        positions.start += skipped - beyond;
        let window = Stored::plain(&self.problem.cache, sequence.key, 0).range(positions.clone());
        let Some(compressed) = &self.problem.compressed else { return window };
        let (stored, (list, all)) =
            (Stored::plain(&compressed.cache, compressed.span(sequence), 0), self.compressed_rows(id));
        joined(
            window,
            positions.len(),
            list.map_or_else(|| stored.range(beyond..all.end), |list| stored.listed(list, beyond)),
        )
    }

    fn fill_padding(&self) {
        fill_padding(&self.out, self.sequences.iter().map(|sequence| sequence.query), 0.0);
    }
}
