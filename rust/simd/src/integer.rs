//! Exact dot products of int8, whose operands and int32 sums travel in the lanes of an f32 vector.

use crate::{Isa, MAX_LANES, Portable, Simd};

/// What a 32-bit lane of an operand holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Slot {
    /// Two values, widened to int16.
    Words,
    /// Four values.
    Bytes,
    /// Four values, to which the left operand adds 128, since VNNI takes it as unsigned.
    RaisedBytes,
}

impl Slot {
    pub const fn values(self) -> usize {
        if matches!(self, Self::Words) { 2 } else { 4 }
    }
}

pub type VectorOf<D> = <<D as IntegerDot>::Simd as Simd>::V;

/// A token, like one of [`Simd`], for an instruction that multiplies integers.
pub trait IntegerDot: Copy {
    type Simd: Simd;
    const SLOT: Slot;

    fn simd(self) -> Self::Simd;
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;
    /// A vector of the left operand, from as many values as it holds.
    #[inline(always)]
    fn load_left(self, values: &[i8]) -> VectorOf<Self> {
        pack_left(self, values)
    }
    /// Adds all the products of each lane to its sum.
    fn step(self, left: VectorOf<Self>, right: VectorOf<Self>, sum: VectorOf<Self>) -> VectorOf<Self>;
    /// `sum - excess`, rounded to f32.
    fn finish(self, sum: VectorOf<Self>, excess: VectorOf<Self>) -> VectorOf<Self>;
}

#[inline(always)]
pub(crate) fn pack_left<D: IntegerDot>(dot: D, values: &[i8]) -> VectorOf<D> {
    let (mut lanes, values) = ([0.0; MAX_LANES], &values[..D::Simd::LANES * D::SLOT.values()]);
    if D::SLOT == Slot::Words {
        bytemuck::cast_slice_mut(&mut lanes).iter_mut().zip(values).for_each(|(word, &value)| *word = i16::from(value));
    } else {
        let flip = if D::SLOT == Slot::RaisedBytes { i8::MIN } else { 0 };
        bytemuck::cast_slice_mut(&mut lanes).iter_mut().zip(values).for_each(|(byte, &value)| *byte = value ^ flip);
    }
    dot.simd().load(&lanes)
}

/// Any such token. All give the same sums.
#[derive(Debug, Clone, Copy)]
pub enum IntegerIsa {
    Portable16(Portable<16>),
    Portable(Portable<4>),
    #[cfg(target_arch = "x86_64")]
    Avx2(crate::avx2::Integers<false>),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(crate::avx2::Integers<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(crate::avx512::Integers<false>),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(crate::avx512::Integers<true>),
    #[cfg(target_arch = "aarch64")]
    Neon(crate::neon::Integers<false>),
    #[cfg(target_arch = "aarch64")]
    NeonDot(crate::neon::Integers<true>),
}

/// [`dispatch!`](crate::dispatch) for a kernel over an [`IntegerDot`].
#[macro_export]
macro_rules! dispatch_integers {
    ($isa:expr, $($kernel:tt)+) => {
        match $isa {
            $crate::IntegerIsa::Portable16(dot) => $crate::enter_integers!(dot, $($kernel)+),
            $crate::IntegerIsa::Portable(dot) => $crate::enter_integers!(dot, $($kernel)+),
            #[cfg(target_arch = "x86_64")]
            $crate::IntegerIsa::Avx2(dot) => $crate::enter_integers!(dot, $($kernel)+),
            #[cfg(target_arch = "x86_64")]
            $crate::IntegerIsa::AvxVnni(dot) => $crate::enter_integers!(dot, $($kernel)+),
            #[cfg(target_arch = "x86_64")]
            $crate::IntegerIsa::Avx512(dot) => $crate::enter_integers!(dot, $($kernel)+),
            #[cfg(target_arch = "x86_64")]
            $crate::IntegerIsa::Avx512Vnni(dot) => $crate::enter_integers!(dot, $($kernel)+),
            #[cfg(target_arch = "aarch64")]
            $crate::IntegerIsa::Neon(dot) => $crate::enter_integers!(dot, $($kernel)+),
            #[cfg(target_arch = "aarch64")]
            $crate::IntegerIsa::NeonDot(dot) => $crate::enter_integers!(dot, $($kernel)+),
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! enter_integers {
    ($dot:ident, $kernel:ident($($argument:expr),*)) => {
        $crate::IntegerDot::enter($dot, #[inline(always)] || $kernel($dot, $($argument),*))
    };
}

impl IntegerIsa {
    /// What this CPU can run on the vectors of `isa`, the best last.
    pub fn available(isa: Isa) -> impl DoubleEndedIterator<Item = Self> {
        let (always, better) = match isa {
            Isa::Portable16(simd) => (Self::Portable16(simd), None),
            Isa::Portable(simd) => (Self::Portable(simd), None),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(simd) => (Self::Avx2(simd.integers()), simd.vnni().map(Self::AvxVnni)),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(simd) | Isa::Avx512Bf16(simd, _) => {
                (Self::Avx512(simd.integers()), simd.vnni().map(Self::Avx512Vnni))
            }
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(simd) => (Self::Neon(simd.integers()), simd.dot_product().map(Self::NeonDot)),
        };
        std::iter::once(always).chain(better)
    }

    pub fn best(isa: Isa) -> Self {
        Self::available(isa).next_back().expect("every instruction set has one")
    }

    pub fn slot(self) -> Slot {
        fn slot<D: IntegerDot>(_: D) -> Slot {
            D::SLOT
        }
        dispatch_integers!(self, slot())
    }
}
