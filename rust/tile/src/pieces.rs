//! Cutting ranges.

use std::ops::Range;

/// Cuts `range` into pieces of `size`; the last may be shorter.
#[inline]
pub fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    assert!(size > 0);
    // `step_by` would divide first, which takes longer than a small piece's work.
    let Range { mut start, end } = range;
    std::iter::from_fn(move || {
        let piece = (start < end).then(|| start..end.min(start.saturating_add(size)))?;
        start = piece.end;
        Some(piece)
    })
}
