//! What the diffusion operators share: a group is a block of query tokens of one head, or of all that share their keys,
//! and it visits whole key blocks.

use std::ops::Range;

use mie_core::ops::qkv::Qkv;
use mie_core::{Matrix, Output, Result, Tensor};
use mie_tile::{Encoding, Rows};

use crate::attention::engine::description::{
    Description, Geometry, Group, GroupId, Softmax, Statistics, values_lie_in_keys,
};
use crate::attention::engine::driver::attend;
use crate::attention::engine::masks::Masks;
use crate::machine::Machine;
use crate::shared::keys::{KeyRun, KeyRuns, key_runs};
use crate::shared::padding::fill_padding;

/// Query rows are plenty here, so keys are divided only when they are many.
pub const SEGMENT: usize = 4096;
/// A block size that holds any sequence.
pub const WHOLE_SEQUENCE: usize = mie_core::limits::TOKENS;

/// The part in which the operators differ.
pub trait Selection: Sync {
    fn key_blocks(&self, id: GroupId) -> impl Iterator<Item = usize> + Send;

    /// Whether the query heads of one key head all visit the same blocks.
    fn is_shared_by_heads(&self) -> bool {
        false
    }

    fn has_masks(&self) -> bool {
        false
    }

    fn masks(&self, _id: GroupId) -> Masks<'_> {
        Masks::default()
    }
}

pub struct Blocks<'a, S> {
    pub selection: &'a S,
    pub qkv: &'a Qkv<'a>,
    /// Query and key block sizes.
    pub block: [usize; 2],
    pub scale: f32,
    /// Multipliers of q, k and v, each `[B, heads, blocks, 1]`.
    pub dequant: Option<[Tensor<'a>; 3]>,
    /// Both in the caller's layout.
    pub out: Output<'a>,
    pub lse: Option<Output<'a>>,
}

impl<S: Selection> Blocks<'_, S> {
    pub fn run(self, machine: Machine) -> Result<()> {
        let Self { qkv, block: [block, _], .. } = self;
        let view = |output| qkv.layout.view(output, qkv.heads());
        let count = if self.selection.is_shared_by_heads() && self.dequant.is_none() { qkv.group } else { 1 };
        let groups = qkv.sequences.iter().enumerate().flat_map(|(sequence, spans)| {
            let blocks = spans.query.len.div_ceil(block);
            let heads = (0..qkv.heads()).step_by(count);
            heads.flat_map(move |head| (0..blocks).map(move |index| GroupId { sequence, head, index, count }))
        });
        attend(&Self { out: view(self.out), lse: self.lse.map(view), ..self }, groups, machine)
    }

    /// One for each block.
    pub fn key_runs(&self, id: GroupId) -> impl Iterator<Item = KeyRun<'_>> + Send {
        let (span, key_head) = (self.qkv.sequences[id.sequence].key, id.head / self.qkv.group);
        let inputs = [(&self.qkv.keys, 1), (&self.qkv.values, 2)]
            .map(|(view, input)| (span.head(view, key_head), self.scales(input, id.sequence, key_head)));
        self.selection.key_blocks(id).map(move |block| {
            let tokens = self.key_tokens(id, block);
            let [keys, values] = inputs.map(|(all, scales)| {
                let rows = all.slice_rows(tokens.clone());
                scales.map_or(rows.into(), |scales| Rows::scaled(rows, scales.repeat_row(block, tokens.len())))
            });
            KeyRun { position: tokens.start, ..KeyRun::new(keys, values) }
        })
    }

    fn query_tokens(&self, id: GroupId) -> Range<usize> {
        block_tokens(id.index, self.block[0], self.qkv.sequences[id.sequence].query.len)
    }

    fn key_tokens(&self, id: GroupId, block: usize) -> Range<usize> {
        block_tokens(block, self.block[1], self.qkv.sequences[id.sequence].key.len)
    }

    fn scale_of(&self, id: GroupId) -> f32 {
        self.scale * self.scales(0, id.sequence, id.head).map_or(1.0, |scales| scales.float(id.index, 0))
    }

    /// The multipliers of q, k or v, numbered from 0: one column, with a row for each block.
    fn scales(&self, input: usize, sequence: usize, head: usize) -> Option<Matrix<'_>> {
        self.dequant.as_ref().map(|scales| scales[input].matrix(&[sequence, head]))
    }
}

fn block_tokens(block: usize, size: usize, len: usize) -> Range<usize> {
    block * size..len.min((block + 1) * size)
}

impl<S: Selection> Description for Blocks<'_, S> {
    fn geometry(&self) -> Geometry {
        let size = self.qkv.head_size();
        let shared = self.dequant.is_none() && values_lie_in_keys(&self.qkv.keys, &self.qkv.values);
        let softmax = Softmax::Online { segment: SEGMENT };
        let encoding = self.dequant.map_or(Encoding::of(self.qkv.keys.dtype()), |_| Encoding::Decoded);
        Geometry { encoding, key_size: size, rope_size: 0, value_size: size, shared, softmax }
    }

    fn size(&self, id: GroupId) -> [usize; 2] {
        let keys = self.selection.key_blocks(id).map(|block| self.key_tokens(id, block).len());
        [id.count * self.query_tokens(id).len(), keys.sum()]
    }

    fn hides(&self, id: GroupId) -> bool {
        // Few rows are padded with zeros, which an infinite scale would turn into NaN.
        self.selection.has_masks() || !self.scale_of(id).is_finite()
    }

    fn group(&self, id: GroupId) -> Group<'_> {
        let span = self.qkv.sequences[id.sequence].query;
        let rows = || [self.query_tokens(id), id.head..id.head + id.count];
        Group {
            queries: span.heads(&self.qkv.queries, rows()),
            rope: None,
            scale: self.scale_of(id),
            sinks: None,
            masks: self.selection.masks(id),
            out: span.heads(&self.out, rows()),
            statistics: self
                .lse
                .as_ref()
                .map_or(Statistics::None, |lse| Statistics::LogSumExp(span.heads(lse, rows()))),
        }
    }

    fn runs(&self, id: GroupId, skipped: usize) -> KeyRuns<'_> {
        key_runs(self.key_runs(id), skipped)
    }

    fn fill_padding(&self) {
        let spans = || self.qkv.sequences.iter().map(|sequence| sequence.query);
        fill_padding(&self.out, spans(), 0.0);
        self.lse.inspect(|lse| fill_padding(lse, spans(), f32::NEG_INFINITY));
    }
}
