//! Keys for the products of few rows: listed a chunk ahead, so that they are fetched while the last are multiplied.

use mie_core::{DType, Result};
use mie_simd::Isa;

use super::{Chunks, KeyRun, KeyRuns, Stored};
use crate::scratch::Arena;
use crate::tile::{Fetch, Lines, prefetch_rows};

/// Runs between the one that is decoded and the one whose scales and rope are fetched. By then the products have fetched
/// the values beside them, and so waited for their page's address.
const EXTRAS_AHEAD: usize = 4;

/// One chunk.
pub struct KeyLines<'a> {
    /// The keys and their rope.
    keys: [Lines<'a>; 2],
    /// Absent if the keys serve.
    values: Option<Lines<'a>>,
}

impl<'a> KeyLines<'a> {
    fn clear(&mut self) {
        self.keys.iter_mut().chain(&mut self.values).for_each(Lines::clear);
    }

    #[inline(always)]
    pub(super) fn push(&mut self, run: &KeyRun<'a>) {
        self.keys[0].push(run.keys.values());
        if let Some(rope) = run.rope {
            self.keys[1].push(rope);
        }
        if let Some(values) = &mut self.values {
            values.push(run.values.values());
        }
    }

    /// Takes an item and a token for each key.
    pub(super) fn push_picked(&mut self, stored: &Stored<'a>, places: &[[usize; 2]]) {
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

    /// A rope that has no list of its own ends the key.
    fn decode(&mut self, run: &KeyRun) {
        let [keys, ropes] = &mut self.keys;
        let (apart, tail) = if ropes.is_unused() { (None, run.rope) } else { (run.rope, None) };
        keys.push_decoded(&run.keys, tail);
        apart.inspect(|&rope| ropes.push_decoded(&rope.into(), None));
        if let Some(values) = &mut self.values {
            values.push_decoded(&run.values, None);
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
#[expect(clippy::large_enum_variant, reason = "one lives in each worker")]
enum Next<'a> {
    /// Floats, which are read where they lie. `remaining` keys are not yet listed.
    Listed { lines: KeyLines<'a>, runs: Option<KeyRuns<'a>>, remaining: usize },
    /// Rows that are decoded once they have arrived, and the addresses of `count` keys and values among them.
    Encoded { chunks: Chunks<'a>, addresses: [&'a mut [usize]; 2], count: usize },
}

pub struct KeyStream<'a> {
    pub chunk: usize,
    current: KeyLines<'a>,
    next: Next<'a>,
    /// How many products read each key.
    readings: usize,
    /// What one pass fetches, for the keys and for their rope.
    fetched: [Fetch<'a>; 2],
}

impl<'a> KeyStream<'a> {
    /// `sizes` are of a key and its rope. With a quantised `dtype`, rows of any kind are decoded.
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
        let next = if DType::QUANTISED.contains(&dtype) {
            Next::Encoded { chunks: Chunks::new(chunk)?, addresses: [(); 2].map(|()| arena.slice(&[chunk])), count: 0 }
        } else {
            Next::Listed { lines: list(arena), runs: None, remaining: 0 }
        };
        Ok(Self { chunk, current: list(arena), next, readings, fetched: [(); 2].map(|()| Fetch::new(arena, chunk)) })
    }

    /// Goes to the start of `count` keys.
    pub fn start(&mut self, (all, count): (KeyRuns<'a>, usize)) {
        match &mut self.next {
            Next::Listed { runs, remaining, .. } => {
                (*runs, *remaining) = (Some(all), count);
                self.advance();
            }
            Next::Encoded { chunks, .. } => chunks.start((all, count)).iter().for_each(|run| {
                prefetch_rows(&run.keys.values());
                prefetch_extras(run);
            }),
        }
        if let Next::Listed { lines, .. } = &self.next {
            lines.keys.iter().chain(&lines.values).for_each(Lines::prefetch);
        }
    }

    /// Takes up the next chunk, lists the one after it, and gives its length.
    pub fn advance(&mut self) -> usize {
        match &mut self.next {
            Next::Listed { lines, runs, remaining } => {
                let count = self.chunk.min(*remaining);
                std::mem::swap(lines, &mut self.current);
                lines.clear();
                runs.as_mut().expect("a stream that has started").list(count, lines);
                *remaining -= count;
            }
            Next::Encoded { chunks, addresses, count } => {
                chunks.advance();
                self.current.clear();
                let mut later = chunks.current.iter().chain(&chunks.next).skip(EXTRAS_AHEAD);
                for run in &chunks.current {
                    later.next().inspect(|run| prefetch_extras(run));
                    self.current.decode(run);
                }
                *count = 0;
                for run in &chunks.next {
                    for row in 0..run.len() {
                        addresses[0][*count + row] = run.keys.values().row_extent(row).0.addr();
                        addresses[1][*count + row] = run.values.values().row_extent(row).0.addr();
                    }
                    *count += run.len();
                }
            }
        }
        self.current.keys[0].len()
    }

    /// The chunk's keys for pass number `pass` of `passes` over them, and that pass's share of the next chunk. Memory is
    /// then kept busy throughout. If the keys are the values too, a pass over those counts as well.
    pub fn keys(&mut self, [pass, passes]: [usize; 2]) -> (&[Lines<'a>; 2], &[Fetch<'a>; 2]) {
        let [keys, rope] = match &self.next {
            Next::Listed { lines, .. } => lines.keys.each_ref().map(Lines::listed),
            Next::Encoded { addresses, count, .. } => [&addresses[0][..*count], &[]],
        };
        self.fetched[0].choose(&self.current.keys[0], keys, [pass, passes * self.readings]);
        self.fetched[1].choose(&self.current.keys[1], rope, [pass, passes]);
        (&self.current.keys, &self.fetched)
    }

    /// The same for its values.
    pub fn values(&mut self, [pass, passes]: [usize; 2]) -> (&Lines<'a>, &Fetch<'a>) {
        let current = self.current.values.as_ref().unwrap_or(&self.current.keys[0]);
        let next = match &self.next {
            Next::Listed { lines, .. } => lines.values.as_ref().unwrap_or(&lines.keys[0]).listed(),
            Next::Encoded { addresses, count, .. } => &addresses[1][..*count],
        };
        self.fetched[0].choose(current, next, [pass + passes * (self.readings - 1), passes * self.readings]);
        (current, &self.fetched[0])
    }
}

/// What the products do not fetch of an encoded run.
#[inline]
fn prefetch_extras(run: &KeyRun) {
    run.keys.scales().inspect(|scales| prefetch_rows(scales));
    run.rope.as_ref().inspect(|rope| prefetch_rows(rope));
}
