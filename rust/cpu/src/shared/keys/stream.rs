//! Keys for the products of few rows: listed a chunk ahead, so that they are fetched while the last are multiplied.

use mie_core::Result;
use mie_simd::Isa;
use mie_tile::{Ahead, Arena, Encoding, Lines};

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
    /// Keys of e4m3, and those in hand as f16. Converting them once leaves the product's registers to its sums.
    Staged(Chunks<'a, KeyLines<'a>>, [Lines<'a>; 2]),
    /// Rows that are decoded once they have arrived, and the copies of those in hand.
    Encoded(Chunks<'a, Encoded<'a>>, KeyLines<'a>),
}

pub struct KeyStream<'a> {
    pub chunk: usize,
    source: Source<'a>,
    /// How many products read each key.
    readings: usize,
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
        let source = match encoding {
            Encoding::Decoded => {
                let lists = [Encoded::new(arena, chunk)?, Encoded::new(arena, chunk)?];
                Source::Encoded(Chunks::in_lists(chunk, lists), list(arena))
            }
            Encoding::E4m3 => Source::Staged(
                Chunks::in_lists(chunk, [list(arena), list(arena)]),
                sizes.map(|size| Lines::new(arena, isa, Encoding::Staged, [chunk, size])),
            ),
            _ => Source::Listed(Chunks::in_lists(chunk, [list(arena), list(arena)])),
        };
        Ok(Self { chunk, source, readings })
    }

    /// Goes to the start of `count` keys.
    pub fn start(&mut self, keys: (KeyRuns<'a>, usize)) {
        match &mut self.source {
            Source::Listed(chunks) | Source::Staged(chunks, _) => {
                chunks.start(keys).keys.iter().for_each(Lines::prefetch)
            }
            Source::Encoded(chunks, _) => chunks.start(keys).prefetch(),
        }
    }

    /// See [`Chunks::queue`].
    pub fn queue(&mut self, keys: (KeyRuns<'a>, usize)) {
        match &mut self.source {
            Source::Listed(chunks) | Source::Staged(chunks, _) => chunks.queue(keys),
            Source::Encoded(chunks, _) => chunks.queue(keys),
        }
    }

    /// See [`Chunks::resume`].
    pub fn resume(&mut self) -> bool {
        match &mut self.source {
            Source::Listed(chunks) | Source::Staged(chunks, _) => chunks.resume(),
            Source::Encoded(chunks, _) => chunks.resume(),
        }
    }

    /// Takes up the next chunk, lists the one after it, and gives its length.
    pub fn advance(&mut self) -> usize {
        match &mut self.source {
            Source::Listed(chunks) => {
                chunks.advance();
                chunks.current().keys[0].len()
            }
            Source::Staged(chunks, copies) => {
                chunks.advance();
                copies.iter_mut().zip(&chunks.current().keys).for_each(|(copies, rows)| copies.stage(rows));
                copies[0].len()
            }
            Source::Encoded(chunks, copies) => {
                chunks.advance();
                copies.clear();
                chunks.current().decode(copies, chunks.next());
                copies.keys[0].len()
            }
        }
    }

    /// The chunk's keys for pass number `pass` of `passes` over them, and that pass's share of what is read next: the
    /// values, or if there are none apart, the next keys. Memory is then kept busy throughout.
    pub fn keys(&self, [pass, passes]: [usize; 2]) -> (&[Lines<'a>; 2], [Ahead<'_>; 2]) {
        let (current, ahead, rope) = match &self.source {
            Source::Listed(chunks) => {
                let (current, next) = (chunks.current(), chunks.next());
                (&current.keys, current.values.as_ref().unwrap_or(&next.keys[0]).ahead(), next.keys[1].ahead())
            }
            Source::Staged(chunks, copies) => (copies, chunks.next().keys[0].ahead(), chunks.next().keys[1].ahead()),
            Source::Encoded(chunks, copies) => (&copies.keys, chunks.next().keys(), Ahead::default()),
        };
        (current, [ahead.share(pass..pass + 1, passes * self.readings), rope.share(pass..pass + 1, passes)])
    }

    /// The same for its values.
    pub fn values(&self, [pass, passes]: [usize; 2]) -> (&Lines<'a>, Ahead<'_>) {
        let (current, ahead) = match &self.source {
            Source::Listed(chunks) => (chunks.current().values(), chunks.next().keys[0].ahead()),
            Source::Staged(..) => panic!("only keys are read as e4m3"),
            Source::Encoded(chunks, copies) => (copies.values(), chunks.next().values()),
        };
        let pass = pass + passes * (self.readings - 1);
        (current, ahead.share(pass..pass + 1, passes * self.readings))
    }
}
