//! `hstu_attention` and its backward: pointwise SiLU attention over jagged histories.

use super::history::CausalRules;
pub use super::history::History;
use crate::check::{BatchSize, finite, grouped_heads, in_range, piece_size, shape_of};
use crate::totals::{Totals, refuse_lengths};
use crate::{DType, Layout, OutputSpec, Result, Sequence, Tensor, ensure, invalid, limits, try_collect};

#[derive(Debug, Clone, Copy)]
pub struct Args<'a> {
    /// Present for the backward.
    pub grad: Option<Tensor<'a>>,
    pub need_drab: bool,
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
    pub max_attn_len: i64,
    pub min_full_attn_seq_len: i64,
    pub contextual_seq_len: i64,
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
    rules: Option<CausalRules>,
}

impl<'a> Args<'a> {
    pub fn check(self) -> Result<Hstu<'a>> {
        let view = |tensor: Tensor<'a>| Layout::Tnd.checked_view(tensor, 0);
        let (queries, keys, values) = (view(self.q)?, view(self.k)?, view(self.v)?);
        queries.expect_dtype(DType::FLOATS)?;
        keys.expect_dtype_of(&queries)?;
        values.expect_dtype_of(&queries)?;
        let group = grouped_heads(&queries, &keys)?;
        self.v.expect_shape(&self.k.shape().with(2, self.v.size(2)), shape_of(&self.k))?;
        values.expect_size(3, "head size", 1..=limits::HEAD_SIZE)?;
        if let Some(grad) = &self.grad {
            grad.expect_dtype_of(&queries)?;
            let reason = format_args!("{} and {}", shape_of(&self.q), shape_of(&self.v));
            grad.expect_shape(&self.q.shape().with(2, self.v.size(2)), reason)?;
        }

        let batch = BatchSize::of_offsets(&self.seq_offset_q)?;
        self.seq_offset_k.expect_dtype(DType::INDICES)?;
        self.seq_offset_k.expect_shape(self.seq_offset_q.shape(), shape_of(&self.seq_offset_q))?;
        for counts in [self.num_context, self.num_target].iter().flatten() {
            counts.expect_integers(batch)?;
            ensure!(self.causal, "{} is given, but causal is false and the counts need it", counts.name());
        }
        let max_queries = in_range("max_seqlen_q", self.max_seqlen_q, 0..=limits::TOKENS)?;
        let max_keys = in_range("max_seqlen_k", self.max_seqlen_k, 0..=limits::TOKENS)?;
        let scores = [batch.count, queries.size(2), max_queries, max_keys];
        let broadcast = |dense: Tensor<'a>| {
            let fits = dense.rank() == 4 && dense.shape()[2..] == scores[2..];
            dense.broadcast_to(&scores).filter(|_| fits).ok_or_else(|| {
                let (name, shape) = (dense.name(), dense.shape());
                invalid!(
                    "{name} has shape {shape:?}, but must have {scores:?}, where the first two may be 1; \
 they are the sequences of seq_offset_q, the heads of q, max_seqlen_q and max_seqlen_k"
                )
            })
        };
        self.rab.map(|rab| rab.expect_f32_or_dtype_of(&queries)).transpose()?;
        let mask_dtypes = [DType::Bool, DType::Bf16, DType::F16, DType::F32, DType::F64];
        self.mask.map(|mask| mask.expect_dtype(&mask_dtypes)).transpose()?;
        finite("scale", self.scale)?;
        Ok(Hstu {
            args: self,
            batch: batch.count,
            group,
            queries,
            keys,
            values,
            rab: self.rab.map(broadcast).transpose()?,
            mask: self.mask.map(broadcast).transpose()?,
            alpha: finite("alpha", self.alpha)?,
            scale: if self.scale == 0.0 { 1.0 / max_queries.max(1) as f64 } else { self.scale },
            rules: self.check_rules()?,
        })
    }

    /// The arguments that rank positions, as generative-recommenders does. 0 turns each off.
    pub fn ranking(&self) -> [(&'static str, i64); 3] {
        [
            ("max_attn_len", self.max_attn_len),
            ("min_full_attn_seq_len", self.min_full_attn_seq_len),
            ("contextual_seq_len", self.contextual_seq_len),
        ]
    }

    fn check_rules(&self) -> Result<Option<CausalRules>> {
        let target_group_size = piece_size("target_group_size", self.target_group_size)?;
        for (name, value) in self.ranking().into_iter().filter(|&(_, value)| value != 0) {
            ensure!(value > 0, "{name} is {value}, but must not be negative");
            ensure!(self.causal, "{name} is {value}, but causal is false and it needs true");
            ensure!(
                self.num_context.is_none(),
                "{name} is {value} and num_context is given, but they exclude each other; \
                contextual_seq_len counts leading tokens"
            );
            ensure!(
                target_group_size == 1,
                "{name} is {value}, but target_group_size is {} and it needs 1",
                self.target_group_size
            );
        }
        let [window, full_ranks, context_tokens] =
            self.ranking().map(|(_, value)| (value as usize).min(limits::TOKENS + 1));
        Ok(self.causal.then_some(CausalRules { target_group_size, window, full_ranks, context_tokens }))
    }
}

