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
/// Bytes by which a prefetch leads each stream in NZ order.
const NZ_AHEAD: isize = 512;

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

/// How a band's rows pair up: with their neighbours in NZ order, and otherwise far apart, so that they are two streams.
#[derive(Clone, Copy)]
struct Tiles {
    count: usize,
    spacing: usize,
    gap: usize,
    last_row: usize,
}

impl Tiles {
    fn new(rows: usize, is_nz: bool) -> Self {
        let count = rows.div_ceil(TILE_ROWS);
        let (spacing, gap) = if is_nz { (TILE_ROWS, 1) } else { (1, count) };
        Self { count, spacing, gap, last_row: rows - 1 }
    }

    /// A row without a partner gets the last one.
    #[inline(always)]
    fn rows(self, tile: usize) -> [usize; TILE_ROWS] {
        [tile * self.spacing, self.last_row.min(tile * self.spacing + self.gap)]
    }
}

/// Whole pairs of steps of some rows: those of a tensor, or of a copy.
#[derive(Clone, Copy)]
struct Pass {
    first: *const i8,
    /// The weight's column at which it starts.
    column: usize,
    tiles: Tiles,
    pairs: usize,
    /// In bytes: to the next row, to the next step, and to what is prefetched.
    row_stride: isize,
    step_stride: isize,
    ahead: isize,
}

/// The scratch of one worker's products.
pub struct ExactProduct<'a> {
    dot: IntegerIsa,
    /// `[tokens, tiles, rows in a tile, lanes]`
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
        let (step_stride, ahead) = if is_nz { (strides[0], NZ_AHEAD) } else { (STEP as isize, strides[1]) };
        let tiles = Tiles::new(rows.len(), is_nz);
        for columns in pieces(0..in_place, length).chain(pieces(in_place..depth, SHORT_PASS)) {
            let (first, pairs) = (step(columns.start).row_extent(0).0.cast(), columns.len().div_ceil(PAIR));
            let (column, row_stride) = (columns.start, strides[1]);
            let mut pass = Pass { first, column, tiles, pairs, row_stride, step_stride, ahead };
            if columns.start >= in_place {
                // Whatever follows the last column meets a code of 0.
                for (at, source) in columns.clone().step_by(STEP).map(step).enumerate() {
                    (0..rows.len()).for_each(|row| source.copy_row(row, &mut self.copy[row][at * STEP..]));
                }
                let (first, row_stride) = (self.copy.as_ptr().cast(), SHORT_PASS as isize);
                pass = Pass { first, row_stride, step_stride: STEP as isize, ahead: 0, ..pass };
            }
            dispatch_integers!(self.dot, add_pass(pass, codes, self.vectors));
        }
        dispatch_integers!(self.dot, add_lanes(self.vectors, codes, tiles, self.sums));
        &self.sums[..codes.count]
    }
}

#[inline(always)]
fn add_pass<D: IntegerDot>(dot: D, mut pass: Pass, codes: &Codes, vectors: &mut [f32]) {
    let pitch = codes.pitch;
    let (tokens, mut token) = (&codes.values[pass.column / D::SLOT.values()..], 0);
    while token < codes.count {
        let (own, vectors) =
            ((&tokens[token * pitch..], pitch), &mut vectors[token * ExactProduct::BAND * D::Simd::LANES..]);
        token += match codes.count - token {
            1 => add_tiles::<D, 1>(dot, pass, own, vectors),
            2 | 3 => add_tiles::<D, 2>(dot, pass, own, vectors),
            _ => add_tiles::<D, TILE_TOKENS>(dot, pass, own, vectors),
        };
        // Later tokens find the weights in the cache.
        pass.ahead = 0;
    }
}

/// Adds the products of all the rows with `T` tokens, which start `pitch` apart, and gives `T`.
#[inline(always)]
fn add_tiles<D: IntegerDot, const T: usize>(
    dot: D,
    pass: Pass,
    (tokens, pitch): (&[f32], usize),
    vectors: &mut [f32],
) -> usize {
    let (simd, lanes, slots) = (dot.simd(), D::Simd::LANES, PAIR / D::SLOT.values());
    let (width, vectors) = (lanes * D::SLOT.values(), &mut vectors[..T * ExactProduct::BAND * lanes]);
    assert!(pass.tiles.count <= ExactProduct::BAND / TILE_ROWS && holds(tokens.len(), T, pitch, pass.pairs * slots));
    for tile in 0..pass.tiles.count {
        let rows = pass.tiles.rows(tile);
        let step_of = identity(inlined!(|row: usize, step: usize| {
            pass.first.wrapping_offset(rows[row] as isize * pass.row_stride + step as isize * pass.step_stride)
        }));
        let place = identity(inlined!(|at: usize| {
            (at / TILE_ROWS * ExactProduct::BAND + tile * TILE_ROWS + at % TILE_ROWS) * lanes
        }));
        let mut sums = [simd.splat(0.0); TILE_TOKENS * TILE_ROWS];
        if pass.column > 0 {
            for at in 0..T * TILE_ROWS {
                sums[at] = simd.load(&vectors[place(at)..]);
            }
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
                    let half = identity(inlined!(|half: usize| unsafe {
                        &*step_of(row, 2 * pair + half).cast::<[i8; STEP]>()
                    }));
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
            sums[at].store(&mut vectors[place(at)..]);
        }
    }
    T
}

#[inline(always)]
fn add_lanes<D: IntegerDot>(
    _: D,
    vectors: &[f32],
    codes: &Codes,
    tiles: Tiles,
    sums: &mut [[i32; ExactProduct::BAND]],
) {
    let lanes = D::Simd::LANES;
    let by_token = cast_slice::<_, i32>(vectors).chunks_exact(ExactProduct::BAND * lanes);
    for ((vectors, sums), excess) in by_token.zip(sums).zip(&codes.excess[..codes.count]) {
        for (tile, vectors) in vectors.chunks_exact(TILE_ROWS * lanes).take(tiles.count).enumerate() {
            for (row, vector) in tiles.rows(tile).into_iter().zip(vectors.chunks_exact(lanes)) {
                sums[row] = vector.iter().sum::<i32>() - excess;
            }
        }
    }
}
