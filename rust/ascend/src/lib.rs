//! The Ascend backend: maps a validated problem to aclnn launches.
//!
//! `ops` turns a problem into a plan, which is plain data. `cann` finds the vendor's libraries and queues a plan on the
//! caller's stream. Nothing here initialises ACL, synchronises, allocates device memory or reads a device tensor.

mod cann;
mod entry;
mod limit;
mod ops;
mod plan;
mod target;
mod view;

use std::ffi::c_void;

use mie_core::{Operator, Output, Problem, Result};

use cann::{Failure, Runtime};
use entry::Entry;
use target::{Chip, IndexerBuild, Target};

/// What the caller lends for one call.
pub struct Context<'a> {
    pub stream: *mut c_void,
    /// Gives device memory that stays valid until the stream has passed this call, or null.
    pub allocate: Option<&'a dyn Fn(usize) -> *mut c_void>,
}

/// Queues the problem on the context's stream, and names the kernel. `outputs` end with any written arguments.
pub fn run(problem: &Problem, outputs: &[Output], context: &Context) -> Result<String> {
    let runtime = Runtime::get()?;
    runtime.expect_current(&outputs[0])?;
    let target = Target {
        chip: runtime.chip()?,
        indexer: IndexerBuild::selected(),
        is_installed: &|entry| cann::bind(entry).is_ok(),
        second_choice: false,
    };
    let mut plan = ops::plan(problem, outputs, &target)?;
    let prepared = match runtime.prepare(&plan, context) {
        Err(Failure::Rejected(error)) if plan.has_second_choice => {
            plan = ops::plan(problem, outputs, &Target { second_choice: true, ..target })?;
            runtime.prepare(&plan, context).map_err(|second| second.unless_rejected(error))?
        }
        prepared => prepared?,
    };
    prepared.launch(context.stream)?;
    plan.kernel().map_or(Ok("none".into()), |entry| Ok(cann::bind(entry)?.description.clone()))
}

/// Lists the entry points that an operator can use, each with its file, or says why there is none.
pub fn support(operator: Operator) -> Result<String> {
    // The chip has no name until someone has initialised ACL.
    let chip = Runtime::get()?.soc_name().map(|name| Chip::from_soc_name(&name)).transpose()?;
    let describe = |variant: &&[Entry]| {
        for entry in *variant {
            chip.map_or(Ok(()), |chip| entry.expect_chip(chip))?;
            cann::bind(*entry)?;
        }
        Ok(cann::bind(variant[0])?.description.as_str())
    };
    let variants: Vec<Result<&str>> = ops::variants(operator, IndexerBuild::selected())?.iter().map(describe).collect();
    let usable: Vec<&str> = variants.iter().flatten().copied().collect();
    if usable.is_empty() { variants[0].clone().map(String::from) } else { Ok(usable.join("; ")) }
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
    lines.extend(runtime.files.iter().map(|file| format!("runtime: {file}")));
    lines.extend(cann::describe_operator_files());
    Ok(lines.join("\n"))
}
