//! A list of the caller's rows, to be read where they lie.

use std::marker::PhantomData;

use mie_core::{DType, Matrix, Tensor};
use mie_simd::{CACHE_LINE_BYTES, Isa, Simd, dispatch, prefetch};

use super::Ahead;
use crate::encoding::Staged;
use crate::{Arena, Encoding, Float, Grid, Picked, Rows};

/// Rows that the kernels take at a time, at most. They may read that far past the end of a list.
pub const ROWS_AT_ONCE: usize = 16;

/// Rows that can be copied to f32.
pub trait Decodable {
    /// Fills the top left corner of `grid`, and gives its rows and columns.
    fn decode(&self, isa: Isa, grid: &mut Grid) -> [usize; 2];
}

impl Decodable for Rows<'_> {
    #[inline]
    fn decode(&self, isa: Isa, grid: &mut Grid) -> [usize; 2] {
        grid.load_rows(isa, self);
        [self.len(), self.columns()]
    }
}

impl Decodable for Picked<'_> {
    #[inline]
    fn decode(&self, isa: Isa, grid: &mut Grid) -> [usize; 2] {
        grid.load_picked(isa, self);
        [self.places.len(), self.rows.size(3)]
    }
}

/// Each address leads to whole steps. A row that is strided, quantised or ends inside a step is copied first, with zeros
/// after it, and so gives the same bits as any other.
pub struct Lines<'a> {
    isa: Isa,
    encoding: Encoding,
    /// The encoding's, which the addresses lead to.
    dtype: DType,
    steps: usize,
    /// Every one is readable, in use or not.
    addresses: &'a mut [usize],
    /// Their memory until the first [`Self::clear`], so that the worker is the first to touch it, and not the caller.
    unset: Option<&'a mut [usize]>,
    len: usize,
    /// A padded row for each address.
    copies: &'a mut [f32],
    pitch: usize,
    borrow: PhantomData<Matrix<'a>>,
}

