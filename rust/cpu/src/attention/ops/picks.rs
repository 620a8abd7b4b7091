//! `npu_sparse_flash_attention`: a group is the heads of one token that share a key head. Early in a prompt, where
//! each token lists every key up to its own, it spans several tokens.

use mie_core::ops::IndexList;
use mie_core::ops::sparse_flash::SparseFlash;
use mie_core::{Output, Result, Sequence, try_collect, try_push};
use mie_tile::Encoding;

use crate::attention::engine::description::{
    DECODING_SEGMENT, Description, Geometry, Group, GroupId, Softmax, Statistics, values_lie_in_keys,
};
use crate::attention::engine::driver::attend;
use crate::attention::engine::masks::{Causal, Masks};
use crate::machine::Machine;
use crate::shared::keys::{KeyRuns, Stored};
use crate::shared::padding::fill_padding;

/// The rows that a group of several tokens aims for, and the fewest for which it is worth the register tile.
const SPANNING_ROWS: usize = 128;
const MIN_SPANNING_ROWS: usize = 64;

pub struct Picks<'a> {
    pub problem: &'a SparseFlash<'a>,
    pub sequences: &'a [Sequence],
    pub out: Output<'a>,
    /// Both `[items, tokens, key heads, group]`.
    pub statistics: Option<[Output<'a>; 2]>,
}

pub fn sparse_flash(problem: &SparseFlash, outputs: &[Output], machine: Machine) -> Result<()> {
    let sequences = &problem.sequences()?;
    let view = |at: usize| problem.args.layout_query.view(outputs[at], 0);
    let statistics = problem.args.return_softmax_lse.then(|| [1, 2].map(|at| view(at).transpose(1, 2)));
    let picks = Picks { problem, sequences, out: view(0), statistics };
    attend(&picks, picks.groups()?.into_iter(), machine)
}

impl Picks<'_> {
    fn list(&self, id: GroupId) -> IndexList<'_> {
        self.problem.list(&self.sequences[id.sequence], id.index, id.head)
    }

    fn groups(&self) -> Result<Vec<GroupId>> {
        let (heads, mut groups, mut seen) = (self.problem.batch.group, Vec::new(), Vec::new());
        let most = SPANNING_ROWS / heads;
        for (sequence, spans) in self.sequences.iter().enumerate() {
            let may_span = most > 1 && spans.query.len * heads >= MIN_SPANNING_ROWS;
            if may_span && seen.is_empty() {
                seen = try_collect((0..self.problem.indices.size(3)).map(|_| Ok(false)))?;
            }
            for head in 0..self.problem.batch.key_heads() {
                let mut index = 0;
                while index < spans.query.len {
                    let id = GroupId { sequence, head, index, count: 1 };
                    let count = if may_span {
                        self.rising_prefixes(id, most.min(spans.query.len - index), &mut seen)
                    } else {
                        0
                    };
                    if count > 1 && count * heads >= MIN_SPANNING_ROWS {
                        try_push(&mut groups, GroupId { count, ..id })?;
                    } else {
                        (index..index + count.max(1))
                            .try_for_each(|index| try_push(&mut groups, GroupId { index, ..id }))?;
                    }
                    index += count.max(1);
                }
            }
        }
        Ok(groups)
    }

    /// How many of up to `most` tokens from `id` on list all keys up to an end that rises by one with each.
    fn rising_prefixes(&self, id: GroupId, most: usize, seen: &mut [bool]) -> usize {
        let mut prefix = |token| self.list(GroupId { index: id.index + token, ..id }).whole_prefix(seen);
        let Some(first) = prefix(0).filter(|&keys| keys > 0) else { return 0 };
        (1..most).find(|&token| prefix(token) != Some(first + token)).unwrap_or(most)
    }
}

impl Description for Picks<'_> {
    fn geometry(&self) -> Geometry {
        let SparseFlash { batch, values, query_rope, .. } = self.problem;
        let same_scales = match (&batch.keys.scale, &values.scale) {
            (Some(keys), Some(own)) => keys.is_same_view(own) && values.rows.size(3) == batch.head_size(),
            (keys, own) => keys.is_none() && own.is_none(),
        };
        let is_scaled = batch.keys.scale.is_some() || values.scale.is_some();
        Geometry {
            encoding: if is_scaled { Encoding::Decoded } else { Encoding::of(values.rows.dtype()) },
            key_size: batch.head_size(),
            rope_size: query_rope.map_or(0, |rope| rope.size(3)),
            value_size: values.rows.size(3),
            shared: same_scales && values_lie_in_keys(&batch.keys.rows, &values.rows),
            softmax: Softmax::Online { segment: DECODING_SEGMENT },
        }
    }

    fn size(&self, id: GroupId) -> [usize; 2] {
        [id.count * self.problem.batch.group, self.list(id).key_count() + id.count - 1]
    }

    fn group(&self, id: GroupId) -> Group<'_> {
        let SparseFlash { args, batch, query_rope, scale, causal, .. } = self.problem;
        let (sequence, heads) = (&self.sequences[id.sequence], id.head * batch.group..(id.head + 1) * batch.group);
        let span = sequence.query;
        // A query that lies before every key is not a real row, and has no sink either.
        let sinks = args.sinks.as_ref().filter(|_| !causal || sequence.causal_keys(id.index) > 0);
        let (tokens, rows_per_token) = (id.index..id.index + id.count, batch.group);
        let rows = || [tokens.clone(), heads.clone()];
        let causal = (id.count > 1).then(|| Causal { position: self.list(id).key_count() - 1, rows_per_token });
        Group {
            queries: span.tokens(&batch.queries, rows()),
            rope: query_rope.as_ref().map(|rope| span.tokens(rope, rows())),
            scale: *scale,
            sinks: sinks.map(|sinks| sinks.line(0).transposed().slice_rows(heads.clone())),
            masks: Masks { causal, ..Masks::default() },
            out: span.tokens(&self.out, rows()),
            statistics: self.statistics.as_ref().map_or(Statistics::None, |both| {
                let own = both.map(|view| view.select(2, id.head).unsqueeze(3));
                Statistics::MaxAndSum(own.map(|view| span.tokens(&view, [tokens.clone(), 0..batch.group])))
            }),
        }
    }

    fn runs(&self, id: GroupId, skipped: usize) -> KeyRuns<'_> {
        let keys = Stored::shared(&self.problem.batch.keys, self.sequences[id.sequence].key, id.head);
        let stored = Stored { values: self.problem.format.is_none().then_some(&self.problem.values), ..keys };
        if id.count > 1 { stored.range(skipped..self.size(id)[1]) } else { stored.listed(self.list(id), skipped) }
    }

    fn fill_padding(&self) {
        for view in self.statistics.iter().flatten().chain([&self.out]) {
            fill_padding(view, self.sequences.iter().map(|sequence| sequence.query), 0.0);
        }
    }
}
