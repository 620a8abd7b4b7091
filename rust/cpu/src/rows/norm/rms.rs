//! `npu_rms_norm` as a stage of another operator, with the same bits.

use std::ops::Range;

use mie_core::Tensor;
use mie_simd::{Isa, MAX_LANES, Simd, Vector};
use mie_tile::{Arena, Float, Grid, dispatch_float, round_row, round_step};

use super::batch::Batch;
use super::source::Source;

pub struct RootMeanSquare<'a> {
    isa: Isa,
    source: Source<'a>,
    epsilon: f64,
    /// Until it is widened into `gain`.
    gamma: Option<&'a Tensor<'a>>,
    gain: &'a mut [f32],
}

impl<'a> RootMeanSquare<'a> {
    /// `gamma` is a vector as long as a line of `x`.
    pub fn new(arena: &mut Arena<'a>, isa: Isa, x: &'a Tensor<'a>, gamma: &'a Tensor<'a>, epsilon: f64) -> Self {
        let (source, gain) = (Source::new(arena, isa, x, x.last_size(), false), arena.slice(&[x.last_size()]));
        Self { isa, source, epsilon, gamma: Some(gamma), gain }
    }

    /// Normalises the leading columns of `rows`, which hold these lines of `x`, and rounds them to its dtype.
    pub fn apply(&mut self, lines: Range<usize>, rows: &mut Grid) {
        #[inline(always)]
        fn apply<S: Simd, E: Float>(simd: S, _: E, norm: &mut RootMeanSquare, lines: Range<usize>, rows: &mut Grid) {
            let (RootMeanSquare { source, gain, epsilon, .. }, mut batch, mut done) = (norm, Batch::default(), 0);
            while done < lines.len() {
                let count = source.start(lines.start + done..lines.end);
                batch.measure::<S, E>(simd, source, count, *epsilon);
                for at in 0..count {
                    let row = &mut rows.at_mut(done + at, 0)[..gain.len()];
                    let is_usual = batch.is_usual(at);
                    for values in row.chunks_mut(S::LANES).filter(|_| !is_usual) {
                        let mut padded = [0.0; MAX_LANES];
                        padded[..values.len()].copy_from_slice(values);
                        batch.moments[at].in_full_precision(simd, simd.load(&padded)).store(&mut padded);
                        values.copy_from_slice(&padded[..values.len()]);
                    }
                    let factor = if is_usual { batch.rstd[at] } else { 1.0 };
                    scale::<S, E>(simd, row, factor, gain);
                }
                done += count;
            }
        }
        if let Some(gamma) = self.gamma.take() {
            Grid::over(self.gain).load(self.isa, gamma.line(0));
        }
        dispatch_float!(self.isa, self.source.encoding(), apply(self, lines, rows));
    }
}

#[inline(always)]
fn scale<S: Simd, E: Float>(simd: S, row: &mut [f32], factor: f32, gain: &[f32]) {
    let (step, factors) = (2 * S::LANES, simd.splat(factor));
    let (whole, last) = row.split_at_mut(gain.len() - gain.len() % step);
    for (values, gain) in whole.chunks_exact_mut(step).zip(gain.chunks_exact(step)) {
        let first = simd.load(values) * factors * simd.load(gain);
        let second = simd.load(&values[S::LANES..]) * factors * simd.load(&gain[S::LANES..]);
        round_step::<S, E>(simd, [first, second], values);
    }
    last.iter_mut().zip(&gain[whole.len()..]).for_each(|(value, gain)| *value = *value * factor * gain);
    round_row(simd, E::DTYPE, last);
}
