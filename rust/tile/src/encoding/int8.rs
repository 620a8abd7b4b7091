//! `int8`.

use bytemuck::cast_slice_mut;
use mie_core::{Matrix, Row};
use mie_simd::{Decode, Halves, STEP, Simd, Slot};

use super::Weight;
use super::element::MAX_STEP;
use super::quantised::Quantised;

#[derive(Clone, Copy)]
pub struct Int8;

impl Quantised for Int8 {
    type Bits = i8;
    const UNIT: f32 = 1.0;

    #[inline(always)]
    fn load_times<S: Simd>(simd: S, step: &[i8], factor: f32) -> [S::V; 2] {
        let mut floats = [0.0; MAX_STEP];
        for (float, &value) in floats.iter_mut().zip(&step[..2 * S::LANES]) {
            *float = f32::from(value) * factor;
        }
        [simd.load(&floats), simd.load(&floats[S::LANES..])]
    }
}

impl Weight for Int8 {
    type Step = [i8; STEP];
    type Scale = f32;

    #[inline(always)]
    fn vector<S: Decode>(simd: S, step: &Self::Step, _: &Halves, scale: f32, at: usize) -> S::V {
        simd.load_i8(&step[at * S::LANES..]) * simd.splat(scale)
    }
}

/// Fills `out` with a row for the integer tile, raised by 128 if `flip` is 0x80, and zeros after it.
#[inline(always)]
pub fn pack_row(slot: Slot, flip: u8, source: &Matrix, row: usize, out: &mut [f32]) {
    #[inline(always)]
    fn fill<T: Copy + Default>(source: &Matrix, row: usize, out: &mut [T], pack: impl Fn(i8) -> T + Copy) {
        let (out, rest) = out.split_at_mut(source.columns());
        rest.iter_mut().take(3).for_each(|rest| *rest = T::default());
        let Row::I8(values) = source.row(row) else {
            return out.iter_mut().zip(source.ints(row)).for_each(|(out, value)| *out = pack(value as i8));
        };
        let ((whole, last), (whole_out, last_out)) = (values.as_chunks::<32>(), out.as_chunks_mut::<32>());
        for (out, &values) in whole_out.iter_mut().zip(whole) {
            out.iter_mut().zip(values).for_each(|(out, value)| *out = pack(value));
        }
        last_out.iter_mut().zip(last).for_each(|(out, &value)| *out = pack(value));
    }
    match slot {
        Slot::Words => fill(source, row, cast_slice_mut(out), i16::from),
        _ => fill(source, row, cast_slice_mut(out), |value| value as u8 ^ flip),
    }
}
