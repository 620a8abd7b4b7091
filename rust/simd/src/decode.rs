//! Stored weights into vectors, a step at a time, in whatever order of columns is cheapest.

use crate::Simd;

/// Weights in a step. No block of scales is narrower.
pub const STEP: usize = 32;

/// A step on its way through f16.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct Halves(pub(crate) [u16; STEP]);

// SAFETY: it is integers alone, and they fill its alignment.
unsafe impl bytemuck::Zeroable for Halves {}
// SAFETY: as for `Zeroable`.
unsafe impl bytemuck::Pod for Halves {}

/// A method with an `at` gives that vector of a step. Once inlined, the vectors share what work they can.
///
/// An order is a number of *ways*: every two vectors' columns are dealt into that many piles, which lie one after another.
/// So 1 is the stored order, and 2 gives the even columns and then the odd.
pub trait Decode: Simd {
    const F8_WAYS: usize = 1;
    /// That of [`Self::int4_vector`] is always 2.
    const NIBBLE_WAYS: usize = 2;

    fn load_i8(self, values: &[i8]) -> Self::V;

    /// Prepares a step for [`Self::f8_vector`]. A NaN either stays one, or sets a byte of `lost` to all ones for good.
    #[inline(always)]
    fn stage_f8(self, _bits: &[u8; STEP], _staged: &mut Halves, _lost: &mut Self::V) {}

    /// e4m3, as small as [`Simd::load_f8`] gives it.
    #[inline(always)]
    fn f8_vector(self, bits: &[u8; STEP], _staged: &Halves, at: usize) -> Self::V {
        self.load_f8(&bits[at / 2 * 2 * Self::LANES..])[at % 2]
    }

    /// Each nibble's entry in `table`. A byte's low nibble is its first column.
    fn nibble_vector(self, bytes: &[u8; STEP / 2], table: &NibbleTable, at: usize) -> Self::V;

    /// Prepares a step for [`Self::int4_vector`].
    #[inline(always)]
    fn stage_int4(self, _bytes: &[u8; STEP / 2], _staged: &mut Halves) {}

    /// Each nibble less 8, times `scale`.
    #[inline(always)]
    fn int4_vector(self, bytes: &[u8; STEP / 2], _staged: &Halves, scale: f32, at: usize) -> Self::V {
        self.nibble_vector(bytes, &INT4, at) * self.splat(scale)
    }

    /// The sum of each vector's lanes, in an order that is the same for all four.
    fn sum_four(self, vectors: [Self::V; 4]) -> [f32; 4];

    /// In each lane, the dot product of 8 nibbles' entries in `table`, which are at most 31, with 8 int8: four in the
    /// first vector for the low nibbles, and four in the second for the high.
    fn dot_nibbles(self, bytes: &[u8], table: &[u8; 16], factors: [Self::V; 2]) -> Self::V;

    /// A quarter of a vector of values, each in four lanes.
    fn load_fourfold(self, values: &[f32]) -> Self::V;

    /// The same for e8m0, within 2^-16 of each. The byte also goes into the fraction, so that 255 is NaN and 0 is zero.
    fn load_fourfold_e8m0(self, bytes: &[u8]) -> Self::V;
}

/// What the 16 nibbles stand for. bf16 holds each value exactly.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct NibbleTable {
    pub(crate) values: [f32; 16],
    /// Their low and their high bytes as bf16.
    pub(crate) bytes: [[u8; 16]; 2],
}

impl NibbleTable {
    pub const fn new(values: [f32; 16]) -> Self {
        let (mut bytes, mut code) = ([[0; 16]; 2], 0);
        while code < 16 {
            [_, _, bytes[0][code], bytes[1][code]] = values[code].to_bits().to_le_bytes();
            code += 1;
        }
        Self { values, bytes }
    }
}

/// One lane of [`Decode::load_fourfold_e8m0`].
#[inline(always)]
pub(crate) fn rough_e8m0(byte: u8) -> f32 {
    f32::from_bits(u32::from_le_bytes([byte, 0, 0, byte]) >> 1)
}

pub(crate) static INT4: NibbleTable =
    NibbleTable::new([-8., -7., -6., -5., -4., -3., -2., -1., 0., 1., 2., 3., 4., 5., 6., 7.]);
