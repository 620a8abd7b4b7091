//! The register tile.

use std::array::from_fn;
use std::convert::identity;
use std::hint::black_box;
use std::ops::Range;

use mie_simd::{Isa, Simd, Vector, inlined};

use crate::grid::{Format, holds};
use crate::{Grid, Lookahead, pieces};

/// With 2 or 4 vectors across, this leaves a quarter of the registers for operands.
const TILE_ROWS: usize = 6;
const MAX_TILE_VECTORS: usize = 4;
/// Steps per turn of a narrow tile's loop, which is otherwise short of issue slots when it shares a core.
const UNROLL: usize = 4;
/// Steps of a sum that stay in registers. A panel of this depth stays in L1 while the rows pass it.
pub(crate) const DEPTH_BLOCK: usize = 256;

/// `dispatch!` for a kernel that runs the tile on operands in `format`.
macro_rules! dispatch_tile {
    ($isa:expr, $format:expr, $kernel:ident($($argument:expr),* $(,)?)) => {
        match $format {
            $crate::grid::Format::F32 => mie_simd::dispatch!($isa, $kernel($($argument),*)),
            $crate::grid::Format::Pairs => mie_simd::dispatch_pairs!($isa, $kernel($($argument),*)),
        }
    };
}
pub(super) use dispatch_tile;

/// `[rows, depth] x [depth, columns]`. Columns are computed in whole vectors.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub(super) left: &'a [f32],
    pub(super) left_row_step: usize,
    pub(super) left_depth_step: usize,
    pub(super) right: &'a [f32],
    pub(super) right_pitch: usize,
    pub(super) rows: usize,
    /// In slots.
    pub(super) depth: usize,
    pub(super) columns: usize,
    pub(super) format: Format,
    /// Of a product of pairs, which cannot hold a scale.
    pub(super) factor: f32,
}

impl<'a> Product<'a> {
    #[inline]
    pub fn new(left: &'a Grid, right: &'a Grid, [rows, depth, columns]: [usize; 3]) -> Self {
        assert_eq!(left.format, right.format);
        let (left_row_step, right_pitch) = (left.pitch, right.pitch);
        Self {
            left: left.data,
            left_row_step,
            left_depth_step: 1,
            right: right.data,
            right_pitch,
            rows,
            depth: left.format.slots(depth),
            columns,
            format: left.format,
            factor: 1.0,
        }
    }

    #[inline(always)]
    fn scaled<S: Simd>(&self, simd: S, sum: S::V) -> S::V {
        if S::PAIRS { sum * simd.splat(self.factor) } else { sum }
    }

    /// Like [`Self::new`], for a left operand that is stored as `[depth, rows]`.
    #[inline]
    pub fn transposed(left: &'a Grid, right: &'a Grid, sizes: [usize; 3]) -> Self {
        Self { left_row_step: 1, left_depth_step: left.pitch, ..Self::new(left, right, sizes) }
    }

    /// With the part of the left operand from one element rightwards and down.
    #[inline]
    pub fn left_from(self, row: usize, depth: usize) -> Self {
        Self { left: &self.left[row * self.left_row_step + self.format.slots(depth) * self.left_depth_step..], ..self }
    }

    fn depth_block(self, start: usize) -> Self {
        let (left, right) = (&self.left[start * self.left_depth_step..], &self.right[start * self.right_pitch..]);
        Self { left, right, depth: DEPTH_BLOCK.min(self.depth - start), ..self }
    }
}

/// How a product joins what its destination holds.
#[derive(Clone, Copy)]
pub enum Combine<'a> {
    Overwrite,
    Add,
    /// Adds to the old values times one factor per column.
    Rescale(&'a [f32]),
}

/// A plain product. The order of additions depends on the depth alone.
#[inline(always)]
pub fn multiply(isa: Isa, operands: Product, combine: Combine, out: &mut Grid, lookahead: &mut Lookahead) {
    if operands.left_depth_step == 1 {
        multiply_as::<false>(isa, &operands, combine, out, lookahead);
    } else {
        multiply_as::<true>(isa, &operands, combine, out, lookahead);
    }
}

