//! Sizes around each edge of the kernels, on numbers whose sums are exact.

use super::{STORAGES, draw_f32, experts, linear};
use crate::check::check_against_reference;

pub fn sums_of_small_integers_are_exact_at_every_edge() {
    // The axis of the weight that is varied, the size of the other, `transposed`, and the edges.
    let sweeps: [(usize, usize, bool, &[usize]); 5] = [
        (0, 40, false, &[4, 8]),
        (0, 8, false, &[128, 512]),
        (1, 2, false, &[32, 512, 1024, 16_384]),
        (0, 8, true, &[4, 128, 256]),
        (1, 4, true, &[32, 256, 512]),
    ];
    for (seed, storage) in STORAGES.into_iter().enumerate() {
        let mut draw = draw_f32(seed, true);
        for (axis, other, transposed, edges) in sweeps {
            let unit = if axis == 1 { storage.packing() } else { 1 };
            for &edge in edges {
                // The longest rows cost as much as all the rest, so each storage takes one of their lengths.
                let sizes = [edge - unit, edge, edge + unit, edge + 40];
                for &size in if edge > 1024 { &sizes[seed % 4..][..1] } else { &sizes } {
                    let ([rows, columns], tokens) = ([[size, other], [other, size]][axis], draw.rng.usize(1..=9));
                    let case = linear(&mut draw, storage, [tokens, rows, columns], transposed);
                    let _shown = case.shown_on_failure(seed as u64);
                    check_against_reference(&case);
                }
            }
        }
    }
}

/// The scales of an empty sum are poisoned, as nothing reads them.
pub fn empty_sums_are_zero() {
    for (seed, storage) in STORAGES.into_iter().enumerate() {
        let draw = &mut draw_f32(seed, false);
        let mut cases = vec![linear(draw, storage, [2, 3, 0], false), linear(draw, storage, [2, 0, 8], true)];
        // No picks, no experts, no hidden size and no width.
        let axis = 1 + seed % 4;
        for (name, axis) in [("experts", axis), ("experts", 4), ("experts_backward", axis), ("experts_backward", 3)] {
            let sizes = std::array::from_fn(|at| if at == axis { 0 } else { [3, 2, 2, 8, 8][at] });
            cases.push(experts(draw, name, [storage; 2], sizes, seed < 8));
        }
        for case in cases {
            let _shown = case.shown_on_failure(seed as u64);
            check_against_reference(&case);
        }
    }
}
