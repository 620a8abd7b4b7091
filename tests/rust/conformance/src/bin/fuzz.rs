//! `fuzz CALLS SEED`: the long run behind `tests/fuzz.sh`.

use std::process::ExitCode;

use mie_conformance::fuzz::{self, Tally};

/// Calls between two lines of progress.
const STEP: u64 = 100_000;

fn main() -> ExitCode {
    let arguments: Result<Vec<u64>, _> = std::env::args().skip(1).map(|text| text.parse()).collect();
    let (calls, seed) = match arguments.as_deref() {
        Ok(&[calls, seed]) if calls > 0 && seed.checked_add(calls).is_some() => (calls, seed),
        _ => {
            eprintln!("usage: tests/fuzz.sh [CALLS [SEED]], with whole numbers and at least one call");
            return ExitCode::from(2);
        }
    };
    let mut tally = Tally::default();
    for done in (0..calls).step_by(STEP as usize) {
        eprintln!("{done} of {calls} calls");
        fuzz::run(seed + done..seed + done + STEP.min(calls - done), &mut tally);
        if !tally.failures.is_empty() {
            break;
        }
    }
    println!("{tally}");
    if tally.failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
