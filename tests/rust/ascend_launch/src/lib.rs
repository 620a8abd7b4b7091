//! Calls of every operator that the vendors' kernels accept, and the means to make them on the CPU and on the stand-in.

mod call;
pub mod cases;
mod memory;
pub mod sweep;

pub use call::{AdalnV2, Call, Case, Failure, Workspace, case, last_error};
pub use memory::{BF16, BOOL, F8, F16, F32, I8, I32, I64, Memory, Place, U8};
