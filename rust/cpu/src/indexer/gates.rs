//! The gradient of `weight * relu(dot)`, and the bits from which the second pass rebuilds it.

use std::ops::Range;

use mie_simd::{Isa, Simd, Vector, dispatch};
use mie_tile::{Arena, Grid};

/// Of one list's picks, in sorted order.
pub struct Gates<'a> {
    dy: &'a mut [f32],
    /// Which ReLUs are open: for each pick, a word for each vector of heads.
    open_bits: &'a mut [u16],
    words: usize,
}

/// Some picks in the order of their slots.
#[derive(Clone, Copy)]
pub struct Picked<'a> {
    pub dy: &'a [f32],
    /// Where sorting has put each.
    pub places: &'a [usize],
}

impl<'a> Gates<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa, picks: usize, heads: usize) -> Self {
        let words = heads.div_ceil(isa.lanes());
        Self { dy: arena.slice(&[picks]), open_bits: arena.slice(&[picks, words]), words }
    }

    pub fn keep(&mut self, Picked { dy, places }: Picked) {
        places.iter().zip(dy).for_each(|(&place, &dy)| self.dy[place] = dy);
    }

    /// Turns one panel of dot products into `dy * weight` where they are above 0, records where, and adds to `dweights`.
    pub fn gate(
        &mut self,
        isa: Isa,
        picked: Picked,
        (heads, weights): (Range<usize>, &[f32]),
        dots: &mut Grid,
        dweights: &mut [f32],
    ) {
        #[inline(always)]
        fn gate<S: Simd>(
            simd: S,
            gates: &mut Gates,
            Picked { dy, places }: Picked,
            (heads, weights): (Range<usize>, &[f32]),
            dots: &mut Grid,
            dweights: &mut [f32],
        ) {
            let (zero, words) = (simd.splat(0.0), gates.words);
            for lane in (0..heads.len()).step_by(S::LANES) {
                let open_bits = &mut gates.open_bits[(heads.start + lane) / S::LANES..];
                let (weights, mut sum) = (simd.load(&weights[lane..]), zero);
                for ((vector, &dy), &place) in dots.vectors_mut::<S>(lane, places.len()).zip(dy).zip(places) {
                    let (dot, dy) = (simd.load(vector), simd.splat(dy));
                    sum = sum + dy * zero.max(dot);
                    open_bits[place * words] = zero.less_bits(dot);
                    zero.if_less(dot, dy * weights, zero).store(vector);
                }
                (simd.load(&dweights[lane..]) + sum).store(&mut dweights[lane..]);
            }
        }
        dispatch!(isa, gate(self, picked, (heads, weights), dots, dweights));
    }

    /// Rebuilds what [`Self::gate`] made, for all heads and some sorted picks.
    pub fn rebuild(&self, isa: Isa, picks: Range<usize>, weights: &[f32], gated: &mut Grid) {
        #[inline(always)]
        fn rebuild<S: Simd>(simd: S, gates: &Gates, picks: Range<usize>, weights: &[f32], gated: &mut Grid) {
            for (at, pick) in picks.enumerate() {
                let (dy, words) = (simd.splat(gates.dy[pick]), &gates.open_bits[pick * gates.words..][..gates.words]);
                let vectors = gated.at_mut(at, 0).chunks_exact_mut(S::LANES).zip(weights.chunks_exact(S::LANES));
                for ((vector, weights), &open) in vectors.zip(words) {
                    (dy * simd.load(weights)).keep_lanes(open).store(vector);
                }
            }
        }
        dispatch!(isa, rebuild(self, picks, weights, gated));
    }
}