fn multiply_as<const TRANSPOSED: bool>(
    isa: Isa,
    operands: &Product,
    combine: Combine,
    out: &mut Grid,
    lookahead: &mut Lookahead,
) {
    /// Carries two choices to the kernel as constants.
    struct Kind<const TRANSPOSED: bool, const ADDS: bool>;

    #[inline(always)]
    fn join<S: Simd, const T: bool, const ADDS: bool>(
        simd: S,
        _: Kind<T, ADDS>,
        operands: Product,
        factors: Option<&[f32]>,
        out: &mut Grid,
        lookahead: &mut Lookahead,
    ) {
        product::<S, T>(
            simd,
            operands,
            out,
            lookahead,
            inlined!(|sum, old, column| {
                let factor =
                    if ADDS && let Some(factors) = factors { simd.load(&factors[column..]) } else { simd.splat(1.0) };
                if ADDS { old.mul_add(factor, operands.scaled(simd, sum)) } else { operands.scaled(simd, sum) }
            }),
        );
    }

    for Range { start, .. } in pieces(0..operands.depth, DEPTH_BLOCK) {
        let block = operands.depth_block(start);
        let factors = match combine {
            Combine::Overwrite if start == 0 => {
                dispatch_tile!(isa, block.format, join(Kind::<TRANSPOSED, false>, block, None, out, lookahead));
                continue;
            }
            Combine::Rescale(factors) if start == 0 => Some(factors),
            _ => None,
        };
        dispatch_tile!(isa, block.format, join(Kind::<TRANSPOSED, true>, block, factors, out, lookahead));
    }
}

/// Replaces each vector of `out` with `epilogue(sum, old value, first column)`. `TRANSPOSED` says how the operands
/// were made, so that the left one's unit stride is a constant.
#[inline(always)]
pub(super) fn product<S: Simd, const TRANSPOSED: bool>(
    simd: S,
    operands: Product,
    out: &mut Grid,
    lookahead: &mut Lookahead,
    epilogue: impl Fn(S::V, S::V, usize) -> S::V,
) {
    let values = if S::PAIRS { 2 } else { 1 };
    let step = identity(inlined!(|left, right, sum| simd.dot_step(left, right, sum)));
    product_by::<S, TRANSPOSED>((simd, values), step, operands, out, lookahead, epilogue);
}

/// [`product`] with any `step(left, right, sum)`, which takes that many `values` from each slot.
#[inline(always)]
pub(super) fn product_by<S: Simd, const TRANSPOSED: bool>(
    (simd, values): (S, usize),
    step: impl Fn(S::V, S::V, S::V) -> S::V + Copy,
    operands: Product,
    out: &mut Grid,
    lookahead: &mut Lookahead,
    epilogue: impl Fn(S::V, S::V, usize) -> S::V,
) {
    let Product { rows, depth, .. } = operands;
    let columns = operands.columns.next_multiple_of(S::LANES);
    if rows == 0 || columns == 0 {
        return;
    }
    let left_width = depth.saturating_sub(1).saturating_mul(operands.left_depth_step).saturating_add(1);
    assert!(depth > 0 && holds(operands.left.len(), rows, operands.left_row_step, left_width));
    assert!(holds(operands.right.len(), depth, operands.right_pitch, columns));
    assert!(holds(out.data.len(), rows, out.pitch, columns));

    assert_eq!(if TRANSPOSED { operands.left_row_step } else { operands.left_depth_step }, 1);
    assert_eq!(S::PAIRS, operands.format == Format::Pairs);

    let mut tiles = Tiles::<_, _, _, TRANSPOSED> {
        simd,
        step,
        work: depth * S::TILE_VECTORS * values,
        operands,
        out: out.data.as_mut_ptr(),
        out_pitch: out.pitch,
        lookahead,
        epilogue,
    };
    let mut column = 0;
    while column < columns {
        let vectors = (columns - column) / S::LANES;
        // SAFETY: the assertions cover all rows and columns, and each strip is no wider than what is left.
        column += unsafe {
            if S::TILE_VECTORS == MAX_TILE_VECTORS && vectors >= MAX_TILE_VECTORS {
                tiles.strip::<MAX_TILE_VECTORS>(column)
            } else if vectors >= 2 {
                tiles.strip::<2>(column)
            } else {
                tiles.strip::<1>(column)
            }
        };
    }
}

struct Tiles<'a, 'b, S, Step, Epilogue, const TRANSPOSED: bool> {
    simd: S,
    step: Step,
    /// Of one tile, for the lookahead.
    work: usize,
    operands: Product<'a>,
    out: *mut f32,
    out_pitch: usize,
    lookahead: &'a mut Lookahead<'b>,
    epilogue: Epilogue,
}

