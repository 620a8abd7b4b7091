//! The formats in which callers store rows, one to a file: `floats`, `fp8` and `int8`.

mod choice;
mod element;
mod floats;
mod fp8;
pub mod int8;
mod load;
mod quantised;
mod steps;
mod store;

pub use choice::Encoding;
pub use element::{Element, Float, MAX_STEP, fetch_step};
pub use floats::{Bf16, Decoded, F16, F32};
pub use fp8::E4m3;
pub use load::widen_as;
pub use store::{narrow_row, round_row, store_steps};
