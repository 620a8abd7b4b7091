//! The rules that most arguments share, each with its message.

use std::fmt::{self, Display};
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

/// Compares the pieces as they are written, and so allocates nothing.
fn is_spelt(option: &impl Display, text: &str) -> bool {
    struct Rest<'a>(&'a str);
    impl fmt::Write for Rest<'_> {
        fn write_str(&mut self, piece: &str) -> fmt::Result {
            let (start, rest) = self.0.split_at_checked(piece.len()).ok_or(fmt::Error)?;
            self.0 = rest;
            start.eq_ignore_ascii_case(piece).then_some(()).ok_or(fmt::Error)
        }
    }
    let mut rest = Rest(text);
    fmt::write(&mut rest, format_args!("{option}")).is_ok() && rest.0.is_empty()
}

/// The option that is spelt `text`, in either letter case.
pub(crate) fn named<T: Display + PartialEq + Copy>(name: &str, text: &str, options: &[T]) -> Result<T> {
    let found = options.iter().find(|option| is_spelt(option, text));
    found.copied().ok_or_else(|| invalid!("{name} is '{text}', but must be {}", alternatives(options)))
}

/// None of `tensors` may be given, as they belong to an argument that is `missing`.
pub(crate) fn absent<'t>(tensors: impl IntoIterator<Item = &'t Option<Tensor<'t>>>, missing: &str) -> Result<()> {
    let given = tensors.into_iter().flatten().next();
    given.map_or(Ok(()), |given| Err(invalid!("{missing} is missing, but must come with {}", given.name())))
}

/// A number that selects a behaviour. `modes` are the numbers and what they mean.
pub(crate) fn mode(name: &str, value: i64, modes: &[(i64, &str)]) -> Result<i64> {
    if modes.iter().any(|&(known, _)| known == value) {
        return Ok(value);
    }
    let (numbers, meanings): (Vec<i64>, Vec<String>) =
        modes.iter().map(|(number, meaning)| (number, format!("{number} means {meaning}"))).unzip();
    Err(invalid!("{name} is {value}, but must be {} ({})", alternatives(&numbers), meanings.join("; ")))
}

pub(crate) fn in_range(name: impl Display, value: i64, range: RangeInclusive<usize>) -> Result<usize> {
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

pub(crate) fn not_negative(name: &str, value: f64) -> Result<f32> {
    ensure!(finite(name, value)? >= 0.0, "{name} is {value}, but must not be negative");
    Ok(value as f32)
}

/// `pre_tokens` and `next_tokens` of the DeepSeek operators, which have no band mask.
pub(crate) fn no_band(pre_tokens: i64, next_tokens: i64) -> Result<()> {
    let unbounded = [(i64::MAX, "no bound, as there is no band mask")];
    mode("pre_tokens", pre_tokens, &unbounded)?;
    mode("next_tokens", next_tokens, &unbounded).map(drop)
}

/// Whether `sparse_mode` asks for the causal mask.
pub(crate) fn is_causal(sparse_mode: i64) -> Result<bool> {
    Ok(mode("sparse_mode", sparse_mode, &[(0, "no mask"), (3, "causal, with the last query at the last key")])? == 3)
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

/// The number of sequences in a call, and the argument that says so. Errors about other arguments name that one too.
#[derive(Debug, Clone, Copy)]
pub(crate) struct BatchSize {
    pub count: usize,
    source: &'static str,
    /// How `source` is read.
    reading: &'static str,
}

impl BatchSize {
    pub fn of_padded(view: &Tensor) -> Self {
        Self { count: view.size(0), source: view.name(), reading: "" }
    }

    /// From `[B]` running totals.
    pub fn of_totals(totals: &Tensor) -> Result<Self> {
        totals.expect_dtype(DType::INDICES)?;
        totals.expect_rank(1, "[B]")?;
        totals.expect_size(0, "length", 0..=limits::SEQUENCES)?;
        Ok(Self {
            count: totals.size(0),
            source: totals.name(),
            reading: ", read as running totals without a leading 0",
        })
    }

    /// From `[B + 1]` offsets.
    pub fn of_offsets(offsets: &Tensor) -> Result<Self> {
        offsets.expect_dtype(DType::INDICES)?;
        offsets.expect_rank(1, "[B + 1]")?;
        offsets.expect_size(0, "length", 1..=limits::SEQUENCES + 1)?;
        Ok(Self { count: offsets.size(0) - 1, source: offsets.name(), reading: ", read as offsets with a leading 0" })
    }
}

impl Display for BatchSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} sequences of {}{}", self.count, self.source, self.reading)
    }
}

