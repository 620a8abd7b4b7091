//! What the diffusion attention planners share.

use mie_core::ops::qkv::Qkv;
use mie_core::{Result, Sequence, Span, Tensor, try_collect};

use crate::plan::Plan;
use crate::view::View;

/// An `[items, tokens, heads, size]` view as contiguous BNSD.
pub(super) fn head_major(plan: &mut Plan, view: &Tensor) -> Result<View> {
    plan.contiguous(&view.transpose(1, 2))
}

/// Whether some query rows lie past their sequence or have no keys. The vendor's kernels leave those unwritten.
pub(super) fn has_idle_rows(qkv: &Qkv) -> bool {
    qkv.sequences.iter().any(|sequence| sequence.query.len < qkv.queries.size(1) || sequence.key.len == 0)
}

/// The queries' and the keys' length in each sequence. Older releases need both even when they are the tensors' own.
pub(super) fn lengths(qkv: &Qkv) -> Result<[Option<Vec<i64>>; 2]> {
    let side = |span: fn(&Sequence) -> Span| try_collect(qkv.sequences.iter().map(|each| Ok(span(each).len as i64)));
    Ok([Some(side(|sequence| sequence.query)?), Some(side(|sequence| sequence.key)?)])
}

/// A list that is passed even when it is empty.
pub(super) fn list(values: &[i64]) -> Result<Option<Vec<i64>>> {
    try_collect(values.iter().copied().map(Ok)).map(Some)
}
