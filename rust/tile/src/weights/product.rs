//! `out[t, n] = sum over k of x[t, k] * W[n, k]`

use std::array::from_fn;
use std::ops::Range;

use mie_core::{Matrix, WeightMatrix};
use mie_simd::{Decode, Isa, MAX_LANES, STEP, Vector, prefetch};

use super::dots::{MAX_TILE_ROWS, Next, Step, dot_decoded, dot_in_place, tile_shape, token_tiles};
use super::quad::{LONGEST, LONGEST_COPY, QUAD, Quad, Reader, stored};
use super::rounded::{self, Nibbles};
use super::steps::decode;
use super::{TOKENS_AT_ONCE, Tokens, complete};
use crate::encoding::{Weight, column_at, dispatch_weight};
use crate::{Arena, Grid, HOT_BYTES, pieces};

/// Packed values of tokens, which stay in L2 while the rows pass.
const PACKED: usize = HOT_BYTES / size_of::<f32>();
/// Bytes by which a prefetch leads each stream of weights.
const AHEAD: isize = 768;
/// Rows that must share their scales to pay for packing the tokens again with them.
const TALL_BLOCK: usize = 128;

/// The scratch of one worker's products.
pub struct WeightProduct<'a> {
    isa: Isa,
    may_round: bool,
    tile_rows: usize,
    segment: usize,
    reader: Reader<'a>,
    /// One segment of one token, and a stretch of all, segment after segment.
    loaded: Grid<'a>,
    packed: &'a mut [Step],
    decoded: Grid<'a>,
}

/// Some rows and columns of a matrix.
type Part<'p> = (&'p WeightMatrix<'p>, Range<usize>, Range<usize>);

impl<'a> WeightProduct<'a> {
    /// Columns past its own that a product may overwrite in its result.
    pub const OVERHANG: usize = MAX_TILE_ROWS;

    /// With `may_round`, few tokens are rounded to int8 for 4-bit weights.
    pub fn new(arena: &mut Arena<'a>, isa: Isa, may_round: bool) -> Self {
        let [tile_rows, segment] = tile_shape(isa);
        assert!(segment <= LONGEST_COPY && segment * TOKENS_AT_ONCE <= PACKED);
        let (reader, packed) = (Reader::new(arena, isa), arena.slice(&[PACKED / STEP]));
        let (loaded, decoded) = (Grid::new(arena, 1, segment), Grid::new(arena, tile_rows, segment));
        Self { isa, may_round, tile_rows, segment, reader, loaded, packed, decoded }
    }

    /// Gives each token a row of `out`: its products with `rows` of the weights.
    pub fn multiply(&mut self, tokens: Tokens, weights: &WeightMatrix, rows: Range<usize>, out: &mut Grid) {
        // An empty sum is 0 whatever its scale.
        let scales = weights.scales.filter(|_| weights.columns > 0);
        let (Some(scales), bare) = (scales, [WeightMatrix { scales: None, ..*weights }]) else {
            return self.multiply_each(tokens, &[*weights], rows, out);
        };
        // Scaling costs 8-bit weights a quarter of their time, so it moves to the sums or the tokens if the blocks allow.
        let (is_bytes, shift) = (weights.format.bits() == 8, weights.shifts[0]);
        if is_bytes && scales.columns() == 1 {
            self.multiply_each(tokens, &bare, rows.clone(), out);
            self.scale_sums(tokens.count, (&scales, shift), rows, out);
        } else if is_bytes && 1 << shift >= TALL_BLOCK {
            for block in rows.start >> shift..rows.end.div_ceil(1 << shift) {
                let own = rows.start.max(block << shift)..rows.end.min((block + 1) << shift);
                let out = &mut out.from(0, own.start - rows.start);
                self.multiply_scaled(tokens, Some(scales.slice_rows(block..block + 1)), &bare, own, out);
            }
        } else {
            self.multiply_each(tokens, &[*weights], rows, out);
        }
    }

    /// [`Self::multiply`] with several matrices of one format and width, for which the tokens are packed once. Each one's
    /// results start on the next multiple of [`Self::OVERHANG`].
    pub fn multiply_each(&mut self, tokens: Tokens, matrices: &[WeightMatrix], rows: Range<usize>, out: &mut Grid) {
        self.multiply_scaled(tokens, None, matrices, rows, out);
    }

