//! The generations of Ascend chips.

use std::fmt;

use mie_core::Result;

use crate::refusal::unsupported;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Chip {
    /// The first Ascend 910.
    First,
    A2,
    A3,
    /// Ascend 950.
    A5,
}

impl Chip {
    pub fn from_soc_name(name: &str) -> Result<Self> {
        Ok(match name.strip_prefix("Ascend").unwrap_or_default().as_bytes() {
            [b'9', b'5', b'0', ..] | [b'9', b'1', b'0', b'_', b'9', b'5', ..] => Self::A5,
            [b'9', b'1', b'0', b'_', b'9', b'3', ..] => Self::A3,
            // Without a digit, "910B" is a grade of the first generation.
            [b'9', b'1', b'0', b'B', b'0'..=b'9', ..] => Self::A2,
            [b'9', b'1', b'0'] | [b'9', b'1', b'0', b'A' | b'B' | b'P', ..] => Self::First,
            _ => return Err(unsupported!("the chip is {name}, but must be an Ascend 910, A2, A3 or 950")),
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::First => "Ascend 910",
            Self::A2 => "Ascend A2",
            Self::A3 => "Ascend A3",
            Self::A5 => "Ascend 950",
        }
    }
}

impl fmt::Display for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn soc_names_give_their_generation() {
        let generations = [
            (Chip::First, ["Ascend910A", "Ascend910B", "Ascend910ProB"]),
            (Chip::A2, ["Ascend910B1", "Ascend910B2C", "Ascend910B4-1"]),
            (Chip::A3, ["Ascend910_9391", "Ascend910_9382", "Ascend910_9362"]),
            (Chip::A5, ["Ascend950PR_9599", "Ascend950DT_9581", "Ascend910_9589"]),
        ];
        for (chip, names) in generations {
            assert_eq!(names.map(|name| Chip::from_soc_name(name).unwrap()), [chip; 3]);
        }
        for name in ["Ascend310P3", "Ascend910_96", "910B3", ""] {
            assert!(Chip::from_soc_name(name).is_err(), "{name}");
        }
    }
}