impl<'a> Lines<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa, encoding: Encoding, [rows, columns]: [usize; 2]) -> Self {
        let steps = columns.div_ceil(2 * isa.lanes());
        let pitch = steps.strict_mul(2 * isa.lanes() * encoding.dtype().size()) / size_of::<f32>();
        Self {
            isa,
            encoding,
            dtype: encoding.dtype(),
            steps,
            addresses: &mut [],
            unset: Some(arena.slice(&[rows + ROWS_AT_ONCE])),
            len: 0,
            copies: arena.slice(&[rows.max(1), pitch]),
            pitch,
            borrow: PhantomData,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Comes before any other use.
    #[inline]
    pub fn clear(&mut self) {
        if let Some(addresses) = self.unset.take() {
            addresses.fill(self.copies.as_ptr().expose_provenance());
            self.addresses = addresses;
        }
        self.len = 0;
    }

    #[inline(always)]
    pub fn push(&mut self, values: Matrix<'a>) {
        if !self.reads_in_place(&values) {
            return self.push_copies(values);
        }
        let Some(last) = values.rows().checked_sub(1) else { return };
        let (mut next, step) = (values.row_extent(0).0.expose_provenance(), values.row_step().cast_unsigned());
        for address in &mut self.addresses[self.len..][..=last] {
            (*address, next) = (next, next.wrapping_add(step));
        }
        self.len += values.rows();
    }

    /// Adds one head's row at each item and token of an `[items, tokens, heads, size]` view.
    pub fn push_picked(&mut self, view: &Tensor<'a>, head: usize, places: &[[usize; 2]]) {
        #[inline(always)]
        fn row<'a>(view: &Tensor<'a>, head: usize, [item, token]: [usize; 2]) -> Matrix<'a> {
            view.head_rows(item, head).slice_rows(token..token + 1)
        }
        if !places.first().is_some_and(|&first| self.reads_in_place(&row(view, head, first))) {
            return places.iter().for_each(|&place| self.push_copies(row(view, head, place)));
        }
        let locate = view.row_locator(head);
        for (address, &place) in self.addresses[self.len..][..places.len()].iter_mut().zip(places) {
            *address = locate(place).expose_provenance();
            // A fetch waits for its page's address. Asked for together, several of those are looked up at once.
            prefetch(*address);
        }
        self.len += places.len();
    }

    #[inline(always)]
    fn reads_in_place(&self, rows: &Matrix) -> bool {
        let is_whole = rows.columns() * rows.dtype().size() == self.pitch * size_of::<f32>();
        is_whole && rows.dtype() == self.dtype && rows.has_dense_rows()
    }

    #[inline(never)]
    fn push_copies(&mut self, rows: Matrix) {
        if rows.dtype() != self.dtype {
            return self.push_decoded(&Rows::from(rows), None);
        }
        (0..rows.rows()).for_each(|row| self.push_joined(std::iter::once(rows.slice_rows(row..row + 1))));
    }

    /// Adds copies in f32, each continued by its row of `tail`.
    #[inline]
    pub fn push_decoded<R: Decodable>(&mut self, rows: &R, tail: Option<&R>) {
        assert!(self.dtype == DType::F32);
        let mut copies = Grid::over(&mut self.copies[self.len * self.pitch..]).with_pitch(self.pitch);
        let [count, mut columns] = rows.decode(self.isa, &mut copies);
        if let Some(tail) = tail {
            columns += tail.decode(self.isa, &mut copies.after(columns))[1];
        }
        (0..count).for_each(|_| self.push_copy(columns));
    }

    /// Replaces its rows with copies of those e4m3 ones.
    pub fn stage(&mut self, rows: &Lines) {
        #[inline(always)]
        fn stage<S: Simd>(_: S, lines: &mut Lines, rows: &Lines) {
            let copies = bytemuck::cast_slice_mut::<_, u16>(lines.copies).chunks_exact_mut(2 * lines.pitch);
            for ((copy, address), &row) in copies.zip(&mut *lines.addresses).zip(rows.listed()) {
                // SAFETY: every address leads to as many steps as a copy has, of one byte for each element.
                let row: &[u8] =
                    unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(row), copy.len()) };
                for (bits, &byte) in copy.iter_mut().zip(row) {
                    *bits = Staged::bits(byte);
                }
                *address = copy.as_ptr().expose_provenance();
            }
        }
        rows.expect_isa(self.isa);
        assert!(self.encoding == Encoding::Staged && rows.encoding == Encoding::E4m3 && rows.steps == self.steps);
        self.clear();
        if !self.is_unused() {
            dispatch!(self.isa, stage(self, rows));
            self.len = rows.len;
        }
    }

    /// Adds a copy of one row that lies in several parts, or is short.
    pub fn push_joined<'p>(&mut self, parts: impl Iterator<Item = Matrix<'p>>) {
        let copy: &mut [u8] = bytemuck::cast_slice_mut(&mut self.copies[self.len * self.pitch..][..self.pitch]);
        let mut columns = 0;
        for part in parts {
            part.copy_row(0, &mut copy[columns * self.dtype.size()..]);
            columns += part.columns();
        }
        self.push_copy(columns);
    }

    #[inline(always)]
    fn push_copy(&mut self, columns: usize) {
        let copy = &mut self.copies[self.len * self.pitch..][..self.pitch];
        let rest = &mut bytemuck::cast_slice_mut::<_, u8>(copy)[columns * self.dtype.size()..];
        if !rest.is_empty() {
            rest.fill(0);
        }
        self.addresses[self.len] = copy.as_ptr().expose_provenance();
        self.len += 1;
    }

    #[inline(always)]
    pub fn row<E: Float>(&self, at: usize) -> &[E::Bits] {
        assert!(E::DTYPE == self.dtype);
        let count = self.pitch * size_of::<f32>() / size_of::<E::Bits>();
        // SAFETY: every address leads to that many aligned elements, which nothing writes while the list is borrowed.
        unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(self.addresses[at]), count) }
    }

    /// Asks for the first rows at once, where no product comes before theirs.
    pub fn prefetch(&self) {
        for &address in &self.addresses[..self.len.min(ROWS_AT_ONCE)] {
            (0..self.pitch * size_of::<f32>()).step_by(CACHE_LINE_BYTES).for_each(|line| prefetch(address + line));
        }
    }

    /// Its rows, for a product to fetch.
    #[inline]
    pub fn ahead(&self) -> Ahead<'_> {
        Ahead { rows: self.listed(), bytes: self.pitch * size_of::<f32>() }
    }

    /// Whether its rows have no columns.
    #[inline]
    pub fn is_unused(&self) -> bool {
        self.steps == 0
    }

    /// The addresses of the rows in use.
    #[inline]
    pub fn listed(&self) -> &[usize] {
        &self.addresses[..self.len]
    }

    /// A step is two vectors, so a kernel with wider ones would read past the rows.
    #[inline]
    pub(super) fn expect_isa(&self, isa: Isa) {
        assert!(self.isa == isa, "the rows were listed for another instruction set");
    }

    #[inline]
    pub(super) fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// In each row.
    #[inline]
    pub(super) fn steps(&self) -> usize {
        self.steps
    }

    /// Those past the end are of earlier rows, or of scratch.
    #[inline(always)]
    pub(super) fn addresses(&self) -> &[usize] {
        self.addresses
    }
}
