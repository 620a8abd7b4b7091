//! int8 tokens times int8 weights, whose sums are exact in any order.
//!
//! The lanes run along the columns. In NZ order a step of all the rows lies together, so a *band* of rows passes a few
//! steps at a time, as that many streams, and its vectors of sums wait in scratch between those.

use std::convert::identity;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use mie_core::{DType, Tensor, limits};
use mie_simd::{IntegerDot, IntegerIsa, Isa, STEP, Simd, Slot, Vector, dispatch_integers, inlined, prefetch};

use crate::grid::holds;
use crate::{Arena, Grid, pieces};

/// Two steps fill the widest vector.
const PAIR: usize = 2 * STEP;
const TILE_ROWS: usize = 2;
const TILE_TOKENS: usize = 4;
/// Columns in a pass over a band in NZ order, or over a copy.
const SHORT_PASS: usize = 8 * STEP;
/// Codes of all the tokens in a pass over plain rows, which stay in L1.
const HOT_CODES: usize = 8192;

/// Tokens as the product reads them.
pub struct Codes<'a> {
    slot: Slot,
    count: usize,
    /// A row of slots for each token, with zeros to the end of its last pair of steps.
    values: &'a mut [f32],
    pitch: usize,
    /// What [`Slot::RaisedBytes`] adds to each token's sums.
    excess: &'a mut [i32],
}

impl<'a> Codes<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa, [tokens, columns]: [usize; 2]) -> Self {
        assert!(columns <= limits::INTEGER_DEPTH);
        let slot = IntegerIsa::best(isa).slot();
        let Grid { data: values, pitch, .. } = Grid::new(arena, tokens, columns.next_multiple_of(PAIR) / slot.values());
        Self { slot, count: tokens, values, pitch, excess: arena.slice(&[tokens]) }
    }

    /// Makes room for another set of tokens, no more than at first.
    pub fn restart(&mut self, count: usize) {
        self.count = count;
    }

    #[inline(always)]
    pub fn set(&mut self, token: usize, codes: &[i8]) {
        let out = &mut self.values[token * self.pitch..][..self.pitch];
        out[codes.len() / self.slot.values()..].fill(0.0);
        match self.slot {
            Slot::Words => cast_slice_mut(out).iter_mut().zip(codes).for_each(|(out, &code)| *out = i16::from(code)),
            _ => cast_slice_mut(out)[..codes.len()].copy_from_slice(codes),
        }
        let is_raised = self.slot == Slot::RaisedBytes;
        self.excess[token] = if is_raised { 128 * codes.iter().map(|&code| i32::from(code)).sum::<i32>() } else { 0 };
    }
}

/// Whole pairs of steps of some rows: those of a tensor, or of a copy.
#[derive(Clone, Copy)]
struct Pass {
    first: *const i8,
    rows: usize,
    pairs: usize,
    /// In bytes: to the next row, to the next step, and to what is prefetched.
    row_stride: isize,
    step_stride: isize,
    ahead: isize,
}

/// The scratch of one worker's products.
pub struct ExactProduct<'a> {
    dot: IntegerIsa,
    /// `[tiles of rows, tokens, rows in a tile, lanes]`
    vectors: &'a mut [f32],
    copy: &'a mut [[u8; SHORT_PASS]],
    sums: &'a mut [[i32; ExactProduct::BAND]],
}

impl<'a> ExactProduct<'a> {
    /// The most rows in a product.
    pub const BAND: usize = 192;

    pub fn new(arena: &mut Arena<'a>, isa: Isa, tokens: usize) -> Self {
        Self {
            dot: IntegerIsa::best(isa),
            vectors: arena.slice(&[Self::BAND, tokens, isa.lanes()]),
            copy: arena.slice::<u8>(&[Self::BAND, SHORT_PASS]).as_chunks_mut().0,
            sums: arena.slice::<i32>(&[tokens, Self::BAND]).as_chunks_mut().0,
        }
    }

    /// Gives each token its sums with `rows` of `weights`, `[groups of columns, rows, columns in each]`. If there are
    /// several groups, each is a step.
    pub fn multiply(&mut self, codes: &Codes, weights: &Tensor, rows: Range<usize>) -> &[[i32; ExactProduct::BAND]] {
        let (is_nz, depth, strides) = (weights.size(0) > 1, weights.size(0) * weights.size(2), weights.strides());
        assert!(weights.dtype() == DType::I8 && (!is_nz || weights.size(2) == STEP) && rows.len() <= Self::BAND);
        let step = |column: usize| {
            let (group, first) = (column / weights.size(2), column % weights.size(2));
            weights.matrix(&[group]).slice_rows(rows.clone()).slice_columns(first..weights.size(2).min(first + STEP))
        };
        let in_place = if strides[2] == 1 { depth - depth % PAIR } else { 0 };
        let length = if is_nz { SHORT_PASS } else { (HOT_CODES / codes.count).next_multiple_of(SHORT_PASS) };
        let step_stride = if is_nz { strides[0] } else { STEP as isize };
        for columns in pieces(0..in_place, length).chain(pieces(in_place..depth, SHORT_PASS)) {
            let (first, pairs) = (step(columns.start).row_extent(0).0.cast(), columns.len().div_ceil(PAIR));
            // In NZ order, the same place in the next pass, which after the last is the first of the next band.
            let ahead = match is_nz {
                true if columns.end < depth => step_stride.wrapping_mul(2 * pairs as isize),
                true => strides[1] * rows.len() as isize - step_stride * (columns.start / STEP) as isize,
                false => strides[1] * 2 * TILE_ROWS as isize,
            };
            let mut pass = Pass { first, rows: rows.len(), pairs, row_stride: strides[1], step_stride, ahead };
            if columns.start >= in_place {
                // Whatever follows the last column meets a code of 0.
                for (at, source) in columns.clone().step_by(STEP).map(step).enumerate() {
                    (0..rows.len()).for_each(|row| source.copy_row(row, &mut self.copy[row][at * STEP..]));
                }
                let (first, row_stride) = (self.copy.as_ptr().cast(), SHORT_PASS as isize);
                pass = Pass { first, row_stride, step_stride: STEP as isize, ahead: 0, ..pass };
            }
            dispatch_integers!(self.dot, add_pass(pass, codes, columns.start / STEP, self.vectors));
        }
        dispatch_integers!(self.dot, add_lanes(self.vectors, codes, rows.len(), self.sums));
        &self.sums[..codes.count]
    }
}

