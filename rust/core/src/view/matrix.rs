//! Two-dimensional views of host memory: the only place where the caller's data is read or written.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use half::{bf16, f16};

use crate::dtype::{decode_e8m0, decode_f8};
use crate::{DType, Read, Write};

#[derive(Debug, Clone, Copy)]
pub struct Matrix<'a, Access = Read> {
    data: *mut u8,
    dtype: DType,
    rows: usize,
    columns: usize,
    /// In bytes.
    row_step: isize,
    column_step: isize,
    borrow: PhantomData<(&'a [u8], Access)>,
}

// SAFETY: as for `Tensor`, of which this is a part.
unsafe impl<Access> Send for Matrix<'_, Access> {}
// SAFETY: as for `Send`.
unsafe impl<Access> Sync for Matrix<'_, Access> {}

/// A row whose elements are adjacent. 16- and 8-bit floats are given as their bits.
pub enum Row<'a> {
    Bf16(&'a [u16]),
    F16(&'a [u16]),
    F32(&'a [f32]),
    F8(&'a [u8]),
    E8M0(&'a [u8]),
    I8(&'a [i8]),
    /// Any byte but 0 is true.
    Bool(&'a [u8]),
    /// Another dtype or stride: read it with [`Matrix::float`].
    Other,
}

/// A row of floats in an output, whose elements are adjacent.
pub enum RowMut<'a> {
    Bf16(&'a mut [u16]),
    F16(&'a mut [u16]),
    F32(&'a mut [f32]),
}

impl<Access: Copy> Matrix<'_, Access> {
    /// # Safety
    /// The elements are aligned host memory, under the terms of `Tensor::from_raw`.
    #[inline]
    pub(crate) unsafe fn from_raw(data: *mut u8, dtype: DType, sizes: [usize; 2], strides: [isize; 2]) -> Self {
        let [row_step, column_step] = strides.map(|stride| stride * dtype.size() as isize);
        Self { data, dtype, rows: sizes[0], columns: sizes[1], row_step, column_step, borrow: PhantomData }
    }

    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    #[inline]
    pub fn rows(&self) -> usize {
        self.rows
    }

    #[inline]
    pub fn columns(&self) -> usize {
        self.columns
    }

    #[inline]
    #[must_use]
    pub fn slice_rows(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.rows);
        Self { data: self.data.wrapping_offset(range.start as isize * self.row_step), rows: range.len(), ..self }
    }

    #[inline]
    #[must_use]
    pub fn slice_columns(self, range: Range<usize>) -> Self {
        self.transposed().slice_rows(range).transposed()
    }

    /// One row, cut into rows of `columns`.
    #[inline]
    #[must_use]
    pub fn wrapped(self, columns: usize) -> Self {
        assert!(self.rows == 1);
        Self { rows: self.columns / columns, columns, row_step: self.column_step * columns as isize, ..self }
    }

    /// Rows `first`, `first + step` and so on.
    #[must_use]
    pub fn step_rows(self, first: usize, step: usize) -> Self {
        let rest = self.slice_rows(first.min(self.rows)..self.rows);
        let rows = rest.rows.div_ceil(step);
        Self { rows, row_step: if rows > 1 { rest.row_step * step as isize } else { 0 }, ..rest }
    }

    /// # Safety
    /// The same rows and columns, `bytes` further on, lie in the same tensor.
    #[inline]
    pub(crate) unsafe fn moved(self, bytes: isize) -> Self {
        Self { data: self.data.wrapping_offset(bytes), ..self }
    }

    /// This matrix and those that follow it `step` bytes apart, `count` in all, if their rows are evenly spaced.
    ///
    /// # Safety
    /// As for [`Self::moved`], for each of them.
    #[inline]
    pub(crate) unsafe fn continued(self, count: usize, step: isize) -> Option<Self> {
        let row_step = if self.rows == 1 { step } else { self.row_step };
        (count == 1 || step == self.rows as isize * row_step).then_some(Self {
            rows: count * self.rows,
            row_step,
            ..self
        })
    }

    #[inline]
    #[must_use]
    pub fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, row_step: self.column_step, column_step: self.row_step, ..self }
    }

    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.has_dense_rows() && (self.rows == 1 || self.row_step == (self.columns * self.dtype.size()) as isize)
    }

    /// In bytes.
    #[inline]
    pub fn row_step(&self) -> isize {
        self.row_step
    }

    /// Where a row starts and how many bytes are worth prefetching from there.
    #[inline]
    pub fn row_extent(&self, row: usize) -> (*const u8, usize) {
        (self.element(row, 0), if self.has_dense_rows() { self.columns * self.dtype.size() } else { 0 })
    }

    #[inline]
    fn element(&self, row: usize, column: usize) -> *mut u8 {
        assert!(row < self.rows && column < self.columns);
        self.data.wrapping_offset(row as isize * self.row_step + column as isize * self.column_step)
    }

    #[inline]
    pub fn has_dense_rows(&self) -> bool {
        self.columns == 1 || self.column_step == self.dtype.size() as isize
    }
}

impl<'a> Matrix<'a> {
    /// Panics if the row is empty.
    #[inline(always)]
    pub fn row(&self, row: usize) -> Row<'a> {
        let (first, count) = (self.element(row, 0), self.columns);
        if !self.has_dense_rows() {
            return Row::Other;
        }
        // SAFETY: the row is inside the view, and is `count` adjacent, aligned elements of this dtype.
        unsafe {
            match self.dtype {
                DType::Bf16 => Row::Bf16(slice::from_raw_parts(first.cast(), count)),
                DType::F16 => Row::F16(slice::from_raw_parts(first.cast(), count)),
                DType::F32 => Row::F32(slice::from_raw_parts(first.cast(), count)),
                DType::F8E4M3 => Row::F8(slice::from_raw_parts(first, count)),
                DType::E8M0 => Row::E8M0(slice::from_raw_parts(first, count)),
                DType::I8 => Row::I8(slice::from_raw_parts(first.cast(), count)),
                DType::Bool => Row::Bool(slice::from_raw_parts(first, count)),
                DType::F64 | DType::U8 | DType::I32 | DType::I64 => Row::Other,
            }
        }
    }

    /// Panics if the row is empty or strided.
    #[inline]
    pub fn row_bytes(&self, row: usize) -> &'a [u8] {
        assert!(self.has_dense_rows());
        // SAFETY: the row is inside the view, and its elements are adjacent.
        unsafe { slice::from_raw_parts(self.element(row, 0), self.columns * self.dtype.size()) }
    }

    /// One element's value as f32.
    #[inline]
    pub fn float(&self, row: usize, column: usize) -> f32 {
        let at = self.element(row, column);
        // SAFETY: the element is inside the view, aligned and of this dtype.
        unsafe {
            match self.dtype {
                DType::Bf16 => at.cast::<bf16>().read().to_f32(),
                DType::F16 => at.cast::<f16>().read().to_f32(),
                DType::F32 => at.cast::<f32>().read(),
                DType::F64 => at.cast::<f64>().read() as f32,
                DType::F8E4M3 => decode_f8(at.read()),
                DType::E8M0 => decode_e8m0(at.read()),
                _ => self.int(row, column) as f32,
            }
        }
    }

    /// One element of an integer or bool matrix.
    #[inline]
    pub fn int(&self, row: usize, column: usize) -> i64 {
        let at = self.element(row, column);
        // SAFETY: the element is inside the view and aligned, and every dtype has at least one byte.
        unsafe {
            match self.dtype {
                DType::I32 => at.cast::<i32>().read().into(),
                DType::I64 => at.cast::<i64>().read(),
                DType::I8 => at.cast::<i8>().read().into(),
                DType::Bool => (at.read() != 0).into(),
                _ => at.read().into(),
            }
        }
    }

    #[inline]
    pub fn ints(self, row: usize) -> impl ExactSizeIterator<Item = i64> + use<'a> {
        (0..self.columns).map(move |column| self.int(row, column))
    }

    /// The first column from `start` on that is outside `range`, in a row of integers. Long stretches go by in vectors.
    pub fn find_outside(&self, start: usize, range: Range<i64>) -> Option<usize> {
        fn prefix<T: Copy + PartialOrd + TryFrom<i64>>(entries: &[T], range: &Range<i64>) -> usize {
            let (Ok(first), Ok(end)) = (T::try_from(range.start), T::try_from(range.end)) else { return 0 };
            let inside =
                |piece: &&[T; 32]| piece.iter().fold(true, |all, &entry| all & (first <= entry) & (entry < end));
            entries.as_chunks().0.iter().take_while(inside).count() * 32
        }
        let (count, is_inside) = (self.columns - start, |column: &usize| range.contains(&self.int(0, *column)));
        // Most holes are short.
        let is_long = count >= 32 && self.has_dense_rows() && is_inside(&(start + 31));
        // SAFETY: the rest of the row is inside the view, and is `count` adjacent, aligned elements of this dtype.
        let skipped = unsafe {
            match self.dtype {
                DType::I32 if is_long => {
                    prefix::<i32>(slice::from_raw_parts(self.element(0, start).cast(), count), &range)
                }
                DType::I64 if is_long => {
                    prefix::<i64>(slice::from_raw_parts(self.element(0, start).cast(), count), &range)
                }
                _ => 0,
            }
        };
        // A row that repeats one element may be vast.
        let end = if self.column_step == 0 { self.columns.min(start + 1) } else { self.columns };
        (start + skipped..end).find(|column| !is_inside(column))
    }

    /// Copies a row's elements, as they are, to the start of `out`.
    #[inline]
    pub fn copy_row(&self, row: usize, out: &mut [u8]) {
        fn gather<const SIZE: usize>(matrix: &Matrix, row: usize, out: &mut [u8]) {
            for (column, out) in out.as_chunks_mut::<SIZE>().0.iter_mut().enumerate() {
                // SAFETY: the element is inside the view, and has this size.
                *out = unsafe { matrix.element(row, column).cast::<[u8; SIZE]>().read() };
            }
        }
        let out = &mut out[..self.columns * self.dtype.size()];
        match self.dtype.size() {
            _ if self.has_dense_rows() && !out.is_empty() => out.copy_from_slice(self.row_bytes(row)),
            1 => gather::<1>(self, row, out),
            2 => gather::<2>(self, row, out),
            4 => gather::<4>(self, row, out),
            _ => gather::<8>(self, row, out),
        }
    }

    /// A mask of one-byte integers as bool, in which all that is not 0 is 1.
    #[must_use]
    pub fn as_flags(self) -> Self {
        assert!(DType::FLAGS.contains(&self.dtype));
        Self { dtype: DType::Bool, ..self }
    }

    /// One row, `count` times.
    #[must_use]
    pub fn repeat_row(self, row: usize, count: usize) -> Self {
        Self { rows: count, row_step: 0, ..self.slice_rows(row..row + 1) }
    }

    /// Whether both views start at one address and step alike.
    pub fn is_same_view(&self, other: &Self) -> bool {
        let key = |m: &Self| (m.data, m.dtype, m.rows, m.columns, m.row_step, m.column_step);
        key(self) == key(other)
    }
}