/// Names another argument and its shape, as the reason for a size.
pub(crate) fn shape_of<Access: Copy>(tensor: &Tensor<Access>) -> impl Display {
    fmt::from_fn(|f| write!(f, "{} of shape {:?}", tensor.name(), tensor.shape()))
}

/// Names an argument and its head count, from an `[items, tokens, heads, size]` view.
pub(crate) fn heads_of(view: &Tensor) -> impl Display {
    fmt::from_fn(|f| write!(f, "the {} heads of {}", view.size(2), view.name()))
}

impl<Access: Copy> Tensor<'_, Access> {
    /// `axes` spells the expected shape, as in `[B, S, N, D]`.
    pub(crate) fn expect_rank(&self, rank: usize, axes: &str) -> Result<()> {
        let (name, shape) = (self.name(), self.shape());
        ensure!(self.rank() == rank, "{name} has shape {shape:?}, but must have {rank} dimensions, {axes}");
        Ok(())
    }

    /// `reason` names the arguments from which `shape` follows.
    pub fn expect_shape(&self, shape: &[usize], reason: impl Display) -> Result<()> {
        let (name, given) = (self.name(), self.shape());
        ensure!(**given == *shape, "{name} has shape {given:?}, but must have {shape:?} for {reason}");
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

    pub(crate) fn expect_f32_or_dtype_of(&self, other: &Tensor) -> Result<()> {
        let (name, dtype) = (other.name(), other.dtype());
        self.expect_dtype(&[dtype, DType::F32]).map_err(|error| error.hint(format_args!("{name} has dtype {dtype}")))
    }

    pub(crate) fn expect_size(&self, axis: usize, what: &str, range: RangeInclusive<usize>) -> Result<()> {
        let (name, size, low, high) = (self.name(), self.size(axis), range.start(), range.end());
        ensure!(low != high || size == *low, "{name} has a {what} of {size}, but it must be {low}");
        ensure!(range.contains(&size), "{name} has a {what} of {size}, but it must be from {low} to {high}");
        Ok(())
    }

    /// `reason` names the argument from which `size` follows.
    pub(crate) fn expect_size_for(&self, axis: usize, what: &str, size: usize, reason: impl Display) -> Result<()> {
        let (name, given) = (self.name(), self.size(axis));
        ensure!(given == size, "{name} has a {what} of {given}, but it must be {size} for {reason}");
        Ok(())
    }

    pub(crate) fn expect_size_of(&self, axis: usize, what: &str, other: &Tensor) -> Result<()> {
        let (name, given, size) = (self.name(), self.size(axis), other.size(axis));
        ensure!(given == size, "{name} has a {what} of {given}, but it must be {size}, like that of {}", other.name());
        Ok(())
    }

    pub(crate) fn expect_table(&self, batch: BatchSize) -> Result<()> {
        self.expect_dtype(DType::INDICES)?;
        self.expect_rank(2, "[B, blocks per sequence]")?;
        self.expect_size_for(0, "batch size", batch.count, batch)
    }

    /// An integer for each sequence.
    pub(crate) fn expect_integers(&self, batch: BatchSize) -> Result<()> {
        self.expect_dtype(DType::INDICES)?;
        self.expect_shape(&[batch.count], batch)
    }
}
