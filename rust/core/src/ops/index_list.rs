//! A query's list of key blocks, as the indexer writes it.

use std::ops::Range;

use crate::{Cache, Matrix, Result, Span, ensure};

const HOLE: i64 = -1;
const HOLES: Range<i64> = HOLE..HOLE + 1;

/// Entry `e` stands for the visible keys of `e * block..(e + 1) * block`.
#[derive(Debug, Clone, Copy)]
pub struct IndexList<'a> {
    /// One row.
    pub entries: Matrix<'a>,
    pub block: usize,
    /// The visible keys are `first..visible`.
    pub first: usize,
    pub visible: usize,
    /// Whether the list goes on after a -1.
    pub skip_holes: bool,
}

impl<'a> IndexList<'a> {
    /// The entries that count from slot `next` on, each with its slot.
    #[inline]
    fn listed(self, mut next: usize) -> impl Iterator<Item = (usize, i64)> + use<'a> {
        std::iter::from_fn(move || {
            let mut slot = (next < self.entries.columns()).then_some(next)?;
            if self.entries.int(0, slot) == HOLE {
                slot = self.skip_holes.then(|| self.entries.find_outside(slot, HOLES))??;
            }
            next = slot + 1;
            Some((slot, self.entries.int(0, slot)))
        })
    }

    #[inline]
    fn keys_of(&self, entry: i64) -> Range<usize> {
        let first = entry as usize * self.block;
        first.max(self.first)..(first + self.block).min(self.visible)
    }

    /// The positions to attend to, in the list's order.
    #[inline]
    pub fn keys(self) -> impl Iterator<Item = Range<usize>> + use<'a> {
        self.listed(0).map(move |(_, entry)| self.keys_of(entry)).filter(|keys| !keys.is_empty())
    }

    /// The slots of the entries that [`Self::keys`] gives.
    pub fn slots(self) -> impl Iterator<Item = usize> + use<'a> {
        self.listed(0).filter(move |&(_, entry)| !self.keys_of(entry).is_empty()).map(|(slot, _)| slot)
    }

    /// Quickly passes over up to `most` keys, and gives the rest of the list and how many it passed.
    pub fn skip(self, most: usize) -> (Self, usize) {
        let slots = if self.block == 1 { most.min(self.entries.columns()) } else { 0 };
        let skipped = self
            .entries
            .slice_columns(0..slots)
            .find_outside(0, self.first as i64..self.visible as i64)
            .unwrap_or(slots);
        (Self { entries: self.entries.slice_columns(skipped..self.entries.columns()), ..self }, skipped)
    }

    pub fn key_count(self) -> usize {
        let (rest, skipped) = self.skip(usize::MAX);
        skipped + rest.keys().map(|keys| keys.len()).sum::<usize>()
    }

    /// `n`, if the keys are the first `n` in any order, as they are while a prompt is no longer than its lists. `seen`
    /// has a flag for each slot.
    pub fn whole_prefix(self, seen: &mut [bool]) -> Option<usize> {
        let (mut count, mut end) = (0, 0);
        seen.fill(false);
        for keys in self.keys() {
            if self.block > 1 || std::mem::replace(seen.get_mut(keys.start)?, true) {
                return None;
            }
            (count, end) = (count + 1, keys.end.max(end));
        }
        (count == end).then_some(count)
    }

    /// Checks the entries and the pages that they reach. `name` spells the list, as in `sparse_indices[3][0]`.
    pub(crate) fn check(&self, cache: &Cache, span: &Span, name: impl Fn() -> String) -> Result<()> {
        let stored = 0..span.len.div_ceil(self.block) as i64;
        // One look at a short table is cheaper than one for each entry.
        let short_table = self.visible / cache.rows.size(1).max(1) < 16 * self.entries.columns();
        let all_pages_valid = short_table && cache.check_pages(span, 0..self.visible).is_ok();
        let first = match all_pages_valid {
            true => self.entries.find_outside(0, stored.clone()).unwrap_or(self.entries.columns()),
            false => 0,
        };
        for (slot, entry) in self.listed(first) {
            ensure!(
                stored.contains(&entry),
                "{}[{slot}] is {entry}, but must be -1 or below the {} {} that its sequence stores; to make such \
                 entries empty slots, pass indices.masked_fill((indices < 0) | (indices >= {}), -1), or if they are \
                 stale ones after a -1, set skip_holes to false",
                name(),
                stored.end,
                if self.block == 1 { "rows".into() } else { format!("blocks of sparse_block_size {}", self.block) },
                stored.end
            );
            if !all_pages_valid {
                cache.check_pages(span, self.keys_of(entry))?;
            }
        }
        Ok(())
    }
}
