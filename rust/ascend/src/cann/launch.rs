//! The two-phase call. Every first call of a plan comes before any second one, so a missing symbol, an argument that
//! a first call rejects or a lack of memory leaves the stream and the outputs as they were.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr;

use mie_core::{Error, Result, invalid};

use super::acl::{ACLNN_ERR_INNER_TILING_ERROR, ACLNN_ERR_PARAM_INVALID, SecondCall};
use super::search::{Binding, bind};
use super::{Descriptors, Executor, Runtime, Status};
use crate::entry::Entry;
use crate::plan::Plan;

/// The statuses for a bad argument, and for one that the kernel's tiling has no case for.
const REJECTIONS: [Status; 2] = [ACLNN_ERR_PARAM_INVALID, ACLNN_ERR_INNER_TILING_ERROR];

/// What the caller lends for one call.
pub struct Context<'a> {
    pub stream: *mut c_void,
    /// Gives device memory that stays valid until the stream has passed this call, or null.
    pub allocate: Option<&'a dyn Fn(usize) -> *mut c_void>,
    /// Asks for the same bits on every run, from the kernels that offer the choice.
    pub deterministic: bool,
}

pub(crate) enum Failure {
    /// The vendor turned the arguments down.
    Rejected(Error),
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<Failure> for Error {
    fn from((Failure::Rejected(error) | Failure::Other(error)): Failure) -> Self {
        error
    }
}

struct Step {
    entry: Entry,
    binding: &'static Binding,
    executor: Executor,
    workspace_size: u64,
}

/// A plan between its two phases. As under torch_npu, the second may come on another thread.
pub struct Prepared {
    runtime: &'static Runtime,
    /// The entry point that does the operator's own work, and its file.
    pub kernel: &'static str,
    stream: *mut c_void,
    steps: VecDeque<Step>,
    /// The steps run one after another, so they share it.
    workspace: *mut c_void,
    descriptors: Descriptors,
}

fn allocate(context: &Context, bytes: usize) -> Result<*mut c_void> {
    if bytes == 0 {
        return Ok(ptr::null_mut());
    }
    let missing =
        || invalid!("the context has no allocate callback, but the call needs {bytes} bytes of device memory");
    let allocate = context.allocate.ok_or_else(missing)?;
    let memory = if isize::try_from(bytes).is_ok() { allocate(bytes) } else { ptr::null_mut() };
    if memory.is_null() { Err(Error::OutOfMemory { bytes }) } else { Ok(memory) }
}

impl Runtime {
    pub fn prepare(&'static self, plan: &Plan, context: &Context) -> std::result::Result<Prepared, Failure> {
        // The operator's own entry point first, since that is the one whose absence the user should hear of.
        let kernel = plan.kernel().map(bind).transpose()?.map_or("none", |binding| &binding.description);
        for launch in &plan.launches {
            bind(launch.entry())?;
        }
        let descriptors = Descriptors::new(self, allocate(context, plan.scratch_bytes)?.addr());
        let steps = VecDeque::with_capacity(plan.launches.len());
        let (stream, workspace) = (context.stream, ptr::null_mut());
        let mut prepared = Prepared { runtime: self, kernel, stream, steps, workspace, descriptors };
        for launch in &plan.launches {
            let entry = launch.entry();
            let mut step = Step { entry, binding: bind(entry)?, executor: ptr::null_mut(), workspace_size: 0 };
            // SAFETY: `bind` has established that the function has the entry's prototype.
            let status = unsafe {
                launch.first_call(
                    step.binding.first_call,
                    &mut prepared.descriptors,
                    &mut step.workspace_size,
                    &mut step.executor,
                )
            }?;
            if status != 0 {
                let error = self.failure(&format!("{}GetWorkspaceSize", entry.symbol()), Some(status));
                return Err(if REJECTIONS.contains(&status) { Failure::Rejected(error) } else { error.into() });
            }
            prepared.steps.push_back(step);
        }
        let largest = prepared.steps.iter().map(|step| step.workspace_size).max().unwrap_or(0);
        prepared.workspace = allocate(context, largest as usize)?;
        Ok(prepared)
    }
}

impl Prepared {
    pub fn launch(mut self) -> Result<()> {
        while let Some(Step { entry, binding, executor, workspace_size }) = self.steps.pop_front() {
            let workspace = if workspace_size == 0 { ptr::null_mut() } else { self.workspace };
            // SAFETY: every second call has this prototype. It consumes the executor, whether or not it succeeds.
            let status = unsafe {
                let second_call = std::mem::transmute::<unsafe extern "C" fn(), SecondCall>(binding.second_call);
                second_call(workspace, workspace_size, executor, self.stream)
            };
            self.runtime.check(entry.symbol(), status)?;
        }
        Ok(())
    }
}

impl Drop for Prepared {
    fn drop(&mut self) {
        for step in &self.steps {
            // SAFETY: the executor was never launched. A new one has to be marked repeatable before it is destroyed;
            // one from CANN's cache refuses the mark, and needs none.
            unsafe {
                (self.runtime.keep_executor)(step.executor);
                (self.runtime.destroy_executor)(step.executor);
            }
        }
    }
}
