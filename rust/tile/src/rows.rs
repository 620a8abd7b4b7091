//! The caller's rows as kernels take them: values, and for quantised ones, scales.

use std::ops::Range;

use mie_core::{DType, Matrix, Tensor};

/// Only `Grid::load` decodes these.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub(crate) values: Matrix<'a>,
    /// `[rows, groups]`. Each multiplies an equal share of its row's columns.
    pub(crate) scales: Option<Matrix<'a>>,
}

impl<'a> From<Matrix<'a>> for Rows<'a> {
    #[inline]
    fn from(values: Matrix<'a>) -> Self {
        Self { values, scales: None }
    }
}

/// Only quantised values take scales, so scaled rows are never packed in pairs.
#[inline]
pub(crate) fn check_scales(dtype: DType, columns: usize, groups: usize) {
    assert!(matches!(dtype, DType::I8 | DType::F8E4M3), "only quantised values take scales");
    assert!(columns.is_multiple_of(groups), "scales must share a row equally");
}

impl<'a> Rows<'a> {
    #[inline]
    pub fn scaled(values: Matrix<'a>, scales: Matrix<'a>) -> Self {
        assert!(scales.rows() == values.rows(), "each row needs a row of scales");
        check_scales(values.dtype(), values.columns(), scales.columns());
        Self { values, scales: Some(scales) }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.values.rows()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn columns(&self) -> usize {
        self.values.columns()
    }

    #[inline]
    #[must_use]
    pub fn slice(&self, rows: Range<usize>) -> Self {
        Self { values: self.values.slice_rows(rows.clone()), scales: self.scales.map(|scales| scales.slice_rows(rows)) }
    }

    #[inline]
    pub fn values(&self) -> Matrix<'a> {
        self.values
    }

    #[inline]
    pub fn scales(&self) -> Option<&Matrix<'a>> {
        self.scales.as_ref()
    }
}

/// One head's row at each of some items and tokens of `[items, tokens, heads, size]` views.
#[derive(Clone, Copy)]
pub struct Picked<'a> {
    pub rows: &'a Tensor<'a>,
    pub scales: Option<&'a Tensor<'a>>,
    pub head: usize,
    pub places: &'a [[usize; 2]],
    /// Addresses to fetch beside each row.
    pub ahead: &'a [[usize; 4]],
}
