//! What a plan depends on besides the problem: the chip, and which of the vendor's operators are installed.

use mie_core::Result;

use crate::chip::Chip;
use crate::entry::Entry;
use crate::guess::Guesses;
use crate::indexer_build::IndexerBuild;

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
