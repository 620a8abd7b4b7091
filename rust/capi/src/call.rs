//! The path that every operator's three C functions share.

use std::io::Write as _;
use std::sync::OnceLock;
use std::time::Instant;

use mie_core::{Device, Operator, Output, OutputSpec, Problem, Result, Tensor, ensure, limits};

use crate::context::mie_context;
use crate::sized::{self, Growable, array, check_pointer};
use crate::status::{guard, mie_status};
use crate::tensor::{mie_output_spec, mie_tensor};

/// An operator's argument struct.
pub(crate) trait Arguments: Growable {
    fn problem<'a>(&self, operator: Operator, inputs: &mut Inputs<'a>) -> Result<Problem<'a>>;
}

/// Turns the pointers of an argument struct into views, and remembers them. Only this module makes one, and only for
/// a struct that came from C under the crate's contract.
pub(crate) struct Inputs<'a> {
    sizes_only: bool,
    device: Option<(Device, &'static str)>,
    tensors: Vec<Tensor<'a>>,
}

impl<'a> Inputs<'a> {
    fn new(sizes_only: bool) -> Self {
        Self { sizes_only, device: None, tensors: Vec::with_capacity(10) }
    }

    fn view<Access: Copy>(&mut self, name: &'static str, tensor: &mie_tensor) -> Result<Tensor<'a, Access>> {
        let device = tensor.device.checked(name)?;
        let (first, first_name) = *self.device.get_or_insert((device, name));
        ensure!(device == first, "{name} is on device {device}, but must be on {first} like {first_name}");
        // SAFETY: the crate's contract.
        unsafe { tensor.view(name, self.sizes_only) }
    }

    pub fn required(&mut self, name: &'static str, tensor: *const mie_tensor) -> Result<Tensor<'a>> {
        check_pointer(name, tensor)?;
        // SAFETY: checked just above, and valid by the crate's contract.
        let view = self.view(name, unsafe { &*tensor })?;
        self.tensors.push(view);
        Ok(view)
    }

    pub fn optional(&mut self, name: &'static str, tensor: *const mie_tensor) -> Result<Option<Tensor<'a>>> {
        (!tensor.is_null()).then(|| self.required(name, tensor)).transpose()
    }

    pub fn list(&self, name: &str, first: *const i64, count: usize) -> Result<&'a [i64]> {
        ensure!(count <= limits::SEQUENCES, "{name} has {count} entries, but the limit is {}", limits::SEQUENCES);
        // SAFETY: the crate's contract.
        unsafe { array(name, first, count) }
    }

    /// Checks the caller's outputs against their specs and against overlap.
    fn outputs(&mut self, specs: &[OutputSpec], given: &[mie_tensor]) -> Result<Vec<Output<'a>>> {
        let mut outputs: Vec<Output> = Vec::with_capacity(specs.len());
        for (OutputSpec { name, dtype, shape }, tensor) in specs.iter().zip(given) {
            let output: Output = self.view(name, tensor)?;
            output.expect_dtype(&[*dtype])?;
            output.expect_shape(shape)?;
            ensure!(output.is_contiguous(), "{name} has strides {:?}, but must be contiguous", output.strides());
            let ours = output.address_range();
            let inputs = self.tensors.iter().map(|input| (input.name(), input.address_range()));
            for (other, theirs) in inputs.chain(outputs.iter().map(|other| (other.name(), other.address_range()))) {
                let overlaps = ours.start < theirs.end && theirs.start < ours.end;
                ensure!(!overlaps, "{name} overlaps {other}, but an output must have memory of its own");
            }
            outputs.push(output);
        }
        Ok(outputs)
    }
}

pub(crate) fn flag(name: &str, value: i64) -> Result<bool> {
    ensure!(value == 0 || value == 1, "{name} is {value}, but must be 0 or 1");
    Ok(value == 1)
}

fn checked_specs(problem: &Problem, count: usize) -> Result<Vec<OutputSpec>> {
    let specs = problem.outputs();
    ensure!(count == specs.len(), "count is {count}, but the operator has {} outputs", specs.len());
    for OutputSpec { name, shape, .. } in &specs {
        ensure!(shape.is_within_limit(), "{name} would have shape {shape:?}, but the limit is 2^56 elements");
    }
    Ok(specs)
}

pub(crate) unsafe fn init<A: Arguments>(operator: Operator, args: *mut A, size: usize) -> mie_status {
    // SAFETY: the crate's contract.
    guard(operator.name(), || unsafe { sized::init("args", args, size) })
}

pub(crate) unsafe fn describe<A: Arguments>(
    operator: Operator,
    args: *const A,
    specs: *mut mie_output_spec,
    count: usize,
) -> mie_status {
    guard(operator.name(), || {
        // SAFETY: the crate's contract.
        let problem = unsafe { sized::read("args", args) }?.problem(operator, &mut Inputs::new(true))?;
        check_pointer("specs", specs)?;
        for (at, spec) in checked_specs(&problem, count)?.iter().enumerate() {
            // SAFETY: the caller's array has `count` entries, and so has ours.
            unsafe { specs.add(at).write(spec.into()) };
        }
        Ok(())
    })
}

pub(crate) unsafe fn run<A: Arguments>(
    operator: Operator,
    context: *const mie_context,
    args: *const A,
    outputs: *const mie_tensor,
    count: usize,
) -> mie_status {
    guard(operator.name(), || {
        let started = is_verbose().then(Instant::now);
        let mut inputs = Inputs::new(false);
        // SAFETY: the crate's contract.
        let (context, args) = unsafe { (mie_context::read(context)?, sized::read("args", args)?) };
        let problem = args.problem(operator, &mut inputs)?;
        let specs = checked_specs(&problem, count)?;
        // SAFETY: the crate's contract.
        let outputs = inputs.outputs(&specs, unsafe { array("outputs", outputs, count) }?)?;

        let device = outputs[0].device();
        ensure!(device != Device::Meta, "the tensors are on device meta, but need data to run");
        let report = |kernel: &dyn std::fmt::Display| {
            let Some(elapsed) = started.map(|started| started.elapsed().as_secs_f64() * 1e3) else { return };
            let shapes: Vec<String> = inputs.tensors.iter().map(Tensor::to_string).collect();
            let line =
                format!("mie_ops: {} {} kernel={kernel} time={elapsed:.3}ms\n", operator.name(), shapes.join(" "));
            // A closed stderr is no reason to fail the call.
            let _ = std::io::stderr().write_all(line.as_bytes());
        };
        match device {
            Device::Cpu => report(&context.run_on_cpu(&problem, &outputs)?),
            _ => report(&context.run_on_ascend(&problem, &outputs)?),
        }
        Ok(())
    })
}

fn is_verbose() -> bool {
    static VERBOSE: OnceLock<bool> = OnceLock::new();
    *VERBOSE.get_or_init(|| std::env::var_os("MIE_OPS_VERBOSE").is_some_and(|value| !value.is_empty() && value != "0"))
}
