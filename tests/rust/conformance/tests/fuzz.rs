//! A seeded quick pass of the fuzzer. `tests/fuzz.sh` is the long one.

use mie_conformance::OPERATORS;
use mie_conformance::fuzz::{self, Tally};

#[test]
fn calls_match_the_reference_or_are_refused_untouched() {
    let mut tally = Tally::default();
    fuzz::run(0..40_000, &mut tally);
    assert!(tally.failures.is_empty(), "{tally}");
    for operator in &OPERATORS {
        assert!(tally.counts[operator.name].iter().all(|&count| count > 100), "an outcome is too rare:\n{tally}");
    }
}
