//! One sequence's tokens in a view.

use std::ops::Range;

use crate::{Matrix, Stacked, Tensor};

/// Tokens `start..start + len` of one item of an `[items, tokens, ..]` view. In a paged cache, `item` is the row of
/// the block table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span {
    pub item: usize,
    pub start: usize,
    pub len: usize,
}

impl Span {
    pub fn end(&self) -> usize {
        self.start + self.len
    }

    /// One head's `[len, size]` matrix in an `[items, tokens, heads, size]` view.
    #[inline]
    pub fn head<'a, Access: Copy>(&self, view: &Tensor<'a, Access>, head: usize) -> Matrix<'a, Access> {
        view.head_rows(self.item, head).slice_rows(self.start..self.end())
    }

    /// Some heads of some tokens, token by token.
    #[inline]
    pub fn tokens<'a, Access: Copy>(
        &self,
        view: &Tensor<'a, Access>,
        [tokens, heads]: [Range<usize>; 2],
    ) -> Stacked<'a, Access> {
        view.stacked(self.item, [self.start + tokens.start..self.start + tokens.end, heads], false)
    }

    /// The same rows, head by head.
    #[inline]
    pub fn heads<'a, Access: Copy>(
        &self,
        view: &Tensor<'a, Access>,
        [tokens, heads]: [Range<usize>; 2],
    ) -> Stacked<'a, Access> {
        view.stacked(self.item, [self.start + tokens.start..self.start + tokens.end, heads], true)
    }

    /// The number of a row among all those of an `[items, tokens, heads, size]` view, as [`Tensor::line`] counts.
    #[inline]
    pub fn row_number<Access: Copy>(&self, view: &Tensor<Access>, token: usize, head: usize) -> usize {
        (self.item * view.size(1) + self.start + token) * view.size(2) + head
    }

    /// One token's `[heads, size]` matrix in an `[items, tokens, heads, size]` view.
    #[inline]
    pub fn token<'a, Access: Copy>(&self, view: &Tensor<'a, Access>, token: usize) -> Matrix<'a, Access> {
        view.matrix(&[self.item, self.start + token])
    }
}
