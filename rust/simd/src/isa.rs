//! The choice of instruction set at run time.

use std::ffi::CStr;

use crate::{Portable, Simd};

/// A token of any instruction set.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Isa {
    /// Plain arrays in the shape of `Avx512Bf16`, to test tails, panels and pairs anywhere. Chosen only by name.
    Portable16(Portable<16>),
    Portable(Portable<4>),
    #[cfg(target_arch = "x86_64")]
    Avx2(crate::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(crate::Avx512),
    /// The second token serves only the tile, so that all other kernels are compiled once for both.
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(crate::Avx512, crate::Avx512<true>),
    #[cfg(target_arch = "aarch64")]
    Neon(crate::Neon),
}

/// Every name, on any architecture, from the least capable to the most.
const NAMES: [&str; 6] = ["portable16", "portable", "neon", "avx2", "avx512", "avx512bf16"];

/// AMD's cores issue the bf16 dot product as often as a multiply-add, which doubles the tile's speed. Intel's issue it at
/// most half as often, so there it is chosen only by name.
fn default_cap() -> &'static str {
    #[cfg(target_arch = "x86_64")]
    if std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth" {
        return "avx512bf16";
    }
    "avx512"
}

/// Calls `kernel(token, arguments..)` with the token's instruction set enabled.
#[macro_export]
macro_rules! dispatch {
    ($isa:expr, $kernel:ident($($argument:expr),* $(,)?)) => {
        match $isa {
            $crate::Isa::Portable16(simd) => $crate::dispatch!(@enter simd, $kernel($($argument),*)),
            $crate::Isa::Portable(simd) => $crate::dispatch!(@enter simd, $kernel($($argument),*)),
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx2(simd) => $crate::dispatch!(@enter simd, $kernel($($argument),*)),
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx512(simd) | $crate::Isa::Avx512Bf16(simd, _) => $crate::dispatch!(@enter simd, $kernel($($argument),*)),
            #[cfg(target_arch = "aarch64")]
            $crate::Isa::Neon(simd) => $crate::dispatch!(@enter simd, $kernel($($argument),*)),
        }
    };
    (@enter $simd:ident, $kernel:ident($($argument:expr),*)) => {
        $crate::Simd::enter($simd, #[inline(always)] || $kernel($simd, $($argument),*))
    };
}

/// [`dispatch!`] with a token whose `dot_step` takes pairs. Panics unless [`Isa::has_pairs`].
#[macro_export]
macro_rules! dispatch_pairs {
    ($isa:expr, $kernel:ident($($argument:expr),* $(,)?)) => {
        match $isa {
            $crate::Isa::Portable16(_) => {
                let simd = $crate::Portable::<16, true>;
                $crate::dispatch!(@enter simd, $kernel($($argument),*))
            }
            #[cfg(target_arch = "x86_64")]
            $crate::Isa::Avx512Bf16(_, simd) => $crate::dispatch!(@enter simd, $kernel($($argument),*)),
            isa => unreachable!("{} has no bf16 dot product", isa.name()),
        }
    };
}

impl Isa {
    /// What this CPU can run, the best last.
    pub fn available() -> impl Iterator<Item = Self> {
        [
            Some(Self::Portable16(Portable)),
            Some(Self::Portable(Portable)),
            #[cfg(target_arch = "x86_64")]
            crate::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            crate::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            crate::Avx512::detect().zip(crate::Avx512::detect()).map(|(simd, pairs)| Self::Avx512Bf16(simd, pairs)),
            #[cfg(target_arch = "aarch64")]
            crate::Neon::detect().map(Self::Neon),
        ]
        .into_iter()
        .flatten()
    }

    /// The best available that does not rank above the named one, or the valid names.
    pub fn best_up_to(cap: Option<&str>) -> Result<Self, &'static [&'static str]> {
        let rank = |name: &str| NAMES.iter().position(|known| known.eq_ignore_ascii_case(name));
        let cap = rank(cap.unwrap_or(default_cap()));
        Self::available().filter(|isa| rank(isa.name()) <= cap).last().ok_or(&NAMES)
    }

    pub fn c_name(self) -> &'static CStr {
        match self {
            Self::Portable16(_) => c"portable16",
            Self::Portable(_) => c"portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => c"avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => c"avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16(..) => c"avx512bf16",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => c"neon",
        }
    }

    pub fn name(self) -> &'static str {
        self.c_name().to_str().expect("names are ASCII")
    }

    /// Whether the tile can take bf16 operands as they are, two to a lane.
    #[inline]
    pub fn has_pairs(self) -> bool {
        match self {
            Self::Portable16(_) => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bf16(..) => true,
            _ => false,
        }
    }

    #[inline]
    pub fn lanes(self) -> usize {
        fn lanes<S: Simd>(_: S) -> usize {
            S::LANES
        }
        dispatch!(self, lanes())
    }

    /// Columns in the register tile.
    #[inline]
    pub fn panel_width(self) -> usize {
        fn width<S: Simd>(_: S) -> usize {
            S::LANES * S::TILE_VECTORS
        }
        dispatch!(self, width())
    }
}
