//! Keys for the products of few rows: listed a chunk ahead, so that they are fetched while the last are multiplied.

use mie_core::{DType, Result};
use mie_simd::{Isa, prefetch};

use super::encoded::Encoded;
use super::runs::Sink;
use super::{KeyRun, KeyRuns, Stored};
use crate::scratch::Arena;
use crate::tile::element::DECODED;
use crate::tile::{Fetch, Lines};

/// One chunk.
pub struct KeyLines<'a> {
    /// The keys and their rope.
    pub(super) keys: [Lines<'a>; 2],
    /// Absent if the keys serve.
    pub(super) values: Option<Lines<'a>>,
}

impl KeyLines<'_> {
    fn clear(&mut self) {
        self.keys.iter_mut().chain(&mut self.values).for_each(Lines::clear);
    }
}

impl<'a> Sink<'a> for KeyLines<'a> {
    fn push_run(&mut self, run: &KeyRun<'a>) {
        self.keys[0].push(run.keys.values());
        if let Some(rope) = run.rope {
            self.keys[1].push(rope);
        }
        if let Some(values) = &mut self.values {
            values.push(run.values.values());
        }
    }

    fn push_picked(&mut self, stored: &Stored<'a>, places: &[[usize; 2]]) {
        let [keys, rope] = &mut self.keys;
        let views = [
            (Some(keys), Some(&stored.keys.rows)),
            (Some(rope), stored.keys.rope.as_ref()),
            (self.values.as_mut(), stored.values.map(|values| &values.rows)),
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

/// The chunk after the one in hand.
enum Next<'a> {
    /// Floats, which are read where they lie.
    Listed(KeyLines<'a>),
    /// Rows that are decoded once they have arrived: those in hand, and the next.
    Encoded([Encoded<'a>; 2]),
}

pub struct KeyStream<'a> {
    pub chunk: usize,
    runs: Option<KeyRuns<'a>>,
    /// The keys that are not yet listed.
    remaining: usize,
    current: KeyLines<'a>,
    next: Next<'a>,
    /// How many products read each key.
    readings: usize,
    /// What one pass fetches, for the keys and for their rope.
    fetched: [Fetch<'a>; 2],
}

impl<'a> KeyStream<'a> {
    /// `sizes` are of a key and its rope. With the dtype `DECODED`, rows of any kind are decoded.
    pub fn new(
        arena: &mut Arena<'a>,
        isa: Isa,
        dtype: DType,
        chunk: usize,
        sizes: [usize; 2],
        values: Values,
    ) -> Result<Self> {
        let value_size = if let Values::Apart(size) = values { Some(size) } else { None };
        let readings = if let Values::InKeys = values { 2 } else { 1 };
        let list = |arena: &mut Arena<'a>| {
            let mut lines = |columns| Lines::new(arena, isa, dtype, [chunk, columns]);
            KeyLines { keys: sizes.map(&mut lines), values: value_size.map(&mut lines) }
        };
        let next = if dtype == DECODED {
            Next::Encoded([Encoded::new(arena, chunk)?, Encoded::new(arena, chunk)?])
        } else {
            Next::Listed(list(arena))
        };
        let fetched = [(); 2].map(|()| Fetch::new(arena, chunk));
        Ok(Self { chunk, runs: None, remaining: 0, current: list(arena), next, readings, fetched })
    }

    /// Goes to the start of `count` keys.
    pub fn start(&mut self, (runs, count): (KeyRuns<'a>, usize)) {
        (self.runs, self.remaining) = (Some(runs), count);
        if let Next::Encoded([_, next]) = &mut self.next {
            next.clear();
        }
        self.advance();
        match &self.next {
            Next::Listed(lines) => lines.keys.iter().chain(&lines.values).for_each(Lines::prefetch),
            Next::Encoded([_, next]) => next.prefetch(),
        }
    }

    /// Takes up the next chunk, lists the one after it, and gives its length.
    pub fn advance(&mut self) -> usize {
        let (runs, count) = (self.runs.as_mut().expect("a stream that has started"), self.chunk.min(self.remaining));
        self.remaining -= count;
        match &mut self.next {
            Next::Listed(lines) => {
                std::mem::swap(lines, &mut self.current);
                lines.clear();
                runs.take(count, lines);
                touch(lines.keys[0].listed());
            }
            Next::Encoded([current, next]) => {
                std::mem::swap(current, next);
                next.clear();
                runs.take(count, next);
                touch(next.keys());
                self.current.clear();
                current.decode(&mut self.current, next);
            }
        }
        self.current.keys[0].len()
    }

    /// The chunk's keys for pass number `pass` of `passes` over them, and that pass's share of the next chunk. Memory is
    /// then kept busy throughout. If the keys are the values too, a pass over those counts as well.
    pub fn keys(&mut self, [pass, passes]: [usize; 2]) -> (&[Lines<'a>; 2], &[Fetch<'a>; 2]) {
        let [keys, rope] = match &self.next {
            Next::Listed(lines) => lines.keys.each_ref().map(Lines::listed),
            Next::Encoded([_, next]) => [next.keys(), &[]],
        };
        self.fetched[0].choose(&self.current.keys[0], keys, [pass, passes * self.readings]);
        self.fetched[1].choose(&self.current.keys[1], rope, [pass, passes]);
        (&self.current.keys, &self.fetched)
    }

    /// The same for its values.
    pub fn values(&mut self, [pass, passes]: [usize; 2]) -> (&Lines<'a>, &Fetch<'a>) {
        let current = self.current.values.as_ref().unwrap_or(&self.current.keys[0]);
        let next = match &self.next {
            Next::Listed(lines) => lines.values.as_ref().unwrap_or(&lines.keys[0]).listed(),
            Next::Encoded([_, next]) => next.values(),
        };
        self.fetched[0].choose(current, next, [pass + passes * (self.readings - 1), passes * self.readings]);
        (current, &self.fetched[0])
    }
}

/// A fetch waits for its page's address. Asked for together, several of those are looked up at once.
fn touch(rows: &[usize]) {
    const PAGE_BYTES: usize = 4096;
    rows.windows(2).filter(|pair| pair[0] ^ pair[1] >= PAGE_BYTES).for_each(|pair| prefetch(pair[1]));
}
