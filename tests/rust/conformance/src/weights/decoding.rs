//! What each stored code stands for, and how far a NaN reaches.

use super::{STORAGES, draw_f32, linear};
use crate::DType::{self, *};
use crate::check::check_against_reference;
use crate::{Array, Call, Case, Operator, Threads};

/// A step of the kernels, so that each code can be put in each lane.
const STEP: usize = 32;

/// A weight as bytes, since not every e4m3 byte has an f64 of its own, and the rows that it stands for.
struct Coded {
    dtype: DType,
    bytes: Array,
    scale: Array,
    values: Vec<Vec<f64>>,
}

fn table<T>([rows, columns]: [usize; 2], entry: impl Fn(usize, usize) -> T) -> Vec<Vec<T>> {
    (0..rows).map(|row| (0..columns).map(|column| entry(row, column)).collect()).collect()
}

fn matrix(dtype: DType, shape: [usize; 2], entry: impl Fn(usize, usize) -> f64) -> Array {
    Array::new(dtype, &shape, &table(shape, entry).concat())
}

impl Coded {
    /// `code` gives a byte or a nibble, and `scale` has blocks of `block`.
    fn new(
        dtype: DType,
        shape: [usize; 2],
        code: impl Fn(usize, usize) -> usize,
        scale: Array,
        block: [usize; 2],
    ) -> Self {
        let is_nibbles = [U8, I32].contains(&dtype);
        let value = |code: usize| match dtype {
            U8 => [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code % 8] * [1.0, -1.0][code / 8],
            I32 => code as f64 - 8.0,
            _ => dtype.decode(code as u64),
        };
        let byte = |row, at| if is_nibbles { code(row, 2 * at) | code(row, 2 * at + 1) << 4 } else { code(row, at) };
        let bytes = matrix(U8, [shape[0], shape[1] >> u8::from(is_nibbles)], |row, at| byte(row, at) as f64);
        let values =
            table(shape, |row, column| value(code(row, column)) * scale.at(&[row / block[0], column / block[1]]));
        Self { dtype, bytes, scale, values }
    }

    /// Multiplies the weight by tokens that each select one term of the sums.
    fn select(&self, terms: &[usize], transposed: bool) -> Vec<f64> {
        let (mut case, shape) = (Case::new(Operator::named("linear")), [self.values.len(), self.values[0].len()]);
        let x = matrix(F32, [terms.len(), shape[usize::from(!transposed)]], |token, at| f64::from(at == terms[token]));
        let weight = if self.dtype == I32 {
            let bytes = U8.to_bytes(self.bytes.values().into_iter());
            Array::new(I32, &[shape[0], shape[1] / 8], &I32.to_values(&bytes))
        } else {
            self.bytes.clone()
        };
        case.set("x", x).set("weight", weight).set("scale", self.scale.clone()).set("transposed", transposed);
        let mut call = Call::without_outputs(&case, 0);
        // SAFETY: the call keeps its descriptions, and the dtype's size stays the same.
        unsafe { (*call.input("weight")).dtype = self.dtype.to_c() };
        call.provide_outputs(call.describe().expect("the call is valid"));
        F32.to_values(&call.results(Threads::Own(1))[0])
    }

    /// Each selected weight comes out exactly, unless any term of its sum is NaN. Every kernel for few tokens runs too.
    fn check(&self, transposed: bool) {
        let [rows, columns] = [self.values.len(), self.values[0].len()];
        let turned = transposed.then(|| table([columns, rows], |column, row| self.values[row][column]));
        let sums = turned.as_ref().unwrap_or(&self.values);
        let spoiled: Vec<_> = sums.iter().map(|terms| terms.iter().any(|term| term.is_nan())).collect();
        let all: Vec<_> = (0..sums[0].len().min(STEP)).collect();
        for terms in [&all[..], &all[5..6], &all[26..28], &all[..3]] {
            for (at, got) in self.select(terms, transposed).into_iter().enumerate() {
                let (term, output) = (terms[at / sums.len()], at % sums.len());
                let wanted = if spoiled[output] { f64::NAN } else { sums[output][term] };
                let is_flushed = got == 0.0 && wanted.abs() < f32::MIN_POSITIVE.into();
                assert!(
                    got == wanted || is_flushed || got.is_nan() && wanted.is_nan(),
                    "{:?} under {:?}, transposed {transposed}, {} tokens: {got} is not {wanted} at {output}, {term}",
                    self.dtype,
                    self.scale,
                    terms.len()
                );
            }
        }
    }
}

