//! A softmax-weighted mean for each channel, taken one member at a time, so that any chunking has the same bits.

use mie_simd::{Bundle, Isa, Simd, Vector, dispatch};
use mie_tile::{Arena, Grid};

/// Rows of the largest gate so far, the sum of the weights, and the weighted sum.
pub struct Pool<'a> {
    isa: Isa,
    rows: Grid<'a>,
}

impl<'a> Pool<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa, channels: usize) -> Self {
        Self { isa, rows: Grid::new(arena, 3, channels) }
    }

    pub fn clear(&mut self) {
        self.rows.fill(0.0);
        // Not -inf, so that a gate of -inf weighs 0.
        self.rows.rows(0..1).fill(f32::MIN);
    }

    /// Both slices reach to the end of the last channel's vector.
    pub fn add(&mut self, channels: usize, kv: &[f32], gate: &[f32]) {
        #[inline(always)]
        fn add<S: Simd>(simd: S, rows: &mut Grid, channels: usize, kv: &[f32], gate: &[f32]) {
            for at in (0..channels).step_by(S::LANES) {
                let (old, gate) = (simd.load(rows.at(0, at)), simd.load(&gate[at..]));
                let largest = old.max(gate);
                let [kept, weight] = Bundle([old - largest, gate - largest]).exp().0;
                largest.store(rows.at_mut(0, at));
                simd.load(rows.at(1, at)).mul_add(kept, weight).store(rows.at_mut(1, at));
                simd.load(rows.at(2, at)).mul_add(kept, weight * simd.load(&kv[at..])).store(rows.at_mut(2, at));
            }
        }
        dispatch!(self.isa, add(&mut self.rows, channels, kv, gate));
    }

    /// Gives the means as a grid of one row. The pool must be cleared before its next member.
    pub fn finish(&mut self, channels: usize) -> Grid<'_> {
        let (sums, mut means) = self.rows.split(2);
        means.at_mut(0, 0)[..channels].iter_mut().zip(sums.at(1, 0)).for_each(|(mean, sum)| *mean /= sum);
        means
    }
}
