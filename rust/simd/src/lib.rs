//! Vectors of f32 over the instruction set that the machine has.
//!
//! A token, such as [`Avx2`], exists only if the CPU supports it, and a vector can only be made from a token. That is
//! what makes their methods safe. A kernel is an `#[inline(always)]` function generic over [`Simd`], called through
//! [`dispatch!`], which compiles it once for each instruction set.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod decode;
mod environment;
mod integer;
mod isa;
mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod sealed {
    pub trait Sealed {}
}
#[cfg(test)]
mod tests;

use std::ops::{Add, Div, Mul, Sub};

#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub use avx512::Avx512;
pub use decode::{Decode, Halves, NibbleTable, STEP};
pub use environment::DefaultModes;
pub use integer::{IntegerDot, IntegerIsa, Slot, VectorOf};
pub use isa::Isa;
pub use math::{Bundle, exp, ln};
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
use sealed::Sealed;

/// A closure that is always inlined, as it must be to take on its kernel's instruction set. Rust allows this only
/// as a call's argument, so one that needs a name goes through `identity`.
#[macro_export]
macro_rules! inlined {
    ($($closure:tt)+) => { #[inline(always)] $($closure)+ };
}

/// The most lanes that any vector has.
pub const MAX_LANES: usize = 16;
pub const CACHE_LINE_BYTES: usize = 64;
/// The exponent's bias is 8 higher in f16 than in e4m3.
pub const F8_SHORTFALL: f32 = 256.0;

/// An instruction set. Loads and stores take the first `LANES` elements of a slice, and panic if it is shorter.
///
/// Unsafe code trusts its methods, so no other crate can implement it.
pub trait Simd: Sealed + Copy + 'static {
    type V: Vector;
    const LANES: usize;
    /// Vectors across the register tile: 2 with 16 registers, 4 with 32.
    const TILE_VECTORS: usize;
    /// Whether [`Self::dot_step`] reads each lane of its operands as a pair of bf16. See [`dispatch_pairs!`].
    const PAIRS: bool = false;

    /// Runs `kernel` with this instruction set enabled. Only code that is inlined into it benefits.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::V;
    fn load(self, values: &[f32]) -> Self::V;
    fn load_bf16(self, bits: &[u16]) -> Self::V;
    fn load_f16(self, bits: &[u16]) -> Self::V;
    /// Twice `LANES` of bf16, as the even and the odd ones.
    fn load_split_bf16(self, bits: &[u16]) -> [Self::V; 2];

    /// Twice `LANES` of e4m3, each [`F8_SHORTFALL`] times too small, as they pass through f16 with their fields unchanged.
    ///
    /// A byte, sign-extended and shifted by 7, has its sign in the exponent's top bit too. Adding 1 to the byte carries
    /// into that bit only for a NaN, so an exclusive or with the sum's bit clears it for numbers and sets it for NaN.
    fn load_f8(self, bits: &[u8]) -> [Self::V; 2];

    /// Rounds `values`, none of which is NaN, to e4m3 at the start of `bits`: to nearest even, and to at most 448.
    #[inline(always)]
    fn narrow_f8(self, values: &[f32], bits: &mut [u8]) {
        narrow_each_f8(values, bits);
    }

    /// Lane `i` is the sum of the lanes of `vector(i)`, added in an order that is the same for every `i`.
    fn sum_each(self, vector: impl Fn(usize) -> Self::V) -> Self::V;

    /// Adds each lane's product to `sum`, or both products of its pairs. Those are exact, and each addition rounds as a
    /// fused multiply-add would, except that subnormals may count as zero.
    #[inline(always)]
    fn dot_step(self, left: Self::V, right: Self::V, sum: Self::V) -> Self::V {
        left.mul_add(right, sum)
    }

    /// Transposes the square whose rows are `row(0..LANES)`, and hands each result to `put` with its number.
    fn transpose(self, row: impl Fn(usize) -> Self::V, put: impl FnMut(usize, Self::V));
}

