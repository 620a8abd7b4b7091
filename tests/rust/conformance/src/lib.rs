//! Holds the C ABI to float64 references. Nothing here uses the library but through its C entry points.
//!
//! A [`Case`] is an operator with its arguments as plain values. `generate` draws valid ones, `reference` says what
//! they must give, a [`Call`] lays one out in memory between guard pages, and `fuzz` damages it first.

mod approx;
mod array;
mod call;
mod case;
mod check;
mod child;
mod draw;
mod dtype;
mod expected;
pub mod fuzz;
mod generate;
mod memory;
mod operators;
mod reference;
mod stored;
pub mod weights;

pub use array::Array;
pub use call::{Call, Task, Threads, last_error};
pub use case::Case;
pub use check::{check_fast_precision, check_instruction_set, check_kernel, divisible_case};
pub use child::in_own_process;
pub use draw::Size;
pub use dtype::DType;
pub use operators::{OPERATORS, Operator};
