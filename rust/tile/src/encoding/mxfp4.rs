//! MXFP4: e2m1 values under scales that are powers of two.

use mie_core::decode_e8m0;
use mie_simd::{Decode, Halves, NibbleTable, STEP};

use super::Weight;

pub const E2M1: [f32; 16] = [0., 0.5, 1., 1.5, 2., 3., 4., 6., -0., -0.5, -1., -1.5, -2., -3., -4., -6.];

/// A table for each scale, which then costs no multiplication.
static TABLES: [NibbleTable; 256] = {
    let (mut tables, mut scale) = ([NibbleTable::new(E2M1); 256], 0);
    while scale < 256 {
        let (mut values, mut code) = ([f32::NAN; 16], 0);
        while code < 16 && scale < 255 {
            values[code] = E2M1[code] * decode_e8m0(scale as u8);
            code += 1;
        }
        tables[scale] = NibbleTable::new(values);
        scale += 1;
    }
    tables
};

#[derive(Clone, Copy)]
pub struct Mxfp4;

impl Weight for Mxfp4 {
    type Step = [u8; STEP / 2];
    type Scale = u8;
    const LOOKS_UP: bool = true;

    #[inline(always)]
    fn ways<S: Decode>() -> usize {
        S::NIBBLE_WAYS
    }

    #[inline(always)]
    fn vector<S: Decode>(simd: S, step: &Self::Step, _: &Halves, scale: u8, at: usize) -> S::V {
        simd.nibble_vector(step, &TABLES[usize::from(scale)], at)
    }
}
