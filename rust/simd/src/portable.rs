//! Vectors as plain arrays, which the compiler maps to whatever the target always has.

mod decode;

use std::array::from_fn;
use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

use crate::{IntegerDot, Simd, Slot, Vector};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Portable<const N: usize, const PAIRS: bool = false>;

#[derive(Clone, Copy)]
pub struct Lanes<const N: usize>([f32; N]);

impl<const N: usize> Lanes<N> {
    #[inline(always)]
    fn each(lane: impl Fn(usize) -> f32) -> Self {
        let mut lanes = [0.0; N];
        for (at, value) in lanes.iter_mut().enumerate() {
            *value = lane(at);
        }
        Self(lanes)
    }

    /// The low and the high bf16 of each lane.
    #[inline]
    fn halves(self) -> [Self; 2] {
        [16, 0].map(|shift| Self::each(|at| f32::from_bits(self.0[at].to_bits() << shift & 0xffff_0000)))
    }
}

impl<const N: usize, const PAIRS: bool> crate::Sealed for Portable<N, PAIRS> {}

impl<const N: usize, const PAIRS: bool> Simd for Portable<N, PAIRS> {
    type V = Lanes<N>;
    const LANES: usize = N;
    const TILE_VECTORS: usize = if N == 16 { 4 } else { 2 };
    const PAIRS: bool = PAIRS;

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Lanes<N> {
        Lanes([value; N])
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> Lanes<N> {
        Lanes(*values.first_chunk().expect("a whole vector"))
    }

    #[inline(always)]
    fn load_bf16(self, bits: &[u16]) -> Lanes<N> {
        let bits = &bits[..N];
        Lanes::each(|at| f32::from_bits(u32::from(bits[at]) << 16))
    }

    #[inline]
    fn load_f16(self, bits: &[u16]) -> Lanes<N> {
        Lanes::each(|at| f16::from_bits(bits[at]).to_f32())
    }

    #[inline]
    fn load_split_bf16(self, bits: &[u16]) -> [Lanes<N>; 2] {
        let bits = &bits[..2 * N];
        [0, 1].map(|half| Lanes::each(|at| f32::from_bits(u32::from(bits[2 * at + half]) << 16)))
    }

    #[inline]
    fn load_f8(self, bits: &[u8]) -> [Lanes<N>; 2] {
        [&bits[..N], &bits[N..2 * N]].map(|bits| {
            Lanes::each(|at| {
                let fields = (i16::from(bits[at] as i8) << 7) as u16;
                f16::from_bits(fields ^ fields.wrapping_add(0x80) & 0x4000).to_f32()
            })
        })
    }

    #[inline]
    fn sum_each(self, vector: impl Fn(usize) -> Lanes<N>) -> Lanes<N> {
        Lanes::each(|at| vector(at).sum())
    }

    #[inline(always)]
    fn dot_step(self, left: Lanes<N>, right: Lanes<N>, sum: Lanes<N>) -> Lanes<N> {
        if !PAIRS {
            return left.mul_add(right, sum);
        }
        let ([left_low, left_high], [right_low, right_high]) = (left.halves(), right.halves());
        left_low.mul_add(right_low, left_high.mul_add(right_high, sum))
    }

    #[inline]
    fn transpose(self, row: impl Fn(usize) -> Lanes<N>, mut put: impl FnMut(usize, Lanes<N>)) {
        let rows: [_; N] = from_fn(row);
        for column in 0..N {
            put(column, Lanes::each(|at| rows[at].0[column]));
        }
    }
}

macro_rules! lanewise {
    ($($trait:ident $method:ident),+) => {$(
        impl<const N: usize> $trait for Lanes<N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self::each(|at| self.0[at].$method(other.0[at]))
            }
        }
    )+};
}
lanewise!(Add add, Sub sub, Mul mul, Div div);

impl<const N: usize> Vector for Lanes<N> {
    #[inline(always)]
    fn constant(self, value: f32) -> Self {
        Self([value; N])
    }

    #[inline(always)]
    fn store(self, values: &mut [f32]) {
        values[..N].copy_from_slice(&self.0);
    }

    #[inline]
    fn store_bf16(self, bits: &mut [u16]) {
        bits[..N].copy_from_slice(&self.0.map(|value| bf16::from_f32(value).to_bits()));
    }

    #[inline]
    fn store_f16(self, bits: &mut [u16]) {
        bits[..N].copy_from_slice(&self.0.map(|value| f16::from_f32(value).to_bits()));
    }

    /// Not fused: without the instruction, `f32::mul_add` is a slow library call.
    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        other.if_less(self, self, other)
    }

    #[inline(always)]
    fn abs(self) -> Self {
        Self::each(|at| self.0[at].abs())
    }

    #[inline(always)]
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self {
        Self::each(|at| if self.0[at] < other.0[at] { then.0[at] } else { otherwise.0[at] })
    }

    #[inline(always)]
    fn less_bits(self, other: Self) -> u16 {
        (0..N).fold(0, |bits, at| bits | u16::from(self.0[at] < other.0[at]) << at)
    }

    #[inline(always)]
    fn keep_lanes(self, bits: u16) -> Self {
        Self::each(|at| if bits >> at & 1 == 1 { self.0[at] } else { 0.0 })
    }

    #[inline(always)]
    fn low_bits_to_exponent(self) -> Self {
        Self::each(|at| f32::from_bits(self.0[at].to_bits() << 23))
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        self.0.iter().sum()
    }
}

/// With 16 lanes it stands in for VNNI.
impl<const N: usize> IntegerDot for Portable<N> {
    type Simd = Self;
    const SLOT: Slot = if N == 16 { Slot::RaisedBytes } else { Slot::Words };

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        Simd::enter(self, kernel)
    }

    #[inline]
    fn step(self, left: Lanes<N>, right: Lanes<N>, sum: Lanes<N>) -> Lanes<N> {
        Lanes::each(|at| {
            let [left, right, sum] = [left.0[at], right.0[at], sum.0[at]].map(|lane| lane.to_bits() as i32);
            let byte = |shift: i32| i32::from((left >> shift) as u8) * i32::from((right >> shift) as i8);
            let products = match Self::SLOT {
                Slot::Words => i32::from(left as i16) * i32::from(right as i16) + (left >> 16) * (right >> 16),
                _ => byte(0) + byte(8) + byte(16) + byte(24),
            };
            f32::from_bits((sum + products) as u32)
        })
    }

    #[inline]
    fn finish(self, sum: Lanes<N>, excess: Lanes<N>) -> Lanes<N> {
        Lanes::each(|at| (sum.0[at].to_bits() as i32 - excess.0[at].to_bits() as i32) as f32)
    }
}
