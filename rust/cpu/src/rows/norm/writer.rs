//! The results of the rows in hand.

use std::convert::identity;

use mie_core::{Matrix, Write};
use mie_simd::{Simd, Vector, inlined};
use mie_tile::{Float, pieces, store_affine};

use super::affine::Affine;
use super::batch::Batch;
use super::moments::{BlockSums, SUM_BLOCK};
use super::source::Source;

pub struct Writer<'w, 'a, 'b> {
    pub source: &'w Source<'a>,
    pub batch: &'w Batch,
    pub affine: &'w Affine<'b>,
}

impl Writer<'_, '_, '_> {
    /// Normalises a vector of row `at`, less any pivot.
    #[inline(always)]
    fn normaliser<S: Simd>(&self, simd: S, at: usize) -> impl Fn(S::V) -> S::V + Copy + use<S> {
        let (factor, rest) = (simd.splat(self.batch.rstd[at]), simd.splat(self.batch.rest[at]));
        identity(inlined!(move |value: S::V| value.mul_add(factor, rest)))
    }

    /// One block of the rows from `first` on. An unusual row comes alone.
    #[inline(always)]
    pub fn write<S: Simd, E: Float>(&self, simd: S, first: usize, out: Matrix<Write>) {
        let Self { source, batch, affine } = *self;
        let (operands, ahead) = ([&*affine.gain, &*affine.offset], source.ahead());
        if batch.is_usual(first) {
            let row = identity(inlined!(|at| (source.row::<E>(first + at), self.normaliser(simd, first + at))));
            return store_affine::<S, E, _>(simd, out, operands, ahead, row, drop);
        }
        let (moments, usual) = (&batch.moments[first], self.normaliser(simd, first));
        let normalise = identity(inlined!(|value: S::V| match moments.pivot {
            Some(pivot) => usual(value - simd.splat(pivot)),
            None => moments.in_full_precision(simd, value),
        }));
        store_affine::<S, E, _>(simd, out, operands, ahead, inlined!(|_| (source.row::<E>(first), normalise)), drop);
    }

    /// Writes a whole usual row, and gives the sums about 0 of the next, with the bits that they would have alone.
    #[inline(always)]
    pub fn write_and_sum_next<S: Simd, E: Float>(&self, simd: S, at: usize, out: Matrix<Write>) -> [f64; 2] {
        let (Self { source, affine, .. }, normalise, mut totals) = (self, self.normaliser(simd, at), [0.0; 2]);
        for part in pieces(0..source.width, SUM_BLOCK) {
            let (values, next) = (&source.row::<E>(at)[part.start..], &source.row::<E>(at + 1)[part.start..]);
            let mut sums = BlockSums::new(simd, 0.0);
            store_affine::<S, E, _>(
                simd,
                out.slice_columns(part.clone()),
                [&affine.gain[part.start..], &affine.offset[part.start..]],
                source.ahead(),
                inlined!(|_| (values, normalise)),
                inlined!(|column| sums.add_pair::<E>(&next[column..column + 4 * S::LANES])),
            );
            sums.finish::<E>(next, part.len(), &mut totals);
        }
        totals
    }
}