pub trait Vector:
    Copy + 'static + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// `splat` for code that has a vector but no token.
    fn constant(self, value: f32) -> Self;

    /// The same vector, finished before any later load. Where a tile needs every register, a load that the optimiser
    /// moved up would spill a sum.
    #[inline(always)]
    fn settled(self) -> Self {
        self
    }

    fn store(self, values: &mut [f32]);
    /// Both round to nearest even, and keep NaN.
    fn store_bf16(self, bits: &mut [u16]);
    fn store_f16(self, bits: &mut [u16]);
    /// [`Self::store_bf16`] for this vector and the next. Their halves fill a register, so rounding can cost half as much.
    #[inline(always)]
    fn store_two_bf16(self, next: Self, bits: &mut [u16]) {
        store_each_bf16(self, next, bits);
    }

    /// Undoes [`Simd::load_split_bf16`], rounding as [`Self::store_bf16`] does. It is for the results of arithmetic: a
    /// signalling NaN may become infinite.
    #[inline(always)]
    fn store_split_bf16(self, odd: Self, bits: &mut [u16]) {
        interleave_bf16(self, odd, bits);
    }

    /// `self * factor + addend`, fused where the hardware can.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// The larger. NaN in `other` gives NaN; NaN in `self` alone gives either.
    fn max(self, other: Self) -> Self;
    fn abs(self) -> Self;
    /// `then` where `self < other`, and `otherwise` elsewhere, NaN included.
    fn if_less(self, other: Self, then: Self, otherwise: Self) -> Self;
    /// Bit `i` is set where lane `i` has `self < other`.
    fn less_bits(self, other: Self) -> u16;
    /// Zeroes each lane whose bit is clear.
    fn keep_lanes(self, bits: u16) -> Self;
    /// Shifts each lane's bits left by 23, so that its lowest become the exponent.
    fn low_bits_to_exponent(self) -> Self;
    /// Adds the lanes, in a fixed order.
    fn sum(self) -> f32;
}

#[inline(always)]
fn narrow_each_f8(values: &[f32], bits: &mut [u8]) {
    const SIGN: u32 = 1 << 31;
    for (out, value) in bits[..values.len()].iter_mut().zip(values) {
        let size = (value.to_bits() & !SIGN).min(448f32.to_bits());
        // Subnormals count steps as the binade of 2^-6 does. Adding 2^20 times the binade leaves that count in the low bits.
        let binade = (size & 0xff << 23).max(121 << 23);
        let steps = (f32::from_bits(size) + f32::from_bits(binade + (20 << 23))).to_bits();
        *out =
            ((binade >> 20).wrapping_add(steps).wrapping_sub(121 << 3) & 0x7f | (value.to_bits() & SIGN) >> 24) as u8;
    }
}

#[inline(always)]
fn store_each_bf16<V: Vector>(first: V, second: V, bits: &mut [u16]) {
    first.store_bf16(bits);
    second.store_bf16(&mut bits[size_of::<V>() / size_of::<f32>()..]);
}

#[inline(always)]
fn interleave_bf16<V: Vector>(even: V, odd: V, bits: &mut [u16]) {
    let (mut apart, lanes) = ([0; 2 * MAX_LANES], size_of::<V>() / size_of::<f32>());
    store_each_bf16(even, odd, &mut apart);
    for (lane, pair) in bits[..2 * lanes].as_chunks_mut().0.iter_mut().enumerate() {
        *pair = [apart[lane], apart[lanes + lane]];
    }
}

/// Asks for the cache line at `address`, which need not be valid, to be in L2 for later.
#[inline(always)]
pub fn prefetch(address: usize) {
    prefetch_to::<false>(address);
}

/// [`prefetch`] into L1, for a line that is about to be read.
#[inline(always)]
pub fn prefetch_near(address: usize) {
    prefetch_to::<true>(address);
}

#[inline(always)]
fn prefetch_to<const NEAR: bool>(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        let line = std::ptr::without_provenance(address);
        if NEAR { _mm_prefetch::<_MM_HINT_T0>(line) } else { _mm_prefetch::<_MM_HINT_T1>(line) }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults, and changes no memory, register or flag.
    unsafe {
        if NEAR {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        } else {
            std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// Defines methods of a token or a vector that are one expression of intrinsics. One that takes a slice must cut it to
/// the vector's length before it takes a pointer.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($parameters:tt)*) $(-> $result:ty)? { $body:expr })+) => {$(
        #[inline(always)]
        fn $name($($parameters)*) $(-> $result)? {
            // SAFETY: `self`, a token or a vector, proves the instruction set, and the slicing proves any length.
            unsafe { $body }
        }
    )+};
}

/// Implements `+ - * /` for a vector that wraps one register.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! arithmetic {
    ($vector:ident: $($trait:ident $method:ident $intrinsic:ident),+) => {$(
        impl std::ops::$trait for $vector {
            type Output = Self;

            intrinsics! { fn $method(self, other: Self) -> Self { Self($intrinsic(self.0, other.0)) } }
        }
    )+};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use {arithmetic, intrinsics};
