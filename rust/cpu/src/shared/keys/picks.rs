//! Single keys from anywhere in a cache. Finding one must cost far less than its products with a few heads.

use std::convert::identity;
use std::ops::Range;

use mie_core::ops::IndexList;
use mie_core::{Cache, Parts, Span, Tensor};
use mie_simd::inlined;

use super::runs::Sink;
use super::{KeyRun, KeyRuns, Runs, key_runs};
use crate::tile::Rows;

/// One head of a sequence's keys, with their rope and values, which lie as the keys do.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    pub keys: &'a Cache<'a>,
    /// Absent if the keys serve.
    pub values: Option<&'a Parts<'a>>,
    /// Whether the keys' scales are left for the caller to apply.
    pub unscaled: bool,
    pub span: Span,
    pub head: usize,
}

impl<'a> Stored<'a> {
    /// Rows that are both keys and values.
    pub fn shared(keys: &'a Cache<'a>, span: Span, head: usize) -> Self {
        Self { keys, values: None, unscaled: false, span, head }
    }

    #[inline(always)]
    pub(super) fn run(&self, item: usize, tokens: Range<usize>, position: usize) -> KeyRun<'a> {
        let rows = identity(inlined!(|view: &Tensor<'a>| view.head_rows(item, self.head).slice_rows(tokens.clone())));
        let scaled = identity(inlined!(|parts: &Parts<'a>| match &parts.scale {
            Some(scale) if !self.unscaled => Rows::scaled(rows(&parts.rows), rows(scale)),
            _ => rows(&parts.rows).into(),
        }));
        let keys = scaled(self.keys);
        KeyRun { keys, rope: self.keys.rope.as_ref().map(rows), values: self.values.map_or(keys, scaled), position }
    }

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
        let mut positions = list.keys().map(|keys| keys.start);
        positions.by_ref().take(skipped - passed).for_each(drop);
        Box::new(Picks { stored: self, positions })
    }
}

struct Picks<'a, I> {
    stored: Stored<'a>,
    positions: I,
}

/// Keys that are found together.
const BATCH: usize = 16;

impl<'a, I: Iterator<Item = usize>> Runs<'a> for Picks<'a, I> {
    fn take(&mut self, count: usize, sink: &mut dyn Sink<'a>) {
        let (locate, mut places) = (self.stored.keys.locator(self.stored.span), [[0; 2]; BATCH]);
        for first in (0..count).step_by(BATCH) {
            let places = &mut places[..BATCH.min(count - first)];
            places.fill_with(|| locate(self.positions.next().expect("as many keys as the plan counted")));
            sink.push_picked(&self.stored, places);
        }
    }
}
