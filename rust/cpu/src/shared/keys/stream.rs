//! Keys for the products of few rows: listed a chunk ahead, so that they are fetched while the last are multiplied.

use mie_core::Result;
use mie_simd::{Isa, prefetch};
use mie_tile::{Arena, Encoding, Fetch, Lines};

use super::KeyRuns;
use super::chunks::Chunks;
use super::encoded::Encoded;
use super::lines::KeyLines;
use super::runs::Sink;

#[derive(Clone, Copy)]
pub enum Values {
    Unused,
    InKeys,
    /// Of this size.
    Apart(usize),
}

enum Source<'a> {
    /// Floats, which are read where they lie.
    Listed(Chunks<'a, KeyLines<'a>>),
    /// Rows that are decoded once they have arrived, and the copies of those in hand.
    Encoded(Chunks<'a, Encoded<'a>>, KeyLines<'a>),
}

pub struct KeyStream<'a> {
    pub chunk: usize,
    source: Source<'a>,
    /// How many products read each key.
    readings: usize,
    /// What one pass fetches, for the keys and for their rope.
    fetched: [Fetch<'a>; 2],
}

impl<'a> KeyStream<'a> {
    /// `sizes` are of a key and its rope.
    pub fn new(
        arena: &mut Arena<'a>,
        isa: Isa,
        encoding: Encoding,
        chunk: usize,
        sizes: [usize; 2],
        values: Values,
    ) -> Result<Self> {
        let value_size = if let Values::Apart(size) = values { Some(size) } else { None };
        let readings = if let Values::InKeys = values { 2 } else { 1 };
        let list = |arena: &mut Arena<'a>| {
            let mut lines = |columns| Lines::new(arena, isa, encoding, [chunk, columns]);
            KeyLines { keys: sizes.map(&mut lines), values: value_size.map(&mut lines) }
        };
        let source = if encoding == Encoding::Decoded {
            let lists = [Encoded::new(arena, chunk)?, Encoded::new(arena, chunk)?];
            Source::Encoded(Chunks::in_lists(chunk, lists), list(arena))
        } else {
            Source::Listed(Chunks::in_lists(chunk, [list(arena), list(arena)]))
        };
        Ok(Self { chunk, source, readings, fetched: [(); 2].map(|()| Fetch::new(arena, chunk)) })
    }

    /// Goes to the start of `count` keys.
    pub fn start(&mut self, keys: (KeyRuns<'a>, usize)) {
        match &mut self.source {
            Source::Listed(chunks) => {
                let first = chunks.start(keys);
                touch(first.keys[0].listed());
                first.keys.iter().chain(&first.values).for_each(Lines::prefetch);
            }
            Source::Encoded(chunks, _) => {
                let first = chunks.start(keys);
                touch(first.keys());
                first.prefetch();
            }
        }
    }

    /// Takes up the next chunk, lists the one after it, and gives its length.
    pub fn advance(&mut self) -> usize {
        match &mut self.source {
            Source::Listed(chunks) => {
                chunks.advance();
                touch(chunks.next.keys[0].listed());
                chunks.current.keys[0].len()
            }
            Source::Encoded(chunks, copies) => {
                chunks.advance();
                touch(chunks.next.keys());
                copies.clear();
                chunks.current.decode(copies, &chunks.next);
                copies.keys[0].len()
            }
        }
    }

    /// The chunk's keys for pass number `pass` of `passes` over them, and that pass's share of the next chunk. Memory is
    /// then kept busy throughout. If the keys are the values too, a pass over those counts as well.
    pub fn keys(&mut self, [pass, passes]: [usize; 2]) -> (&[Lines<'a>; 2], &[Fetch<'a>; 2]) {
        let (current, [keys, rope]) = match &self.source {
            Source::Listed(chunks) => (&chunks.current.keys, chunks.next.keys.each_ref().map(Lines::listed)),
            Source::Encoded(chunks, copies) => (&copies.keys, [chunks.next.keys(), &[]]),
        };
        self.fetched[0].choose(&current[0], keys, [pass, passes * self.readings]);
        self.fetched[1].choose(&current[1], rope, [pass, passes]);
        (current, &self.fetched)
    }

    /// The same for its values.
    pub fn values(&mut self, [pass, passes]: [usize; 2]) -> (&Lines<'a>, &Fetch<'a>) {
        let (current, next) = match &self.source {
            Source::Listed(chunks) => (chunks.current.values(), chunks.next.values().listed()),
            Source::Encoded(chunks, copies) => (copies.values(), chunks.next.values()),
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
