//! A token's bits depend on that token and the weights alone.

use std::cell::Cell;

use super::{STORAGES, column_major, draw_f32, experts, linear};
use crate::check::check_against_reference;
use crate::{Array, Call, Case, Task, Threads};

/// The tokens that the reference works out. Longer calls repeat them, with a period that no tile has.
const DISTINCT: usize = 7;

/// The call on `count` tokens, which are those of `case` in turn, and what it must give if `case` gave `bits`.
fn repeated(case: &Case, bits: &[Vec<u8>], count: usize) -> (Case, Vec<Vec<u8>>) {
    let (mut other, tokens) = (case.clone(), (count..2 * count).map(|token| token % DISTINCT));
    for (name, array) in case.tensors().filter(|(name, _)| ["x", "topk_ids", "topk_weights", "grad"].contains(name)) {
        let values: Vec<_> = tokens.clone().take(DISTINCT).flat_map(|token| array.row(&[token])).collect();
        other.set(name, Array::new(array.dtype, &[count, array.shape()[1]], &values));
    }
    let rows = |bits: &Vec<u8>| {
        let rows: Vec<_> = bits.chunks(bits.len() / DISTINCT).collect();
        tokens.clone().map(|token| rows[token]).collect::<Vec<_>>().concat()
    };
    (other, bits.iter().map(rows).collect())
}

/// Runs a call of [`DISTINCT`] tokens with each of the `counts` instead, and with other strides. Three threads are on
/// offer, and this says whether any call took them.
fn check_order(case: &Case, counts: &[usize], seed: usize) -> bool {
    let (_shown, divided) = (case.shown_on_failure(seed as u64), Cell::new(false));
    let watch = |count: usize, task: Task| {
        divided.set(divided.get() || count > 1);
        Threads::backwards(count, task);
    };
    let (_, bits) = check_against_reference(case);
    let strided = column_major(case);
    for (source, counts, strides) in [(case, counts, "contiguous"), (&strided, &[1, 5][..], "strided")] {
        for &count in counts {
            let (other, wanted) = repeated(source, &bits, count);
            let got = Call::new(&other).results(Threads::Lent(3, &watch));
            assert!(got == wanted, "{count} tokens and {strides} weights give other bits");
        }
    }
    divided.get()
}

pub fn a_row_of_linear_depends_on_nothing_else() {
    for (seed, storage) in STORAGES.into_iter().enumerate() {
        let check = |rows, columns, transposed, counts: &[usize]| {
            let case = linear(&mut draw_f32(seed, false), storage, [DISTINCT, rows, columns], transposed);
            check_order(&case, counts, seed)
        };
        // Past a tile of rows and a segment, which is all that 64 tokens pack at once, and into part of a step.
        check(9, 1064, false, &[1, 2, 3, 4, 8, 9, 64]);
        // Past a panel and a band of outputs.
        check(8, 552, true, &[1, 2, 3, 4, 64]);
        // Past a block of scales, and when transposed past a block of the depth and into part of a quad.
        assert!(check(133, 216, false, &[2, 65]) && check(261, 112, true, &[3, 65]), "no second thread was used");
        if seed % 4 == 0 {
            // Past what is packed at once, which is less for more tokens.
            check(1, 16_424, false, &[1, 2, 8]);
        }
    }
}

pub fn a_token_of_experts_depends_on_nothing_else() {
    // Each format serves as both weights, and blocks of 128 rows meet both activations.
    let pairs = [[3, 9], [9, 11], [11, 3], [6, 0], [0, 1], [1, 2], [2, 7], [4, 5]];
    for name in ["experts", "experts_backward"] {
        let check = |seed: usize, [hidden, width]: [usize; 2], counts: &[usize]| {
            let (storages, sizes) = (pairs[seed].map(|at| STORAGES[at]), [DISTINCT, 3, 2, hidden, width]);
            check_order(
                &experts(&mut draw_f32(seed, false), name, storages, sizes, seed.is_multiple_of(2)),
                counts,
                seed,
            )
        };
        for seed in 0..pairs.len() {
            check(seed, [40, 40], &[1, 2, 3, 4, 64]);
        }
        for seed in 0..4 {
            // Each half of gate_up ends in a short block of scales.
            assert!(check(seed, [72, 136], &[2, 65]), "no second thread was used");
            // Past a band, of the hidden size or of the width.
            check(seed, if seed < 2 { [520, 8] } else { [8, 520] }, &[2]);
        }
        // A whole slab, and two.
        check(4, [3, 5], &[1023, 1024, 1025]);
    }
}
