//! Key runs cut into chunks, each listed while the one before is in hand.

use mie_core::{Result, try_with_capacity};

use super::{KeyRun, KeyRuns};

pub struct Chunks<'a> {
    /// Keys in a chunk, and so the most runs.
    size: usize,
    runs: Option<KeyRuns<'a>>,
    /// The keys that are not yet listed.
    remaining: usize,
    pub current: Vec<KeyRun<'a>>,
    pub next: Vec<KeyRun<'a>>,
}

impl<'a> Chunks<'a> {
    pub fn new(size: usize) -> Result<Self> {
        Ok(Self { size, runs: None, remaining: 0, current: try_with_capacity(size)?, next: try_with_capacity(size)? })
    }

    /// Goes to the start of `count` keys, and gives the runs of their first chunk.
    pub fn start(&mut self, (runs, count): (KeyRuns<'a>, usize)) -> &[KeyRun<'a>] {
        (self.runs, self.remaining) = (Some(runs), count);
        self.advance();
        &self.next
    }

    /// Takes up the next chunk, and lists the one after it.
    pub fn advance(&mut self) {
        let count = self.size.min(self.remaining);
        std::mem::swap(&mut self.current, &mut self.next);
        self.next.clear();
        self.runs.as_mut().expect("keys that have started").take(count, &mut self.next);
        self.remaining -= count;
    }

    /// The runs of the chunk in hand, each with its first row in the chunk.
    pub fn runs(&self) -> impl Iterator<Item = (usize, &KeyRun<'a>)> {
        self.current.iter().scan(0, |row, run| Some((std::mem::replace(row, *row + run.len()), run)))
    }
}
