//! Key runs cut into chunks, each listed while the one before is in hand.

use mie_core::{Result, try_with_capacity};

use super::runs::{KeyRun, KeyRuns, Sink};

pub struct Chunks<'a, List = Vec<KeyRun<'a>>> {
    /// Keys in a chunk.
    size: usize,
    runs: Option<KeyRuns<'a>>,
    /// The keys that are not yet listed.
    remaining: usize,
    /// Keys to go on with, and whether their first chunk is listed.
    queued: Option<(KeyRuns<'a>, usize)>,
    has_gone_on: bool,
    lists: [List; 2],
    /// Whether the second list is the chunk in hand.
    is_flipped: bool,
}

impl<'a, List: Sink<'a>> Chunks<'a, List> {
    /// Both lists have room for `size` keys.
    pub(super) fn in_lists(size: usize, lists: [List; 2]) -> Self {
        Self { size, runs: None, remaining: 0, queued: None, has_gone_on: false, lists, is_flipped: false }
    }

    /// Goes to the start of `count` keys, and gives their first chunk.
    pub fn start(&mut self, (runs, count): (KeyRuns<'a>, usize)) -> &List {
        (self.runs, self.remaining, self.queued, self.has_gone_on) = (Some(runs), count, None, false);
        self.advance();
        self.next()
    }

    #[inline]
    pub fn current(&self) -> &List {
        &self.lists[usize::from(self.is_flipped)]
    }

    #[inline]
    pub fn next(&self) -> &List {
        &self.lists[usize::from(!self.is_flipped)]
    }

    /// Names the keys after these, so that their first chunk is listed while the last of these is in hand.
    pub fn queue(&mut self, keys: (KeyRuns<'a>, usize)) {
        self.queued = Some(keys);
    }

    /// Whether it is at the start of the queued keys. If not, they need [`Self::start`].
    pub fn resume(&mut self) -> bool {
        std::mem::take(&mut self.has_gone_on)
    }

    /// Takes up the next chunk, and lists the one after it.
    pub fn advance(&mut self) {
        if let Some((runs, count)) = self.queued.take_if(|_| self.remaining == 0) {
            (self.runs, self.remaining, self.has_gone_on) = (Some(runs), count, true);
        }
        let count = self.size.min(self.remaining);
        let next = &mut self.lists[usize::from(self.is_flipped)];
        self.is_flipped = !self.is_flipped;
        next.clear();
        self.runs.as_mut().expect("keys that have started").take(count, next);
        self.remaining -= count;
    }
}

impl<'a> Chunks<'a> {
    pub fn new(size: usize) -> Result<Self> {
        Ok(Self::in_lists(size, [try_with_capacity(size)?, try_with_capacity(size)?]))
    }

    /// The runs of the chunk in hand, each with its first row in the chunk.
    pub fn runs(&self) -> impl Iterator<Item = (usize, &KeyRun<'a>)> {
        self.current().iter().scan(0, |row, run| Some((std::mem::replace(row, *row + run.len()), run)))
    }
}
