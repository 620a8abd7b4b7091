//! Element types, with every value held as an `f64`.

use half::{bf16, f16};
use mie_ops::{MIE_BFLOAT, MIE_BOOL, MIE_FLOAT, MIE_FLOAT8_E4M3FN, MIE_FLOAT8_E8M0FNU, MIE_INT, MIE_UINT, mie_dtype};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DType {
    Bf16,
    F16,
    F32,
    F64,
    F8,
    E8M0,
    I8,
    U8,
    Bool,
    I32,
    I64,
}

use DType::*;

pub const FLOATS: &[DType] = &[Bf16, F16, F32];
pub const INDICES: &[DType] = &[I32, I64];
pub const FLAGS: &[DType] = &[Bool, I8, U8];
pub const QUANTISED: &[DType] = &[I8, F8];
pub const SCALES: &[DType] = &[Bf16, F16, F32, E8M0, U8];
pub const ALL: &[DType] = &[Bf16, F16, F32, F64, F8, E8M0, I8, U8, Bool, I32, I64];

/// `float8_e4m3fn` has 3 fraction bits, an exponent bias of 7 and no infinities. This rounds towards zero.
fn encode_f8(value: f64) -> u8 {
    if !value.is_finite() {
        return 0x7f;
    }
    let magnitude = value.abs().min(448.0);
    let bits = if magnitude < 1.0 / 64.0 { (magnitude * 512.0) as u64 } else { (magnitude.to_bits() >> 49) - 1016 * 8 };
    bits as u8 | u8::from(value < 0.0) << 7
}

fn decode_f8(bits: u8) -> f64 {
    let magnitude = match (bits >> 3 & 15, bits & 7) {
        (15, 7) => f64::NAN,
        (0, fraction) => f64::from(fraction) / 512.0,
        (exponent, fraction) => f64::from(u32::from(8 + fraction) << exponent) / 1024.0,
    };
    if bits < 0x80 { magnitude } else { -magnitude }
}

impl DType {
    pub fn size(self) -> usize {
        match self {
            F8 | E8M0 | I8 | U8 | Bool => 1,
            Bf16 | F16 => 2,
            F32 | I32 => 4,
            F64 | I64 => 8,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Bf16 | F16 | F32 | F64 | F8 | E8M0)
    }

    pub fn to_c(self) -> mie_dtype {
        let code = match self {
            Bf16 => MIE_BFLOAT,
            F16 | F32 | F64 => MIE_FLOAT,
            F8 => MIE_FLOAT8_E4M3FN,
            E8M0 => MIE_FLOAT8_E8M0FNU,
            I8 | I32 | I64 => MIE_INT,
            U8 => MIE_UINT,
            Bool => MIE_BOOL,
        };
        mie_dtype { code, bits: 8 * self.size() as u8, lanes: 1 }
    }

    pub fn from_c(dtype: mie_dtype) -> Option<Self> {
        ALL.iter().copied().find(|known| known.to_c() == dtype)
    }

    /// The bits of the nearest value. Integers saturate.
    #[inline]
    pub fn encode(self, value: f64) -> u64 {
        match self {
            Bf16 => bf16::from_f32(value as f32).to_bits().into(),
            F16 => f16::from_f32_const(value as f32).to_bits().into(),
            F32 => (value as f32).to_bits().into(),
            F64 => value.to_bits(),
            F8 => encode_f8(value).into(),
            E8M0 => ((value as f32).to_bits() >> 23 & 0xff).into(),
            I8 => value as i8 as u64,
            U8 => (value as u8).into(),
            Bool => (value != 0.0).into(),
            I32 => value as i32 as u64,
            I64 => value as i64 as u64,
        }
    }

    #[inline]
    pub fn decode(self, bits: u64) -> f64 {
        match self {
            Bf16 => f32::from_bits((bits as u32) << 16).into(),
            F16 => f16::from_bits(bits as u16).to_f64_const(),
            F32 => f32::from_bits(bits as u32).into(),
            F64 => f64::from_bits(bits),
            F8 => decode_f8(bits as u8),
            E8M0 if bits as u8 == 0xff => f64::NAN,
            E8M0 => (f64::from(bits as u8) - 127.0).exp2(),
            I8 => (bits as i8).into(),
            U8 | Bool => (bits as u8).into(),
            I32 => (bits as i32).into(),
            I64 => bits as i64 as f64,
        }
    }

    #[inline]
    pub fn round(self, value: f64) -> f64 {
        self.decode(self.encode(value))
    }

    pub fn to_bytes(self, values: impl ExactSizeIterator<Item = f64>) -> Vec<u8> {
        let mut bytes = vec![0; values.len() * self.size() + 8];
        let mut end = 0;
        for value in values {
            bytes[end..end + 8].copy_from_slice(&self.encode(value).to_le_bytes());
            end += self.size();
        }
        bytes.truncate(end);
        bytes
    }

    pub fn to_values(self, bytes: &[u8]) -> Vec<f64> {
        let bits = |element: &[u8]| element.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        bytes.chunks_exact(self.size()).map(|element| self.decode(bits(element))).collect()
    }
}
