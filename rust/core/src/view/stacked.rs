//! Rows that span two axes, such as several heads' tokens.

use std::ops::Range;

use crate::{Matrix, Read};

/// Equal matrices one below the other, or some rows of those.
#[derive(Debug, Clone, Copy)]
pub struct Stacked<'a, Access = Read> {
    first: Matrix<'a, Access>,
    /// In bytes, from one matrix to the next.
    step: isize,
    start: usize,
    rows: usize,
}

impl<'a, Access: Copy> From<Matrix<'a, Access>> for Stacked<'a, Access> {
    #[inline]
    fn from(first: Matrix<'a, Access>) -> Self {
        Self { first, step: 0, start: 0, rows: first.rows() }
    }
}

impl<'a, Access: Copy> Stacked<'a, Access> {
    /// # Safety
    /// `first`, moved by any number of steps below `count`, lies in its tensor.
    #[inline]
    pub(crate) unsafe fn new(first: Matrix<'a, Access>, count: usize, step: isize) -> Self {
        // SAFETY: the caller's promise.
        match unsafe { first.continued(count, step) } {
            Some(whole) => whole.into(),
            None => Self { first, step, start: 0, rows: count * first.rows() },
        }
    }

    #[inline]
    pub fn rows(&self) -> usize {
        self.rows
    }

    #[inline]
    pub fn columns(&self) -> usize {
        self.first.columns()
    }

    pub fn dtype(&self) -> crate::DType {
        self.first.dtype()
    }

    #[inline]
    #[must_use]
    pub fn slice_rows(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.rows);
        Self { start: self.start + range.start, rows: range.len(), ..self }
    }

    #[inline]
    #[must_use]
    pub fn slice_columns(self, range: Range<usize>) -> Self {
        Self { first: self.first.slice_columns(range), ..self }
    }

    /// The rows as matrices, each with the number of its first row.
    #[inline]
    pub fn pieces(self) -> impl Iterator<Item = (usize, Matrix<'a, Access>)> {
        let (height, mut done) = (self.first.rows(), 0);
        let (mut matrix, mut row) = if self.start < height || self.rows == 0 {
            (0, self.start)
        } else {
            (self.start / height, self.start % height)
        };
        std::iter::from_fn(move || {
            let count = (done < self.rows).then(|| (height - row).min(self.rows - done))?;
            // SAFETY: these rows are among those that `new` was promised.
            let piece = unsafe { self.first.moved(matrix as isize * self.step) }.slice_rows(row..row + count);
            (matrix, row, done) = (matrix + 1, 0, done + count);
            Some((done - count, piece))
        })
    }

    #[inline]
    pub fn row(self, row: usize) -> Matrix<'a, Access> {
        self.slice_rows(row..row + 1).pieces().next().expect("one row").1
    }
}

impl Stacked<'_> {
    /// See [`Matrix::as_flags`].
    #[must_use]
    pub fn as_flags(self) -> Self {
        Self { first: self.first.as_flags(), ..self }
    }
}
