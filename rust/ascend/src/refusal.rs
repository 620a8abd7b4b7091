//! Refusing a call that is well formed, but that Ascend cannot run.

macro_rules! unsupported {
    ($($message:tt)+) => { mie_core::Error::Unsupported(format!($($message)+)) };
}

/// Refuses the call as unsupported unless the rule holds.
macro_rules! limit {
    ($rule:expr, $($message:tt)+) => {
        let holds: bool = $rule;
        if !holds {
            return Err($crate::refusal::unsupported!($($message)+));
        }
    };
}

pub(crate) use {limit, unsupported};
