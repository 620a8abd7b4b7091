//! Stored weights, lane by lane.

use super::{Lanes, Portable};
use crate::decode::rough_e8m0;
use crate::{Decode, NibbleTable, STEP, Vector};

impl<const N: usize> Decode for Portable<N> {
    #[inline]
    fn load_i8(self, values: &[i8]) -> Lanes<N> {
        let values = &values[..N];
        Lanes::each(|at| values[at].into())
    }

    #[inline]
    fn nibble_vector(self, bytes: &[u8; STEP / 2], table: &NibbleTable, at: usize) -> Lanes<N> {
        let bytes = &bytes[at / 2 * N..][..N];
        Lanes::each(|lane| table.values[usize::from(bytes[lane] >> (at % 2 * 4) & 15)])
    }

    #[inline]
    fn sum_four(self, vectors: [Lanes<N>; 4]) -> [f32; 4] {
        vectors.map(Vector::sum)
    }

    #[inline]
    fn dot_nibbles(self, bytes: &[u8], table: &[u8; 16], factors: [Lanes<N>; 2]) -> Lanes<N> {
        Lanes::each(|at| {
            let term = |column: usize| {
                let code = bytes[4 * at + column / 2] >> (column % 2 * 4) & 15;
                let factor = factors[column % 2].0[at].to_bits().to_le_bytes()[column / 2] as i8;
                i32::from(table[usize::from(code)]) * i32::from(factor)
            };
            (0..8).map(term).sum::<i32>() as f32
        })
    }

    #[inline]
    fn load_fourfold(self, values: &[f32]) -> Lanes<N> {
        Lanes::each(|at| values[at / 4])
    }

    #[inline]
    fn load_fourfold_e8m0(self, bytes: &[u8]) -> Lanes<N> {
        Lanes::each(|at| rough_e8m0(bytes[at / 4]))
    }
}
