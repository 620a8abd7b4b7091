//! What is asked of every operator on valid calls.

use std::cell::Cell;
use std::env;
use std::ffi::CStr;

use crate::{Call, Case, DType, Operator, Size, Task, Threads};

const DEFAULT_CASES: u64 = 60;
/// Cases around the tile edges for each crowded one, and for each that is large enough to be divided among threads.
const CASES_PER_LARGE: u64 = 30;

/// Fails unless the kernels use the instruction set named by `MIE_OPS_EXPECT_ISA`, if that is set. Gives the one in use.
pub fn check_instruction_set() -> String {
    // SAFETY: the library gives a static string.
    let used = unsafe { CStr::from_ptr(mie_ops::mie_cpu_isa()) }.to_string_lossy();
    assert!(!used.is_empty(), "MIE_OPS_MAX_ISA is invalid");
    if let Ok(expected) = env::var("MIE_OPS_EXPECT_ISA") {
        assert_eq!(used, expected, "the kernels use another instruction set than MIE_OPS_EXPECT_ISA");
    }
    used.into_owned()
}

/// The first large case from `seed` on that the library divides among threads, and its seed.
pub fn divisible_case(operator: &'static Operator, seed: u64) -> (Case, u64) {
    let divided = Cell::new(false);
    let watch = |count: usize, task: Task| {
        divided.set(divided.get() || count > 1);
        Threads::backwards(count, task);
    };
    let mut cases = (seed..seed + 50).map(|seed| (Case::draw(operator, Size::Large, seed), seed));
    let found = cases.find(|(case, seed)| {
        let _shown = case.shown_on_failure(*seed);
        Call::new(case).results(Threads::Lent(4, &watch));
        divided.get()
    });
    found.unwrap_or_else(|| panic!("{} never used a second thread", operator.name))
}

/// Compares a call on one thread with the reference, and gives its bits.
pub(crate) fn check_against_reference(case: &Case) -> (Call, Vec<Vec<u8>>) {
    let answer = case.answer_and_poison();
    let call = Call::new(case);
    let bits = call.results(Threads::Own(1));
    answer.assert_matches(&call, false);
    (call, bits)
}

fn case_count() -> u64 {
    let cases = env::var("MIE_OPS_TEST_CASES").map_or(DEFAULT_CASES, |text| text.parse().expect("a number of cases"));
    assert!(cases > 0, "MIE_OPS_TEST_CASES must be positive");
    cases
}

/// Checks `MIE_OPS_TEST_CASES` seeded calls against the reference, and that strides and threads change no bit.
pub fn check_kernel(operator: &'static Operator) {
    check_instruction_set();
    let cases = case_count();
    for seed in 0..cases {
        let case = Case::draw(operator, Size::Edges, seed);
        let _shown = case.shown_on_failure(seed);
        let (_, bits) = check_against_reference(&case);
        assert!(Call::new(&case.tidy()).results(Threads::Default) == bits, "contiguous inputs give other bits");
    }
    for seed in 0..cases / CASES_PER_LARGE {
        let case = Case::draw(operator, Size::Crowded, seed);
        let _shown = case.shown_on_failure(seed);
        check_against_reference(&case);
    }
    for round in 0..cases / CASES_PER_LARGE {
        let (case, seed) = divisible_case(operator, 100 * round);
        let _shown = case.shown_on_failure(seed);
        let (call, bits) = check_against_reference(&case);
        for (count, parallel_for) in [(3, Threads::backwards as fn(usize, Task)), (64, Threads::spawn)] {
            assert!(call.results(Threads::Lent(count, &parallel_for)) == bits, "{count} threads give other bits");
        }
    }
}

/// Checks bf16 calls in fast precision against the reference, and counts those whose bits differ from the exact ones.
pub fn check_fast_precision(operator: &'static Operator) -> usize {
    let drawn = (0..).map(|seed| (Case::draw(operator, Size::Edges, seed), seed));
    let in_bf16 = drawn.filter(|(case, _)| case.tensors().next().is_some_and(|(_, first)| first.dtype == DType::Bf16));
    let differing = in_bf16.take(case_count() as usize).filter(|(exact, seed)| {
        let fast = Case { precision: mie_ops::MIE_PRECISION_FAST, ..exact.clone() };
        let _shown = fast.shown_on_failure(*seed);
        let (_, bits) = check_against_reference(&fast);
        assert!(Call::new(&fast.tidy()).results(Threads::Own(3)) == bits, "contiguous inputs give other bits");
        Call::new(exact).results(Threads::Own(1)) != bits
    });
    differing.count()
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;
    use crate::OPERATORS;

    /// A control: the bounds are tight enough to tell when a call has run on slightly different data.
    #[test]
    fn every_reference_notices_inputs_that_are_a_little_off() {
        for operator in OPERATORS.iter() {
            // A selection changes only where two candidates were close.
            let selects = ["npu_lightning_indexer", "sparse_block_estimate"].contains(&operator.name);
            let factor = if selects { 1.5 } else { 1.02 };
            let noticed = (0..20).filter(|&seed| {
                let case = Case::draw(operator, Size::Edges, seed);
                let (answer, (_, first)) = (case.answer(), case.tensors().next().unwrap());
                for element in first.storage.iter().step_by(3) {
                    element.value.set(first.dtype.round(element.value.get() * factor));
                }
                let call = Call::new(&case);
                call.results(Threads::Own(1));
                catch_unwind(AssertUnwindSafe(|| answer.assert_matches(&call, false))).is_err()
            });

            assert!(noticed.count() >= if selects { 2 } else { 8 }, "{}", operator.name);
        }
    }
}
