//! Strided views of the caller's memory. Every view derived from another stays inside it.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use crate::{DType, Matrix, Read, Result, Shape, Stacked, Write, ensure, limits};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Device {
    /// Sizes without data.
    Meta,
    Cpu,
    Ascend(i32),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Meta => f.write_str("meta"),
            Self::Cpu => f.write_str("cpu"),
            Self::Ascend(index) => write!(f, "npu:{index}"),
        }
    }
}

/// A view that knows the name of the argument it came from, for error messages.
#[derive(Debug, Clone, Copy)]
pub struct Tensor<'a, Access = Read> {
    name: &'static str,
    data: *mut u8,
    dtype: DType,
    device: Device,
    shape: Shape,
    /// In elements; may be zero or negative.
    strides: [isize; limits::RANK],
    borrow: PhantomData<(&'a [u8], Access)>,
}

pub type Output<'a> = Tensor<'a, Write>;

// SAFETY: by the terms of `from_raw`, inputs do not change, and threads do not share an output element.
unsafe impl<Access> Send for Tensor<'_, Access> {}
// SAFETY: as for `Send`.
unsafe impl<Access> Sync for Tensor<'_, Access> {}

impl<'a, Access: Copy> Tensor<'a, Access> {
    /// Checks sizes and alignment. Absent `strides` mean row-major.
    ///
    /// # Safety
    /// On [`Device::Cpu`], every element that `shape` and `strides` reach from a non-null `data` is valid for `'a`.
    /// Nothing else writes it meanwhile, nor reads it if the view is an [`Output`].
    ///
    /// An [`Output`], and the views made from it, may be copied to other threads, and their writes are safe calls. So
    /// it goes only to code that never lets two threads use one element at once.
    #[inline(always)]
    pub unsafe fn from_raw(
        name: &'static str,
        data: *mut u8,
        dtype: DType,
        device: Device,
        shape: &[i64],
        strides: Option<&[i64]>,
    ) -> Result<Self> {
        let rank = shape.len();
        ensure!(rank <= limits::RANK, "{name} has {rank} dimensions, but the limit is {}", limits::RANK);
        ensure!(shape.iter().all(|&size| size >= 0), "{name} has shape {shape:?}, but sizes must not be negative");
        let (sizes, tidy) = (Shape { rank, sizes: [0; limits::RANK] }, [0; limits::RANK]);
        let mut tensor = Self { name, data, dtype, device, shape: sizes, strides: tidy, borrow: PhantomData };
        let (mut elements, mut is_empty) = (1usize, false);
        for (axis, &size) in shape.iter().enumerate().rev() {
            (tensor.shape.sizes[axis], tensor.strides[axis]) = (size as usize, elements as isize);
            (elements, is_empty) = (elements.saturating_mul(size.max(1) as usize), is_empty || size == 0);
        }
        ensure!(elements <= limits::ELEMENTS, "{name} has shape {shape:?}, but the limit is 2^56 elements");
        if is_empty {
            return Ok(tensor);
        }
        if let Some(strides) = strides {
            let mut extent = 0usize;
            // The stride of an axis of one element means nothing, and callers leave anything there.
            for axis in (0..rank).filter(|&axis| shape[axis] > 1) {
                tensor.strides[axis] = strides[axis] as isize;
                let reach = strides[axis].unsigned_abs().saturating_mul(shape[axis] as u64 - 1);
                extent = extent.saturating_add(reach as usize);
            }
            ensure!(extent <= limits::ELEMENTS, "{name} has strides {strides:?}, but may span at most 2^56 elements");
        }
        if device != Device::Meta {
            ensure!(!data.is_null(), "{name} has shape {shape:?}, but its data pointer is null");
            ensure!(
                data.addr().is_multiple_of(dtype.size()),
                "{name} is at address {data:p}, but {dtype} must be aligned to {} bytes",
                dtype.size()
            );
        }
        Ok(tensor)
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The address of the first element.
    pub fn data(&self) -> *mut u8 {
        self.data
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn device(&self) -> Device {
        self.device
    }

    #[inline]
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    pub fn strides(&self) -> &[isize] {
        &self.strides[..self.rank()]
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.shape.rank
    }

    #[inline]
    pub fn size(&self, axis: usize) -> usize {
        self.shape[axis]
    }

    pub fn last_size(&self) -> usize {
        self.shape[self.rank() - 1]
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    pub fn is_contiguous(&self) -> bool {
        let mut tidy = 1;
        self.is_empty()
            || self.shape.iter().zip(self.strides()).rev().all(|(&size, &stride)| {
                let inner = tidy;
                tidy *= size as isize;
                size == 1 || stride == inner
            })
    }

    /// The addresses from the lowest element to the end of the highest.
    pub fn address_range(&self) -> Range<usize> {
        if self.is_empty() {
            return 0..0;
        }
        let (mut low, mut high) = (self.data.addr(), self.data.addr().saturating_add(self.dtype.size()));
        for (&size, &stride) in self.shape.iter().zip(&self.strides) {
            let reach = stride.unsigned_abs() * (size - 1) * self.dtype.size();
            if stride < 0 {
                low = low.saturating_sub(reach);
            } else {
                high = high.saturating_add(reach);
            }
        }
        low..high
    }

    /// False only if each axis steps past all that the narrower ones reach, as in any slice or transpose of an array.
    pub fn may_overlap_itself(&self) -> bool {
        let mut axes: [_; limits::RANK] =
            std::array::from_fn(|a| (self.strides[a].unsigned_abs(), self.shape.sizes[a]));
        axes[..self.rank()].sort_unstable();
        let mut reach = 0;
        let mut long_axes = axes[..self.rank()].iter().filter(|&&(_, size)| size > 1 && !self.is_empty());
        long_axes.any(|&(stride, size)| {
            let inner = reach;
            reach += stride * (size - 1);
            stride <= inner
        })
    }

    /// Whether both views hold the same elements at the same addresses.
    pub fn is_same_view(&self, other: &Self) -> bool {
        let same_strides = || (0..self.rank()).all(|a| self.shape[a] == 1 || self.strides[a] == other.strides[a]);
        self.data == other.data && self.dtype == other.dtype && self.shape == other.shape && same_strides()
    }

    /// Whether both views start at one address and take the same steps, whatever their sizes.
    pub(crate) fn starts_like(&self, other: &Self) -> bool {
        let steps_alike = |a: usize| self.shape[a].min(other.shape[a]) <= 1 || self.strides[a] == other.strides[a];
        let is_alike = self.rank() == other.rank() && self.dtype.size() == other.dtype.size();
        is_alike && (other.is_empty() || (self.data == other.data && (0..self.rank()).all(steps_alike)))
    }

    #[inline]
    fn offset(&self, elements: isize) -> *mut u8 {
        self.data.wrapping_offset(elements * self.dtype.size() as isize)
    }

    #[must_use]
    #[inline]
    pub fn narrow(mut self, axis: usize, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.shape[axis]);
        self.data = self.offset(range.start as isize * self.strides[axis]);
        self.shape[axis] = range.len();
        self
    }

    /// Removes `axis`, keeping the slice at `index`.
    #[must_use]
    #[inline]
    pub fn select(self, axis: usize, index: usize) -> Self {
        let mut view = self.narrow(axis, index..index + 1);
        for at in (1..limits::RANK).filter(|&at| at > axis) {
            (view.shape.sizes[at - 1], view.strides[at - 1]) = (view.shape.sizes[at], view.strides[at]);
        }
        view.shape.rank -= 1;
        view
    }

    /// Inserts an axis of one element.
    #[must_use]
    #[inline]
    pub fn unsqueeze(mut self, axis: usize) -> Self {
        assert!(axis <= self.rank() && self.rank() < limits::RANK);
        for at in (1..limits::RANK).rev().filter(|&at| at > axis) {
            (self.shape.sizes[at], self.strides[at]) = (self.shape.sizes[at - 1], self.strides[at - 1]);
        }
        (self.shape.sizes[axis], self.strides[axis]) = (1, 0);
        self.shape.rank += 1;
        self
    }

    #[must_use]
    #[inline]
    pub fn transpose(mut self, first: usize, second: usize) -> Self {
        self.shape.swap(first, second);
        self.strides.swap(first, second);
        self
    }

    /// Divides `axis` into `[outer, size / outer]`.
    #[must_use]
    pub fn unflatten(self, axis: usize, outer: usize) -> Self {
        let inner = self.size(axis) / outer;
        assert_eq!(inner * outer, self.size(axis));
        let mut view = self.unsqueeze(axis);
        (view.shape[axis], view.shape[axis + 1]) = (outer, inner);
        view.strides[axis] = view.strides[axis + 1] * inner as isize;
        view
    }

    /// Merges trailing axes from `first` on, as far as their strides allow.
    #[must_use]
    pub fn merge_trailing(mut self, first: usize) -> Self {
        while self.rank() > first + 1 && !self.is_empty() {
            let (outer, inner) = (self.rank() - 2, self.rank() - 1);
            if self.shape[inner] > 1 {
                if self.shape[outer] > 1 && self.strides[outer] != self.strides[inner] * self.shape[inner] as isize {
                    break;
                }
                self.strides[outer] = self.strides[inner];
            }
            self.shape[outer] *= self.shape[inner];
            self.shape.rank -= 1;
        }
        self
    }

    /// One-byte elements as another dtype of that size.
    #[must_use]
    pub(crate) fn bytes_as(self, dtype: DType) -> Self {
        assert!(self.dtype.size() == 1 && dtype.size() == 1);
        Self { dtype, ..self }
    }

    /// `count` elements from byte `offset` of each row of an `[items, tokens, 1, bytes]` view. With a `pitch`, each item's
    /// bytes are cut into rows anew, and `offset` counts from its start.
    #[inline(always)]
    pub(crate) fn reinterpret(
        mut self,
        offset: usize,
        pitch: Option<usize>,
        dtype: DType,
        count: usize,
    ) -> Result<Self> {
        let ([_, tokens, heads, width, ..], size) = (self.shape.sizes, dtype.size());
        assert!(self.rank() == 4 && self.dtype.size() == 1 && heads == 1 && self.strides[3] == 1);
        let rows = if pitch.is_some() { tokens } else { 1 };
        assert!(pitch.is_none() || self.strides[1] == width as isize);
        assert!(offset + (rows - 1) * pitch.unwrap_or(0) + count * size <= rows * width);
        let (name, steps) = (self.name, [self.strides[0], pitch.map_or(self.strides[1], |pitch| pitch as isize)]);
        ensure!(
            steps.iter().all(|step| step % size as isize == 0),
            "{name} steps by {} bytes between rows and {} between pages or items, but its {dtype} part needs multiples of {size}",
            self.strides[1],
            steps[0],
        );
        ensure!(
            self.device == Device::Meta || self.is_empty() || (self.data.addr() + offset).is_multiple_of(size),
            "{name} is at address {:p}, but its {dtype} part must be aligned to {size} bytes",
            self.data
        );
        (self.data, self.dtype, self.shape[3]) = (self.data.wrapping_add(offset), dtype, count);
        self.strides[..3].copy_from_slice(&[steps[0] / size as isize, steps[1] / size as isize, 0]);
        Ok(self)
    }

    /// The last two axes, at `index` in those before them.
    #[inline]
    pub fn matrix(&self, index: &[usize]) -> Matrix<'a, Access> {
        assert!(index.len() + 2 == self.rank());
        let mut offset = 0;
        for (axis, &at) in index.iter().enumerate() {
            assert!(at < self.shape.sizes[axis]);
            offset += at as isize * self.strides[axis];
        }
        let (rows, columns) = (index.len(), index.len() + 1);
        self.matrix_at(offset, [self.size(rows), self.size(columns)], [self.strides[rows], self.strides[columns]])
    }

    /// One head's `[tokens, size]` matrix in an `[items, tokens, heads, size]` view.
    #[inline(always)]
    pub fn head_rows(&self, item: usize, head: usize) -> Matrix<'a, Access> {
        let ([items, tokens, heads, size, ..], strides) = (self.shape.sizes, &self.strides);
        assert!(self.rank() == 4 && item < items && head < heads);
        self.matrix_at(
            item as isize * strides[0] + head as isize * strides[2],
            [tokens, size],
            [strides[1], strides[3]],
        )
    }

