//! What lies between an expert's two products, and its derivative.

use mie_core::DType;
use mie_core::ops::experts::{Activation, Experts};
use mie_simd::{Bundle, Isa, Simd, Vector, dispatch};
use mie_tile::{Grid, round_row};

/// The rows of the grid on which a pick is worked. Each result replaces an input.
pub const GATE: usize = 0;
pub const UP: usize = 1;
pub const HIDDEN: usize = 2;
/// `grad . down`, in the backward pass.
pub const PULL: usize = 3;
pub const ROWS: usize = 4;

/// `h = g * sigmoid(slope * g) * (u + offset)`, on clamped `g` and `u`.
#[derive(Clone, Copy)]
pub struct Gating {
    slope: f32,
    offset: f32,
    limit: f32,
    /// To which `h` is rounded.
    dtype: DType,
}

impl Gating {
    pub fn of(problem: &Experts) -> Self {
        let (slope, offset) = match problem.activation {
            Activation::Silu => (1.0, 0.0),
            Activation::SwigluOai => (1.702, 1.0),
        };
        Self { slope, offset, limit: problem.limit, dtype: problem.args.x.dtype() }
    }

    /// Fills `HIDDEN`. Given the pick's `weight`, it also turns `GATE` and `UP` into their gradients.
    pub fn apply(&self, isa: Isa, rows: &mut Grid, width: usize, weight: Option<f32>) {
        #[inline(always)]
        fn apply<S: Simd>(simd: S, gating: Gating, rows: &mut Grid, width: usize, weight: Option<f32>) {
            let (zero, limit) = (simd.splat(0.0), simd.splat(gating.limit));
            for at in (0..width).step_by(S::LANES) {
                let (gate, up) = (simd.load(rows.at(GATE, at)), simd.load(rows.at(UP, at)));
                let g = limit.if_less(gate, limit, gate);
                let u =
                    limit.if_less(up, limit, up.if_less(zero - limit, zero - limit, up)) + simd.splat(gating.offset);
                let scaled = g * simd.splat(gating.slope);
                let (Bundle([open]), Bundle([shut])) = Bundle([scaled]).sigmoid();
                (g * open * u).store(rows.at_mut(HIDDEN, at));
                if let Some(weight) = weight {
                    let pull = simd.load(rows.at(PULL, at)) * simd.splat(weight);
                    let by_gate = pull * u * open * scaled.mul_add(shut, simd.splat(1.0));
                    limit.if_less(gate, zero, by_gate).store(rows.at_mut(GATE, at));
                    limit.if_less(up.abs(), zero, pull * g * open).store(rows.at_mut(UP, at));
                }
            }
            round_row(simd, gating.dtype, &mut rows.at_mut(HIDDEN, 0)[..width]);
        }
        dispatch!(isa, apply(*self, rows, width, weight));
    }
}
