//! Fast precision, which rounds few tokens to int8 for 4-bit weights.

use super::{STORAGES, column_major, draw_f32, experts, linear};
use crate::DType::F32;
use crate::{Call, Case, Threads};

const MOST_ERROR: f64 = 1e-2;

fn in_fast_precision(case: &Case) -> Case {
    Case { precision: mie_ops::MIE_PRECISION_FAST, ..case.clone() }
}

fn values(case: &Case) -> Vec<f64> {
    F32.to_values(&Call::new(case).results(Threads::Own(1))[0])
}

/// The error in norm against the exact result, relative to that one's norm.
fn error(exact: &Case, seed: usize) -> f64 {
    let fast = in_fast_precision(exact);
    let _shown = fast.shown_on_failure(seed as u64);
    let (wanted, got) = (values(exact), values(&fast));
    assert!(F32.to_values(&Call::new(&fast).results(Threads::Own(3))[0]) == got, "a second call differs");
    assert!(values(&column_major(&fast)) == got, "strided inputs give other bits");
    let errors: f64 = wanted.iter().zip(&got).map(|(wanted, got)| (wanted - got).powi(2)).sum();
    let error = (errors / wanted.iter().map(|wanted| wanted * wanted).sum::<f64>()).sqrt();
    assert!(error < MOST_ERROR, "the error is {error}");
    error
}

pub fn fast_precision_is_close_and_repeatable() {
    for (seed, storage) in STORAGES.into_iter().enumerate().filter(|(_, storage)| storage.packing() > 1) {
        let draw = &mut draw_f32(seed, false);
        // Past a segment, and past the last whole vector of nibbles.
        let mut cases = [1, 8].map(|tokens| linear(draw, storage, [tokens, 13, 1192], false)).to_vec();
        cases.push(experts(draw, "experts", [storage; 2], [3, 2, 1, 136, 128], seed.is_multiple_of(2)));
        if seed % 3 == 0 {
            // Past what is rounded at once.
            cases.push(linear(draw, storage, [2, 5, 8360], false));
        }
        // A vector of nibbles may span several blocks of 64, so those stay exact.
        let is_rounded = storage.1.is_some_and(|(_, block)| block[1] != 64);
        for case in &cases {
            assert_eq!(error(case, seed) > 1e-4, is_rounded, "{case:?}");
        }

        cases[1].tensor("x").storage[1192 + 77].value.set(f64::NAN);
        for (at, value) in values(&in_fast_precision(&cases[1])).into_iter().enumerate() {
            assert_eq!(value.is_nan(), at / 13 == 1, "a NaN in token 1 must spoil that token alone: {storage:?}");
        }
    }
}