    fn multiply_scaled(
        &mut self,
        tokens: Tokens,
        token_scales: Option<Matrix>,
        matrices: &[WeightMatrix],
        rows: Range<usize>,
        out: &mut Grid,
    ) {
        let (first, pitch) = (&matrices[0], rows.len().next_multiple_of(Self::OVERHANG));
        (0..tokens.count).for_each(|token| out.at_mut(token, 0)[..matrices.len() * pitch].fill(0.0));
        let is_dense = matrices.iter().all(|weights| weights.values.has_dense_rows());
        let nibbles = Nibbles::of(first).filter(|_| self.may_round && tokens.count <= rounded::MOST);
        let longest = match (nibbles, is_dense) {
            // Rounded sums run through a whole stretch, so strides must not choose it. This many nibbles fit a copy.
            (Some(_), _) => (PACKED / tokens.count).min(8 * LONGEST_COPY),
            (None, true) => (PACKED / tokens.count).min(LONGEST),
            (None, false) => self.segment,
        };
        let (depth, stretch, mut lost) = (first.columns, longest - longest % self.segment, false);
        let rounded = if nibbles.is_some() { depth - depth % rounded::WIDEST_STEP } else { 0 };
        // A last step that is not whole is a segment of its own, so that only it is copied.
        let whole = depth - depth % STEP;
        for columns in [0..rounded, rounded..whole, whole..depth].into_iter().flat_map(|all| pieces(all, stretch)) {
            let nibbles = nibbles.filter(|_| columns.start < rounded);
            match &nibbles {
                Some(nibbles) => self.round(tokens, nibbles, columns.clone()),
                None => self.pack(tokens, first, token_scales, columns.clone()),
            }
            for (at, weights) in matrices.iter().enumerate() {
                let (part, out) = ((weights, rows.clone(), columns.clone()), &mut out.from(0, at * pitch));
                match (&nibbles, tokens.count) {
                    (Some(nibbles), count) => self.add_rounded(nibbles, count, part, out),
                    (None, 1) => lost |= self.add_in_place::<1>(part, out),
                    (None, 2) => lost |= self.add_in_place::<2>(part, out),
                    (None, count) => lost |= self.add_decoded(count, part, out),
                }
            }
        }
        for (at, weights) in matrices.iter().enumerate() {
            let sums = (&mut out.from(0, at * pitch), [tokens.count, rows.len()]);
            complete((weights, [rows.clone(), 0..depth]), lost, |row, _| row - rows.start, sums);
        }
    }

    fn scale_sums(&mut self, tokens: usize, (scales, shift): (&Matrix, u32), rows: Range<usize>, out: &mut Grid) {
        for own in pieces(rows.clone(), self.segment) {
            let (first, factors) = (own.start - rows.start, &mut self.loaded.data[..own.len()]);
            factors.iter_mut().zip(own).for_each(|(factor, row)| *factor = scales.float(row >> shift, 0));
            for token in 0..tokens {
                out.at_mut(token, first).iter_mut().zip(&*factors).for_each(|(sum, factor)| *sum *= factor);
            }
        }
    }

    /// `scales` are one row of the weights' scales.
    fn pack(&mut self, tokens: Tokens, weights: &WeightMatrix, scales: Option<Matrix>, columns: Range<usize>) {
        #[inline(always)]
        fn permute<S: Decode, F: Weight>(
            simd: S,
            _: F,
            steps: &[Step],
            factors: &[f32],
            out: &mut [Step],
            pitch: usize,
        ) {
            for (at, (step, &factor)) in steps.iter().zip(factors).enumerate() {
                let (step, out) = (*step, &mut out[at * pitch]);
                for vector in 0..STEP / S::LANES {
                    let mut lanes = [0.0; MAX_LANES];
                    for (lane, value) in lanes[..S::LANES].iter_mut().enumerate() {
                        *value = step[column_at::<S, F>(vector * S::LANES + lane)];
                    }
                    (simd.load(&lanes) * simd.splat(factor)).store(&mut out[vector * S::LANES..]);
                }
            }
        }
        let (mut tile, mut factors) = (0, [1.0; LONGEST_COPY / STEP]);
        for segment in pieces(columns, self.segment) {
            let steps = segment.len().div_ceil(STEP);
            if let Some(scales) = &scales {
                for (factor, column) in factors.iter_mut().zip(segment.clone().step_by(STEP)) {
                    *factor = scales.float(0, column >> weights.shifts[1]);
                }
            }
            for (first, size) in token_tiles(tokens.count) {
                for token in 0..size {
                    (tokens.load)(first + token, segment.clone(), &mut self.loaded);
                    let loaded = &mut self.loaded.data[..steps * STEP];
                    loaded[segment.len()..].fill(0.0);
                    let (loaded, out) = (loaded.as_chunks().0, &mut self.packed[tile + token..]);
                    dispatch_weight!(self.isa, (weights.format, true), permute(loaded, &factors, out, size));
                }
                tile += steps * size;
            }
        }
    }

