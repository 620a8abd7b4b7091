//! Values about which CANN's releases disagree with nothing to tell them apart. The vendor's answer settles each.

use std::sync::atomic::{AtomicU8, Ordering};

/// Each names the less likely of two values.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Guess {
    LargeIndexerMetadata,
    LargeWindowMetadata,
    OtherWindowMaskMode,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Guesses(u8);

static ACCEPTED: AtomicU8 = AtomicU8::new(0);

impl Guesses {
    /// Those with which the vendor last accepted a plan.
    pub fn remembered() -> Self {
        Self(ACCEPTED.load(Ordering::Relaxed))
    }

    pub fn remember(self) {
        ACCEPTED.store(self.0, Ordering::Relaxed);
    }

    pub fn with(self, guess: Guess) -> Self {
        Self(self.0 | 1 << guess as u8)
    }

    pub fn has(self, guess: Guess) -> bool {
        self.with(guess) == self
    }

    /// Every other way to make the guesses in `open`.
    pub fn alternatives(self, open: Self) -> impl Iterator<Item = Self> {
        (1..=open.0).filter(move |flipped| flipped & !open.0 == 0).map(move |flipped| Self(self.0 ^ flipped))
    }
}