    /// Gives the start of one head's row at an item and a token of such a view.
    #[inline(always)]
    pub fn row_locator(&self, head: usize) -> impl Fn([usize; 2]) -> *const u8 + use<Access> {
        let ([items, tokens, ..], first) = (self.shape.sizes, self.head_rows(0, head).row_extent(0).0);
        let steps = [0, 1].map(|axis| self.strides[axis] * self.dtype.size() as isize);
        move |[item, token]| {
            assert!(item < items && token < tokens);
            first.wrapping_offset(item as isize * steps[0] + token as isize * steps[1])
        }
    }

    /// Some rows of an `[items, tokens, heads, size]` view: head by head, or else token by token.
    #[inline(always)]
    pub fn stacked(&self, item: usize, [tokens, heads]: [Range<usize>; 2], by_head: bool) -> Stacked<'a, Access> {
        let (sizes, strides) = (&self.shape.sizes, &self.strides);
        assert!(self.rank() == 4 && item < sizes[0] && tokens.end <= sizes[1] && heads.end <= sizes[2]);
        let offset =
            item as isize * strides[0] + tokens.start as isize * strides[1] + heads.start as isize * strides[2];
        let [token_axis, head_axis] = [(tokens.len(), strides[1]), (heads.len(), strides[2])];
        let ((count, step), (rows, row_step)) = if by_head { (head_axis, token_axis) } else { (token_axis, head_axis) };
        let first = self.matrix_at(offset, [rows, sizes[3]], [row_step, strides[3]]);
        // SAFETY: both ranges were checked above.
        unsafe { Stacked::new(first, count, step * self.dtype.size() as isize) }
    }

    /// The last axis as a matrix of one row. `index` counts such lines in row-major order.
    #[inline(always)]
    pub fn line(&self, mut index: usize) -> Matrix<'a, Access> {
        let last = self.rank() - 1;
        let mut offset = 0;
        for axis in (0..last).rev() {
            let size = self.shape.sizes[axis];
            let (outer, at) = if index < size { (0, index) } else { (index / size, index % size) };
            (index, offset) = (outer, offset + at as isize * self.strides[axis]);
        }
        assert_eq!(index, 0);
        self.matrix_at(offset, [1, self.size(last)], [0, self.strides[last]])
    }

    /// [`Self::line`], and the lines that follow it along the next axis.
    #[inline(always)]
    pub fn lines_from(&self, index: usize) -> Matrix<'a, Access> {
        let first = self.line(index);
        let Some(axis) = self.rank().checked_sub(2) else { return first };
        let (count, step) =
            (self.size(axis) - index % self.size(axis), self.strides[axis] * self.dtype.size() as isize);
        // SAFETY: that many lines are left along the axis.
        unsafe { first.continued(count, step) }.expect("single rows are evenly spaced")
    }

    #[inline(always)]
    fn matrix_at(&self, offset: isize, sizes: [usize; 2], strides: [isize; 2]) -> Matrix<'a, Access> {
        assert!(self.device == Device::Cpu);
        // SAFETY: callers pass axes of this view at an index inside it, and its memory is the host's.
        unsafe { Matrix::from_raw(self.offset(offset), self.dtype, sizes, strides) }
    }
}

