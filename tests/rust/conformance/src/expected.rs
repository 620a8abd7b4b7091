//! What a call must give, and the comparison with what it gave.

use crate::approx::{Approx, UNDERFLOW};
use crate::array::Geometry;
use crate::call::shape_of;
use crate::{Array, Call, DType};

/// One output. Each element must be what a single rounding makes of some value within its bound.
pub struct Expected {
    dtype: DType,
    shape: Vec<usize>,
    /// How `put` and `row` index it.
    pub view: Geometry,
    elements: Vec<Approx>,
    may_be_nan: Vec<bool>,
}

impl Expected {
    pub fn filled(dtype: DType, shape: &[usize], value: f64) -> Self {
        let view = Geometry::contiguous(shape);
        let (elements, may_be_nan) = (vec![Approx::exact(value); view.extent()], vec![false; view.extent()]);
        Self { dtype, shape: shape.into(), view, elements, may_be_nan }
    }

    pub fn zeros_like(array: &Array) -> Self {
        Self::filled(array.dtype, array.shape(), 0.0)
    }

    /// A written argument before the call. Elements of one byte are judged as that byte.
    pub fn unchanged(array: &Array) -> Self {
        let is_byte = array.dtype.size() == 1;
        let value = |value| Approx::exact(if is_byte { (array.dtype.encode(value) as u8).into() } else { value });
        let blank = Self::filled(if is_byte { DType::U8 } else { array.dtype }, array.shape(), 0.0);
        Self { elements: array.values().into_iter().map(value).collect(), ..blank }
    }

    /// An output that was not asked for has shape `[0]`.
    pub fn only_if(self, wanted: bool) -> Self {
        if wanted { self } else { Self::filled(self.dtype, &[0], 0.0) }
    }

    /// Makes the index `[item, token, head]`.
    pub fn in_layout(mut self, layout: i64, heads: usize) -> Self {
        self.view.view_as_bsnd(layout, heads);
        self
    }

    /// So many consecutive elements from `index` on.
    pub fn row(&mut self, index: &[usize], len: usize) -> &mut [Approx] {
        &mut self.elements[self.view.position(index)..][..len]
    }

    pub fn put(&mut self, index: &[usize], values: &[Approx]) {
        self.row(index, values.len()).copy_from_slice(values);
    }

    /// For elements that a NaN elsewhere in their sequence may reach through a weight of zero.
    pub fn allow_nan(&mut self, index: &[usize], len: usize) {
        self.may_be_nan[self.view.position(index)..][..len].fill(true);
    }

    /// As an input of a later call.
    pub fn to_array(&self, dtype: DType) -> Array {
        Array::new(dtype, &self.shape, &self.elements.iter().map(|element| element.value).collect::<Vec<_>>())
    }

    fn admits(&self, at: usize, got: f64, infinite_input: bool) -> bool {
        let Approx { value, error } = self.elements[at];
        if got == value || got.is_nan() && self.may_be_nan[at] {
            return true;
        }
        if value.is_nan() {
            // Which of NaN and infinity an infinite input turns into depends on the order of operations.
            return got.is_nan() || infinite_input && error != 0.0;
        }
        let reach = error + UNDERFLOW;
        !error.is_finite() || (self.dtype.round(value - reach)..=self.dtype.round(value + reach)).contains(&got)
    }
}

/// A rule about all outputs together, for selections that near ties leave open.
type Rule = Box<dyn Fn(&[Vec<f64>])>;

pub struct Answer {
    /// The outputs, and then the written arguments.
    pub outputs: Vec<Expected>,
    pub rule: Option<Rule>,
}

impl<const N: usize> From<[Expected; N]> for Answer {
    fn from(outputs: [Expected; N]) -> Self {
        Self { outputs: outputs.into(), rule: None }
    }
}

impl Answer {
    /// Asks only for the right shapes if the inputs are too wild for any bound.
    pub fn open_if(mut self, is_wild: bool) -> Self {
        self.outputs.iter_mut().filter(|_| is_wild).for_each(|output| output.elements.fill(Approx::ANY));
        Self { rule: self.rule.filter(|_| !is_wild), ..self }
    }

    /// Panics unless the outputs of a call that has run agree.
    pub fn assert_matches(&self, call: &Call, infinite_input: bool) {
        let (written, mut results) = (call.written(), Vec::new());
        assert_eq!(self.outputs.len(), written.len());
        for (number, (expected, bytes)) in self.outputs.iter().zip(written).enumerate() {
            if let Some(spec) = call.specs.get(number) {
                assert_eq!((spec.dtype, &shape_of(spec)), (expected.dtype.to_c(), &expected.shape), "output {number}");
            }
            let values = expected.dtype.to_values(&bytes);
            for (at, &got) in values.iter().enumerate() {
                assert!(
                    expected.admits(at, got, infinite_input),
                    "element {at} of output {number}, {:?}, is {got}, but should be {:?}",
                    expected.shape,
                    expected.elements[at]
                );
            }
            results.push(values);
        }
        self.rule.iter().for_each(|rule| rule(&results));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_rounding_of_the_bounded_value_is_admitted() {
        let mut expected = Expected::filled(DType::Bf16, &[3], f64::NAN);
        expected.put(&[0], &[Approx { value: 1.001, error: 1e-4 }, Approx { value: 1.0039, error: 1e-4 }]);
        let admitted = |at| [1.0, 1.0078125, f64::NAN].map(|got| expected.admits(at, got, false));
        assert_eq!([0, 1, 2].map(admitted), [[true, false, false], [true, true, false], [false, false, true]]);
    }
}
