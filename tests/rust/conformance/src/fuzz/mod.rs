//! The structure-aware fuzzer. A seed decides one call: the entry point, valid arguments, and the damage done to them.
//!
//! A call must match the reference, or be refused with its outputs untouched. Valid calls must succeed, and no call may
//! report an internal error or touch a guard page.

mod corrupt;
mod mutate;
mod queries;
mod watchdog;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::panic::catch_unwind;

use mie_ops::{MIE_INVALID_ARGUMENT, MIE_OK, MIE_UNSUPPORTED, mie_output_spec, mie_status};

use crate::call::shape_of;
use crate::draw::Draw;
use crate::{Call, Case, OPERATORS, Size, Threads, last_error};

const MOST_FAILURES: usize = 10;
/// Larger outputs are not provided, and the call must then be refused for its outputs' shapes.
const MOST_OUTPUT_ELEMENTS: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// A valid call matched the reference.
    Valid,
    /// Changed arguments were accepted, and matched the reference.
    Accepted,
    /// Changed arguments were refused.
    Refused,
    /// A damaged pointer, size or description was refused.
    Malformed,
}

/// Calls by entry point and [`Outcome`], and the seeds that failed.
#[derive(Default)]
pub struct Tally {
    pub counts: BTreeMap<&'static str, [u64; 4]>,
    pub failures: Vec<u64>,
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:42} {:>9} {:>9} {:>9} {:>9}", "", "valid", "accepted", "refused", "malformed")?;
        for (name, [valid, accepted, refused, malformed]) in &self.counts {
            writeln!(f, "{name:42} {valid:9} {accepted:9} {refused:9} {malformed:9}")?;
        }
        write!(f, "{} calls passed, {} failed", self.counts.values().flatten().sum::<u64>(), self.failures.len())?;
        self.failures.iter().try_for_each(|seed| write!(f, "\nto repeat a failure: tests/fuzz.sh 1 {seed}"))
    }
}

/// Makes one call for each seed. Stops early after a few failures, and ends the process on a crash or a hang.
pub fn run(seeds: Range<u64>, tally: &mut Tally) {
    let watchdog = watchdog::Watchdog::start();
    for seed in seeds {
        if tally.failures.len() >= MOST_FAILURES {
            break;
        }
        watchdog.begin(seed);
        match catch_unwind(|| one_call(seed)) {
            Ok((name, outcome)) => tally.counts.entry(name).or_default()[outcome as usize] += 1,
            Err(_) => tally.failures.push(seed),
        }
    }
}

/// Fails if a call does, or if an operator meets one of the outcomes too rarely to have been tested.
pub fn check(seeds: Range<u64>) {
    let (mut tally, least) = (Tally::default(), (seeds.end - seeds.start) / 400);
    run(seeds, &mut tally);
    assert!(tally.failures.is_empty(), "{tally}");
    for operator in OPERATORS.iter() {
        assert!(tally.counts[operator.name].iter().all(|&count| count > least), "an outcome is too rare:\n{tally}");
    }
}

fn one_call(seed: u64) -> (&'static str, Outcome) {
    // The case has a generator of its own, which starts from `seed`.
    let mut draw = Draw::new(Size::Tiny, !seed);
    if draw.one_in(40) {
        return queries::call_one(&mut draw);
    }
    let size = match draw.rng.u32(..20_000) {
        0 => Size::Large,
        1..200 => Size::Edges,
        _ => Size::Tiny,
    };
    let operator = &OPERATORS[draw.rng.usize(..OPERATORS.len())];
    let case = Case::draw(operator, size, seed);
    let outcome = match draw.rng.u8(..10) {
        0..2 => valid_call(&mut draw, &case, seed),
        2..8 => mutated_call(&mut draw, case, seed),
        _ => malformed_call(&mut draw, &case, seed),
    };
    (operator.name, outcome)
}

fn threads(draw: &mut Draw) -> Threads<'static> {
    let count = draw.pick(&[0, 1, 2, 7, i64::MAX]);
    draw.pick(&[Threads::Default, Threads::Own(count), Threads::Lent(count, &Threads::backwards)])
}

fn ready_call(case: &Case, seed: u64) -> Call {
    let mut call = Call::without_outputs(case, seed);
    call.provide_outputs(call.describe().unwrap_or_else(|_| panic!("a valid call was refused: {}", last_error())));
    call
}

/// These calls are small, so running out of memory would be a fault too.
fn assert_refusal(status: mie_status) {
    assert!([MIE_INVALID_ARGUMENT, MIE_UNSUPPORTED].contains(&status), "status {status}: {}", last_error());
}

fn valid_call(draw: &mut Draw, case: &Case, seed: u64) -> Outcome {
    let _shown = case.shown_on_failure(seed);
    let answer = case.answer_and_poison();
    let mut call = ready_call(case, seed);
    let status = if draw.one_in(4) {
        // A context from an older header, which ends before its later fields.
        let words = draw.rng.usize(1..=7);
        let context = call.keep(&[8 * words, 2, 0, 0, 0, 0, 0][..words]);
        call.run_in(context.cast())
    } else {
        call.run(threads(draw))
    };
    assert_eq!(status, MIE_OK, "a valid call was refused: {}", last_error());
    answer.assert_matches(&call, false);
    Outcome::Valid
}

fn mutated_call(draw: &mut Draw, mut case: Case, seed: u64) -> Outcome {
    let original = Call::without_outputs(&case, seed).describe();
    let change = mutate::apply(draw, &mut case);
    let _shown = case.shown_on_failure(seed);
    let mut call = Call::without_outputs(&case, seed);
    let described = call.describe().inspect_err(|&status| assert_refusal(status)).ok();
    let is_small = |spec: &mie_output_spec| shape_of(spec).iter().product::<usize>() <= MOST_OUTPUT_ELEMENTS;
    let described = described.filter(|specs| specs.iter().all(is_small));
    let can_succeed = described.is_some();
    call.provide_outputs(described.or(original.ok()).expect("a valid call was refused"));

    let status = call.run(threads(draw));
    if status == MIE_OK {
        assert!(can_succeed, "the call ran on outputs that it did not ask for");
        case.answer().assert_matches(&call, change.adds_infinity);
        return Outcome::Accepted;
    }
    assert_refusal(status);
    assert!(change.may_invalidate, "a valid call was refused: {}", last_error());
    call.assert_refused_cleanly();
    Outcome::Refused
}

fn malformed_call(draw: &mut Draw, case: &Case, seed: u64) -> Outcome {
    let _shown = case.shown_on_failure(seed);
    let mut call = ready_call(case, seed);
    let (damage, context) = corrupt::apply(draw, &mut call);
    // Shapes do not depend on data, the context or the outputs, so the query may pass. It must not crash.
    call.describe().map_err(assert_refusal).ok();
    let status = call.run_in(context);
    assert_eq!(status, MIE_INVALID_ARGUMENT, "{damage}: {}", last_error());
    call.assert_refused_cleanly();
    Outcome::Malformed
}