impl<S: Simd, Step, Epilogue, const TRANSPOSED: bool> Tiles<'_, '_, S, Step, Epilogue, TRANSPOSED>
where
    Step: Fn(S::V, S::V, S::V) -> S::V + Copy,
    Epilogue: Fn(S::V, S::V, usize) -> S::V,
{
    /// Computes all rows of `VECTORS` vectors from `column`, and gives that width.
    ///
    /// # Safety
    /// Those columns, and all rows and depths, lie inside the operands and the destination.
    #[inline(always)]
    unsafe fn strip<const VECTORS: usize>(&mut self, column: usize) -> usize {
        let rows = self.operands.rows;
        let mut row = 0;
        while row < rows {
            self.lookahead.advance(self.work);
            // Four rows still hide the multiply-add latency and two do not, so 8 is 4 + 4 and not 6 + 2.
            // One vector across needs eight.
            // SAFETY: each tile is no taller than what is left.
            row += unsafe {
                match rows - row {
                    8.. if VECTORS == 1 => self.tile::<8, VECTORS>(row, column),
                    4 | 5 | 8 | 9 => self.tile::<4, VECTORS>(row, column),
                    TILE_ROWS.. => self.tile::<TILE_ROWS, VECTORS>(row, column),
                    _ => self.tile::<1, VECTORS>(row, column),
                }
            };
        }
        VECTORS * S::LANES
    }

    /// Computes one tile, and gives its height.
    ///
    /// # Safety
    /// As for [`Self::strip`], and the rows exist.
    #[inline(always)]
    unsafe fn tile<const ROWS: usize, const VECTORS: usize>(&mut self, row: usize, column: usize) -> usize {
        let (simd, Product { left_row_step, left_depth_step, right_pitch, depth, .. }) = (self.simd, self.operands);
        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        let first = self.operands.left.as_ptr().wrapping_add(row * left_row_step);
        let (left, left_step): ([_; ROWS], _) = if TRANSPOSED {
            (from_fn(|at| first.wrapping_add(at)), left_depth_step)
        } else {
            // Hidden from the optimiser, which would otherwise reach each row by adding to the last: a chain of six
            // additions, longer than the step's multiply-adds.
            (black_box(from_fn(|at| first.wrapping_add(at * left_row_step))), 1)
        };
        let right = self.operands.right.as_ptr().wrapping_add(column);
        let unrolled = if ROWS > 1 && VECTORS < MAX_TILE_VECTORS { depth - depth % UNROLL } else { 0 };
        let mut step = 0;
        while step < unrolled {
            for at in 0..UNROLL {
                let step = step + at;
                // SAFETY: inside the operands, by the caller's promise.
                unsafe { add_step(simd, self.step, left, step * left_step, right.add(step * right_pitch), &mut sums) };
            }
            step += UNROLL;
        }
        for step in unrolled..depth {
            // SAFETY: inside the operands, by the caller's promise.
            unsafe { add_step(simd, self.step, left, step * left_step, right.add(step * right_pitch), &mut sums) };
        }
        for vector in 0..VECTORS {
            let column = column + vector * S::LANES;
            for (at, sums) in sums.iter().enumerate() {
                let offset = (row + at) * self.out_pitch + column;
                // SAFETY: inside the destination, by the caller's promise, which `product` borrows exclusively.
                let out = unsafe { std::slice::from_raw_parts_mut(self.out.add(offset), S::LANES) };
                (self.epilogue)(sums[vector], simd.load(out), column).store(out);
            }
        }
        ROWS
    }
}

/// Adds the outer product of the elements `offset` past each of `left`, and the vectors at `right`.
///
/// # Safety
/// All of them are readable.
#[inline(always)]
unsafe fn add_step<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    step: impl Fn(S::V, S::V, S::V) -> S::V,
    left: [*const f32; ROWS],
    offset: usize,
    right: *const f32,
    sums: &mut [[S::V; VECTORS]; ROWS],
) {
    let mut vectors = [simd.splat(0.0); VECTORS];
    for (at, vector) in vectors.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *vector = simd.load(unsafe { std::slice::from_raw_parts(right.add(at * S::LANES), S::LANES) });
    }
    for (sums, left) in sums.iter_mut().zip(left) {
        // SAFETY: the caller's promise.
        let factor = simd.splat(unsafe { left.add(offset).read() });
        for (sum, &vector) in sums.iter_mut().zip(&vectors) {
            *sum = step(factor, vector, *sum);
        }
    }
}
