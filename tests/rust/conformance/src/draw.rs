//! Seeded choices of sizes, strides and data.

use fastrand::Rng;

use crate::array::Geometry;
use crate::dtype::{FLAGS, FLOATS, INDICES};
use crate::{Array, DType};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Size {
    /// A few elements along each axis.
    Tiny,
    /// Sizes just below, at and just above the edges of vectors, tiles and chunks.
    Edges,
    /// Likewise, with enough work for several threads.
    Large,
    /// Hundreds of tiny sequences.
    Crowded,
}

/// Lanes (4, 8, 16), tile rows (6, 12), panels (16, 32, 64), chunks of keys (64, 96, 128) and the depth of a product.
const EDGES: [usize; 13] = [2, 4, 6, 8, 12, 16, 32, 48, 64, 96, 128, 192, 256];

/// The sizes of an attention-like call. `queries` and `keys` are the most that a sequence has.
#[derive(Debug, Clone, Copy)]
pub struct Dims {
    pub batch: usize,
    pub key_heads: usize,
    pub heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub size: usize,
}

pub struct Draw {
    pub rng: Rng,
    pub size: Size,
    /// The activations' dtype.
    pub dtype: DType,
    /// Small integers make sums exact, and ties and zeros common.
    pub integers: bool,
    /// Every tensor is contiguous.
    pub is_tidy: bool,
}

impl Draw {
    pub fn new(size: Size, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self { size, dtype: FLOATS[rng.usize(..FLOATS.len())], integers: rng.u8(..4) == 0, is_tidy: false, rng }
    }