impl Hstu<'_> {
    pub fn has_drab(&self) -> bool {
        self.rab.is_some() && self.args.need_drab
    }

    /// Reads and checks the offsets and the counts.
    pub fn sequences(&self) -> Result<Vec<History>> {
        let args = &self.args;
        let spans = |offsets: &Tensor, packed: &Tensor, most_name: &str, most: i64| {
            let spans = Totals::of_offsets(offsets, packed).spans()?;
            for (at, span) in spans.iter().enumerate() {
                let (name, len) = (offsets.name(), span.len);
                ensure!(len as i64 <= most, "{name} gives sequence {at} a length of {len}, but {most_name} is {most}");
            }
            Ok(spans)
        };
        let queries = spans(&args.seq_offset_q, &self.queries, "max_seqlen_q", args.max_seqlen_q)?;
        let keys = spans(&args.seq_offset_k, &self.keys, "max_seqlen_k", args.max_seqlen_k)?;
        refuse_lengths([
            (&queries, Some(Totals::of_offsets(&args.seq_offset_q, &self.queries))),
            (&keys, Some(Totals::of_offsets(&args.seq_offset_k, &self.keys))),
        ])?;
        try_collect(Sequence::zip(queries, keys)?.into_iter().enumerate().map(|(at, spans)| {
            let count = |counts: &Option<Tensor>| {
                let Some(counts) = counts else { return Ok(0) };
                let count = counts.line(0).int(0, at);
                ensure!(count >= 0, "{}[{at}] is {count}, but must not be negative", counts.name());
                Ok(count as usize)
            };
            let (context, targets) = (count(&args.num_context)?, count(&args.num_target)?);
            let (queries, keys) = (spans.query.len, spans.key.len);
            ensure!(
                targets <= queries.max(keys),
                "num_target[{at}] is {targets}, but the sequence has {keys} keys and {queries} queries"
            );
            ensure!(
                context <= queries.saturating_sub(targets),
                "num_context[{at}] + num_target[{at}] is {context} + {targets}, but the sequence has {queries} queries"
            );
            Ok(History { spans, rules: self.rules, context_queries: context, targets })
        }))
    }

    pub(crate) fn outputs(&self) -> Vec<OutputSpec> {
        let Args { grad, q, k, v, rab, .. } = self.args;
        if grad.is_none() {
            return vec![OutputSpec::new("out", q.dtype(), &q.shape().with(2, v.size(2)))];
        }
        let like = |name, input: Tensor| OutputSpec::new(name, input.dtype(), input.shape());
        vec![like("dq", q), like("dk", k), like("dv", v), like("drab", rab.unwrap_or(q)).only_if(self.has_drab())]
    }
}
