//! `hstu_attention` and its backward: pointwise SiLU attention over jagged histories.

use std::ops::Range;

use crate::check::{finite, grouped_heads, in_range, piece_size};
use crate::sequences::spans_from_offsets;
use crate::{DType, Layout, OutputSpec, Result, Sequence, Tensor, ensure, invalid, limits, try_collect};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    /// Present for the backward.
    pub grad: Option<Tensor<'a>>,
    pub q: Tensor<'a>,
    pub k: Tensor<'a>,
    pub v: Tensor<'a>,
    pub seq_offset_q: Tensor<'a>,
    pub seq_offset_k: Tensor<'a>,
    pub max_seqlen_q: i64,
    pub max_seqlen_k: i64,
    pub rab: Option<Tensor<'a>>,
    pub mask: Option<Tensor<'a>>,
    pub alpha: f64,
    pub scale: f64,
    pub causal: bool,
    pub num_context: Option<Tensor<'a>>,
    pub num_target: Option<Tensor<'a>>,
    pub target_group_size: i64,
}

#[derive(Debug, Clone, Copy)]
pub struct Hstu<'a> {
    pub args: Args<'a>,
    /// The number of sequences.
    pub batch: usize,
    /// Query heads per key head.
    pub group: usize,
    /// Each `[1, tokens, heads, size]`.
    pub queries: Tensor<'a>,
    pub keys: Tensor<'a>,
    pub values: Tensor<'a>,
    /// Both broadcast to `[B, heads, max_seqlen_q, max_seqlen_k]`.
    pub rab: Option<Tensor<'a>>,
    pub mask: Option<Tensor<'a>>,
    pub alpha: f32,
    /// Never 0: that has become `1 / max_seqlen_q`.
    pub scale: f64,
    target_group_size: usize,
}

/// A sequence, and the rules that hide keys from its queries.
#[derive(Debug, Clone, Copy)]
pub struct History {
    pub spans: Sequence,
    causal: bool,
    context: usize,
    targets: usize,
    target_group_size: usize,
}

impl History {
    /// The keys that a query sees: a stretch of history from key 0, then its own group of targets.
    #[inline]
    pub fn visible_keys(&self, token: usize) -> [Range<usize>; 2] {
        let keys = self.spans.key.len;
        if !self.causal {
            return [0..keys, 0..0];
        }
        let (history, end) = (keys.saturating_sub(self.targets), self.spans.causal_keys(token));
        let first_target = self.spans.query.len - self.targets;
        if token < first_target {
            return [0..if token < self.context { history } else { end }, 0..0];
        }
        let in_group = (token - first_target) % self.target_group_size + 1;
        [0..history, end.saturating_sub(in_group)..end]
    }

    pub fn is_causal(&self) -> bool {
        self.causal
    }
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<Hstu<'a>> {
        let view = |tensor: Tensor<'a>| Layout::Tnd.checked_view(tensor, 0);
        let (queries, keys, values) = (view(self.q)?, view(self.k)?, view(self.v)?);
        queries.expect_dtype(DType::FLOATS)?;
        keys.expect_dtype_of(&queries)?;
        values.expect_dtype_of(&queries)?;
        let group = grouped_heads(&queries, &keys)?;
        self.v.expect_shape(&self.k.shape().with(2, self.v.size(2)))?;
        values.expect_size(3, "head size", 1..=limits::HEAD_SIZE)?;
        if let Some(grad) = &self.grad {
            grad.expect_dtype_of(&queries)?;
            grad.expect_shape(&self.q.shape().with(2, self.v.size(2)))?;
        }

        let batch = self.seq_offset_q.expect_offsets()?;
        self.seq_offset_k.expect_integers(batch + 1)?;
        for counts in [self.num_context, self.num_target].iter().flatten() {
            counts.expect_integers(batch)?;
            ensure!(self.causal, "{} is given, but causal is false and the counts need it", counts.name());
        }
        let max_queries = in_range("max_seqlen_q", self.max_seqlen_q, 0..=limits::TOKENS)?;
        let max_keys = in_range("max_seqlen_k", self.max_seqlen_k, 0..=limits::TOKENS)?;
        let scores = [batch, queries.size(2), max_queries, max_keys];
        let broadcast = |dense: Tensor<'a>, dtypes: &[DType]| {
            dense.expect_dtype(dtypes)?;
            let fits = dense.rank() == 4 && dense.shape()[2..] == scores[2..];
            dense.broadcast_to(&scores).filter(|_| fits).ok_or_else(|| {
                let (name, shape) = (dense.name(), dense.shape());
                invalid!("{name} has shape {shape:?}, but must have {scores:?}, where the first two may be 1")
            })
        };
        let mask_dtypes = [DType::Bool, DType::Bf16, DType::F16, DType::F32, DType::F64];
        finite("scale", self.scale)?;
        Ok(Hstu {
            args: self,
            batch,
            group,
            queries,
            keys,
            values,
            rab: self.rab.map(|rab| broadcast(rab, &[queries.dtype(), DType::F32])).transpose()?,
            mask: self.mask.map(|mask| broadcast(mask, &mask_dtypes)).transpose()?,
            alpha: finite("alpha", self.alpha)?,
            scale: if self.scale == 0.0 { 1.0 / max_queries.max(1) as f64 } else { self.scale },
            target_group_size: piece_size("target_group_size", self.target_group_size)?,
        })
    }
}

impl Hstu<'_> {
    /// Reads and checks the offsets and the counts.
    pub fn sequences(&self) -> Result<Vec<History>> {
        let args = &self.args;
        let spans = |offsets: &Tensor, packed: &Tensor, most_name: &str, most: i64| {
            let spans = spans_from_offsets(offsets, packed)?;
            for (at, span) in spans.iter().enumerate() {
                let (name, len) = (offsets.name(), span.len);
                ensure!(len as i64 <= most, "{name} gives sequence {at} a length of {len}, but {most_name} is {most}");
            }
            Ok(spans)
        };
        let sequences = Sequence::zip(
            spans(&args.seq_offset_q, &self.queries, "max_seqlen_q", args.max_seqlen_q)?,
            spans(&args.seq_offset_k, &self.keys, "max_seqlen_k", args.max_seqlen_k)?,
        )?;
        try_collect(sequences.into_iter().enumerate().map(|(at, spans)| {
            let count = |counts: &Option<Tensor>| {
                let Some(counts) = counts else { return Ok(0) };
                let count = counts.line(0).int(0, at);
                ensure!(count >= 0, "{}[{at}] is {count}, but must not be negative", counts.name());
                Ok(count as usize)
            };
            let (context, targets, queries) = (count(&args.num_context)?, count(&args.num_target)?, spans.query.len);
            ensure!(
                context + targets <= queries,
                "num_context[{at}] + num_target[{at}] is {context} + {targets}, but the sequence has {queries} queries"
            );
            Ok(History { spans, causal: args.causal, context, targets, target_group_size: self.target_group_size })
        }))
    }

    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let Args { grad, q, k, v, rab, .. } = self.args;
        if grad.is_none() {
            return vec![OutputSpec::new("out", q.dtype(), &q.shape().with(2, v.size(2)))];
        }
        let like = |name, input: Tensor| OutputSpec::new(name, input.dtype(), input.shape());
        vec![like("dq", q), like("dk", k), like("dv", v), like("drab", rab.unwrap_or(q)).only_if(rab.is_some())]
    }
}
