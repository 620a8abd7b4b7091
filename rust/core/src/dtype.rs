//! Element types.

use std::fmt;

/// It is a whole word, so that a view has no padding, which would be copied in pieces that stall the next load.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(usize)]
pub enum DType {
    Bf16,
    F16,
    F32,
    F64,
    F8E4M3,
    /// A scale that is a power of two.
    E8M0,
    I8,
    U8,
    I32,
    I64,
    Bool,
}

impl DType {
    /// What activations may be.
    pub const FLOATS: &[Self] = &[Self::Bf16, Self::F16, Self::F32];
    /// What rows with a scale may be.
    pub const QUANTISED: &[Self] = &[Self::I8, Self::F8E4M3];
    /// What lengths, offsets, tables and indices may be.
    pub const INDICES: &[Self] = &[Self::I32, Self::I64];
    /// What block masks may be.
    pub const FLAGS: &[Self] = &[Self::Bool, Self::I8, Self::U8];

    /// Bytes per element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::F8E4M3 | Self::E8M0 | Self::I8 | Self::U8 | Self::Bool => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bf16 => "bfloat16",
            Self::F16 => "float16",
            Self::F32 => "float32",
            Self::F64 => "float64",
            Self::F8E4M3 => "float8_e4m3fn",
            Self::E8M0 => "float8_e8m0fnu",
            Self::I8 => "int8",
            Self::U8 => "uint8",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::Bool => "bool",
        })
    }
}

/// Decodes `float8_e4m3fn`: 4 exponent bits with bias 7, no infinities, and NaN when all other bits are set.
pub(crate) fn decode_f8(bits: u8) -> f32 {
    if bits & 0x7f == 0x7f {
        return f32::NAN;
    }
    // The same fields read as f16, whose bias is 8 higher.
    let as_f16 = u16::from(bits & 0x80) << 8 | u16::from(bits & 0x7f) << 7;
    half::f16::from_bits(as_f16).to_f32() * 256.0
}

/// Decodes `float8_e8m0fnu`: `2^(bits - 127)`, or NaN for 255.
#[inline]
pub const fn decode_e8m0(bits: u8) -> f32 {
    // With the fraction's first bit, an exponent field of 0 is 2^-127, and one of 255 is NaN.
    f32::from_bits((bits as u32) << 23 | (matches!(bits, 0 | 255) as u32) << 22)
}

#[cfg(test)]
mod tests {
    use super::{decode_e8m0, decode_f8};

    #[test]
    fn f8_landmarks() {
        assert_eq!([0x00, 0x01, 0x38, 0x7e, 0xb8].map(decode_f8), [0.0, 1.0 / 512.0, 1.0, 448.0, -1.0]);
        assert!(decode_f8(0x7f).is_nan() && decode_f8(0xff).is_nan());
        assert_eq!([0, 1, 127, 254].map(decode_e8m0), [-127, -126, 0, 127].map(|power| 2f64.powi(power) as f32));
        assert!(decode_e8m0(255).is_nan());
    }
}
