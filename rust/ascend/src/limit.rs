//! The limits that several vendor kernels share, each with its message.

use std::fmt::Display;

use mie_core::{DType, Result, Tensor};

use crate::chip::Chip;
use crate::refusal::limit;

pub(crate) fn half_precision(tensor: &Tensor) -> Result<()> {
    let (name, dtype) = (tensor.name(), tensor.dtype());
    limit!(matches!(dtype, DType::Bf16 | DType::F16), "{name} has dtype {dtype}, but Ascend needs bfloat16 or float16");
    Ok(())
}

/// Rounding `tensor` on the way in would change the result.
pub(crate) fn same_dtype<Access: Copy>(tensor: &Tensor<Access>, other: &Tensor) -> Result<()> {
    let (name, dtype, wanted) = (tensor.name(), tensor.dtype(), other.dtype());
    limit!(dtype == wanted, "{name} has dtype {dtype}, but Ascend needs the {wanted} of {}", other.name());
    Ok(())
}

/// A rule about one axis. `needs` words it.
pub(crate) fn size<Access: Copy>(
    tensor: &Tensor<Access>,
    axis: usize,
    what: &str,
    needs: impl Display,
    rule: impl Fn(usize) -> bool,
) -> Result<()> {
    let (name, size) = (tensor.name(), tensor.size(axis));
    limit!(rule(size), "{name} has a {what} of {size}, but Ascend needs {needs}");
    Ok(())
}

pub(crate) fn exactly(tensor: &Tensor, axis: usize, what: &str, wanted: usize) -> Result<()> {
    size(tensor, axis, what, wanted, |size| size == wanted)
}

pub(crate) fn at_most<Access: Copy>(tensor: &Tensor<Access>, axis: usize, what: &str, most: usize) -> Result<()> {
    size(tensor, axis, what, format_args!("at most {most}"), |size| size <= most)
}

/// For a `[blocks, block size, N, D]` cache.
pub(crate) fn page_size(cache: &Tensor) -> Result<()> {
    size(cache, 1, "block size", "a multiple of 16 up to 1024", |size| size.is_multiple_of(16) && size <= 1024)
}

/// For the `[items, tokens, heads, size]` queries of DeepSeek's attention kernels.
pub(crate) fn latent_queries(queries: &Tensor, chip: Chip) -> Result<()> {
    half_precision(queries)?;
    exactly(queries, 3, "head size", 512)?;
    at_most(queries, 2, "head count", 128)?;
    size(queries, 2, "head count", "a power of two on A2 and A3", |heads| chip == Chip::A5 || heads.is_power_of_two())
}

/// For the kernels that attend to blocks of any height. `name` is the argument that holds `key_block`.
pub(crate) fn block_sparse(queries: &Tensor, name: &str, key_block: i64, chip: Chip) -> Result<()> {
    size(queries, 3, "head size", "64 or 128", |size| size == 64 || size == 128)?;
    let step = if chip == Chip::A5 { 16 } else { 128 };
    limit!(key_block % step == 0, "{name}[1] is {key_block}, but {chip} needs a multiple of {step}");
    Ok(())
}

/// For the `[items, tokens, 1, top_k]` lists of the training kernels.
pub(crate) fn trained_lists(indices: &Tensor) -> Result<()> {
    size(indices, 3, "top-k", "a multiple of 1024 up to 8192", |top_k| top_k.is_multiple_of(1024) && top_k <= 8192)
}

pub(crate) fn rounded(unrounded: bool) -> Result<()> {
    limit!(!unrounded, "unrounded is true, but Ascend's kernels give their results in the inputs' dtype");
    Ok(())
}

pub(crate) fn constant_statistics(d_lse: Option<Tensor>) -> Result<()> {
    limit!(d_lse.is_none(), "d_lse is given, but Ascend's kernels have no gradient through the statistics");
    Ok(())
}

/// A bound on sequence lengths, taken from shapes since the lengths themselves are on the device.
pub(crate) fn longest(tokens: usize) -> i64 {
    tokens.min(mie_core::limits::TOKENS) as i64
}
