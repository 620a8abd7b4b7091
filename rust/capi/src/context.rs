//! What a caller lends to a call: threads, a stream and device memory.

use std::ffi::c_void;

use mie_core::{Result, ensure};

use crate::sized::{self, Growable, check_pointer};
use crate::status::{guard, mie_status};

/// One worker's share of a call. It does not throw, and never waits for another.
pub type mie_task = unsafe extern "C" fn(state: *mut c_void, index: usize);

/// Calls `task(state, i)` once for each `i` below `count`, on any threads and in any order, and returns when all have.
pub type mie_parallel_for =
    Option<unsafe extern "C" fn(user_data: *mut c_void, count: usize, task: mie_task, state: *mut c_void)>;

/// Gives `bytes` of device memory, or null. It may run several times in a call. The memory stays the caller's, and must
/// not be reused until the stream has passed the call.
pub type mie_allocate = Option<unsafe extern "C" fn(user_data: *mut c_void, bytes: usize) -> *mut c_void>;

/// An Ascend call that is ready for its stream. It needs the call's device memory, but none of its structs or lists.
pub struct mie_launch(());

/// Sums stay in f32 and are rounded once.
pub const MIE_PRECISION_EXACT: i64 = 0;
/// A CPU with a bf16 dot product may also round the attention weights of bf16 inputs to bf16, and any CPU may round
/// the activations to int8 for 4-bit weights. Results stay repeatable.
pub const MIE_PRECISION_FAST: i64 = 1;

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
    /// Ascend: 1 asks for the same bits on every run, from the kernels that offer the choice.
    pub deterministic: i64,
    /// Ascend: null launches at once. Otherwise a call only prepares, and stores here what `mie_launch_run` or
    /// `mie_launch_discard` must then be given. A call on the CPU, or one that fails, leaves the place alone.
    pub deferred: *mut *mut mie_launch,
    /// CPU: a `MIE_PRECISION_` value.
    pub precision: i64,
}

// SAFETY: a size, then integers and nullable pointers.
unsafe impl Growable for mie_context {}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mie_context_init(context: *mut mie_context, size: usize) -> mie_status {
    // SAFETY: the crate's contract.
    guard("mie_context_init", || unsafe { sized::init("context", context, size) })
}

impl mie_context {
    pub(crate) unsafe fn read(context: *const Self) -> Result<Self> {
        // SAFETY: the crate's contract.
        let context = if context.is_null() { Self::defaults() } else { unsafe { sized::read("context", context) }? };
        ensure!(context.threads >= 0, "context has {} threads, but the count must not be negative", context.threads);
        let flag = context.deterministic;
        ensure!(matches!(flag, 0 | 1), "context has deterministic {flag}, but it must be 0 or 1");
        ensure!(
            matches!(context.precision, MIE_PRECISION_EXACT | MIE_PRECISION_FAST),
            "context has precision {}, but it must be MIE_PRECISION_EXACT (0) or MIE_PRECISION_FAST (1)",
            context.precision
        );
        if !context.deferred.is_null() {
            check_pointer("deferred", context.deferred)?;
        }
        Ok(context)
    }
}