impl<'a> Tensor<'a> {
    /// Integers in host memory, whatever the device of a call's tensors.
    pub(crate) fn of_list(name: &'static str, list: &'a [i64]) -> Self {
        let (data, shape) = (list.as_ptr().cast_mut().cast(), Shape::new(&[list.len()]));
        let (dtype, strides) = (DType::I64, shape.contiguous_strides());
        Self { name, data, dtype, device: Device::Cpu, shape, strides, borrow: PhantomData }
    }

    /// Repeats missing and one-element axes to reach `shape`, or gives `None` if the sizes disagree.
    #[inline]
    pub fn broadcast_to(mut self, shape: &[usize]) -> Option<Self> {
        for _ in 0..shape.len().checked_sub(self.rank())? {
            self = self.unsqueeze(0);
        }
        for (axis, &size) in shape.iter().enumerate() {
            if self.shape[axis] == 1 {
                (self.shape[axis], self.strides[axis]) = (size, 0);
            }
        }
        (*self.shape == *shape).then_some(self)
    }
}

impl Output<'_> {
    /// All elements of a contiguous output as a matrix of one row.
    pub fn flat(&self) -> Matrix<'_, Write> {
        assert!(self.is_contiguous());
        self.matrix_at(0, [1, self.shape.elements()], [0, 1])
    }
}

