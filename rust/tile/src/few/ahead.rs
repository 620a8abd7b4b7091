//! The rows that a product fetches while it multiplies others.

use std::ops::Range;

use mie_simd::{CACHE_LINE_BYTES, prefetch};

/// The addresses need not be valid.
#[derive(Clone, Copy, Default)]
pub struct Ahead<'a> {
    pub rows: &'a [usize],
    /// Of each row.
    pub bytes: usize,
}

impl Ahead<'_> {
    /// The share of some `parts` out of `all`.
    #[inline]
    #[must_use]
    pub fn share(self, parts: Range<usize>, all: usize) -> Self {
        if parts.len() == all {
            return self;
        }
        Self { rows: &self.rows[parts.start * self.rows.len() / all..parts.end * self.rows.len() / all], ..self }
    }

    /// What a product with that `block` should fetch. A single row only waits for memory, and reads its keys in
    /// [`STREAMS`]. If those are adjacent, the hardware fetches them sooner unaided.
    #[inline]
    #[must_use]
    pub(super) fn for_block(self, block: usize) -> Self {
        let is_adjacent =
            matches!(self.rows, [first, .., last] if last.wrapping_sub(*first) == (self.rows.len() - 1) * self.bytes);
        if block == 1 && is_adjacent { Self { rows: &[], ..self } } else { self }
    }
}

/// The most parts of a list that are fetched side by side. A core reads several distant streams faster than one.
pub(super) const STREAMS: usize = 4;

/// Fetches rows in their order and at an even pace, however a product walks its own.
pub(super) struct Pacer<'a> {
    /// Those that are not begun yet, in the first stream. The others follow `stride` apart.
    rows: &'a [usize],
    stride: usize,
    current: [usize; STREAMS],
    streams: usize,
    lines: usize,
    offset: usize,
    pace: usize,
    bytes: usize,
}

impl<'a> Pacer<'a> {
    /// For that many `turns`, of at most `turn_bytes`, which must be a constant. `idle` is memory that is in hand.
    #[inline(always)]
    pub fn new(Ahead { rows, bytes }: Ahead<'a>, turns: usize, turn_bytes: usize, idle: usize) -> Self {
        let lines = turn_bytes.div_ceil(CACHE_LINE_BYTES);
        let streams = lines.min(STREAMS);
        let (lines, stride) = (lines / streams, rows.len().div_ceil(streams));
        let pace = ((bytes * stride).div_ceil(turns.max(1))).next_power_of_two().min(lines * CACHE_LINE_BYTES);
        let mut pacer = Self { rows, stride, current: [idle; STREAMS], streams, lines, offset: 0, pace, bytes };
        pacer.begin_rows();
        pacer
    }

    /// A stream that has ended stays at its last row.
    #[inline(always)]
    fn begin_rows(&mut self) {
        for stream in 0..self.streams {
            self.current[stream] = *self.rows.get(stream * self.stride).unwrap_or(&self.current[stream]);
        }
        (self.rows, self.offset) = (self.rows.get(1..).unwrap_or_default(), 0);
    }

    #[inline(always)]
    pub fn turn(&mut self) {
        for stream in 0..self.streams {
            (0..self.lines).for_each(|line| prefetch(self.current[stream] + self.offset + line * CACHE_LINE_BYTES));
        }
        self.offset += self.pace;
        if self.offset >= self.bytes {
            self.begin_rows();
        }
    }
}
