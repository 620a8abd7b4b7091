//! The Ascend backend: maps a validated problem to aclnn launches.
//!
//! `ops` turns a problem into a plan, which is plain data. `cann` finds the vendor's libraries and queues a plan on the
//! caller's stream. Nothing here initialises ACL, synchronises, allocates device memory or reads a device tensor.

mod cann;
mod chip;
mod entry;
mod guess;
mod indexer_build;
mod limit;
mod ops;
mod plan;
mod refusal;
mod target;
mod view;

use mie_core::{Operator, Output, Problem, Result};

pub use cann::{Context, Prepared};
use cann::{Failure, Runtime};
use chip::Chip;
use entry::Entry;
use guess::Guesses;
use indexer_build::IndexerBuild;
use target::Target;

/// Does all but queue the problem on the context's stream. `outputs` end with any written arguments.
pub fn prepare(problem: &Problem, outputs: &[Output], context: &Context) -> Result<Prepared> {
    let runtime = Runtime::get()?;
    runtime.expect_current(&outputs[0])?;
    let mut target = Target {
        chip: runtime.chip()?,
        indexer: IndexerBuild::selected(),
        installed: &|entry| cann::bind(entry).ok().map(|binding| binding.release),
        guesses: Guesses::remembered(),
        deterministic: context.deterministic,
    };
    let plan = ops::plan(problem, outputs, &target)?;
    let rejection = match runtime.prepare(&plan, context) {
        Err(Failure::Rejected(error)) => error,
        outcome => return Ok(outcome?),
    };
    for guesses in target.guesses.alternatives(plan.guessed) {
        target.guesses = guesses;
        match runtime.prepare(&ops::plan(problem, outputs, &target)?, context) {
            Err(Failure::Rejected(_)) => {}
            outcome => return Ok(outcome.inspect(|_| guesses.remember())?),
        }
    }
    // No guess was to blame, so the likeliest one's message is the one that matters.
    Err(rejection)
}

/// Lists the entry points that an operator can use, each with its file, or says why there is none.
pub fn support(operator: Operator) -> Result<String> {
    // The chip has no name until someone has initialised ACL.
    let chip = Runtime::get()?.soc_name().map(|name| Chip::from_soc_name(&name)).transpose()?;
    let describe = |entry: &Entry| {
        chip.map_or(Ok(()), |chip| entry.expect_chip(chip))?;
        Ok(cann::preview(*entry)?.description)
    };
    let variants = ops::variants(operator, IndexerBuild::selected())?;
    let found: Vec<Result<Vec<String>>> =
        variants.iter().map(|variant| variant.iter().map(describe).collect()).collect();
    let mut usable: Vec<&str> = Vec::new();
    for description in found.iter().flatten().flatten() {
        if !usable.contains(&description.as_str()) {
            usable.push(description);
        }
    }
    match &found[0] {
        Err(error) if usable.is_empty() => Err(error.clone()),
        _ => Ok(usable.join("; ")),
    }
}

/// Describes the CANN installation, or says why there is none.
pub fn describe() -> Result<String> {
    let runtime = Runtime::get()?;
    let chip = match runtime.soc_name() {
        Some(name) => format!("{name} ({})", Chip::from_soc_name(&name).map_or("unsupported", Chip::name)),
        None => "unknown until ACL is initialised".into(),
    };
    let indexer = IndexerBuild::selected().map_or_else(|error| error.to_string(), |build| build.name().into());
    let mut lines = vec![format!("chip: {chip}"), format!("indexer: {indexer}")];
    lines.push(format!("CANN: {}", cann::describe_version(&runtime.files[0])));
    lines.extend(runtime.files.iter().map(|file| format!("runtime: {file}")));
    lines.extend(cann::describe_operator_files());
    // No operator lists these as its own, though most plans have some.
    for entry in Entry::ALL.into_iter().filter(|entry| entry.is_elementwise()) {
        let found = cann::preview(entry).map_or_else(|error| error.to_string(), |binding| binding.description);
        lines.push(format!("small operator: {found}"));
    }
    Ok(lines.join("\n"))
}
