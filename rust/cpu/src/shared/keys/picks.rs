//! Single keys from anywhere in a cache. Finding one must cost far less than its products with a few heads.

use std::ops::Range;

use mie_core::ops::IndexList;

use super::runs::{KeyRun, KeyRuns, Runs, Sink, Stored, key_runs};

impl<'a> Stored<'a> {
    fn runs(self, positions: Range<usize>) -> impl Iterator<Item = KeyRun<'a>> {
        let mut position = positions.start;
        self.keys.runs(self.span, positions).map(move |(item, tokens)| {
            position += tokens.len();
            self.run(item, tokens.clone(), position - tokens.len())
        })
    }

    pub fn range(self, positions: Range<usize>) -> KeyRuns<'a> {
        key_runs(self.runs(positions), 0)
    }

    /// A list's keys, but for the first `skipped`.
    pub fn listed(self, list: IndexList<'a>, skipped: usize) -> KeyRuns<'a> {
        let (list, passed) = list.skip(skipped);
        if list.block > 1 {
            return key_runs(list.keys().flat_map(move |keys| self.runs(keys)), skipped - passed);
        }
        let mut picks = Box::new(Picks { stored: self, list, slot: 0 });
        (passed..skipped).for_each(|_| _ = picks.next());
        picks
    }
}

struct Picks<'a> {
    stored: Stored<'a>,
    list: IndexList<'a>,
    slot: usize,
}

impl Picks<'_> {
    /// The plan counted the keys, so there is another, and it comes before any hole that would end the list.
    #[inline(always)]
    fn next(&mut self) -> usize {
        loop {
            let entry = self.list.entries.int(0, self.slot) as usize;
            self.slot += 1;
            if (self.list.first..self.list.visible).contains(&entry) {
                return entry;
            }
        }
    }
}

/// Keys that are found together.
const BATCH: usize = 32;

impl<'a> Runs<'a> for Picks<'a> {
    fn take(&mut self, count: usize, sink: &mut dyn Sink<'a>) {
        let (locate, mut places) = (self.stored.keys.locator(self.stored.span), [[0; 2]; BATCH]);
        for first in (0..count).step_by(BATCH) {
            let places = &mut places[..BATCH.min(count - first)];
            for place in places.iter_mut() {
                *place = locate(self.next());
            }
            sink.push_picked(&self.stored, places);
        }
    }
}
