//! `out[t, n] = sum over k of x[t, k] * W[n, k]`

use std::array::from_fn;
use std::ops::Range;

use mie_core::{Matrix, WeightFormat, WeightMatrix};
use mie_simd::{Isa, STEP, prefetch};

use super::dots::{
    IN_PLACE_TOKENS, MAX_TILE_ROWS, Next, SegmentRoom, TILE_TOKENS, dot_decoded, dot_in_place, tile_shape,
};
use super::packed::{CAPACITY, Packed};
use super::quad::{LONGEST, LONGEST_COPY, QUAD, Quad, Reader, stored};
use super::rounded::{self, Nibbles};
use super::steps::decode_rows;
use super::{Part, TOKENS_AT_ONCE, Tokens, has_tall_blocks, restore_nan, shortfall};
use crate::{Arena, Grid, pieces};

/// Bytes by which a prefetch leads each stream of weights.
const AHEAD: isize = 768;

const MOST_IN_PLACE: usize = 8;

/// With more tokens, storing the decoded weights costs less than decoding them for each tile.
fn most_in_place(format: WeightFormat) -> usize {
    match format {
        WeightFormat::Mxfp4 | WeightFormat::Int4 => IN_PLACE_TOKENS,
        WeightFormat::Int8 => 3 * IN_PLACE_TOKENS,
        WeightFormat::Bf16 | WeightFormat::F16 | WeightFormat::F32 | WeightFormat::E4m3 => MOST_IN_PLACE,
    }
}

/// The scratch of one worker's products.
pub struct WeightProduct<'a> {
    isa: Isa,
    may_round: bool,
    tile_rows: usize,
    segment: usize,
    reader: Reader<'a>,
    packed: Packed<'a>,
    /// One segment of a tile's rows.
    decoded: Grid<'a>,
    room: &'a mut [SegmentRoom],
}

impl<'a> WeightProduct<'a> {
    /// Columns past its own that a product may overwrite in its result.
    pub const OVERHANG: usize = MAX_TILE_ROWS;

    /// With `may_round`, few tokens are rounded to int8 for 4-bit weights.
    pub fn new(arena: &mut Arena<'a>, isa: Isa, may_round: bool) -> Self {
        let [tile_rows, segment] = tile_shape(isa);
        assert!(segment <= LONGEST_COPY && segment * TOKENS_AT_ONCE <= CAPACITY);
        let (reader, packed) = (Reader::new(arena, isa), Packed::new(arena, isa));
        let (decoded, room) = (Grid::new(arena, tile_rows, segment), arena.slice(&[1]));
        Self { isa, may_round, tile_rows, segment, reader, packed, decoded, room }
    }

