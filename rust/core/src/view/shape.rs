//! Tensor sizes, held inline.

use std::fmt;
use std::ops::{Deref, DerefMut};

use crate::limits;

#[derive(Clone, Copy, Default)]
pub struct Shape {
    pub(crate) rank: usize,
    pub(crate) sizes: [usize; limits::RANK],
}

impl Shape {
    /// Panics past [`limits::RANK`] axes.
    pub fn new(sizes: &[usize]) -> Self {
        sizes.iter().copied().collect()
    }

    /// This shape with one size replaced.
    #[must_use]
    pub fn with(mut self, axis: usize, size: usize) -> Self {
        self[axis] = size;
        self
    }

    pub fn elements(&self) -> usize {
        self.iter().product()
    }

    /// Whether the non-zero sizes multiply to at most [`limits::ELEMENTS`].
    pub fn is_within_limit(&self) -> bool {
        self.iter().fold(1usize, |product, &size| product.saturating_mul(size.max(1))) <= limits::ELEMENTS
    }

    /// Row-major strides, in elements.
    pub fn contiguous_strides(&self) -> [isize; limits::RANK] {
        let mut strides = [0; limits::RANK];
        let mut stride = 1;
        for axis in (0..self.rank).rev() {
            strides[axis] = stride as isize;
            stride *= self[axis].max(1);
        }
        strides
    }
}

impl FromIterator<usize> for Shape {
    fn from_iter<I: IntoIterator<Item = usize>>(sizes: I) -> Self {
        let mut shape = Self::default();
        for size in sizes {
            shape.sizes[shape.rank] = size;
            shape.rank += 1;
        }
        shape
    }
}

impl Deref for Shape {
    type Target = [usize];

    #[inline]
    fn deref(&self) -> &[usize] {
        &self.sizes[..self.rank]
    }
}

impl DerefMut for Shape {
    fn deref_mut(&mut self) -> &mut [usize] {
        &mut self.sizes[..self.rank]
    }
}

impl PartialEq for Shape {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Shape {}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", &**self)
    }
}
