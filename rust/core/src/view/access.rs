//! Whether a view is for reading or for writing.

/// Marks a view that is only read.
#[derive(Debug, Clone, Copy)]
pub struct Read;

/// Marks a view for writing. Its safe methods store through raw pointers and lend no reference, so copies of it may
/// overlap. Nothing in its type stops two threads from writing one element: whoever makes the view answers for that, as
/// [`Tensor::from_raw`](crate::Tensor::from_raw) says, and there is no safe way to make one.
///
/// ```compile_fail,E0133
/// use mie_core::{DType, Device, Output};
/// let _ = Output::from_raw("out", std::ptr::null_mut(), DType::F32, Device::Cpu, &[0], None);
/// ```
#[derive(Debug, Clone, Copy)]
pub struct Write;