    /// Gives each token a row of `out`: its products with `rows` of the weights.
    pub fn multiply(&mut self, tokens: Tokens, weights: &WeightMatrix, rows: Range<usize>, out: &mut Grid) {
        // An empty sum is 0 whatever its scale.
        let scales = weights.scales.filter(|_| weights.columns > 0);
        let (Some(scales), bare) = (scales, [WeightMatrix { scales: None, ..*weights }]) else {
            return self.multiply_each(tokens, &[*weights], rows, out);
        };
        // The scales of 8-bit weights move to the sums or the tokens, if the blocks allow.
        let shift = weights.shifts[0];
        if weights.format.bits() == 8 && scales.columns() == 1 {
            self.multiply_each(tokens, &bare, rows.clone(), out);
            self.scale_sums(tokens.count, (&scales, shift), rows, out);
        } else if has_tall_blocks(weights) {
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
        let is_in_place = tokens.count <= most_in_place(first.format);
        let tile = if is_in_place { IN_PLACE_TOKENS } else { TILE_TOKENS };
        let nibbles = Nibbles::of(first).filter(|_| self.may_round && tokens.count <= rounded::MOST);
        let longest = match (nibbles, is_dense) {
            // Rounded sums run through a whole stretch, so strides must not choose it. This many nibbles fit a copy.
            (Some(_), _) => (CAPACITY / tokens.count).min(8 * LONGEST_COPY),
            (None, true) => (CAPACITY / tokens.count).min(LONGEST),
            (None, false) => self.segment,
        };
        let (depth, stretch, mut lost) = (first.columns, longest - longest % self.segment, false);
        let rounded = if nibbles.is_some() { depth - depth % rounded::WIDEST_STEP } else { 0 };
        // A last step that is not whole is a segment of its own, so that only it is copied.
        let whole = depth - depth % STEP;
        for columns in [0..rounded, rounded..whole, whole..depth].into_iter().flat_map(|all| pieces(all, stretch)) {
            let nibbles = nibbles.filter(|_| columns.start < rounded);
            match &nibbles {
                Some(nibbles) => self.packed.round(tokens, nibbles, columns.clone()),
                None => self.packed.pack((tokens, tile), first, token_scales, columns.clone()),
            }
            for (at, weights) in matrices.iter().enumerate() {
                let (part, out) = ((weights, rows.clone(), columns.clone()), &mut out.from(0, at * pitch));
                match &nibbles {
                    Some(nibbles) => self.add_rounded(nibbles, part, out),
                    None if is_in_place => lost |= self.add_in_place(part, out),
                    None => lost |= self.add_decoded(part, out),
                }
            }
        }
        let factor = shortfall(first.format);
        for token in (0..tokens.count).filter(|_| factor != 1.0) {
            out.at_mut(token, 0)[..matrices.len() * pitch].iter_mut().for_each(|sum| *sum *= factor);
        }
        for (at, weights) in matrices.iter().enumerate().filter(|_| lost) {
            restore_nan(
                (weights, [rows.clone(), 0..depth]),
                |row, _| at * pitch + row - rows.start,
                (out, tokens.count),
            );
        }
    }

    fn scale_sums(&mut self, tokens: usize, (scales, shift): (&Matrix, u32), rows: Range<usize>, out: &mut Grid) {
        for own in pieces(rows.clone(), self.segment) {
            let (first, factors) = (own.start - rows.start, &mut self.decoded.data[..own.len()]);
            factors.iter_mut().zip(own).for_each(|(factor, row)| *factor = scales.float(row >> shift, 0));
            for token in 0..tokens {
                out.at_mut(token, first).iter_mut().zip(&*factors).for_each(|(sum, factor)| *sum *= factor);
            }
        }
    }

    fn add_in_place(&mut self, part: Part, out: &mut Grid) -> bool {
        let (mut totals, mut lost) = ([[0.0; QUAD]; MOST_IN_PLACE], false);
        let totals = &mut totals[..self.packed.tokens()];
        stream(&mut self.reader, part, false, |quad, places| {
            for (token, totals) in totals.iter_mut().enumerate() {
                *totals = places.map(|place| out.at(token, place)[0]);
            }
            lost |= dot_in_place(self.isa, &quad, &self.packed, &mut self.room[0], totals);
            for (token, totals) in totals.iter().enumerate() {
                places.iter().zip(totals).for_each(|(&place, &total)| out.at_mut(token, place)[0] = total);
            }
        });
        lost
    }

    fn add_rounded(&mut self, nibbles: &Nibbles, part: Part, out: &mut Grid) {
        let (isa, count) = (self.isa, self.packed.tokens());
        stream(&mut self.reader, part, nibbles.widens_scales, |quad, places| {
            let mut add = |token: usize, sums: [f32; QUAD]| {
                let row = out.at_mut(token, 0);
                let totals: [f32; QUAD] = from_fn(|at| row[places[at]] + sums[at]);
                places.iter().zip(totals).for_each(|(&place, total)| row[place] = total);
            };
            for first in (0..count - 1).step_by(2) {
                let sums = nibbles.dot(isa, &quad, [first, first + 1].map(|token| self.packed.rounded(token)));
                (0..2).for_each(|at| add(first + at, sums[at]));
            }
            if count % 2 == 1 {
                add(count - 1, nibbles.dot(isa, &quad, [self.packed.rounded(count - 1)])[0]);
            }
        });
    }

    fn add_decoded(&mut self, (weights, rows, columns): Part, out: &mut Grid) -> bool {
        let (last, mut lost) = (rows.end - 1, false);
        for first in rows.clone().step_by(self.tile_rows) {
            for segment in pieces(columns.clone(), self.segment) {
                let part = (weights, first..rows.end, segment.clone());
                lost |= decode_rows(self.isa, &mut self.reader, part, self.tile_rows, 0, &mut self.decoded);
                let (row, column) = if segment.end < columns.end {
                    (first, segment.end)
                } else {
                    (last.min(first + self.tile_rows), columns.start)
                };
                let next = locate(weights, row, column..columns.end.min(column + self.segment), self.tile_rows);
                let steps = (segment.start - columns.start) / STEP..(segment.end - columns.start).div_ceil(STEP);
                dot_decoded(self.isa, &self.decoded, (&self.packed, steps), next, &mut out.from(0, first - rows.start));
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
    mut visit: impl FnMut(Quad, [usize; QUAD]),
) {
    let quarter = rows.len().div_ceil(QUAD);
    for first in 0..quarter {
        let places = from_fn(|at| Some(first + at * quarter).filter(|&place| place < rows.len()).unwrap_or(first));
        let own = (places.map(|place| rows.start + place), columns.clone());
        visit(reader.quad(weights, own, AHEAD, widens_scales), places);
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