/// A scale of 2 in blocks that put it on the sums, on the values and on the tokens.
fn scales_of_bytes([rows, columns]: [usize; 2]) -> [(Array, [usize; 2]); 3] {
    [[1, columns], [1, STEP], [128, STEP]]
        .map(|block| (Array::new(F32, &[rows.div_ceil(block[0]), columns.div_ceil(block[1])], &[2.0]), block))
}

pub fn every_code_decodes_exactly() {
    for (shape, transposed) in [([256, 2 * STEP], false), ([STEP, 256], true)] {
        for dtype in [F8, I8] {
            let finite = |row, column| Some((row + column) % 256).filter(|byte| dtype == I8 || byte & 0x7f != 0x7f);
            for (scale, block) in scales_of_bytes(shape) {
                Coded::new(dtype, shape, |row, column| finite(row, column).unwrap_or(0), scale, block)
                    .check(transposed);
            }
        }
        let scale = Array::new(Bf16, &[shape[0], shape[1] / STEP], &[0.75, -3.0, 1.0]);
        Coded::new(I32, shape, |row, column| (row + column) % 16, scale, [1, STEP]).check(transposed);

        // The selected terms have every finite e8m0 as a scale. Under the largest, only small values stay finite.
        let exponent = |row: usize, block: usize| (row + STEP * block) % 255;
        let scale = |blocks| matrix(E8M0, [shape[0], blocks], |row, block| E8M0.decode(exponent(row, block) as u64));
        let mask = |row, column| if exponent(row, column / STEP) > 252 { 0b1011 } else { 0b1111 };
        let nibble = |row, column| (row + column) & mask(row, column);
        Coded::new(U8, shape, nibble, scale(shape[1] / STEP), [1, STEP]).check(transposed);
        let below_two = |row, column| (0x30 + (row + column) % 16) | (column % 2) << 7;
        Coded::new(F8, shape, below_two, scale(shape[1] / STEP), [1, STEP]).check(transposed);
        Coded::new(F8, shape, below_two, scale(1), [1, shape[1]]).check(transposed);
    }
}

pub fn a_nan_byte_spoils_only_its_own_outputs() {
    let shape = [133, 40];
    // Alone, so that no other NaN gives one away: even and odd columns, a step that is not whole, and the last row.
    for (at, (place, nan)) in
        [([3, 4], 0x7f), ([64, 31], 0xff), ([130, 33], 0x7f), ([132, 38], 0xff)].into_iter().enumerate()
    {
        let byte = |row, column| if [row, column] == place { nan } else { 0x7e - (row + column) % 0x7f };
        for (kind, (scale, block)) in scales_of_bytes(shape).into_iter().enumerate() {
            let coded = Coded::new(F8, shape, byte, scale, block);
            coded.check(false);
            // The transposed product treats all blocks alike.
            if kind == at % 3 {
                coded.check(true);
            }
        }
    }
}

pub fn a_nan_scale_spoils_only_its_own_outputs() {
    for (seed, storage) in STORAGES.into_iter().enumerate().filter(|(_, storage)| storage.1.is_some()) {
        let rows = if storage.1.is_some_and(|(_, block)| block[0] > 1) { 132 } else { 12 };
        for (tokens, transposed) in [(1, false), (3, false), (1, true), (4, true)] {
            let case = linear(&mut draw_f32(seed, false), storage, [tokens, rows, 136], transposed);
            let (_shown, scale) = (case.shown_on_failure(seed as u64), case.tensor("scale"));
            let spoiled = if tokens == 1 { scale.storage.len() - 1 } else { 0 };
            scale.storage[spoiled].value.set(if scale.dtype == U8 { 255.0 } else { f64::NAN });
            let (_, bits) = check_against_reference(&case);
            assert!(F32.to_values(&bits[0]).iter().any(|value| value.is_nan()));
        }
    }
}
