//! Device memory as a plan refers to it. Addresses are only numbers here.

use mie_core::{DType, Shape, Tensor, limits};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Storage {
    /// The address of a tensor of the caller's.
    Caller(usize),
    /// A byte offset in the plan's scratch memory.
    Scratch(usize),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct View {
    pub storage: Storage,
    pub dtype: DType,
    pub shape: Shape,
    /// In elements, as is `offset`.
    pub strides: [isize; limits::RANK],
    pub offset: usize,
}

impl View {
    pub fn contiguous(storage: Storage, dtype: DType, shape: &[usize]) -> Self {
        let shape = Shape::new(shape);
        Self { storage, dtype, shape, strides: shape.contiguous_strides(), offset: 0 }
    }

    /// What the vendor takes for an output that is not wanted.
    pub fn empty(dtype: DType) -> Self {
        Self::contiguous(Storage::Caller(0), dtype, &[0])
    }

    pub fn of<Access: Copy>(tensor: &Tensor<Access>) -> Self {
        let mut view = Self::contiguous(Storage::Caller(tensor.data().addr()), tensor.dtype(), tensor.shape());
        if !tensor.is_contiguous() {
            // Some kernels compare every stride, so an axis of 1 gets the one that it would have in a dense tensor.
            let mut dense = 1;
            for axis in (0..tensor.rank()).rev() {
                view.strides[axis] = if tensor.size(axis) == 1 { dense } else { tensor.strides()[axis] };
                dense = view.strides[axis].saturating_mul(tensor.size(axis) as isize).max(1);
            }
        }
        view
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    pub fn is_contiguous(&self) -> bool {
        self.strides == self.shape.contiguous_strides()
    }

    /// The same elements of a contiguous view under another shape.
    pub fn reshape(self, shape: &[usize]) -> Self {
        let reshaped = Self { offset: self.offset, ..Self::contiguous(self.storage, self.dtype, shape) };
        assert!(self.is_contiguous() && self.shape.elements() == reshaped.shape.elements());
        reshaped
    }

    /// The first `size` entries along an axis.
    pub fn first(self, axis: usize, size: usize) -> Self {
        Self { shape: self.shape.with(axis, size), ..self }
    }

    /// All entries along an axis from `start` on.
    pub fn from(self, axis: usize, start: usize) -> Self {
        let offset = self.offset + start * self.strides[axis] as usize;
        Self { shape: self.shape.with(axis, self.shape[axis] - start), offset, ..self }
    }

    pub fn transposed(mut self, first: usize, second: usize) -> Self {
        self.shape.swap(first, second);
        self.strides.swap(first, second);
        self
    }

    /// With a new axis, along which every element appears `size` times.
    pub fn repeated(mut self, axis: usize, size: usize) -> Self {
        let (before, after) = self.shape.split_at(axis);
        self.shape = before.iter().chain(&[size]).chain(after).copied().collect();
        self.strides.copy_within(axis..limits::RANK - 1, axis + 1);
        self.strides[axis] = 0;
        self
    }

    /// Elements from the start of the storage to the end of the view.
    pub fn storage_elements(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        let reach = self.shape.iter().zip(self.strides).map(|(size, stride)| (size - 1) * stride.unsigned_abs());
        self.offset + reach.sum::<usize>() + 1
    }
}
