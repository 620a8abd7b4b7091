//! What a plan depends on besides the problem: the chip, and which of the vendor's operators are installed.

use std::fmt;

use mie_core::{Result, invalid};
use once_cell::sync::Lazy;

use crate::entry::Entry;
use crate::guess::Guesses;
use crate::limit::unsupported;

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

/// The age of CANN's kernels, as far as their limits differ.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Release {
    Cann8_5,
    Cann9_0,
    Later,
}

impl Release {
    /// By the operators that came with each: the makers' sources do not say which version number they became.
    pub fn judge(exports: impl Fn(Entry) -> bool) -> Self {
        if exports(Entry::IndexerV2) {
            Self::Later
        } else if exports(Entry::BlockSparse) {
            Self::Cann9_0
        } else {
            Self::Cann8_5
        }
    }
}

/// Whose argument list `aclnnLightningIndexer` has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum IndexerBuild {
    Stock,
    Mindie,
    Mindspeed,
}

impl IndexerBuild {
    /// `MIE_OPS_ASCEND_INDEXER`, read once.
    pub fn selected() -> Result<Self> {
        static SELECTED: Lazy<Result<IndexerBuild>> = Lazy::new(|| {
            IndexerBuild::parse(&std::env::var_os("MIE_OPS_ASCEND_INDEXER").unwrap_or_default().to_string_lossy())
        });
        SELECTED.clone()
    }

    fn parse(name: &str) -> Result<Self> {
        let known = [Self::Stock, Self::Mindie, Self::Mindspeed].into_iter().find(|build| build.name() == name);
        known
            .or(name.is_empty().then_some(Self::Stock))
            .ok_or_else(|| invalid!("MIE_OPS_ASCEND_INDEXER is '{name}', but must be stock, mindie or mindspeed"))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Stock => "stock",
            Self::Mindie => "mindie",
            Self::Mindspeed => "mindspeed",
        }
    }
}

pub(crate) struct Target<'a> {
    pub chip: Chip,
    /// A bad choice fails the indexer alone.
    pub indexer: Result<IndexerBuild>,
    /// The release of an entry point that can be called.
    pub installed: &'a dyn Fn(Entry) -> Option<Release>,
    pub guesses: Guesses,
    /// The caller wants the same bits on every run, where a kernel offers the choice.
    pub deterministic: bool,
}

impl Target<'_> {
    /// The first of `entries` that is installed, or else the very first, which the error will then name.
    pub fn first_installed(&self, entries: &[Entry]) -> Entry {
        entries.iter().copied().find(|&entry| (self.installed)(entry).is_some()).unwrap_or(entries[0])
    }

    pub fn is_older(&self, entry: Entry, than: Release) -> bool {
        (self.installed)(entry).is_some_and(|release| release < than)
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

    #[test]
    fn the_indexer_is_stock_unless_named() {
        assert_eq!(IndexerBuild::parse(""), Ok(IndexerBuild::Stock));
        assert_eq!(IndexerBuild::parse("mindspeed"), Ok(IndexerBuild::Mindspeed));
        assert!(IndexerBuild::parse("MindIE").is_err());
    }
}
