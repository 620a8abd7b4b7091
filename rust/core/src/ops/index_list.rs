//! A query's list of key blocks, as the indexer writes it.

use std::ops::Range;

use crate::{Cache, Matrix, Result, Span, ensure};

/// Entries count up to the first -1. Entry `e` stands for the visible keys of `e * block..(e + 1) * block`.
#[derive(Debug, Clone, Copy)]
pub struct IndexList<'a> {
    /// One row.
    pub entries: Matrix<'a>,
    pub block: usize,
    pub visible: usize,
}

impl<'a> IndexList<'a> {
    fn listed(&self) -> impl Iterator<Item = i64> + use<'a> {
        self.entries.ints(0).take_while(|&entry| entry != -1)
    }

    fn keys_of(&self, entry: i64) -> Range<usize> {
        let first = entry as usize * self.block;
        first..(first + self.block).min(self.visible)
    }

    /// The positions to attend to, in the list's order.
    pub fn keys(self) -> impl Iterator<Item = Range<usize>> + use<'a> {
        self.listed().map(move |entry| self.keys_of(entry)).filter(|keys| !keys.is_empty())
    }

    /// Checks the entries and the pages that they reach. `name` spells the list, as in `sparse_indices[3][0]`.
    pub(crate) fn check(&self, cache: &Cache, span: &Span, name: impl Fn() -> String) -> Result<()> {
        let stored = span.len.div_ceil(self.block);
        // One look at a short table is cheaper than one for each entry.
        let short_table = self.visible / cache.rows.size(1).max(1) < self.entries.columns();
        let all_pages_valid = short_table && cache.check_pages(span, 0..self.visible).is_ok();
        for (slot, entry) in self.listed().enumerate() {
            ensure!(
                (0..stored as i64).contains(&entry),
                "{}[{slot}] is {entry}, but must be -1 or below the {stored} {} that its sequence stores",
                name(),
                if self.block == 1 { "rows" } else { "blocks" }
            );
            if !all_pages_valid {
                cache.check_pages(span, self.keys_of(entry))?;
            }
        }
        Ok(())
    }
}
