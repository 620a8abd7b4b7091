//! Errors, and allocations that report failure instead of aborting.

/// Why a call failed. Messages name the argument, its value and the rule; the C boundary adds the operator.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The call is wrong on every backend.
    #[error("{0}")]
    InvalidArgument(String),
    /// The call is well formed, but this backend cannot run it.
    #[error("{0}")]
    Unsupported(String),
    /// The backend's libraries, or one of their symbols, are missing.
    #[error("{0}")]
    BackendUnavailable(String),
    #[error("out of memory: could not allocate {bytes} bytes")]
    OutOfMemory { bytes: usize },
    /// The vendor's runtime reported a failure.
    #[error("{0}")]
    Device(String),
    /// A fault in this library.
    #[error("internal error: {0}")]
    Internal(String),
}

impl Error {
    /// Adds what may help to mend a bad argument.
    #[must_use]
    pub fn hint(self, hint: impl std::fmt::Display) -> Self {
        if let Self::InvalidArgument(message) = self {
            Self::InvalidArgument(format!("{message}; {hint}"))
        } else {
            self
        }
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// A `Box` whose allocation may fail.
#[derive(Debug, Clone)]
pub struct Boxed<T>(Vec<T>);

impl<T> Boxed<T> {
    #[inline(always)]
    pub fn new(value: T) -> Result<Self> {
        let mut one = try_with_capacity(1)?;
        one.push(value);
        Ok(Self(one))
    }
}

impl<T> std::ops::Deref for Boxed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0[0]
    }
}

/// Builds an [`Error::InvalidArgument`].
#[macro_export]
macro_rules! invalid {
    ($($message:tt)+) => { $crate::Error::InvalidArgument(format!($($message)+)) };
}

/// Returns an [`Error::InvalidArgument`] unless the rule holds.
#[macro_export]
macro_rules! ensure {
    ($rule:expr, $($message:tt)+) => {
        let holds: bool = $rule;
        if !holds {
            return Err($crate::invalid!($($message)+));
        }
    };
}

fn reserve<T>(list: &mut Vec<T>, more: usize) -> Result<()> {
    let bytes = list.len().saturating_add(more).saturating_mul(size_of::<T>());
    list.try_reserve(more).map_err(|_| Error::OutOfMemory { bytes })
}

/// `Vec::with_capacity` for lists that grow with the input.
pub fn try_with_capacity<T>(capacity: usize) -> Result<Vec<T>> {
    let mut list = Vec::new();
    reserve(&mut list, capacity).map(|()| list)
}

/// `Vec::push` for lists that grow with the input.
pub fn try_push<T>(list: &mut Vec<T>, item: T) -> Result<()> {
    reserve(list, 1)?;
    list.push(item);
    Ok(())
}

/// `collect` for lists that grow with the input.
pub fn try_collect<T>(items: impl Iterator<Item = Result<T>>) -> Result<Vec<T>> {
    let mut list = try_with_capacity(items.size_hint().0)?;
    for item in items {
        try_push(&mut list, item?)?;
    }
    Ok(list)
}
