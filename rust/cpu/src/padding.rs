//! Output rows that belong to no sequence.

use mie_core::{Output, Span};

/// Fills the tokens of an `[items, tokens, heads, size]` view that follow each item's last span.
pub fn fill_padding(view: &Output, spans: impl Iterator<Item = Span>, value: f32) {
    if view.is_empty() {
        return;
    }
    let mut spans = spans.peekable();
    for item in 0..view.size(0) {
        let start = std::iter::from_fn(|| spans.next_if(|span| span.item == item)).last().map_or(0, |span| span.end());
        for token in start..view.size(1) {
            view.matrix(&[item, token]).fill(value);
        }
    }
}
