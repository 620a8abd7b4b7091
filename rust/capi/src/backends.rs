//! Hands a problem to the backend of its tensors' device, with what the context lends.

use std::ffi::c_void;
use std::fmt::Display;

use mie_core::{Device, Output, OutputSpec, Problem, Result};
use mie_cpu::Precision;

use crate::call::Checked;
use crate::context::{MIE_PRECISION_FAST, mie_context};
use crate::launch::defer;

impl Checked for Problem<'_> {
    fn outputs(&self) -> Vec<OutputSpec> {
        self.outputs()
    }

    fn run(
        &self,
        context: &mie_context,
        destinations: &[Output],
        report: impl FnOnce(&dyn Display),
    ) -> Result<Option<String>> {
        if destinations[0].device() == Device::Cpu {
            report(&run_on_cpu(self, context, destinations)?);
            return Ok(mie_cpu::slow_path(self));
        }
        report(&run_on_ascend(self, context, destinations)?);
        Ok(None)
    }
}

fn run_on_cpu(problem: &Problem, context: &mie_context, outputs: &[Output]) -> Result<mie_cpu::Kernel> {
    unsafe extern "C" fn run_task(state: *mut c_void, index: usize) {
        // SAFETY: `state` is the reference that is lent below for as long as the callback runs.
        unsafe { (*state.cast::<mie_cpu::Task>())(index) }
    }
    let lent = context.parallel_for.map(|parallel_for| {
        move |count: usize, mut task: mie_cpu::Task| {
            // SAFETY: the callback came from C under the crate's contract, and returns only when its tasks have.
            unsafe { parallel_for(context.parallel_for_data, count, run_task, (&raw mut task).cast()) }
        }
    });
    let threads = mie_cpu::Threads::new(context.threads as usize, lent.as_ref().map(|lent| lent as _));
    let precision = if context.precision == MIE_PRECISION_FAST { Precision::Fast } else { Precision::Exact };
    mie_cpu::run(problem, outputs, mie_cpu::selected_isa()?, precision, &threads)
}

fn run_on_ascend(problem: &Problem, context: &mie_context, outputs: &[Output]) -> Result<&'static str> {
    // SAFETY: the callback came from C under the crate's contract.
    let allocate = context.allocate.map(|allocate| move |bytes| unsafe { allocate(context.allocate_data, bytes) });
    let lent = mie_ascend::Context {
        stream: context.stream,
        allocate: allocate.as_ref().map(|lent| lent as _),
        deterministic: context.deterministic == 1,
    };
    let prepared = mie_ascend::prepare(problem, outputs, &lent)?;
    let kernel = prepared.kernel;
    if context.deferred.is_null() {
        prepared.launch()?;
    } else {
        // SAFETY: the crate's contract, and `mie_context::read` has checked the alignment.
        unsafe { context.deferred.write(defer(prepared)) };
    }
    Ok(kernel)
}
