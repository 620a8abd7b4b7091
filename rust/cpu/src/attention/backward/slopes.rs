//! The softmax backward kernel. For query rows and a chunk of keys:
//!
//! ```text
//! weights = exp(scores - lse)         slopes = scale * weights * (d_out . values - d_out . out + d_lse)
//! dq += slopes^T keys                 dk += slopes queries                dv += weights d_out
//! ```
//! Weights and slopes stay f32, so only the products that make them may run on pairs.

use std::ops::Range;

use mie_core::{DType, Matrix};
use mie_simd::{Bundle, Isa, MAX_LANES, Simd, Vector, dispatch, inlined};
use mie_tile::{
    Arena, BUNDLE, Combine, Encoding, Grid, Panels, Product, Weights, add_row_sums, multiply, multiply_masked,
};

use super::scorer::{Normalisers, Queries, Scorer, Statistics};
use crate::attention::engine::description::Geometry;
use crate::attention::engine::masks::Masks;
use crate::shared::keys::KeyRun;

/// Query rows with what their forward saved, and the gradient of its output.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub queries: Queries<'a>,
    pub statistics: Statistics<'a>,
    pub out: Matrix<'a>,
    pub d_out: Matrix<'a>,
    /// One column.
    pub d_lse: Option<Matrix<'a>>,
}

pub struct Slopes<'a> {
    pub scorer: Scorer<'a>,
    geometry: Geometry,
    pub scale: f32,
    pub normalisers: Normalisers<'a>,
    d_out_panels: Panels<'a>,
    /// For each row: `d_out . out`, and later that less `d_lse`.
    pub deltas: &'a mut [f32],
    /// In f32, `[rows, size]`. The rope starts at a whole vector, so that no product spills into it.
    pub queries: Grid<'a>,
    pub d_out: Grid<'a>,
    /// Both `[keys in hand, rows]`.
    pub weights: Grid<'a>,
    pub slopes: Grid<'a>,
    /// A panel for a mask's entries.
    spare: Grid<'a>,
}

/// The forward's geometry, without pairs if `d_out` could not meet the values in them.
pub fn backward_geometry(forward: Geometry, d_out: DType) -> Geometry {
    let is_alike = Encoding::of(d_out) == forward.encoding && forward.value_size.is_multiple_of(2);
    Geometry { encoding: if is_alike { forward.encoding } else { Encoding::F32 }, ..forward }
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
            spare: Grid::panels(arena, isa, 1, keys),
        }
    }

    /// Takes up some rows, and lends their `d_out` and `out` as f32. The second takes the place of any loaded queries.
    pub fn start(&mut self, rows: &Rows) -> [&Grid<'a>; 2] {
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
        let widened = [&self.d_out, &self.queries];
        dispatch!(isa, add_dots(widened, self.geometry.value_size, deltas));
        widened
    }

    pub fn load_queries(&mut self, Queries { rows, rope, .. }: Queries) {
        self.queries.load(self.scorer.isa, rows);
        if let Some(rope) = rope {
            self.queries.from(0, rope_columns(&self.geometry)[0]).load(self.scorer.isa, rope);
        }
    }

    pub fn subtract_from_deltas(&mut self, d_lse: Option<Matrix>) {
        for (row, d_lse) in d_lse.iter().flat_map(|d_lse| (0..d_lse.rows()).map(move |row| (row, d_lse))) {
            self.deltas[row] -= d_lse.float(row, 0);
        }
    }

    /// Leaves a panel's scores in [`Self::weights`], and its `d_out . values` in [`Self::slopes`].
    pub fn multiply_keys(&mut self, keys: usize, (at, rows): (usize, &Range<usize>)) {
        let sizes = [keys, rows.len()];
        self.scorer.score(at, sizes, &mut self.weights.from(0, rows.start));
        let (operands, slopes) =
            (self.d_out_panels.product(at, self.scorer.keys.values(), sizes), &mut self.slopes.from(0, rows.start));
        multiply(self.scorer.isa, operands, Combine::Overwrite, slopes, &mut self.scorer.lookahead);
    }

    /// Adds the terms of a panel's slopes.
    pub fn add_to_dq(
        &mut self,
        keys: usize,
        (at, rows): (usize, &Range<usize>),
        skip_zero: Option<Weights>,
        dq: &mut Grid,
    ) {
        let (Scorer { isa, keys: chunk, lookahead, .. }, depth) = (&mut self.scorer, self.geometry.depth());
        let slopes = self.slopes.from(0, rows.start);
        let operands = Product::transposed(chunk.wide(), &slopes, [depth, keys, rows.len()]);
        multiply_masked(*isa, operands, skip_zero, Combine::Add, &mut dq.panel(at, depth), lookahead);
    }

    /// Makes the weights and slopes of a run, and adds their terms to the panels of `dq`. Both are 0 where `masks` hide.
    pub fn differentiate(&mut self, run: &KeyRun, next: Option<&KeyRun>, masks: Option<&Masks>, dq: &mut Grid) {
        let (isa, next) = (self.scorer.isa, next.map_or(&[][..], std::slice::from_ref));
        let keys = self.scorer.load(std::slice::from_ref(run), next);
        let hides_nan = masks.is_some() && self.scorer.keys.wide().has_non_finite(isa, [keys, self.geometry.depth()]);
        for (at, rows) in self.scorer.panels() {
            self.multiply_keys(keys, (at, &rows));
            if let Some(masks) = masks {
                let spare = (&mut self.scorer.transposer, &mut self.spare);
                masks.apply(isa, &rows, run, &mut self.weights.from(0, rows.start), spare);
            }
            dispatch!(isa, differentiate(self, keys, [rows.start, rows.end], masks.is_some()));
            self.add_to_dq(keys, (at, &rows), hides_nan.then_some(Weights::Right), dq);
        }
    }
}

/// Turns scores into weights, and `d_out . values` into slopes.
#[inline(always)]
fn differentiate<S: Simd>(simd: S, state: &mut Slopes, keys: usize, [first, end]: [usize; 2], is_masked: bool) {
    let (scale, least, zero) = (Bundle([simd.splat(state.scale); BUNDLE]), simd.splat(f32::MIN), simd.splat(0.0));
    for row in (first..end).step_by(S::LANES) {
        let (weigher, delta) =
            (state.normalisers.weigher(simd, row), Bundle([simd.load(&state.deltas[row..]); BUNDLE]));
        let (mut scores, mut slopes) = (state.weights.column(simd, row, keys), state.slopes.column(simd, row, keys));
        for key in (0..keys).step_by(BUNDLE) {
            let given = scores.load(key, 0.0);
            let mut weights = weigher.weights(given);
            let mut terms = (slopes.load(key, 0.0) - delta) * scale * weights;
            if is_masked {
                for at in 0..BUNDLE {
                    weights.0[at] = given.0[at].if_less(least, zero, weights.0[at]);
                    terms.0[at] = given.0[at].if_less(least, zero, terms.0[at]);
                }
            }
            scores.store(key, weights);
            slopes.store(key, terms);
        }
    }
}
