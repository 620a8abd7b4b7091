//! The rules that most arguments share, each with its message.

use std::fmt::Display;
use std::ops::RangeInclusive;

use crate::{DType, Result, Tensor, ensure, invalid, limits};

/// "a, b or c", without repeats.
pub(crate) fn alternatives<T: Display + PartialEq>(options: &[T]) -> String {
    let distinct = options.iter().enumerate().filter(|(at, option)| !options[..*at].contains(option));
    let mut names: Vec<String> = distinct.map(|(_, option)| option.to_string()).collect();
    let last = names.pop().unwrap_or_default();
    if names.is_empty() { last } else { format!("{} or {last}", names.join(", ")) }
}

pub(crate) fn one_of<T: Display + PartialEq>(name: &str, value: T, options: &[T]) -> Result<T> {
    ensure!(options.contains(&value), "{name} is {value}, but must be {}", alternatives(options));
    Ok(value)
}

pub(crate) fn in_range(name: &str, value: i64, range: RangeInclusive<usize>) -> Result<usize> {
    usize::try_from(value)
        .ok()
        .filter(|value| range.contains(value))
        .ok_or_else(|| invalid!("{name} is {value}, but must be from {} to {}", range.start(), range.end()))
}

/// A size that only cuts sequences into pieces, so that all values past the longest sequence mean the same.
pub(crate) fn piece_size(name: &str, value: i64) -> Result<usize> {
    ensure!(value >= 1, "{name} is {value}, but must be at least 1");
    Ok((value as usize).min(limits::TOKENS + 1))
}

pub(crate) fn finite(name: &str, value: f64) -> Result<f32> {
    ensure!((value as f32).is_finite(), "{name} is {value:?}, but must be a finite float32");
    Ok(value as f32)
}

/// `pre_tokens` and `next_tokens` of the DeepSeek operators, which have no band mask.
pub(crate) fn no_band(pre_tokens: i64, next_tokens: i64) -> Result<()> {
    one_of("pre_tokens", pre_tokens, &[i64::MAX])?;
    one_of("next_tokens", next_tokens, &[i64::MAX]).map(drop)
}

/// Whether `sparse_mode` asks for the causal mask.
pub(crate) fn is_causal(sparse_mode: i64) -> Result<bool> {
    Ok(one_of("sparse_mode", sparse_mode, &[0, 3])? == 3)
}

/// Checks the head counts and sizes of two `[items, tokens, heads, size]` views, and gives query heads per key head.
pub(crate) fn grouped_heads(query: &Tensor, key: &Tensor) -> Result<usize> {
    for tensor in [query, key] {
        tensor.expect_size(2, "head count", 1..=limits::HEADS)?;
        tensor.expect_size(3, "head size", 1..=limits::HEAD_SIZE)?;
    }
    let (q, k) = (query.name(), key.name());
    let (heads, key_heads, size, key_size) = (query.size(2), key.size(2), query.size(3), key.size(3));
    ensure!(size == key_size, "{k} has head size {key_size}, but must match the {size} of {q}");
    ensure!(heads % key_heads == 0, "{q} has {heads} heads, but must have a multiple of the {key_heads} of {k}");
    Ok(heads / key_heads)
}

impl<Access: Copy> Tensor<'_, Access> {
    /// `axes` spells the expected shape, as in `[B, S, N, D]`.
    pub(crate) fn expect_rank(&self, rank: usize, axes: &str) -> Result<()> {
        let (name, shape) = (self.name(), self.shape());
        ensure!(self.rank() == rank, "{name} has shape {shape:?}, but must have {rank} dimensions, {axes}");
        Ok(())
    }

    pub fn expect_shape(&self, shape: &[usize]) -> Result<()> {
        ensure!(**self.shape() == *shape, "{} has shape {:?}, but must have {shape:?}", self.name(), self.shape());
        Ok(())
    }

    pub fn expect_dtype(&self, options: &[DType]) -> Result<()> {
        let (name, dtype) = (self.name(), self.dtype());
        ensure!(options.contains(&dtype), "{name} has dtype {dtype}, but must have {}", alternatives(options));
        Ok(())
    }

    pub(crate) fn expect_dtype_of(&self, other: &Tensor) -> Result<()> {
        let (name, dtype, wanted) = (self.name(), self.dtype(), other.dtype());
        ensure!(dtype == wanted, "{name} has dtype {dtype}, but must match the {wanted} of {}", other.name());
        Ok(())
    }

    pub(crate) fn expect_size(&self, axis: usize, what: &str, range: RangeInclusive<usize>) -> Result<()> {
        let (name, size, low, high) = (self.name(), self.size(axis), range.start(), range.end());
        ensure!(low != high || size == *low, "{name} has a {what} of {size}, but it must be {low}");
        ensure!(range.contains(&size), "{name} has a {what} of {size}, but it must be from {low} to {high}");
        Ok(())
    }

    /// An integer for each of `count` sequences.
    pub(crate) fn expect_integers(&self, count: usize) -> Result<()> {
        self.expect_dtype(DType::INDICES)?;
        self.expect_shape(&[count])
    }

    /// `[B + 1]` offsets; gives B.
    pub(crate) fn expect_offsets(&self) -> Result<usize> {
        self.expect_dtype(DType::INDICES)?;
        self.expect_rank(1, "[B + 1]")?;
        self.expect_size(0, "length", 1..=limits::SEQUENCES + 1)?;
        Ok(self.size(0) - 1)
    }
}
