//! A row of f32 to int8 or e4m3 and a scale for each tile, bit for bit as the engines' quantisers do it.

use mie_core::DType;
use mie_simd::{Simd, Vector};

const SIGN: u32 = 1 << 31;
const EXPONENT: u32 = 0x7f80_0000;

#[derive(Clone, Copy)]
pub struct Quantiser {
    pub dtype: DType,
    pub scale_dtype: DType,
    pub round_scale: bool,
    pub min_amax: f32,
}

/// For a value that is not NaN.
#[inline(always)]
fn to_int8(value: f32) -> u8 {
    // Adding 1.5 * 2^23 leaves the nearest even integer in the low bits.
    let size = f32::from_bits((value.to_bits() & !SIGN).min(127f32.to_bits()));
    (size.copysign(value) + 12_582_912.0).to_bits() as u8
}

/// Raises a scale to one that f16 holds, where rounding it afterwards would lose more than the last place.
#[inline(always)]
fn within_f16(scale: f32) -> f32 {
    const STEP: f32 = 1.0 / (1 << 24) as f32;
    match scale {
        _ if scale < 1024.0 * STEP => (scale / STEP).ceil() * STEP,
        ..=65504.0 => scale,
        _ => f32::NAN,
    }
}

/// Not finite if any value is not.
#[inline(always)]
pub fn largest_size(tile: &[f32]) -> f32 {
    // As bits, NaN is larger than all else.
    f32::from_bits(tile.iter().fold(0, |most, value| most.max(value.to_bits() as i32 & i32::MAX)) as u32)
}

impl Quantiser {
    /// Divides each of as many tiles as there are `scales` by its scale, and fills the start of `out`.
    #[inline(always)]
    pub fn quantise<S: Simd>(&self, simd: S, row: &mut [f32], scales: &mut [f32], out: &mut [u8]) {
        let (size, is_int8) = (row.len() / scales.len(), self.dtype == DType::I8);
        // All the scales first, so that their long chains overlap.
        for (tile, scale) in row.chunks_exact(size).zip(&mut *scales) {
            let largest = largest_size(tile);
            *scale = match largest.max(self.min_amax) * if is_int8 { 1.0 / 127.0 } else { 1.0 / 448.0 } {
                _ if !largest.is_finite() => f32::NAN,
                ..f32::MIN_POSITIVE => 0.0,
                exact if self.round_scale => f32::from_bits((exact.to_bits() + 0x7f_ffff) & EXPONENT),
                exact => exact,
            };
            if self.scale_dtype == DType::F16 {
                *scale = within_f16(*scale);
            }
        }
        for (tile, &scale) in row.chunks_exact_mut(size).zip(&*scales) {
            if scale == 0.0 || scale.is_nan() {
                tile.fill(0.0);
                continue;
            }
            // Only a power of two has a reciprocal that gives the true quotient.
            let (mut vectors, divisor, reciprocal) =
                (tile.chunks_exact_mut(S::LANES), simd.splat(scale), simd.splat(scale.recip()));
            for values in &mut vectors {
                if self.round_scale { simd.load(values) * reciprocal } else { simd.load(values) / divisor }
                    .store(values);
            }
            vectors.into_remainder().iter_mut().for_each(|value| *value /= scale);
        }
        if is_int8 {
            out.iter_mut().zip(&*row).for_each(|(out, &value)| *out = to_int8(value));
        } else {
            simd.narrow_f8(row, out);
        }
    }
}
