//! What every backend shares: tensor views, errors, and each operator's validation.
//!
//! An operator is checked in two steps. `Args::check` looks at shapes, dtypes and attributes and gives a problem, which
//! knows its outputs. The problem's `sequences` then checks the contents of lengths, tables and indices; only the CPU
//! backend calls it, since a device's memory is never read.

mod batch;
mod cache;
mod check;
mod dtype;
mod error;
mod layout;
pub mod limits;
mod operator;
pub mod ops;
mod problem;
mod sequences;
mod totals;
mod view;
mod weights;

pub use batch::Batch;
pub use cache::{Cache, Format, Parts};
pub use dtype::{DType, decode_e8m0};
pub use error::{Boxed, Error, Result, try_collect, try_push, try_with_capacity};
pub use layout::Layout;
pub use operator::{Operator, OutputSpec};
pub use problem::Problem;
pub use sequences::{Placement, Sequence};
pub use view::{Device, Matrix, Output, Read, Row, RowMut, Shape, Span, Stacked, Tensor, Write};
pub use weights::{StoredWeights, WeightFormat, WeightMatrix};
