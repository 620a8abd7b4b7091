//! Stored weights, and `linear`.

use std::cell::Cell;

use crate::DType::*;
use crate::approx::{Approx, ROUNDING, dot};
use crate::dtype::{FLOATS, SCALES};
use crate::expected::{Answer, Expected};
use crate::stored::scale_value;
use crate::{Array, Case};

/// Past this, f32 may overflow where f64 does not.
pub const WILD: f64 = 1e12;
const E2M1: [f64; 16] = [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.];

/// A stack of `count` matrices of `rows` by `columns` values.
pub struct Weights {
    pub count: usize,
    pub rows: usize,
    pub columns: usize,
    /// Whether a scale that was read is [`WILD`].
    pub is_wild: Cell<bool>,
    stored: Array,
    per_element: usize,
    scales: Option<Scales>,
}

struct Scales {
    values: Array,
    block: [usize; 2],
    /// Equal shares of the rows, each with a grid of its own.
    parts: usize,
}

/// The whole axis, or the power of two that cuts it into `count` blocks.
fn block(length: usize, count: usize) -> usize {
    let fits = |block: &usize| length.div_ceil(*block) == count;
    (0..=20).rev().map(|shift| 1 << shift).find(fits).or((count == 1).then_some(1 << 20)).expect("no block fits")
}

impl Weights {
    /// With 2 `parts`, the upper and the lower half of each matrix were quantised apart.
    pub fn new(weight: &Array, scale: Option<&Array>, parts: usize) -> Self {
        let per_element = match (weight.dtype, scale.map(|scale| scale.of(SCALES).dtype)) {
            (Bf16 | F16 | F32, None) | (F8, Some(_)) | (I8, Some(Bf16 | F16 | F32)) => 1,
            (I8 | U8, Some(E8M0 | U8)) => 2,
            (I32, Some(Bf16 | F16 | F32)) => 8,
            pair => panic!("{pair:?} is no format"),
        };
        let stacked = |array: &Array| if weight.shape().len() == 2 { array.with_axis(0) } else { array.clone() };
        let stored = stacked(weight);
        let [count, rows, elements] = stored.sizes();
        let columns = elements * per_element;
        assert!(count <= 1 << 16 && rows.max(columns) <= 1 << 20 && rows.is_multiple_of(parts));
        let scales = scale.map(|scale| {
            let mut values = stacked(scale);
            if scale.shape().iter().all(|&size| size == 1) {
                (values.geometry.shape, values.geometry.strides) = (vec![count, 1, 1], vec![0; 3]);
            }
            let [matrices, down, across] = values.sizes();
            let parts = if down == 1 { 1 } else { parts };
            let block = [block(rows / parts, down / parts), block(columns, across)];
            assert!(matrices == count && down.is_multiple_of(parts) && block[1] >= 32);
            Scales { values, block, parts }
        });
        Self { count, rows, columns, is_wild: false.into(), stored, per_element, scales }
    }

    fn row(&self, matrix: usize, row: usize) -> Vec<f64> {
        let mut values = self.stored.row(&[matrix, row]);
        if self.per_element > 1 {
            let table = |code: u64| if self.per_element == 2 { E2M1[code as usize] } else { code as f64 - 8.0 };
            let nibble = |column: usize| {
                self.stored.dtype.encode(values[column / self.per_element]) >> (column % self.per_element * 4) & 15
            };
            values = (0..self.columns).map(|column| table(nibble(column))).collect();
        }
        let Some(Scales { values: scales, block, parts }) = &self.scales else { return values };
        let height = self.rows / parts;
        let down = row / height * height.div_ceil(block[0]) + row % height / block[0];
        for (across, values) in values.chunks_mut(block[1]).enumerate() {
            let scale = scale_value(scales.dtype, scales.at(&[matrix, down, across]));
            self.is_wild.set(self.is_wild.get() || scale.abs() > WILD);
            values.iter_mut().for_each(|value| *value *= scale);
        }
        values
    }

    /// The rows of one matrix.
    pub fn matrix(&self, matrix: usize) -> Vec<Vec<f64>> {
        (0..self.rows).map(|row| self.row(matrix, row)).collect()
    }

    /// The columns of a [`Self::matrix`].
    pub fn transpose(&self, rows: &[Vec<f64>]) -> Vec<Vec<f64>> {
        (0..self.columns).map(|column| rows.iter().map(|row| row[column]).collect()).collect()
    }
}

/// A dot product. It is exact, in any order, if every term is a multiple of 2^-6 and their magnitudes add up to less
/// than 2^18. The general bound is too wide to miss one term among thousands.
pub fn product(left: &[f64], right: &[f64]) -> Approx {
    let sum = dot(left, right);
    let is_small = sum.error < (left.len() + 4) as f64 * ROUNDING * f64::from(1 << 18);
    let is_whole = |term: f64| f64::from(term as i32) == term;
    if is_small && left.iter().zip(right).all(|(a, b)| is_whole(a * b * 64.0)) { Approx::exact(sum.value) } else { sum }
}

/// Adds a row of the bias, if there is one.
pub fn add_bias(sums: impl Iterator<Item = Approx>, bias: Option<&Array>, matrix: usize) -> Vec<Approx> {
    match bias {
        Some(bias) => sums.zip(bias.row(&[matrix])).map(|(sum, bias)| sum + Approx::exact(bias)).collect(),
        None => sums.collect(),
    }
}

pub fn linear(case: &Case) -> Answer {
    let (x, weight, transposed) = (case.tensor("x").of(FLOATS), case.tensor("weight"), case.flag("transposed"));
    let (weights, is_batched) = (Weights::new(weight, case.optional("scale"), 1), weight.shape().len() == 3);
    let Weights { count, rows, columns, .. } = weights;
    let [depth, width] = if transposed { [rows, columns] } else { [columns, rows] };
    let leading = x.shape().strip_suffix(&[count, depth][usize::from(!is_batched)..]).expect("x does not fit");
    let tokens: usize = leading.iter().product();
    assert!(tokens < 1 << 31);
    let bias = case.optional("bias").map(|bias| if is_batched { bias.clone() } else { bias.with_axis(0) });
    bias.as_ref().inspect(|bias| _ = bias.of(FLOATS).shaped(&[count, width]));

    let mut out = Expected::filled(x.dtype, &super::ending_in(x.shape(), &[width]), 0.0);
    if out.view.is_empty() {
        return [out].into();
    }
    let (inputs, mut results) = (x.values(), vec![Approx::default(); tokens * count * width]);
    for matrix in 0..count {
        let rows = weights.matrix(matrix);
        let outputs = if transposed { weights.transpose(&rows) } else { rows };
        for line in (0..tokens).map(|token| token * count + matrix) {
            let sums = outputs.iter().map(|weights| product(&inputs[line * depth..][..depth], weights));
            results[line * width..][..width].copy_from_slice(&add_bias(sums, bias.as_ref(), matrix));
        }
    }
    out.put(&[], &results);
    Answer::from([out]).open_if(weights.is_wild.get())
}