#[inline(always)]
fn add_pass<D: IntegerDot>(dot: D, pass: Pass, codes: &Codes, first_step: usize, vectors: &mut [f32]) {
    let (pitch, each) = (codes.pitch, TILE_ROWS * D::Simd::LANES);
    let (count, tokens) = (codes.count, &codes.values[first_step * STEP / D::SLOT.values()..]);
    for (row, vectors) in (0..pass.rows).step_by(TILE_ROWS).zip(vectors.chunks_exact_mut(count * each)) {
        let (rows, mut token) = ([row, (row + 1).min(pass.rows - 1)], 0);
        if first_step == 0 {
            vectors.fill(0.0);
        }
        while token < count {
            // Only the first tile of tokens meets weights that are in no cache.
            let pass = Pass { ahead: if token == 0 { pass.ahead } else { 0 }, ..pass };
            let (own, vectors) = ((&tokens[token * pitch..], pitch), &mut vectors[token * each..]);
            token += match count - token {
                1 => add_tile::<D, 1>(dot, pass, rows, own, vectors),
                2 | 3 => add_tile::<D, 2>(dot, pass, rows, own, vectors),
                _ => add_tile::<D, TILE_TOKENS>(dot, pass, rows, own, vectors),
            };
        }
    }
}

/// Adds the products of `T` tokens, which start `pitch` apart, and gives `T`.
#[inline(always)]
fn add_tile<D: IntegerDot, const T: usize>(
    dot: D,
    pass: Pass,
    rows: [usize; TILE_ROWS],
    (tokens, pitch): (&[f32], usize),
    vectors: &mut [f32],
) -> usize {
    let (simd, lanes) = (dot.simd(), D::Simd::LANES);
    let (width, vectors) = (lanes * D::SLOT.values(), &mut vectors[..T * TILE_ROWS * lanes]);
    let slots = PAIR / D::SLOT.values();
    assert!(rows[0] < pass.rows && rows[1] < pass.rows && holds(tokens.len(), T, pitch, pass.pairs * slots));
    let step_of = identity(inlined!(|row: usize, step: usize| {
        pass.first.wrapping_offset(rows[row] as isize * pass.row_stride + step as isize * pass.step_stride)
    }));
    let mut sums = [simd.splat(0.0); TILE_TOKENS * TILE_ROWS];
    for at in 0..T * TILE_ROWS {
        sums[at] = simd.load(&vectors[at * lanes..]);
    }
    for pair in 0..pass.pairs {
        if pass.ahead != 0 {
            // These two reach every line, whether rows or steps are neighbours.
            prefetch(step_of(0, 2 * pair).addr().wrapping_add_signed(pass.ahead));
            prefetch(step_of(1, 2 * pair + 1).addr().wrapping_add_signed(pass.ahead));
        }
        for at in 0..PAIR / width {
            let left = identity(inlined!(|row: usize| {
                // SAFETY: the row and the pair are inside the pass.
                let half =
                    identity(inlined!(|half: usize| unsafe { &*step_of(row, 2 * pair + half).cast::<[i8; STEP]>() }));
                if width == PAIR {
                    dot.load_left([*half(0), *half(1)].as_flattened())
                } else {
                    dot.load_left(&half(at * width / STEP)[at * width % STEP..])
                }
            }));
            let left = [left(0), left(1)];
            for token in 0..T {
                let first = token * pitch + pair * slots + at * lanes;
                // SAFETY: `holds` has said that every token has all the pairs.
                let right = simd.load(unsafe { tokens.get_unchecked(first..first + lanes) });
                for row in 0..TILE_ROWS {
                    sums[token * TILE_ROWS + row] = dot.step(left[row], right, sums[token * TILE_ROWS + row]);
                }
            }
        }
    }
    for at in 0..T * TILE_ROWS {
        sums[at].store(&mut vectors[at * lanes..]);
    }
    T
}

#[inline(always)]
fn add_lanes<D: IntegerDot>(_: D, vectors: &[f32], codes: &Codes, rows: usize, sums: &mut [[i32; ExactProduct::BAND]]) {
    let (lanes, count) = (D::Simd::LANES, codes.count);
    let tiles = cast_slice::<_, i32>(vectors).chunks_exact(count * TILE_ROWS * lanes);
    for (first, tile) in (0..rows).step_by(TILE_ROWS).zip(tiles) {
        for ((vectors, sums), excess) in tile.chunks_exact(TILE_ROWS * lanes).zip(&mut *sums).zip(&*codes.excess) {
            for row in 0..TILE_ROWS {
                sums[first + row] = vectors[row * lanes..][..lanes].iter().sum::<i32>() - excess;
            }
        }
    }
}
