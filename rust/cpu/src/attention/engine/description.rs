//! What an operator tells the attention loop.

use std::ops::Range;

use mie_core::{Matrix, Stacked, Tensor, Write};
use mie_simd::Isa;
use mie_tile::{Encoding, Lookahead, Packing};

use super::masks::Masks;
use crate::machine::Precision;
use crate::shared::keys::KeyRuns;
use crate::shared::softmax;

/// Keys per segment when a few queries meet many keys, so that one decoding sequence can use every thread.
pub const DECODING_SEGMENT: usize = 256;

/// What holds for every group of a call.
#[derive(Debug, Clone, Copy)]
pub struct Geometry {
    /// Of the queries, keys and values.
    pub encoding: Encoding,
    pub key_size: usize,
    /// 0 if the queries have no separate rotary part. The rope of a key then ends it.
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

    /// Of the queries and keys.
    pub fn packing(&self, isa: Isa) -> Packing {
        Packing::of(isa, self.encoding.dtype(), &[self.key_size, self.rope_size])
    }

    /// Of the values and the weights, if those are rounded to it.
    pub fn rounded_packing(&self, isa: Isa, precision: Precision) -> Option<Packing> {
        let packing = Packing::of(isa, self.encoding.dtype(), &[self.key_size, self.rope_size, self.value_size]);
        (precision == Precision::Fast && matches!(self.softmax, Softmax::Online { .. }) && packing.is_narrow())
            .then_some(packing)
    }
}

/// Whether `values` are the leading columns of `keys`. Both are `[items, tokens, heads, size]`.
pub fn values_lie_in_keys(keys: &Tensor, values: &Tensor) -> bool {
    values.size(3) <= keys.size(3) && keys.narrow(3, 0..values.size(3)).is_same_view(values)
}

/// Names a group. `index` is a token or a query block. The group spans `count` tokens from there, or `count` heads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GroupId {
    pub sequence: usize,
    pub head: usize,
    pub index: usize,
    pub count: usize,
}

/// Query rows that visit the same keys. Every matrix has one row for each.
#[derive(Clone, Copy)]
pub struct Group<'a> {
    pub queries: Stacked<'a>,
    pub rope: Option<Stacked<'a>>,
    pub scale: f32,
    /// One column, which repeats for each token: a logit without a value.
    pub sinks: Option<Matrix<'a>>,
    pub masks: Masks<'a>,
    pub out: Stacked<'a, Write>,
    pub statistics: Statistics<'a>,
}

impl Group<'_> {
    pub fn sink(&self, row: usize) -> Option<f32> {
        self.sinks.as_ref().map(|sinks| sinks.float(row % sinks.rows(), 0))
    }
}

#[derive(Clone, Copy)]
pub enum Statistics<'a> {
    None,
    /// Repeated along each row.
    LogSumExp(Stacked<'a, Write>),
    /// One column each. Both are 0 where there is neither key nor sink.
    MaxAndSum([Stacked<'a, Write>; 2]),
}

impl Statistics<'_> {
    pub fn write(&self, isa: Isa, rows: Range<usize>, maxima: &[f32], sums: &[f32]) {
        fn store(out: &Stacked<Write>, rows: &Range<usize>, value: impl Fn(usize) -> f32) {
            for (first, out) in out.slice_rows(rows.clone()).pieces() {
                if out.columns() == 1 {
                    out.transposed().set_each(0, (first..first + out.rows()).map(&value));
                } else {
                    (0..out.rows()).for_each(|row| out.slice_rows(row..row + 1).fill(value(first + row)));
                }
            }
        }
        match self {
            Self::None => {}
            Self::LogSumExp(out) => {
                let totals = softmax::log_sum_exp(isa, &maxima[..rows.len()], sums);
                store(out, &rows, |at| totals[at]);
            }
            Self::MaxAndSum([out_maxima, out_sums]) => {
                store(out_maxima, &rows, |at| if sums[at] == 0.0 { 0.0 } else { maxima[at] });
                store(out_sums, &rows, |at| sums[at]);
            }
        }
    }
}

pub trait Description: Sync {
    fn geometry(&self) -> Geometry;
    /// How many groups of one size each listed one stands for. Each starts `count` heads after the last.
    fn repeats(&self) -> usize {
        1
    }
    /// The group's rows, and the total length of its runs.
    fn size(&self, id: GroupId) -> [usize; 2];
    /// Whether its rows may not all see each of its keys. Only the register tile keeps a hidden NaN out.
    fn hides(&self, _id: GroupId) -> bool {
        false
    }
    fn group(&self, id: GroupId) -> Group<'_>;
    /// The group's keys, but for the first `skipped`.
    fn runs(&self, id: GroupId, skipped: usize) -> KeyRuns<'_>;
    /// Queues all that a small group reads and writes, where that is quick to tell.
    fn announce(&self, _id: GroupId, _: &mut Lookahead) {}
    /// Writes the output rows that belong to no group.
    fn fill_padding(&self);
}
