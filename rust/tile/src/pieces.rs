//! Cutting ranges.

use std::ops::Range;

/// Cuts `range` into pieces of `size`; the last may be shorter.
#[inline]
pub fn pieces(range: Range<usize>, size: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start.saturating_add(size)))
}
