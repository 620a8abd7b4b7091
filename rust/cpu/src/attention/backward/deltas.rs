//! Makes `d_out . out` again from the weights, where a list has all of them in hand.
//!
//! A row's slopes cancel. The error of a 16-bit `out` does not, and whatever the keys have in common multiplies it in dq.

use mie_core::{DType, Matrix};
use mie_simd::{Isa, Simd, Vector, dispatch, inlined};
use mie_tile::{Arena, Grid, add_row_sums};

use super::slopes::{Rows, Slopes};

/// Weights that sum to 1 within this are those of a whole softmax, and not of one part of a merged one.
const WHOLE: f64 = 1.0 / 2048.0;

pub struct Deltas<'a> {
    /// For each row: the sum of its weights, and of each weight times its `d_out . value`.
    totals: &'a mut [f64],
    dots: &'a mut [f64],
    /// `|d_out| . |out|`
    sizes: &'a mut [f32],
}

impl<'a> Deltas<'a> {
    pub fn new(arena: &mut Arena<'a>, rows: usize) -> Self {
        Self { totals: arena.slice(&[rows]), dots: arena.slice(&[rows]), sizes: arena.slice(&[rows]) }
    }

    /// Takes what [`Slopes::start`] gives.
    pub fn start(&mut self, isa: Isa, widened: [&Grid; 2], value_size: usize) {
        #[inline(always)]
        fn add_sizes<S: Simd>(simd: S, [d_out, out]: [&Grid; 2], size: usize, sums: &mut [f32]) {
            add_row_sums(
                simd,
                size,
                sums,
                inlined!(|row, at| (simd.load(d_out.at(row, at)) * simd.load(out.at(row, at))).abs()),
            );
        }
        self.totals.fill(0.0);
        self.dots.fill(0.0);
        self.sizes.fill(0.0);
        dispatch!(isa, add_sizes(widened, value_size, self.sizes));
    }

    /// Takes in one key's weight and `d_out . value`, for each row.
    #[inline(always)]
    pub fn add(&mut self, weights: &[f32], dots: &[f32]) {
        for ((total, sum), (&weight, &dot)) in self.totals.iter_mut().zip(&mut *self.dots).zip(weights.iter().zip(dots))
        {
            *total += f64::from(weight);
            *sum += f64::from(weight) * f64::from(dot);
        }
    }

    /// Replaces each of the kernel's deltas that differs from ours only by the rounding of `out`. `sinks` is one column.
    pub fn settle(&self, kernel: &mut Slopes, rows: &Rows, sinks: Option<Matrix>) {
        let last_place = match rows.out.dtype() {
            DType::Bf16 => 1.0 / 128.0,
            DType::F16 => 1.0 / 1024.0,
            _ => return,
        };
        for (row, delta) in kernel.deltas[..self.totals.len()].iter_mut().enumerate() {
            let sink = sinks.map_or(0.0, |sinks| kernel.normalisers.weight(row, sinks.float(row, 0)));
            let total = self.totals[row] + f64::from(sink);
            let exact = (self.dots[row] / total) as f32;
            if (total - 1.0).abs() <= WHOLE && (exact - *delta).abs() <= last_place * self.sizes[row] {
                *delta = exact;
            }
        }
    }
}
