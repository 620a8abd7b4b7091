//! The formats in which callers store rows, one to a file: `floats`, `fp8`, `int8`, `int4` and `mxfp4`.

mod choice;
mod element;
mod floats;
mod fp8;
mod int4;
pub mod int8;
mod load;
mod mxfp4;
mod quantised;
mod steps;
mod store;
mod weight;

pub use choice::Encoding;
pub use element::{Element, Float, MAX_STEP, fetch_step};
pub use floats::{Bf16, Decoded, F16, F32};
pub use fp8::{E4m3, Staged};
pub(crate) use int4::Int4;
pub(crate) use int8::Int8;
pub use load::widen_as;
pub(crate) use mxfp4::{E2M1, Mxfp4};
pub use store::{narrow_row, round_row, round_step, store_affine};
pub(crate) use weight::{Bare, Weight, column_at, dispatch_weight};
