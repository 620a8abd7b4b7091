//! Row-major matrices in scratch memory. Positions count 32-bit slots, which hold one f32 unless the format is pairs.

use std::ops::Range;

use mie_simd::{CACHE_LINE_BYTES, Isa, MAX_LANES};

use crate::Arena;

const SLOTS_PER_LINE: usize = CACHE_LINE_BYTES / size_of::<f32>();

/// What a slot holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    F32,
    /// Two bf16 that are neighbours along the product's depth. Only values that are bf16 already go into pairs, so
    /// nothing is rounded for the sake of speed.
    Pairs,
}

impl Format {
    #[inline(always)]
    pub(crate) fn slots(self, elements: usize) -> usize {
        match self {
            Self::F32 => elements,
            Self::Pairs => elements.div_ceil(2),
        }
    }
}

/// Whether `len` slots hold `rows` rows of `width`, `pitch` apart. Unsafe code relies on it, so it must not wrap.
#[inline(always)]
pub(crate) fn holds(len: usize, rows: usize, pitch: usize, width: usize) -> bool {
    rows == 0 || (rows - 1).saturating_mul(pitch).saturating_add(width) <= len
}

/// Rows are padded to whole vectors, so that kernels may read and write past the last column.
pub struct Grid<'a> {
    pub(crate) data: &'a mut [f32],
    pub(crate) pitch: usize,
    pub(crate) format: Format,
}

impl<'a> Grid<'a> {
    /// The pitch is an odd number of cache lines, so that a column spreads over all cache sets.
    pub fn new(arena: &mut Arena<'a>, rows: usize, columns: usize) -> Self {
        let pitch = (columns.div_ceil(SLOTS_PER_LINE) | 1) * SLOTS_PER_LINE;
        const { assert!(SLOTS_PER_LINE.is_multiple_of(MAX_LANES)) };
        Self { data: arena.slice(&[rows, pitch]), pitch, format: Format::F32 }
    }

    /// `count` panels of `rows` rows, one below the other.
    pub fn panels(arena: &mut Arena<'a>, isa: Isa, count: usize, rows: usize) -> Self {
        Self { data: arena.slice(&[count, rows, isa.panel_width()]), pitch: isa.panel_width(), format: Format::F32 }
    }

    /// `rows` rows of one vector each.
    pub fn vectors_of(arena: &mut Arena<'a>, isa: Isa, rows: usize) -> Self {
        Self { data: arena.slice(&[rows, isa.lanes()]), pitch: isa.lanes(), format: Format::F32 }
    }

    /// A grid of one row.
    #[inline]
    pub fn over(row: &'a mut [f32]) -> Self {
        Self { pitch: row.len(), data: row, format: Format::F32 }
    }

    /// The same memory, to be filled and read in `format`.
    #[inline]
    pub(crate) fn holding(self, format: Format) -> Self {
        Self { format, ..self }
    }

    /// Panel number `index`, where each is `depth` elements deep.
    #[inline]
    pub fn panel(&mut self, index: usize, depth: usize) -> Grid<'_> {
        let rows = self.format.slots(depth);
        self.rows(index * rows..(index + 1) * rows)
    }

    #[inline]
    pub fn rows(&mut self, rows: Range<usize>) -> Grid<'_> {
        let end = self.data.len().min(rows.end * self.pitch);
        Grid { data: &mut self.data[rows.start * self.pitch..end], ..*self }
    }

    /// The part from one element rightwards and down.
    #[inline]
    pub fn from(&mut self, row: usize, column: usize) -> Grid<'_> {
        Grid { data: &mut self.data[row * self.pitch + column..], ..*self }
    }

    /// The part to the right of the first `elements` of each row.
    #[inline]
    pub fn after(&mut self, elements: usize) -> Grid<'_> {
        self.from(0, self.format.slots(elements))
    }

    /// The same memory cut into rows of `elements`.
    #[inline]
    pub fn with_pitch(self, elements: usize) -> Self {
        Self { pitch: self.format.slots(elements), ..self }
    }

    /// The rows before `row`, and the rest.
    #[inline]
    pub fn split(&mut self, row: usize) -> (Grid<'_>, Grid<'_>) {
        let (upper, lower) = self.data.split_at_mut(row * self.pitch);
        (Grid { data: upper, ..*self }, Grid { data: lower, ..*self })
    }

    /// Everything from one element on; callers take as much of the row as they need.
    #[inline(always)]
    pub fn at(&self, row: usize, column: usize) -> &[f32] {
        &self.data[row * self.pitch + column..]
    }

    #[inline(always)]
    pub fn at_mut(&mut self, row: usize, column: usize) -> &mut [f32] {
        &mut self.data[row * self.pitch + column..]
    }

    /// Sets everything, padding too. The grid must start at column 0.
    #[inline]
    pub fn fill(&mut self, value: f32) {
        self.data.fill(value);
    }
}
