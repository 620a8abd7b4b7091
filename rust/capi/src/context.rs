//! What a caller lends to a call: threads, a stream and device memory.

use std::ffi::c_void;

use mie_core::{Output, Problem, Result, ensure};

use crate::sized::{self, Growable};
use crate::status::{guard, mie_status};

/// One worker's share of a call. It does not throw, and never waits for another.
pub type mie_task = unsafe extern "C" fn(state: *mut c_void, index: usize);

/// Calls `task(state, i)` once for each `i` below `count`, on any threads and in any order, and returns when all have.
pub type mie_parallel_for =
    Option<unsafe extern "C" fn(user_data: *mut c_void, count: usize, task: mie_task, state: *mut c_void)>;

/// Gives `bytes` of device memory, or null. It may run several times in a call. The memory stays the caller's, and must
/// not be reused until the stream has passed the call.
pub type mie_allocate = Option<unsafe extern "C" fn(user_data: *mut c_void, bytes: usize) -> *mut c_void>;

/// A null context, like one fresh from `mie_context_init`, runs CPU tensors on the library's own pool.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct mie_context {
    pub struct_size: usize,
    /// CPU: the most threads to use; 0 means one per core. Results do not depend on it.
    pub threads: i64,
    /// CPU: the caller's thread pool, or null for the library's.
    pub parallel_for: mie_parallel_for,
    pub parallel_for_data: *mut c_void,
    /// Ascend: the `aclrtStream` to launch on. The calling thread must have its device current.
    pub stream: *mut c_void,
    /// Ascend: the source of workspace memory.
    pub allocate: mie_allocate,
    pub allocate_data: *mut c_void,
}

// SAFETY: a size, then integers and nullable pointers.
unsafe impl Growable for mie_context {}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mie_context_init(context: *mut mie_context, size: usize) -> mie_status {
    // SAFETY: the crate's contract.
    guard("mie_context_init", || unsafe { sized::init("context", context, size) })
}

unsafe extern "C" fn run_task(state: *mut c_void, index: usize) {
    // SAFETY: `state` is the reference that `run_on_cpu` lent for as long as the callback runs.
    unsafe { (*state.cast::<mie_cpu::Task>())(index) }
}

impl mie_context {
    pub(crate) unsafe fn read(context: *const Self) -> Result<Self> {
        // SAFETY: the crate's contract.
        let context = if context.is_null() { Self::defaults() } else { unsafe { sized::read("context", context) }? };
        ensure!(context.threads >= 0, "context has {} threads, but the count must not be negative", context.threads);
        Ok(context)
    }

    pub(crate) fn run_on_cpu(&self, problem: &Problem, outputs: &[Output]) -> Result<mie_cpu::Kernel> {
        let lent = self.parallel_for.map(|parallel_for| {
            move |count: usize, mut task: mie_cpu::Task| {
                // SAFETY: the callback came through `read`, and returns only when its tasks have.
                unsafe { parallel_for(self.parallel_for_data, count, run_task, (&raw mut task).cast()) }
            }
        });
        let threads = mie_cpu::Threads::new(self.threads as usize, lent.as_ref().map(|lent| lent as _));
        mie_cpu::run(problem, outputs, mie_cpu::selected_isa()?, &threads)
    }

    pub(crate) fn run_on_ascend(&self, problem: &Problem, outputs: &[Output]) -> Result<String> {
        // SAFETY: the callback came through `read`.
        let allocate = self.allocate.map(|allocate| move |bytes| unsafe { allocate(self.allocate_data, bytes) });
        let context = mie_ascend::Context { stream: self.stream, allocate: allocate.as_ref().map(|lent| lent as _) };
        mie_ascend::run(problem, outputs, &context)
    }
}
