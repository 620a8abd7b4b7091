//! How the tile's operands lie in a grid's 32-bit slots.

use mie_core::DType;
use mie_simd::Isa;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    F32,
    /// Two bf16 that are neighbours along the product's depth. Only values that are bf16 already go into pairs, so
    /// nothing is rounded for the sake of speed.
    Pairs,
}

/// A scale, divided between two steps. Pairs would have to round it in, so their product takes it instead.
#[derive(Clone, Copy)]
pub struct Factors {
    pub packing: f32,
    pub product: f32,
}

impl Format {
    /// The fastest for a product of two inputs of `dtype`, whose depth is made of rows of `sizes`.
    pub fn of(isa: Isa, dtype: DType, sizes: &[usize]) -> Self {
        let whole_pairs = sizes.iter().all(|size| size.is_multiple_of(2));
        if isa.has_pairs() && dtype == DType::Bf16 && whole_pairs { Self::Pairs } else { Self::F32 }
    }

    #[inline(always)]
    pub fn slots(self, elements: usize) -> usize {
        match self {
            Self::F32 => elements,
            Self::Pairs => elements.div_ceil(2),
        }
    }

    pub fn factors(self, scale: f32) -> Factors {
        match self {
            Self::F32 => Factors { packing: scale, product: 1.0 },
            Self::Pairs => Factors { packing: 1.0, product: scale },
        }
    }
}

/// `dispatch!` for a kernel that runs the tile on operands in `format`.
macro_rules! dispatch_tile {
    ($isa:expr, $format:expr, $kernel:ident($($argument:expr),* $(,)?)) => {
        match $format {
            $crate::tile::Format::F32 => mie_simd::dispatch!($isa, $kernel($($argument),*)),
            $crate::tile::Format::Pairs => mie_simd::dispatch_pairs!($isa, $kernel($($argument),*)),
        }
    };
}
pub(crate) use dispatch_tile;
