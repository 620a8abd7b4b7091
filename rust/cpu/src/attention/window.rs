//! `sliding_window_attention` and `sparse_window_attention`: a group is the heads of one token.

use std::ops::Range;

use mie_core::ops::window::Window;
use mie_core::{Cache, Layout, Output, Result, Sequence, Span};

use super::description::{
    DECODING_SEGMENT, Description, Geometry, Group, GroupId, KeyRun, KeyRuns, Softmax, Statistics, token_groups,
};
use super::driver::attend;
use super::masks::Masks;
use crate::Machine;
use crate::padding::fill_padding;

struct Windows<'a> {
    problem: &'a Window<'a>,
    sequences: &'a [Sequence],
    out: Output<'a>,
}

pub fn window(problem: &Window, outputs: &[Output], machine: Machine) -> Result<()> {
    let sequences = &problem.sequences()?;
    attend(&Windows { problem, sequences, out: Layout::Tnd.view(outputs[0], 0) }, token_groups(sequences, 1), machine)
}

impl Windows<'_> {
    /// The compressed rows that a token attends to.
    fn compressed_rows(&self, id: GroupId) -> impl Iterator<Item = Range<usize>> {
        let (sequence, compressed) = (&self.sequences[id.sequence], self.problem.compressed.as_ref());
        let list = compressed.and_then(|compressed| compressed.list(sequence, id.index));
        let all = compressed.filter(|_| list.is_none()).map(|compressed| 0..compressed.visible(sequence, id.index));
        list.into_iter().flat_map(|list| list.keys()).chain(all)
    }
}

fn cache_runs<'a>(cache: &'a Cache, span: Span, positions: Range<usize>) -> impl Iterator<Item = KeyRun<'a>> {
    cache.runs(span, positions.clone()).scan(positions.start, |position, (page, rows)| {
        let rows = cache.rows.head_rows(page, 0).slice_rows(rows);
        Some(KeyRun { position: std::mem::replace(position, *position + rows.rows()), ..KeyRun::new(rows, rows) })
    })
}

impl Description for Windows<'_> {
    fn geometry(&self) -> Geometry {
        let Window { queries, cache, window, compressed, .. } = self.problem;
        let softmax = match compressed {
            Some(_) => Softmax::Online { segment: DECODING_SEGMENT },
            None => Softmax::Rounded { max_keys: *window },
        };
        let size = cache.rows.size(3);
        Geometry { dtype: queries.dtype(), key_size: size, rope_size: 0, value_size: size, shared: true, softmax }
    }

    fn size(&self, id: GroupId) -> [usize; 2] {
        let window = self.problem.keys(&self.sequences[id.sequence], id.index);
        [self.out.size(2), window.len() + self.compressed_rows(id).map(|rows| rows.len()).sum::<usize>()]
    }

    fn group(&self, id: GroupId) -> Group<'_> {
        let span = self.sequences[id.sequence].query;
        Group {
            queries: span.token(&self.problem.queries, id.index),
            rope: None,
            scale: self.problem.scale as f32,
            sinks: Some(self.problem.args.sinks.line(0).transposed()),
            masks: Masks::default(),
            out: span.token(&self.out, id.index),
            statistics: Statistics::None,
        }
    }

    fn runs(&self, id: GroupId) -> KeyRuns<'_> {
        let sequence = &self.sequences[id.sequence];
        let window = cache_runs(&self.problem.cache, sequence.key, self.problem.keys(sequence, id.index));
        let Some(compressed) = &self.problem.compressed else { return Box::new(window) };
        let span = compressed.span(sequence);
        Box::new(window.chain(self.compressed_rows(id).flat_map(move |rows| cache_runs(&compressed.cache, span, rows))))
    }

    fn fill_padding(&self) {
        fill_padding(&self.out, self.sequences.iter().map(|sequence| sequence.query), 0.0);
    }
}
