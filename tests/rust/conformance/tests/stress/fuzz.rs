//! The fuzzer, past the seeds of `refusals`. `tests/fuzz.sh` is the long run.

#[test]
fn calls_match_the_reference_or_are_refused_untouched() {
    mie_conformance::fuzz::check(4_000..44_000);
}
