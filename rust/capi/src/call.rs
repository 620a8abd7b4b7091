//! The path that every operator's three C functions share.

use std::fmt::Display;
use std::io::Write as _;
use std::sync::OnceLock;
use std::time::Instant;

use mie_core::{Device, Output, OutputSpec, Result, ensure};

use crate::context::mie_context;
use crate::reader::{Read, Reader};
use crate::sized::{self, Growable, array, check_pointer};
use crate::status::{guard, guard_operator, mie_status};
use crate::tensor::{mie_output_spec, mie_tensor};

/// An operator's argument struct. `operators!` implements this.
pub(crate) trait Arguments: Growable {
    /// The same arguments as the core takes them.
    type Core<'a>;

    fn core<'a>(&self, reader: &mut Reader<'a>) -> Result<Self::Core<'a>>;
    fn check<'a>(core: Self::Core<'a>) -> Result<impl Checked + 'a>;
}

/// A backward pass points to the arguments of its forward.
impl<'a, Forward: Arguments> Read<'a, Forward::Core<'a>> for *const Forward {
    fn read(self, name: &'static str, reader: &mut Reader<'a>) -> Result<Forward::Core<'a>> {
        // SAFETY: promised to `Reader::new`.
        unsafe { sized::read(name, self) }?.core(reader)
    }
}

/// A call whose arguments have been checked.
pub(crate) trait Checked {
    fn outputs(&self) -> Vec<OutputSpec>;
    /// `destinations` are the outputs and then the written arguments. `report` hears which kernel ran.
    /// Gives the call's warning.
    fn run(
        &self,
        context: &mie_context,
        destinations: &[Output],
        report: impl FnOnce(&dyn Display),
    ) -> Result<Option<String>>;
}

/// Checking moves kilobytes of views. In a frame of its own, they are off the stack before a kernel runs.
#[inline(never)]
fn checked<'a, A: Arguments>(args: &A, reader: &mut Reader<'a>) -> Result<impl Checked + use<'a, A>> {
    A::check(args.core(reader)?)
}

/// `?` for a value that is too large to move.
fn borrowed<T>(result: &Result<T>) -> Result<&T> {
    result.as_ref().map_err(Clone::clone)
}

fn checked_specs(problem: &impl Checked, count: usize) -> Result<Vec<OutputSpec>> {
    let specs = problem.outputs();
    ensure!(count == specs.len(), "count is {count}, but the operator has {} outputs", specs.len());
    for OutputSpec { name, shape, .. } in &specs {
        ensure!(shape.is_within_limit(), "{name} would have shape {shape:?}, but the limit is 2^56 elements");
    }
    Ok(specs)
}

pub(crate) unsafe fn init<A: Arguments>(operator: &str, args: *mut A, size: usize) -> mie_status {
    // SAFETY: the crate's contract.
    guard(operator, || unsafe { sized::init("args", args, size) })
}

pub(crate) unsafe fn describe<A: Arguments>(
    operator: &'static str,
    args: *const A,
    specs: *mut mie_output_spec,
    count: usize,
) -> mie_status {
    guard(operator, || {
        // SAFETY: the crate's contract, and the reader sees only these arguments.
        let (args, mut reader) = unsafe { (sized::read("args", args)?, Reader::new(operator, true)) };
        let problem = checked(&args, &mut reader);
        let problem = borrowed(&problem)?;
        for (at, spec) in checked_specs(problem, count)?.iter().enumerate() {
            check_pointer("specs", specs)?;
            // SAFETY: the caller's array has `count` entries, and so has ours.
            unsafe { specs.add(at).write(spec.into()) };
        }
        Ok(())
    })
}

pub(crate) unsafe fn run<A: Arguments>(
    operator: &'static str,
    context: *const mie_context,
    args: *const A,
    outputs: *const mie_tensor,
    count: usize,
) -> mie_status {
    guard_operator(operator, || {
        let started = is_verbose().then(Instant::now);
        // SAFETY: it sees only these arguments and outputs, which obey the crate's contract.
        let mut reader = unsafe { Reader::new(operator, false) };
        // SAFETY: the crate's contract.
        let (context, args) = unsafe { (mie_context::read(context)?, sized::read("args", args)?) };
        let problem = checked(&args, &mut reader);
        let problem = borrowed(&problem)?;
        let specs = checked_specs(problem, count)?;
        // SAFETY: the crate's contract.
        let destinations = reader.destinations(&specs, unsafe { array("outputs", outputs, count) }?)?;
        ensure!(destinations[0].device() != Device::Meta, "the tensors are on device meta, but need data to run");
        problem.run(&context, &destinations, |kernel| {
            let Some(elapsed) = started.map(|started| started.elapsed().as_secs_f64() * 1e3) else { return };
            let line = format!("mie_ops: {operator} {} kernel={kernel} time={elapsed:.3}ms\n", reader.shapes());
            // A closed stderr is no reason to fail the call.
            let _ = std::io::stderr().write_all(line.as_bytes());
        })
    })
}

fn is_verbose() -> bool {
    static VERBOSE: OnceLock<bool> = OnceLock::new();
    *VERBOSE.get_or_init(|| std::env::var_os("MIE_OPS_VERBOSE").is_some_and(|value| !value.is_empty() && value != "0"))
}
