//! A norm, a quantiser and an exact int8 product, rounded where the vendor's kernel rounds.

use std::ops::Range;

use mie_core::DType;
use mie_core::ops::mla_process::{EPSILON, Projection};
use mie_simd::{Isa, Simd, dispatch};
use mie_tile::{Arena, Codes, ExactProduct, Grid, pieces, round_row};

use crate::rows::{MAX_ROWS, largest_size};
use crate::shared::squares::sum_of_squares;

/// Adding this leaves the nearest even integer in the low bits.
const ROUND: f32 = 12_582_912.0;

pub fn normalise(isa: Isa, row: &mut [f32], gamma: &[f32]) {
    let factor = (sum_of_squares(isa, row) / row.len() as f64 + EPSILON).sqrt().recip() as f32;
    row.iter_mut().zip(gamma).for_each(|(value, gain)| *value = *value * factor * gain);
}

/// One projection, with the tokens that are on their way through it.
pub struct Projector<'a> {
    isa: Isa,
    projection: &'a Projection<'a>,
    /// The rows gamma and beta.
    affine: Grid<'a>,
    one_token: &'a mut [i8],
    codes: Codes<'a>,
    /// What multiplies each token's sums. It is NaN where a code would be.
    factors: [f32; MAX_ROWS],
}

/// The scratch of one worker's products.
pub struct Scaler<'a> {
    product: ExactProduct<'a>,
    /// Of the results.
    dtype: DType,
}

impl<'a> Scaler<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa, tokens: usize, dtype: DType) -> Self {
        Self { product: ExactProduct::new(arena, isa, tokens), dtype }
    }
}

impl<'a> Projector<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa, projection: &'a Projection<'a>, tokens: usize) -> Self {
        let width = projection.gamma.size(0);
        let (affine, codes) = (Grid::new(arena, 2, width), Codes::new(arena, isa, [tokens, width]));
        Self { isa, projection, affine, one_token: arena.slice(&[width]), codes, factors: [0.0; MAX_ROWS] }
    }

    /// Makes room for so many tokens.
    pub fn restart(&mut self, tokens: usize) {
        self.affine.load(self.isa, self.projection.gamma.line(0));
        self.affine.from(1, 0).load(self.isa, self.projection.beta.line(0));
        self.codes.restart(tokens);
    }

    /// Takes in the start of `row`, and spoils it.
    pub fn quantise(&mut self, token: usize, row: &mut [f32]) {
        #[inline(always)]
        fn quantise<S: Simd>(simd: S, own: &mut Projector, token: usize, row: &mut [f32]) {
            row.iter_mut().zip(own.affine.at(1, 0)).for_each(|(value, beta)| *value += beta);
            let (scale, offset, factor) = match &own.projection.calibration {
                Some(given) => (given.scale.line(0).float(0, 0), given.offset.line(0).float(0, 0), 1.0),
                None => {
                    let step = largest_size(row) / 127.0;
                    (if step == 0.0 { 1.0 } else { step }, 0.0, step)
                }
            };
            row.iter_mut().for_each(|value| *value = *value / scale + offset);
            round_row(simd, DType::F16, row);
            let mut has_nan = false;
            for (code, value) in own.one_token.iter_mut().zip(&*row) {
                has_nan |= value.is_nan();
                *code = (value.clamp(-128.0, 127.0) + ROUND).to_bits() as i8;
            }
            own.codes.set(token, own.one_token);
            own.factors[token] = if has_nan { f32::NAN } else { factor };
        }
        let row = &mut row[..self.one_token.len()];
        normalise(self.isa, row, self.affine.at(0, 0));
        dispatch!(self.isa, quantise(self, token, row));
    }

    /// Gives each token a row of `out`: its results for `rows` of the weight.
    pub fn multiply(&self, scaler: &mut Scaler, rows: Range<usize>, out: &mut Grid) {
        #[inline(always)]
        fn scale<S: Simd>(simd: S, sums: &[i32], by_row: (&[f64], &[f32]), by_token: (f32, DType), out: &mut [f32]) {
            let ((biases, descales), (factor, dtype)) = (by_row, by_token);
            for (((out, &sum), bias), descale) in out.iter_mut().zip(sums).zip(biases).zip(descales) {
                *out = (f64::from(sum) + bias) as f32 * descale * factor;
            }
            round_row(simd, dtype, out);
        }
        let Projection { weight, descale, calibration, .. } = self.projection;
        let (mut biases, mut descales) = ([0.0; ExactProduct::BAND], [0.0; ExactProduct::BAND]);
        for band in pieces(rows.clone(), ExactProduct::BAND) {
            let given = descale.line(0).slice_columns(band.clone());
            if given.dtype() == DType::I64 {
                descales.iter_mut().zip(given.ints(0)).for_each(|(out, bits)| *out = f32::from_bits(bits as u32));
            } else {
                Grid::over(&mut descales).load(self.isa, given);
            }
            if let Some(calibration) = calibration {
                let given = calibration.bias.line(0).slice_columns(band.clone());
                biases.iter_mut().zip(given.ints(0)).for_each(|(out, bias)| *out = bias as f64);
            }
            for (token, sums) in scaler.product.multiply(&self.codes, weight, band.clone()).iter().enumerate() {
                let out = &mut out.at_mut(token, band.start - rows.start)[..band.len()];
                dispatch!(self.isa, scale(sums, (&biases, &descales), (self.factors[token], scaler.dtype), out));
            }
        }
    }
}
