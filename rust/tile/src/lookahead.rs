//! Fetches the next chunk's rows a few lines at a time between tiles, so that memory and arithmetic overlap.

use mie_core::{Matrix, Stacked};
use mie_simd::{CACHE_LINE_BYTES, prefetch};

use crate::Arena;

/// Elements of a tile's depth, times vectors across, per line fetched. That asks for about a byte per cycle, or twice that
/// with pairs, which one core can get from DRAM.
const WORK_PER_LINE: usize = 16;
const HURRIED_LINES: usize = 10;

/// Asks for one row at once, if there is such a row.
#[inline(always)]
pub fn prefetch_row<Access: Copy>(rows: &Matrix<Access>, row: usize) {
    if row < rows.rows() {
        let (start, bytes) = rows.row_extent(row);
        prefetch_bytes(start.addr(), bytes);
    }
}

#[inline(always)]
pub fn prefetch_rows(rows: &Matrix) {
    if rows.rows() > 1 && rows.is_contiguous() {
        let (start, bytes) = rows.row_extent(0);
        return prefetch_bytes(start.addr(), bytes * rows.rows());
    }
    (0..rows.rows()).for_each(|row| prefetch_row(rows, row));
}

#[inline(always)]
fn prefetch_bytes(start: usize, bytes: usize) {
    for line in start / CACHE_LINE_BYTES..(start + bytes).div_ceil(CACHE_LINE_BYTES) {
        prefetch(line * CACHE_LINE_BYTES);
    }
}

#[derive(Default)]
pub struct Lookahead<'a> {
    /// Address ranges, of which `next..count` are still to fetch.
    ranges: &'a mut [[usize; 2]],
    next: usize,
    count: usize,
    /// Lines that each tile fetches besides its share.
    extra: usize,
}

impl<'a> Lookahead<'a> {
    pub fn new(arena: &mut Arena<'a>, rows: usize) -> Self {
        Self { ranges: arena.slice(&[rows]), next: 0, count: 0, extra: 0 }
    }

    #[inline]
    pub fn clear(&mut self) {
        (self.next, self.count, self.extra) = (0, 0, 0);
    }

    /// For short products between which much else happens, so that memory has time for more.
    #[inline]
    pub fn hurry(&mut self) {
        self.extra = HURRIED_LINES;
    }

    /// Queues the rows, as far as there is room.
    #[inline]
    pub fn push<Access: Copy>(&mut self, rows: &Matrix<Access>) {
        // Rows that lie apart, as one head's do, have nothing to join.
        if rows.rows() > 1 && rows.row_step() >= (rows.row_extent(0).1 + CACHE_LINE_BYTES) as isize {
            let ((first, bytes), free) = (rows.row_extent(0), &mut self.ranges[self.count..]);
            let count = free.len().min(rows.rows());
            for (row, range) in free[..count].iter_mut().enumerate() {
                let start = first.addr() + row * rows.row_step() as usize;
                *range = [start / CACHE_LINE_BYTES * CACHE_LINE_BYTES, start + bytes];
            }
            self.count += count;
            return;
        }
        for row in 0..rows.rows() {
            let (start, bytes) = rows.row_extent(row);
            if rows.is_contiguous() {
                return self.push_bytes(start.addr(), bytes * rows.rows());
            }
            self.push_bytes(start.addr(), bytes);
        }
    }

    pub fn push_picked(&mut self, source: &Matrix, rows: &[u32]) {
        for (range, &row) in self.ranges[self.count..].iter_mut().zip(rows) {
            let (start, bytes) = source.row_extent(row as usize);
            *range = [start.addr() / CACHE_LINE_BYTES * CACHE_LINE_BYTES, start.addr() + bytes];
            self.count += 1;
        }
    }

    #[inline(always)]
    pub fn push_all<Access: Copy>(&mut self, rows: Stacked<Access>) {
        rows.pieces().for_each(|(_, rows)| self.push(&rows));
    }

    #[inline]
    pub fn push_slice(&mut self, values: &[f32]) {
        self.push_bytes(values.as_ptr().addr(), size_of_val(values));
    }

    #[inline]
    fn push_bytes(&mut self, start: usize, bytes: usize) {
        // The parts of a packed row come one by one, in any order.
        let touches = |[first, end]: &&mut [usize; 2]| (*first..*end + CACHE_LINE_BYTES).contains(&start);
        if let Some([_, end]) = self.ranges[self.next..self.count].last_mut().filter(touches) {
            *end = (start + bytes).max(*end);
        } else if let Some(range) = self.ranges.get_mut(self.count) {
            *range = [start / CACHE_LINE_BYTES * CACHE_LINE_BYTES, start + bytes];
            self.count += 1;
        }
    }

    /// Fetches the share of a tile of that much `work`.
    #[inline(always)]
    pub(crate) fn advance(&mut self, work: usize) {
        let mut budget = work.div_ceil(WORK_PER_LINE) + self.extra;
        while self.next < self.count {
            let [start, end] = self.ranges[self.next];
            let lines = end.saturating_sub(start).div_ceil(CACHE_LINE_BYTES);
            (0..lines.min(budget)).for_each(|line| prefetch(start + line * CACHE_LINE_BYTES));
            if lines > budget {
                self.ranges[self.next][0] = start + budget * CACHE_LINE_BYTES;
                return;
            }
            budget -= lines;
            self.next += 1;
        }
    }
}
