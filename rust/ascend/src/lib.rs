//! The Ascend backend: maps a validated problem to aclnn launches.

use std::ffi::c_void;

use mie_core::{Error, Operator, Output, Problem, Result};

/// What the caller lends for one call.
pub struct Context<'a> {
    pub stream: *mut c_void,
    /// Gives device memory that stays valid until the stream has passed this call, or null.
    pub allocate: Option<&'a dyn Fn(usize) -> *mut c_void>,
}

fn unavailable() -> Error {
    Error::BackendUnavailable("this build has no Ascend backend".into())
}

/// Queues the problem on the context's stream, and names the kernel.
pub fn run(_problem: &Problem, _outputs: &[Output], _context: &Context) -> Result<String> {
    Err(unavailable())
}

/// Describes how an operator would run, or says why it cannot.
pub fn support(_operator: Operator) -> Result<String> {
    Err(unavailable())
}

/// Describes the CANN installation, or says why there is none.
pub fn describe() -> Result<String> {
    Err(unavailable())
}
