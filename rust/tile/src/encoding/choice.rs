//! Which format a kernel reads, chosen at run time.

use mie_core::DType;

/// How rows are read where they lie. No match on it has a catch-all arm, so the compiler lists what a new one needs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    Bf16,
    F16,
    F32,
    /// Only keys whose scales come after their products.
    E4m3,
    /// Copies of those in f16, which the products read.
    Staged,
    /// Copied to f32 first: rows that have scales, are of several kinds or parts, or are not floats.
    Decoded,
}

impl Encoding {
    /// For rows without scales.
    #[inline]
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::Bf16 => Self::Bf16,
            DType::F16 => Self::F16,
            DType::F32 => Self::F32,
            DType::F8E4M3 => Self::E4m3,
            DType::F64 | DType::E8M0 | DType::I8 | DType::U8 | DType::I32 | DType::I64 | DType::Bool => Self::Decoded,
        }
    }

    /// Of the elements that kernels read.
    #[inline]
    pub fn dtype(self) -> DType {
        match self {
            Self::Bf16 => DType::Bf16,
            Self::F16 | Self::Staged => DType::F16,
            Self::F32 | Self::Decoded => DType::F32,
            Self::E4m3 => DType::F8E4M3,
        }
    }
}

/// `dispatch!` for a kernel whose second argument is the [`Float`](crate::Float) of an [`Encoding`]. Panics for e4m3.
#[macro_export]
macro_rules! dispatch_float {
    ($isa:expr, $encoding:expr, $kernel:ident($($argument:expr),* $(,)?)) => {
        match $encoding {
            $crate::Encoding::Bf16 => mie_simd::dispatch!($isa, $kernel($crate::Bf16, $($argument),*)),
            $crate::Encoding::F16 => mie_simd::dispatch!($isa, $kernel($crate::F16, $($argument),*)),
            $crate::Encoding::F32 | $crate::Encoding::Decoded => {
                mie_simd::dispatch!($isa, $kernel($crate::F32 {}, $($argument),*))
            }
            $crate::Encoding::E4m3 | $crate::Encoding::Staged => panic!("only keys are read as e4m3"),
        }
    };
}