    pub fn one_in(&mut self, times: usize) -> bool {
        self.rng.usize(..times) == 0
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.rng.usize(..options.len())]
    }

    pub fn maybe<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.rng.bool().then(|| make(self))
    }

    /// A positive size.
    pub fn extent(&mut self) -> usize {
        match self.size {
            Size::Tiny | Size::Crowded => self.pick(&[1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 16, 17]),
            _ => self.pick(&EDGES) + self.rng.usize(..3) - 1,
        }
    }

    /// A count of tokens or sequences, which is now and then 0.
    pub fn or_empty(&mut self, count: usize) -> usize {
        if self.size != Size::Large && self.one_in(30) { 0 } else { count }
    }

    pub fn dims(&mut self) -> Dims {
        let (work, most_elements) = match self.size {
            Size::Tiny => (0..1500, 400),
            Size::Crowded => return Dims { batch: 600, key_heads: 1, heads: 2, queries: 3, keys: 5, size: 4 },
            Size::Edges => (0..400_000, 40_000),
            Size::Large => (5_000_000..8_000_000, 200_000),
        };
        loop {
            let (batch, key_heads) = (self.pick(&[1, 1, 2, 3]), self.pick(&[1, 1, 2, 3]));
            let heads = key_heads * if self.one_in(3) { self.extent() } else { self.pick(&[1, 1, 2]) };
            let queries = if self.one_in(4) { self.rng.usize(1..4) } else { self.extent() };
            let stretch = if self.size != Size::Tiny && self.one_in(4) { self.rng.usize(2..9) } else { 1 };
            let (keys, size) = (self.extent() * stretch, self.extent());
            let elements = batch * (heads * queries + key_heads * keys) * size;
            // A score costs the reference about as much as 16 products.
            let scores = batch * heads * queries * keys;
            if work.contains(&(scores * size)) && scores * 16 < work.end * 2 && elements <= most_elements {
                let [batch, queries, keys] = [batch, queries, keys].map(|count| self.or_empty(count));
                return Dims { batch, key_heads, heads, queries, keys, size };
            }
        }
    }

    /// One length for each sequence.
    pub fn lengths(&mut self, batch: usize, most: usize) -> Vec<usize> {
        (0..batch).map(|item| if item == 0 && !self.one_in(4) { most } else { self.up_to(most) }).collect()
    }

    /// Often `most` itself, and in a large call never far below.
    pub fn up_to(&mut self, most: usize) -> usize {
        let least = if self.size == Size::Large { most * 3 / 4 } else { 0 };
        if self.one_in(3) { most } else { self.rng.usize(least..=most) }
    }

    /// The size of a page or a block, for so many tokens.
    pub fn piece(&mut self, tokens: usize) -> usize {
        if self.rng.bool() { self.extent() } else { (tokens / self.rng.usize(1..14)).max(1) }
    }

    /// A factor that keeps the scores of rows of `size` moderate, or now and then sharp, flat or reversed.
    pub fn scale(&mut self, size: usize) -> f64 {
        self.pick(&[1.0, 1.0, 1.0, 3.0, 3.0, 40.0, -2.0, 0.0]) / (size as f64).sqrt()
    }

    /// Contiguous, or with axes permuted, spaced out and reversed; if `repeats`, also expanded and overlapping.
    pub fn geometry(&mut self, shape: &[usize], repeats: bool) -> Geometry {
        if self.is_tidy || self.rng.bool() {
            return Geometry::contiguous(shape);
        }
        let mut axes: Vec<usize> = (0..shape.len()).rev().collect();
        let fixed = usize::from(self.rng.bool()).min(axes.len());
        self.rng.shuffle(&mut axes[fixed..]);
        let (mut strides, mut next) = (vec![0; shape.len()], 1);
        for axis in axes {
            let stride = if self.one_in(6) { next + 1 } else { next };
            strides[axis] = if self.one_in(6) { -stride } else { stride };
            if repeats && self.one_in(12) {
                strides[axis] = self.pick(&[0, 0, 1]);
            } else {
                next = stride * shape[axis].max(1) as isize;
            }
        }
        Geometry::strided(shape, strides)
    }

    pub fn array(&mut self, dtype: DType, shape: &[usize], mut value: impl FnMut(&mut Self) -> f64) -> Array {
        Array::filled(dtype, self.geometry(shape, true), || value(self))
    }

    pub fn number(&mut self) -> f64 {
        if self.integers { self.rng.i8(-2..=2).into() } else { f64::from(self.rng.i32(..)) / f64::from(i32::MAX) }
    }

    pub fn floats_of(&mut self, dtype: DType, shape: &[usize]) -> Array {
        self.array(dtype, shape, Self::number)
    }

    pub fn floats(&mut self, shape: &[usize]) -> Array {
        self.floats_of(self.dtype, shape)
    }

    /// The dtype of a parameter.
    pub fn own_or_f32(&mut self) -> DType {
        self.pick(&[self.dtype, DType::F32])
    }

    pub fn sinks(&mut self, heads: usize) -> Array {
        let dtype = self.pick(FLOATS);
        self.array(dtype, &[heads], |draw| {
            if draw.one_in(10) {
                draw.pick(&[f64::NEG_INFINITY, f64::INFINITY, 1e4, -1e4])
            } else {
                3.0 * draw.number()
            }
        })
    }

    /// A mask in which any value but 0 counts as set.
    pub fn flags(&mut self, shape: &[usize]) -> Array {
        let (dtype, share) = (self.pick(FLAGS), self.pick(&[0.2, 0.6, 0.9, 0.9]));
        self.array(dtype, shape, |draw| if draw.rng.f64() < share { draw.pick(&[1.0, 1.0, 2.0, -128.0]) } else { 0.0 })
    }

    /// Lengths, offsets, a table or indices, from values in row-major order.
    pub fn integers(&mut self, shape: &[usize], values: impl IntoIterator<Item = i64>) -> Array {
        let values: Vec<f64> = values.into_iter().map(|value| value as f64).collect();
        assert_eq!(values.len(), shape.iter().product());
        Array::laid_out(self.pick(INDICES), self.geometry(shape, false), &values)
    }

    pub fn counts(&mut self, counts: &[usize]) -> Array {
        self.integers(&[counts.len()], counts.iter().map(|&count| count as i64))
    }

    /// `shape` with some of its first `axes` sizes made 1.
    pub fn broadcastable(&mut self, shape: &[usize], axes: usize) -> Vec<usize> {
        shape.iter().enumerate().map(|(axis, &size)| if axis < axes && self.one_in(3) { 1 } else { size }).collect()
    }
}
