//! Views of the caller's memory, with all of this crate's unsafe code.

mod access;
mod matrix;
mod overlap;
mod shape;
mod span;
mod stacked;
mod tensor;

pub use access::{Read, Write};
pub use matrix::{Matrix, Row, RowMut};
pub use shape::Shape;
pub use span::Span;
pub use stacked::Stacked;
pub use tensor::{Device, Output, Tensor};
