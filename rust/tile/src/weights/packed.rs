//! A *stretch* of columns of every token, as the kernels read it.

use std::ops::Range;

use mie_core::{Matrix, WeightMatrix};
use mie_simd::{Decode, Isa, MAX_LANES, STEP, Vector};

use super::quad::LONGEST_COPY;
use super::rounded::{self, Nibbles};
use super::{Tokens, scale_steps};
use crate::encoding::{Weight, column_at, dispatch_weight};
use crate::{Arena, Grid, HOT_BYTES, pieces};

pub type Step = [f32; STEP];

/// Values in a stretch, which stay in L2 while the rows pass.
pub const CAPACITY: usize = HOT_BYTES / size_of::<f32>();
/// Columns of a token that are loaded at a time.
const PIECE: usize = LONGEST_COPY;

pub struct Packed<'a> {
    isa: Isa,
    loaded: Grid<'a>,
    values: &'a mut [Step],
    tokens: usize,
    /// The most tokens in a tile.
    tile: usize,
    columns: usize,
}

/// The first token and the token count of each tile. A lone token would be short of sums, so 4 is 2 + 2.
#[inline(always)]
fn token_tiles(tokens: usize, most: usize) -> impl Iterator<Item = (usize, usize)> {
    let mut next = 0;
    std::iter::from_fn(move || {
        let (first, count) = (next, if tokens - next == 4 { 2 } else { most.min(tokens - next) });
        next += count;
        (count > 0).then_some((first, count))
    })
}

impl<'a> Packed<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa) -> Self {
        Self {
            isa,
            loaded: Grid::new(arena, 1, PIECE),
            values: arena.slice(&[CAPACITY / STEP]),
            tokens: 0,
            tile: 0,
            columns: 0,
        }
    }

    #[inline(always)]
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Puts the columns in the order of `weights`, times one row of their `scales`, and pads the last step with zeros.
    pub fn pack(
        &mut self,
        (tokens, tile): (Tokens, usize),
        weights: &WeightMatrix,
        scales: Option<Matrix>,
        columns: Range<usize>,
    ) {
        #[inline(always)]
        fn permute<S: Decode, F: Weight>(
            simd: S,
            _: F,
            steps: &[Step],
            factors: &[f32],
            out: &mut [Step],
            pitch: usize,
        ) {
            for (at, (&step, &factor)) in steps.iter().zip(factors).enumerate() {
                for (vector, out) in out[at * pitch].chunks_exact_mut(S::LANES).enumerate() {
                    let mut lanes = [0.0; MAX_LANES];
                    for (lane, value) in lanes[..S::LANES].iter_mut().enumerate() {
                        *value = step[column_at::<S, F>(vector * S::LANES + lane)];
                    }
                    (simd.load(&lanes) * simd.splat(factor)).store(out);
                }
            }
        }
        (self.tokens, self.tile, self.columns) = (tokens.count, tile, columns.len());
        let (steps, mut factors) = (columns.len().div_ceil(STEP), [1.0; PIECE / STEP]);
        for piece in pieces(columns.clone(), PIECE) {
            if let Some(scales) = &scales {
                scale_steps(scales, weights.shifts[1], piece.clone(), &mut factors);
            }
            for (first, size) in token_tiles(tokens.count, tile) {
                let own = &mut self.values[first * steps + (piece.start - columns.start) / STEP * size..];
                for token in 0..size {
                    (tokens.load)(first + token, piece.clone(), &mut self.loaded);
                    let loaded = &mut self.loaded.data[..piece.len().next_multiple_of(STEP)];
                    loaded[piece.len()..].fill(0.0);
                    let (loaded, out) = (loaded.as_chunks().0, &mut own[token..]);
                    dispatch_weight!(self.isa, (weights.format, true), permute(loaded, &factors, out, size));
                }
            }
        }
    }

    /// Every tile, one after another.
    #[inline]
    pub fn values(&self) -> &[Step] {
        self.values
    }

    /// Some steps of each tile, as `[steps, tokens]`, after its first token and its token count.
    #[inline(always)]
    pub fn tiles(&self, steps: Range<usize>) -> impl Iterator<Item = (usize, usize, &[Step])> {
        let all = self.columns.div_ceil(STEP);
        token_tiles(self.tokens, self.tile)
            .map(move |(first, size)| (first, size, &self.values[first * all..][steps.start * size..steps.end * size]))
    }

    /// Rounds the columns to int8 instead.
    pub fn round(&mut self, tokens: Tokens, nibbles: &Nibbles, columns: Range<usize>) {
        (self.tokens, self.columns) = (tokens.count, columns.len());
        let mut rest = self.values.as_flattened_mut();
        for token in 0..tokens.count {
            for piece in pieces(columns.clone(), PIECE) {
                (tokens.load)(token, piece.clone(), &mut self.loaded);
                let own = rest.split_off_mut(..rounded::slots(piece.len())).expect("half of what packing takes");
                nibbles.round(self.isa, &self.loaded.data[..piece.len()], own);
            }
        }
    }

    #[inline]
    pub fn rounded(&self, token: usize) -> &[f32] {
        &self.values.as_flattened()[token * rounded::slots(self.columns)..][..rounded::slots(self.columns)]
    }
}