impl<Access: Copy> fmt::Display for Tensor<'_, Access> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}{:?}", self.name, self.dtype, self.shape)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn view<'a>(values: &'a [i32], first: usize, shape: &[i64], strides: Option<&[i64]>) -> Result<Tensor<'a>> {
        let data = values.as_ptr().wrapping_add(first).cast_mut().cast();
        // SAFETY: the tests read only views that lie inside `values`.
        unsafe { Tensor::from_raw("x", data, DType::I32, Device::Cpu, shape, strides) }
    }

    #[test]
    fn views_address_the_right_elements() {
        let values: Vec<i32> = (0..24).collect();
        let x = view(&values, 0, &[2, 3, 4], None).unwrap();
        assert_eq!(x.transpose(0, 2).matrix(&[3]).int(2, 1), 23);
        assert_eq!(x.select(1, 2).narrow(1, 1..3).matrix(&[]).int(1, 1), 22);
        assert_eq!(x.unflatten(2, 2).matrix(&[1, 0]).int(1, 0), 14);
        assert_eq!(x.line(4).int(0, 1), 17);
        assert_eq!(**x.merge_trailing(1).shape(), [2, 12]);
        assert_eq!(**x.narrow(2, 0..2).merge_trailing(0).shape(), [2, 3, 2]);
        assert_eq!(x.narrow(1, 1..2).broadcast_to(&[5, 2, 7, 4]).unwrap().matrix(&[4, 1]).int(6, 0), 16);
        assert!(x.broadcast_to(&[2, 6, 4]).is_none());
    }

    #[test]
    fn negative_strides_reach_backwards() {
        let values = [1, 2, 3];
        let reversed = view(&values, 2, &[3], Some(&[-1])).unwrap();
        assert_eq!(reversed.line(0).ints(0).collect::<Vec<_>>(), [3, 2, 1]);
        assert_eq!(reversed.address_range(), values.as_ptr().addr()..values.as_ptr().addr() + 12);
    }

    #[test]
    fn a_view_that_is_not_suspected_of_overlap_has_none() {
        let strides = (-7..=7).flat_map(|a| (-7..=7).map(move |b| [a, 1, b]));
        for (shape, strides) in strides.flat_map(|strides| [[2, 1, 3], [3, 2, 2], [1, 1, 4]].map(|s| (s, strides))) {
            let offset =
                |at: i64| at / shape[2] / shape[1] * strides[0] + at / shape[2] % shape[1] + at % shape[2] * strides[2];
            let elements = 0..shape.iter().product();
            let distinct: std::collections::HashSet<i64> = elements.clone().map(offset).collect();
            let suspected = view(&[0], 0, &shape, Some(&strides)).unwrap().may_overlap_itself();
            assert!(suspected || distinct.len() == elements.count(), "{shape:?} {strides:?}");
        }
        for (shape, strides) in [([4, 3], [5, 2]), ([3, 4], [-1, 3]), ([1, 4], [0, 1]), ([0, 4], [0, 0])] {
            assert!(!view(&[0], 0, &shape, Some(&strides)).unwrap().may_overlap_itself(), "{shape:?} {strides:?}");
        }
    }

    #[test]
    fn sizes_that_would_overflow_are_refused() {
        assert!(view(&[0], 0, &[1 << 40, 0, 1 << 40], None).is_err());
        assert!(view(&[0], 0, &[2], Some(&[i64::MIN])).is_err());
        assert!(view(&[0], 0, &[-1], None).is_err());
    }
}
