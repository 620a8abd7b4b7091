//! The rows in hand. One that is wider than a block comes a block at a time, so scratch does not grow with the width.

use std::ops::Range;

use mie_core::{Matrix, Tensor};
use mie_simd::Isa;
use mie_tile::{Arena, Encoding, Float, Lines, MAX_STEP, pieces};

const MAX_BLOCK: usize = 1 << 15;
pub const MAX_ROWS: usize = 64;
/// Rows that are in hand together stay in L1 between their two passes.
const BATCH_BYTES: usize = 16 << 10;
/// A wider row is summed while the one before it is written, so that memory never idles.
const CHAINED: usize = 1024;
const MAX_CHAIN: usize = 16;
const CHAIN_BYTES: usize = 128 << 10;
/// How far ahead a chain fetches what it reads, and any pass what it writes.
const LEAD_BYTES: [usize; 2] = [2048, 1024];

/// The parts of some columns of a row, in a tensor whose rows of `width` may span several lines.
pub fn parts<'a>(
    tensor: &Tensor<'a>,
    width: usize,
    row: usize,
    columns: Range<usize>,
) -> impl Iterator<Item = Matrix<'a>> {
    let line = tensor.last_size();
    (columns.start / line..columns.end.div_ceil(line)).map(move |at| {
        let inside = columns.start.saturating_sub(at * line)..line.min(columns.end - at * line);
        tensor.line(row * (width / line) + at).slice_columns(inside)
    })
}

pub struct Source<'a> {
    x: &'a Tensor<'a>,
    pub width: usize,
    /// Its reciprocal.
    pub share: f64,
    /// Whether the mean is subtracted.
    pub is_centred: bool,
    pub block: usize,
    batch: usize,
    first_row: usize,
    lines: Lines<'a>,
}

impl<'a> Source<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa, x: &'a Tensor<'a>, width: usize, is_centred: bool) -> Self {
        let blocks = width.div_ceil(MAX_BLOCK);
        let block = if blocks == 1 { width } else { width.div_ceil(blocks).next_multiple_of(MAX_STEP) };
        let (bytes, most) = if width > CHAINED { (CHAIN_BYTES, MAX_CHAIN) } else { (BATCH_BYTES, MAX_ROWS) };
        let batch = (bytes / (width * x.dtype().size())).clamp(1, most);
        let lines = Lines::new(arena, isa, Encoding::of(x.dtype()), [batch, block]);
        Self { x, width, share: (width as f64).recip(), is_centred, block, batch, first_row: 0, lines }
    }

    pub fn encoding(&self) -> Encoding {
        Encoding::of(self.x.dtype())
    }

    /// Takes up some rows from the start of `rows`, which are neighbours along one axis, and gives how many.
    #[inline(always)]
    pub fn start(&mut self, rows: Range<usize>) -> usize {
        self.first_row = rows.start;
        self.lines.clear();
        if self.block < self.width {
            return 1;
        }
        if self.x.last_size() < self.width {
            self.lines.push_joined(parts(self.x, self.width, rows.start, 0..self.width));
            return 1;
        }
        let lines = self.x.lines_from(rows.start);
        self.lines.push(lines.slice_rows(0..lines.rows().min(rows.len()).min(self.batch)));
        self.lines.len()
    }

    #[inline(always)]
    pub fn blocks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        pieces(0..self.width, self.block)
    }

    /// Takes up one of the [`Self::blocks`].
    #[inline(always)]
    pub fn take_up(&mut self, columns: &Range<usize>) {
        if self.block < self.width {
            self.fetch(columns.clone());
        }
    }

    /// That block of row `at` of those in hand, padded to whole steps or more.
    #[inline(always)]
    pub fn block<E: Float>(&mut self, at: usize, columns: &Range<usize>) -> &[E::Bits] {
        self.take_up(columns);
        self.row::<E>(at)
    }

    /// The block of row `at` that is in hand.
    #[inline(always)]
    pub fn row<E: Float>(&self, at: usize) -> &[E::Bits] {
        self.lines.row::<E>(at)
    }

    fn fetch(&mut self, columns: Range<usize>) {
        self.lines.clear();
        let mut parts = parts(self.x, self.width, self.first_row, columns).peekable();
        match parts.next_if(|part| part.columns() == self.block) {
            Some(whole) => self.lines.push(whole),
            None => self.lines.push_joined(parts),
        }
    }

    #[inline(always)]
    pub fn is_chained(&self) -> bool {
        self.width > CHAINED && self.block == self.width
    }

    /// From a value, and from its result, to the bytes that are fetched meanwhile. It takes rows to be adjacent.
    #[inline(always)]
    pub fn ahead(&self) -> [usize; 2] {
        let block = self.block * self.x.dtype().size();
        [if self.is_chained() { block + LEAD_BYTES[0] } else { self.batch * block }, LEAD_BYTES[1]]
    }
}
