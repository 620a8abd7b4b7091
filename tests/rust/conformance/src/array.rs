//! Strided tensors that remember which elements a reference has read.

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;

use mie_ops::{MIE_LAYOUT_BNSD, MIE_LAYOUT_BSH, MIE_LAYOUT_BSND, MIE_LAYOUT_PA_BSND, MIE_LAYOUT_TND};

use crate::DType;

/// Where each element lies in its storage.
#[derive(Debug, Clone)]
pub struct Geometry {
    pub shape: Vec<usize>,
    pub strides: Vec<isize>,
    pub first: usize,
}

impl Geometry {
    pub fn contiguous(shape: &[usize]) -> Self {
        let stride = |axis| shape[axis + 1..].iter().fold(1isize, |all, &size| all.wrapping_mul(size.max(1) as isize));
        Self { shape: shape.into(), strides: (0..shape.len()).map(stride).collect(), first: 0 }
    }

    /// The lowest element is the first of the storage.
    pub fn strided(shape: &[usize], strides: Vec<isize>) -> Self {
        let mut geometry = Self { shape: shape.into(), strides, first: 0 };
        geometry.first = geometry.reach(-1);
        geometry
    }

    fn reach(&self, sign: isize) -> usize {
        if self.is_empty() {
            return 0;
        }
        self.shape.iter().zip(&self.strides).map(|(size, stride)| (size - 1) * (stride * sign).max(0) as usize).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Elements of storage needed.
    pub fn extent(&self) -> usize {
        if self.is_empty() { 0 } else { self.first + self.reach(1) + 1 }
    }

    /// Missing trailing indices are 0.
    pub fn position(&self, index: &[usize]) -> usize {
        let mut position = self.first as isize;
        for (axis, &at) in index.iter().enumerate() {
            assert!(at < self.shape[axis], "index {index:?} lies outside {:?}", self.shape);
            position += at as isize * self.strides[axis];
        }
        position as usize
    }

    /// Every position, in row-major order.
    pub fn positions(&self) -> Vec<usize> {
        if self.is_empty() {
            return Vec::new();
        }
        let mut positions = vec![self.first];
        for (&size, &stride) in self.shape.iter().zip(&self.strides) {
            let mut longer = Vec::with_capacity(positions.len() * size);
            for &start in &positions {
                longer.extend((0..size as isize).map(|at| start.wrapping_add_signed(at * stride)));
            }
            positions = longer;
        }
        positions
    }

    pub fn insert_axis(&mut self, axis: usize) {
        self.shape.insert(axis, 1);
        self.strides.insert(axis, 0);
    }

    /// Turns a tensor in `layout` into `[items, tokens, heads, size]`. Only BSH needs `heads`.
    pub fn view_as_bsnd(&mut self, layout: i64, heads: usize) {
        match layout {
            MIE_LAYOUT_BSND | MIE_LAYOUT_PA_BSND => {}
            MIE_LAYOUT_TND => self.insert_axis(0),
            MIE_LAYOUT_BNSD => {
                self.shape.swap(1, 2);
                self.strides.swap(1, 2);
            }
            MIE_LAYOUT_BSH => {
                assert!(self.shape[2].is_multiple_of(heads));
                self.insert_axis(2);
                (self.shape[2], self.shape[3]) = (heads, self.shape[3] / heads);
                self.strides[2] = self.strides[3] * self.shape[3] as isize;
            }
            _ => panic!("{layout} is not a layout"),
        }
        assert_eq!(self.shape.len(), 4);
    }
}

pub struct Element {
    pub value: Cell<f64>,
    was_read: Cell<bool>,
}

/// A view; clones share their elements, and so do the buffers that the library is given.
#[derive(Clone)]
pub struct Array {
    pub dtype: DType,
    pub(crate) geometry: Geometry,
    pub(crate) storage: Rc<[Element]>,
}

impl Array {
    pub(crate) fn filled(dtype: DType, geometry: Geometry, mut value: impl FnMut() -> f64) -> Self {
        let element = |_| Element { value: dtype.round(value()).into(), was_read: false.into() };
        Self { dtype, storage: (0..geometry.extent()).map(element).collect(), geometry }
    }

    /// `values` are in row-major order, and are repeated if they run out.
    pub(crate) fn laid_out(dtype: DType, geometry: Geometry, values: &[f64]) -> Self {
        let array = Self::filled(dtype, geometry, || 0.0);
        for (position, &value) in array.geometry.positions().into_iter().zip(values.iter().cycle()) {
            array.storage[position].value.set(dtype.round(value));
        }
        array
    }

