//! A query's list of key blocks, as the indexer writes it.

use std::ops::Range;

use crate::warning::warn;
use crate::{Cache, Matrix, Result, Span, ensure};

const HOLE: i64 = -1;

/// Entry `e` stands for the visible keys of `e * block..(e + 1) * block`.
#[derive(Debug, Clone, Copy)]
pub struct IndexList<'a> {
    /// One row.
    pub entries: Matrix<'a>,
    pub block: usize,
    pub visible: usize,
    /// Whether the list goes on after a -1. Unset, it does not, and an index there is worth a warning.
    pub skip_holes: Option<bool>,
}

impl<'a> IndexList<'a> {
    /// The entries that count, each with its slot.
    fn listed(self) -> impl Iterator<Item = (usize, i64)> + use<'a> {
        let mut next = 0;
        std::iter::from_fn(move || {
            let mut slot = (next < self.entries.columns()).then_some(next)?;
            if self.entries.int(0, slot) == HOLE {
                self.skip_holes.filter(|&skip| skip)?;
                slot = self.entries.find_other_int(slot, HOLE)?;
            }
            next = slot + 1;
            Some((slot, self.entries.int(0, slot)))
        })
    }

    fn keys_of(&self, entry: i64) -> Range<usize> {
        let first = entry as usize * self.block;
        first..(first + self.block).min(self.visible)
    }

    /// The positions to attend to, in the list's order.
    pub fn keys(self) -> impl Iterator<Item = Range<usize>> + use<'a> {
        self.listed().map(move |(_, entry)| self.keys_of(entry)).filter(|keys| !keys.is_empty())
    }

    /// Checks the entries and the pages that they reach. `name` spells the list, as in `sparse_indices[3][0]`.
    pub(crate) fn check(&self, cache: &Cache, span: &Span, name: impl Fn() -> String) -> Result<()> {
        let stored = 0..span.len.div_ceil(self.block) as i64;
        // One look at a short table is cheaper than one for each entry.
        let short_table = self.visible / cache.rows.size(1).max(1) < self.entries.columns();
        let all_pages_valid = short_table && cache.check_pages(span, 0..self.visible).is_ok();
        let mut end = 0;
        for (slot, entry) in self.listed() {
            ensure!(
                stored.contains(&entry),
                "{}[{slot}] is {entry}, but must be -1 or below the {} {} that its sequence stores",
                name(),
                stored.end,
                if self.block == 1 { "rows".into() } else { format!("blocks of sparse_block_size {}", self.block) }
            );
            if !all_pages_valid {
                cache.check_pages(span, self.keys_of(entry))?;
            }
            end = slot + 1;
        }
        if self.skip_holes.is_none()
            && let Some((slot, entry)) = self.dropped(end, &stored)
        {
            warn("skip_holes", || {
                format!(
                    "{}[{slot}] is {entry}, but is dropped, as the -1 at [{end}] ends the list; \
                     set skip_holes to true to attend to such keys, or to false to drop them without this warning",
                    name()
                )
            });
        }
        Ok(())
    }

    /// The first stored index from slot `end` on.
    fn dropped(&self, end: usize, stored: &Range<i64>) -> Option<(usize, i64)> {
        let first = self.entries.find_other_int(end, HOLE)?;
        self.entries.ints(0).enumerate().skip(first).find(|(_, entry)| stored.contains(entry))
    }
}
