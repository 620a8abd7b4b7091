//! The softmax backward kernel. For query rows and a chunk of keys:
//!
//! ```text
//! weights = exp(scores - lse)         slopes = scale * weights * (d_out . values - d_out . out)
//! dq += slopes^T keys                 dk += slopes queries                dv += weights d_out
//! ```
//! Weights and slopes stay f32, so only the products that make them may run on pairs.

use mie_core::{DType, Matrix};
use mie_simd::{Bundle, Isa, MAX_LANES, Simd, dispatch, inlined};

use super::scorer::{Normalisers, Queries, Scorer, Statistics};
use crate::attention::description::Geometry;
use crate::keys::KeyRun;
use crate::scratch::Arena;
use crate::tile::{BUNDLE, Combine, Grid, Panels, Product, add_row_sums, multiply};

/// Query rows with what their forward saved, and the gradient of its output.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub queries: Queries<'a>,
    pub statistics: Statistics<'a>,
    pub out: Matrix<'a>,
    pub d_out: Matrix<'a>,
}

pub struct Slopes<'a> {
    pub scorer: Scorer<'a>,
    geometry: Geometry,
    scale: f32,
    normalisers: Normalisers<'a>,
    d_out_panels: Panels<'a>,
    /// `d_out . out` for each row.
    pub deltas: &'a mut [f32],
    /// In f32, `[rows, size]`. The rope starts at a whole vector, so that no product spills into it.
    pub queries: Grid<'a>,
    pub d_out: Grid<'a>,
    /// Both `[keys in hand, rows]`.
    pub weights: Grid<'a>,
    pub slopes: Grid<'a>,
}

/// The forward's geometry, without pairs if `d_out` could not meet the values in them.
pub fn backward_geometry(forward: Geometry, d_out: DType) -> Geometry {
    let is_alike = d_out == forward.dtype && forward.value_size.is_multiple_of(2);
    Geometry { dtype: if is_alike { forward.dtype } else { DType::F32 }, ..forward }
}

/// The columns at which the rope starts and ends in [`Slopes::queries`].
pub fn rope_columns(geometry: &Geometry) -> [usize; 2] {
    let start = geometry.key_size.next_multiple_of(MAX_LANES);
    [start, start + geometry.rope_size.next_multiple_of(MAX_LANES)]
}

impl<'a> Slopes<'a> {
    /// `sizes` are the most keys in hand and query rows.
    pub fn new(arena: &mut Arena<'a>, isa: Isa, geometry: &Geometry, sizes @ [keys, rows]: [usize; 2]) -> Self {
        let mut scorer = Scorer::new(arena, isa, geometry, sizes);
        scorer.keys.keep_wide(arena, isa, geometry, keys);
        Self {
            scorer,
            geometry: *geometry,
            scale: 0.0,
            normalisers: Normalisers::new(arena, rows),
            d_out_panels: geometry.packing(isa).panels(arena, rows, geometry.value_size),
            deltas: arena.slice(&[rows.next_multiple_of(MAX_LANES)]),
            queries: Grid::new(arena, rows, rope_columns(geometry)[1].max(geometry.value_size)),
            d_out: Grid::new(arena, rows, geometry.value_size),
            weights: Grid::new(arena, keys, rows),
            slopes: Grid::new(arena, keys, rows),
        }
    }

    /// Readies [`Self::add_to_dq`], and loads [`Self::d_out`]. It overwrites [`Self::queries`].
    pub fn start(&mut self, rows: &Rows) {
        #[inline(always)]
        fn add_dots<S: Simd>(simd: S, [left, right]: [&Grid; 2], size: usize, dots: &mut [f32]) {
            add_row_sums(
                simd,
                size,
                dots,
                inlined!(|row, at| simd.load(left.at(row, at)) * simd.load(right.at(row, at))),
            );
        }
        let isa = self.scorer.isa;
        self.scale = rows.queries.scale;
        self.scorer.start(rows.queries);
        self.normalisers.load(rows.statistics);
        for (at, own) in self.scorer.panels() {
            self.d_out_panels.load(&mut self.scorer.transposer, [at, 0], rows.d_out.slice_rows(own), 1.0);
        }
        self.d_out.load(isa, rows.d_out);
        self.queries.load(isa, rows.out);
        self.deltas.fill(0.0);
        let deltas = &mut self.deltas[..self.scorer.rows];
        dispatch!(isa, add_dots([&self.d_out, &self.queries], self.geometry.value_size, deltas));
    }

    pub fn load_queries(&mut self, Queries { rows, rope, .. }: Queries) {
        self.queries.load(self.scorer.isa, rows);
        if let Some(rope) = rope {
            self.queries.from(0, rope_columns(&self.geometry)[0]).load(self.scorer.isa, rope);
        }
    }

    /// Makes the weights and slopes of the `current` runs, adds their terms to the panels of `dq`, and counts their keys.
    pub fn add_to_dq(&mut self, current: &[KeyRun], next: &[KeyRun], dq: &mut Grid) -> usize {
        let (isa, depth, keys) = (self.scorer.isa, self.geometry.depth(), self.scorer.load(current, next));
        for (at, rows) in self.scorer.panels() {
            let sizes = [keys, rows.len()];
            self.scorer.score(at, sizes, &mut self.weights.from(0, rows.start));
            let operands = self.d_out_panels.product(at, self.scorer.keys.values(), sizes);
            multiply(
                isa,
                operands,
                Combine::Overwrite,
                &mut self.slopes.from(0, rows.start),
                &mut self.scorer.lookahead,
            );
            dispatch!(isa, differentiate(self, keys, [rows.start, rows.end]));
            let slopes = self.slopes.from(0, rows.start);
            let operands = Product::transposed(self.scorer.keys.wide(), &slopes, [depth, keys, rows.len()]);
            multiply(isa, operands, Combine::Add, &mut dq.panel(at, depth), &mut self.scorer.lookahead);
        }
        keys
    }
}

/// Turns scores into weights, and `d_out . values` into slopes.
#[inline(always)]
fn differentiate<S: Simd>(simd: S, state: &mut Slopes, keys: usize, [first, end]: [usize; 2]) {
    let scale = Bundle([simd.splat(state.scale); BUNDLE]);
    for row in (first..end).step_by(S::LANES) {
        let (weigher, delta) =
            (state.normalisers.weigher(simd, row), Bundle([simd.load(&state.deltas[row..]); BUNDLE]));
        let (mut scores, mut slopes) = (state.weights.column(simd, row, keys), state.slopes.column(simd, row, keys));
        for key in (0..keys).step_by(BUNDLE) {
            let weights = weigher.weights(scores.load(key, 0.0));
            scores.store(key, weights);
            slopes.store(key, (slopes.load(key, 0.0) - delta) * scale * weights);
        }
    }
}