    /// A contiguous tensor. `values` are repeated if they run out.
    pub fn new(dtype: DType, shape: &[usize], values: &[f64]) -> Self {
        Self::laid_out(dtype, Geometry::contiguous(shape), values)
    }

    /// One element, repeated by strides of 0 to any size.
    pub fn expanded(dtype: DType, shape: &[usize], value: f64) -> Self {
        Self::filled(dtype, Geometry::strided(shape, vec![0; shape.len()]), || value)
    }

    pub fn shape(&self) -> &[usize] {
        &self.geometry.shape
    }

    /// The sizes of a tensor that must have `N` axes.
    #[track_caller]
    pub(crate) fn sizes<const N: usize>(&self) -> [usize; N] {
        self.shape().try_into().expect("the rank is wrong")
    }

    #[track_caller]
    pub(crate) fn of(&self, dtypes: &[DType]) -> &Self {
        assert!(dtypes.contains(&self.dtype), "{self:?} should be one of {dtypes:?}");
        self
    }

    #[track_caller]
    pub(crate) fn shaped(&self, shape: &[usize]) -> &Self {
        assert_eq!(self.shape(), shape);
        self
    }

    pub(crate) fn as_bsnd(&self, layout: i64, heads: usize) -> Self {
        let mut view = self.clone();
        view.geometry.view_as_bsnd(layout, heads);
        view
    }

    pub(crate) fn with_axis(&self, axis: usize) -> Self {
        let mut view = self.clone();
        view.geometry.insert_axis(axis);
        view
    }

    pub(crate) fn broadcast(&self, shape: &[usize]) -> Self {
        let mut view = self.clone();
        (self.shape().len()..shape.len()).for_each(|_| view.geometry.insert_axis(0));
        for (axis, &size) in shape.iter().enumerate() {
            if view.shape()[axis] == 1 {
                (view.geometry.shape[axis], view.geometry.strides[axis]) = (size, 0);
            }
        }
        view.shaped(shape);
        view
    }

    #[inline]
    fn read(&self, position: usize) -> f64 {
        self.storage[position].was_read.set(true);
        self.storage[position].value.get()
    }

    pub(crate) fn at(&self, index: &[usize]) -> f64 {
        assert_eq!(index.len(), self.shape().len());
        self.read(self.geometry.position(index))
    }

    /// The size of the last axis, or at most 1 if it repeats one element, as a vast one does.
    pub(crate) fn distinct_columns(&self) -> usize {
        let columns = self.shape()[self.shape().len() - 1];
        if self.geometry.strides.ends_with(&[0]) { columns.min(1) } else { columns }
    }

    /// An element that no result depends on, and that may therefore still be poisoned.
    pub(crate) fn peek(&self, index: &[usize]) -> f64 {
        self.storage[self.geometry.position(index)].value.get()
    }

    /// An element that must not be negative.
    pub(crate) fn count(&self, index: &[usize]) -> usize {
        usize::try_from(self.at(index) as i64).expect("a length or an index is negative")
    }

    /// The last axis.
    pub(crate) fn row(&self, index: &[usize]) -> Vec<f64> {
        assert_eq!(index.len() + 1, self.shape().len());
        let (start, stride) = (self.geometry.position(index), self.geometry.strides[index.len()]);
        (0..self.shape()[index.len()] as isize).map(|at| self.read(start.wrapping_add_signed(at * stride))).collect()
    }

    /// Every element, in row-major order.
    pub(crate) fn values(&self) -> Vec<f64> {
        self.geometry.positions().into_iter().map(|position| self.read(position)).collect()
    }

    /// Whether sums of products of such elements are exact in f32.
    pub(crate) fn holds_small_integers(&self) -> bool {
        self.storage.iter().all(|element| [-2.0, -1.0, 0.0, 1.0, 2.0].contains(&element.value.get()))
    }

    /// Overwrites what no reference has read: floats with NaN, and integers with a number that indexes nothing.
    pub(crate) fn poison_unread(&self) {
        let poison = self.dtype.round(if self.dtype.is_float() { f64::NAN } else { 1e9 });
        self.storage.iter().filter(|element| !element.was_read.get()).for_each(|element| element.value.set(poison));
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}{:?} by {:?}", self.dtype, self.shape(), self.geometry.strides)?;
        if self.storage.len() <= 48 && self.shape().iter().all(|&size| size <= 48) {
            let value = |position: usize| self.storage[position].value.get() as f32;
            write!(f, " {:?}", self.geometry.positions().into_iter().take(48).map(value).collect::<Vec<_>>())?;
        }
        Ok(())
    }
}