    fn add_in_place<const T: usize>(&mut self, part: Part, out: &mut Grid) -> bool {
        let (isa, tokens, mut lost) = (self.isa, self.packed.as_chunks::<T>().0, false);
        stream(&mut self.reader, part, false, |quad, places| {
            let mut totals = from_fn(|token| places.map(|place| out.at(token, place)[0]));
            lost |= dot_in_place(isa, quad, tokens, &mut totals);
            for (token, totals) in totals.iter().enumerate() {
                places.iter().zip(totals).for_each(|(&place, &total)| out.at_mut(token, place)[0] = total);
            }
        });
        lost
    }

    fn round(&mut self, tokens: Tokens, nibbles: &Nibbles, columns: Range<usize>) {
        let mut packed = self.packed.as_flattened_mut();
        for token in 0..tokens.count {
            for segment in pieces(columns.clone(), self.segment) {
                (tokens.load)(token, segment.clone(), &mut self.loaded);
                let own = packed.split_off_mut(..rounded::slots(segment.len())).expect("half of what packing takes");
                nibbles.round(self.isa, &self.loaded.data[..segment.len()], own);
            }
        }
    }

    fn add_rounded(&mut self, nibbles: &Nibbles, tokens: usize, part: Part, out: &mut Grid) {
        let (isa, slots) = (self.isa, rounded::slots(part.2.len()));
        let packed = &self.packed.as_flattened()[..tokens * slots];
        stream(&mut self.reader, part, true, |quad, places| {
            for (token, packed) in packed.chunks_exact(slots).enumerate() {
                let (row, sums) = (out.at_mut(token, 0), nibbles.dot(isa, quad, packed));
                let totals: [f32; QUAD] = from_fn(|at| row[places[at]] + sums[at]);
                places.iter().zip(totals).for_each(|(&place, total)| row[place] = total);
            }
        });
    }

    fn add_decoded(&mut self, tokens: usize, (weights, rows, columns): Part, out: &mut Grid) -> bool {
        let (last, mut lost) = (rows.end - 1, false);
        for first in rows.clone().step_by(self.tile_rows) {
            let mut packed = &*self.packed;
            for segment in pieces(columns.clone(), self.segment) {
                for quad in (0..self.tile_rows).step_by(QUAD) {
                    let own = (from_fn(|at| last.min(first + quad + at)), segment.clone());
                    let own = self.reader.quad(weights, own, 0, false);
                    lost |= decode(self.isa, &own, &mut self.decoded.from(quad, 0));
                }
                let (row, column) = if segment.end < columns.end {
                    (first, segment.end)
                } else {
                    (last.min(first + self.tile_rows), columns.start)
                };
                let next = locate(weights, row, column..columns.end.min(column + self.segment), self.tile_rows);
                let own = packed.split_off(..segment.len().div_ceil(STEP) * tokens).expect("packed just before");
                dot_decoded(self.isa, &self.decoded, (own, tokens), next, &mut out.from(0, first - rows.start));
            }
        }
        lost
    }
}

/// Hands quads that cover a part to `visit`, with their rows' places in it. A core reads fastest from several long
/// streams, so each of the four walks its own quarter of the rows. At the end a row may come twice in one quad.
#[inline]
fn stream(
    reader: &mut Reader,
    (weights, rows, columns): Part,
    widens_scales: bool,
    mut visit: impl FnMut(&Quad, [usize; QUAD]),
) {
    let quarter = rows.len().div_ceil(QUAD);
    for first in 0..quarter {
        let places = from_fn(|at| Some(first + at * quarter).filter(|&place| place < rows.len()).unwrap_or(first));
        let own = (places.map(|place| rows.start + place), columns.clone());
        visit(&reader.quad(weights, own, AHEAD, widens_scales), places);
    }
}

/// Where the next tile's weights lie. Their scales are few, and are asked for at once.
#[inline]
fn locate(weights: &WeightMatrix, row: usize, columns: Range<usize>, rows: usize) -> Next {
    if let Some(scales) = &weights.scales {
        let first = scales.slice_columns(columns.start >> weights.shifts[1]..scales.columns());
        let address = first.row_extent(row >> weights.shifts[0]).0.addr();
        for at in 0..rows >> weights.shifts[0] {
            prefetch(address.wrapping_add_signed(scales.row_step().wrapping_mul(at as isize)));
        }
    }
    let values = stored(weights, columns);
    let (address, row_bytes) = values.row_extent(row);
    Next { address: address.addr(), row_step: values.row_step(), row_bytes }
}
