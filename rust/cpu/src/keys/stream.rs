//! Keys for the products of few rows: listed a chunk ahead, so that they are fetched while the last are multiplied.

use mie_core::DType;
use mie_simd::Isa;

use super::{KeyRun, KeyRuns, Stored};
use crate::scratch::Arena;
use crate::tile::{Fetch, Lines};

/// One chunk.
pub struct KeyLines<'a> {
    /// The keys and their rope.
    keys: [Lines<'a>; 2],
    /// Absent if the keys serve.
    values: Option<Lines<'a>>,
}

impl<'a> KeyLines<'a> {
    #[inline(always)]
    pub(super) fn push(&mut self, run: &KeyRun<'a>) {
        self.keys[0].push(run.keys);
        if let Some(rope) = run.rope {
            self.keys[1].push(rope);
        }
        if let Some(values) = &mut self.values {
            values.push(run.values);
        }
    }

    /// Takes an item and a token for each key.
    pub(super) fn push_picked(&mut self, stored: &Stored<'a>, places: &[[usize; 2]]) {
        let [keys, rope] = &mut self.keys;
        let views = [
            (Some(keys), Some(&stored.keys.rows)),
            (Some(rope), stored.rope),
            (self.values.as_mut(), Some(stored.values)),
        ];
        for (lines, view) in views.into_iter().filter_map(|(lines, view)| lines.zip(view)) {
            lines.push_picked(view, stored.head, places);
        }
    }
}

#[derive(Clone, Copy)]
pub enum Values {
    Unused,
    InKeys,
    /// Of this size.
    Apart(usize),
}

pub struct KeyStream<'a> {
    pub chunk: usize,
    runs: Option<KeyRuns<'a>>,
    /// Keys that are not yet listed.
    remaining: usize,
    lists: [KeyLines<'a>; 2],
    current: usize,
    /// How many products read each key.
    readings: usize,
    /// What one pass fetches, for the keys and for their rope.
    fetched: [Fetch<'a>; 2],
}

impl<'a> KeyStream<'a> {
    /// `sizes` are of a key and its rope.
    pub fn new(arena: &mut Arena<'a>, isa: Isa, dtype: DType, chunk: usize, sizes: [usize; 2], values: Values) -> Self {
        let value_size = if let Values::Apart(size) = values { Some(size) } else { None };
        let readings = if let Values::InKeys = values { 2 } else { 1 };
        let mut lines = |columns| Lines::new(arena, isa, dtype, [chunk, columns]);
        let lists = [(); 2].map(|()| KeyLines { keys: sizes.map(&mut lines), values: value_size.map(&mut lines) });
        Self {
            chunk,
            runs: None,
            remaining: 0,
            lists,
            current: 0,
            readings,
            fetched: [(); 2].map(|()| Fetch::new(arena, chunk)),
        }
    }

    /// Goes to the start of `count` keys.
    pub fn start(&mut self, runs: KeyRuns<'a>, count: usize) {
        (self.runs, self.remaining) = (Some(runs), count);
        self.advance();
        let first = &self.lists[1 - self.current];
        first.keys.iter().chain(&first.values).for_each(Lines::prefetch);
    }

    /// Takes up the next chunk, lists the one after it, and gives its length.
    pub fn advance(&mut self) -> usize {
        let (next, count) = (&mut self.lists[self.current], self.chunk.min(self.remaining));
        next.keys.iter_mut().chain(&mut next.values).for_each(Lines::clear);
        self.runs.as_mut().expect("a stream that has started").list(count, next);
        (self.current, self.remaining) = (1 - self.current, self.remaining - count);
        self.lists[self.current].keys[0].len()
    }

    /// The chunk's keys for pass number `pass` of `passes` over them, and that pass's share of the next chunk. Memory is
    /// then kept busy throughout. If the keys are the values too, a pass over those counts as well.
    pub fn keys(&mut self, [pass, passes]: [usize; 2]) -> (&[Lines<'a>; 2], &[Fetch<'a>; 2]) {
        let (current, next) = (&self.lists[self.current], &self.lists[1 - self.current]);
        self.fetched[0].choose(&current.keys[0], &next.keys[0], [pass, passes * self.readings]);
        self.fetched[1].choose(&current.keys[1], &next.keys[1], [pass, passes]);
        (&current.keys, &self.fetched)
    }

    /// The same for its values.
    pub fn values(&mut self, [pass, passes]: [usize; 2]) -> (&Lines<'a>, &Fetch<'a>) {
        let [current, next] = [self.current, 1 - self.current]
            .map(|at| self.lists[at].values.as_ref().unwrap_or(&self.lists[at].keys[0]));
        self.fetched[0].choose(current, next, [pass + passes * (self.readings - 1), passes * self.readings]);
        (current, &self.fetched[0])
    }
}
