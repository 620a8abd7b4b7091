//! Output rows that belong to no sequence.

use std::ops::Range;

use mie_core::{Output, Span};

/// Fills the tokens of an `[items, tokens, heads, size]` view that lie outside `spans`, which are in order.
pub fn fill_padding(view: &Output, spans: impl Iterator<Item = Span>, value: f32) {
    if view.is_empty() {
        return;
    }
    let mut spans = spans.peekable();
    for item in 0..view.size(0) {
        let fill = |tokens: Range<usize>| tokens.for_each(|token| view.matrix(&[item, token]).fill(value));
        let mut start = 0;
        while let Some(span) = spans.next_if(|span| span.item == item) {
            fill(std::mem::replace(&mut start, span.end())..span.start);
        }
        fill(start..view.size(1));
    }
}