impl Matrix<'_, Write> {
    /// Panics if the row is empty, strided or not of floats.
    ///
    /// # Safety
    /// While the slice lives, nothing else writes the row, through this view or any other.
    ///
    /// ```compile_fail,E0133
    /// fn alias(mut first: mie_core::Matrix<mie_core::Write>) {
    ///     let mut second = first;
    ///     let _both = (first.row_mut(0), second.row_mut(0));
    /// }
    /// ```
    #[inline]
    pub unsafe fn row_mut(&mut self, row: usize) -> RowMut<'_> {
        let (first, count) = (self.element(row, 0), self.columns);
        assert!(self.has_dense_rows());
        // SAFETY: the row is inside the view, is `count` adjacent, aligned elements of this dtype, and is the caller's.
        unsafe {
            match self.dtype {
                DType::Bf16 => RowMut::Bf16(slice::from_raw_parts_mut(first.cast(), count)),
                DType::F16 => RowMut::F16(slice::from_raw_parts_mut(first.cast(), count)),
                DType::F32 => RowMut::F32(slice::from_raw_parts_mut(first.cast(), count)),
                other => unreachable!("{other} is not rounded from f32"),
            }
        }
    }

    /// Writes `values` from the start of a row, as far as both reach.
    #[inline]
    fn write<T>(self, row: usize, values: impl Iterator<Item = T>) {
        assert!(size_of::<T>() == self.dtype.size() && row < self.rows);
        let first = self.data.wrapping_offset(row as isize * self.row_step);
        // SAFETY: each element is inside the view, aligned, and as large as a `T`.
        let put = |column: usize, step: isize, value| unsafe {
            first.offset(column as isize * step).cast::<T>().write(value)
        };
        let values = (0..self.columns).zip(values);
        // A constant step lets the loop be vectorised.
        if self.has_dense_rows() {
            values.for_each(|(column, value)| put(column, size_of::<T>() as isize, value));
        } else {
            values.for_each(|(column, value)| put(column, self.column_step, value));
        }
    }

    /// Writes the start of a row of int32 or int8, which must be able to hold the values.
    #[inline]
    pub fn set_ints(self, row: usize, values: impl Iterator<Item = i32>) {
        match self.dtype {
            DType::I32 => self.write(row, values),
            DType::I8 => self.write(row, values.map(|value| value as i8)),
            other => unreachable!("{other} is not written from int32"),
        }
    }

    /// Writes the start of a row of one-byte elements, as they are.
    #[inline]
    pub fn set_bytes(self, row: usize, bytes: &[u8]) {
        self.write(row, bytes.iter().copied());
    }

    /// Reads a row of f32 back.
    #[inline]
    pub fn read_back(self, row: usize, out: &mut [f32]) {
        assert!(self.dtype == DType::F32);
        for (column, out) in out[..self.columns].iter_mut().enumerate() {
            // SAFETY: the element is inside the view, aligned and an f32.
            *out = unsafe { self.element(row, column).cast::<f32>().read() };
        }
    }

    /// Writes the start of a row, rounding to nearest even. e8m0 takes each value's exponent.
    #[inline]
    pub fn set_floats(self, row: usize, values: &[f32]) {
        self.set_each(row, values.iter().copied());
    }

    /// [`Self::set_floats`] for values that are made meanwhile.
    #[inline]
    pub fn set_each(self, row: usize, values: impl Iterator<Item = f32>) {
        match self.dtype {
            DType::Bf16 => self.write(row, values.map(bf16::from_f32)),
            DType::F16 => self.write(row, values.map(f16::from_f32)),
            DType::F32 => self.write(row, values),
            DType::F64 => self.write(row, values.map(f64::from)),
            DType::E8M0 => self.write(row, values.map(|value| (value.to_bits() >> 23) as u8)),
            other => unreachable!("{other} is not rounded from f32"),
        }
    }

    /// Sets every element, rounding to nearest even.
    #[inline]
    pub fn fill(self, value: f32) {
        #[inline]
        fn fill<T: Copy>(matrix: Matrix<Write>, value: T) {
            (0..matrix.rows).for_each(|row| matrix.write(row, (0..matrix.columns).map(|_| value)));
        }
        match self.dtype {
            DType::Bf16 => fill(self, bf16::from_f32(value)),
            DType::F16 => fill(self, f16::from_f32(value)),
            DType::F32 => fill(self, value),
            DType::F64 => fill(self, f64::from(value)),
            DType::I32 => fill(self, value as i32),
            DType::I8 => fill(self, value as i8),
            other => unreachable!("no operator fills {other}"),
        }
    }
}
