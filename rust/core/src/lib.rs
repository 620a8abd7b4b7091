//! What every backend shares: tensor views, errors, and each operator's validation.
//!
//! An operator is checked in two steps. `Args::check` looks at shapes, dtypes and attributes and gives a problem, which
//! knows its outputs. The problem's `sequences` then checks the contents of lengths, tables and indices; only the CPU
//! backend calls it, since a device's memory is never read.

mod batch;
mod check;
mod dtype;
mod error;
mod layout;
pub mod limits;
mod matrix;
mod operator;
pub mod ops;
mod overlap;
mod parts;
mod sequences;
mod shape;
mod stacked;
mod tensor;
mod totals;

pub use batch::Batch;
pub use dtype::{DType, decode_e8m0};
pub use error::{Boxed, Error, Result, try_collect, try_push, try_with_capacity};
pub use layout::Layout;
pub use matrix::{Matrix, Row, RowMut};
pub use operator::{Operator, OutputSpec, Problem};
pub use parts::{Format, Parts};
pub use sequences::{Cache, Placement, Sequence, Span};
pub use shape::Shape;
pub use stacked::Stacked;
pub use tensor::{Device, Output, Read, Tensor, Write};
