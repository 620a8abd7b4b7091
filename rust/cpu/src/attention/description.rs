//! What an operator tells the attention loop.

use std::ops::Range;

use mie_core::{DType, Matrix, Sequence, Tensor, Write};
use mie_simd::Isa;

use super::masks::Masks;
use crate::tile::{Packing, Rows};

/// Keys per segment when a few queries meet many keys, so that one decoding sequence can use every thread.
pub const DECODING_SEGMENT: usize = 512;

/// What holds for every group of a call.
#[derive(Debug, Clone, Copy)]
pub struct Geometry {
    /// Of the queries, keys and values.
    pub dtype: DType,
    pub key_size: usize,
    /// 0 without a rotary part.
    pub rope_size: usize,
    pub value_size: usize,
    /// Whether values are the leading columns of the keys, so that one fetched row serves as both.
    pub shared: bool,
    pub softmax: Softmax,
}

#[derive(Debug, Clone, Copy)]
pub enum Softmax {
    /// One pass. A group's keys fall into segments of at least `segment` keys, merged in order, which may run apart.
    Online { segment: usize },
    /// Statistics first, then probabilities rounded to the inputs' dtype. A group is a window: at most `max_keys`
    /// consecutive positions of its sequence.
    Rounded { max_keys: usize },
}

impl Geometry {
    pub fn depth(&self) -> usize {
        self.key_size + self.rope_size
    }

    /// Of the queries and keys. Weights are f32, and so values are too.
    pub fn packing(&self, isa: Isa) -> Packing {
        Packing::of(isa, self.dtype, &[self.key_size, self.rope_size])
    }
}

/// Whether `values` are the leading columns of `keys`. Both are `[items, tokens, heads, size]`.
pub fn values_lie_in_keys(keys: &Tensor, values: &Tensor) -> bool {
    values.size(3) <= keys.size(3) && keys.narrow(3, 0..values.size(3)).is_same_view(values)
}

/// Names a group. `index` is a token or a query block.
#[derive(Debug, Clone, Copy)]
pub struct GroupId {
    pub sequence: usize,
    pub head: usize,
    pub index: usize,
}

/// A group for each query token and key head.
pub fn token_groups(sequences: &[Sequence], key_heads: usize) -> impl Iterator<Item = GroupId> {
    sequences.iter().enumerate().flat_map(move |(sequence, spans)| {
        (0..spans.query.len * key_heads).map(move |at| GroupId {
            sequence,
            head: at % key_heads,
            index: at / key_heads,
        })
    })
}

/// Query rows that visit the same keys. Every matrix has one row for each.
#[derive(Clone, Copy)]
pub struct Group<'a> {
    pub queries: Matrix<'a>,
    pub rope: Option<Matrix<'a>>,
    pub scale: f32,
    /// One column: a logit without a value.
    pub sinks: Option<Matrix<'a>>,
    pub masks: Masks<'a>,
    pub out: Matrix<'a, Write>,
    pub statistics: Statistics<'a>,
}

#[derive(Clone, Copy)]
pub enum Statistics<'a> {
    None,
    /// Repeated along each row.
    LogSumExp(Matrix<'a, Write>),
    /// One column each. Both are 0 where there is neither key nor sink.
    MaxAndSum([Matrix<'a, Write>; 2]),
}

/// Keys that are adjacent in memory and in their sequence.
#[derive(Clone, Copy)]
pub struct KeyRun<'a> {
    pub keys: Rows<'a>,
    pub rope: Option<Matrix<'a>>,
    pub values: Rows<'a>,
    /// Of the first key. Only masks and sliding windows read it.
    pub position: usize,
}

impl<'a> KeyRun<'a> {
    pub fn new(keys: impl Into<Rows<'a>>, values: impl Into<Rows<'a>>) -> Self {
        Self { keys: keys.into(), rope: None, values: values.into(), position: 0 }
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn positions(&self) -> Range<usize> {
        self.position..self.position + self.len()
    }

    pub fn slice(&self, rows: Range<usize>) -> Self {
        Self {
            keys: self.keys.slice(rows.clone()),
            rope: self.rope.map(|rope| rope.slice_rows(rows.clone())),
            position: self.position + rows.start,
            values: self.values.slice(rows),
        }
    }
}

pub type KeyRuns<'a> = Box<dyn Iterator<Item = KeyRun<'a>> + 'a>;

pub trait Description: Sync {
    fn geometry(&self) -> Geometry;
    /// The group's rows, and the total length of its runs.
    fn size(&self, id: GroupId) -> [usize; 2];
    fn group(&self, id: GroupId) -> Group<'_>;
    fn runs(&self, id: GroupId) -> KeyRuns<'_>;
    /// Writes the output rows that belong to no group.
    fn fill_padding(&self);
}
