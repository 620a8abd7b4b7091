//! Operators that pass over each row on its own.

mod batches;
mod cache_write;
mod laser_preprocess;
mod norm;
mod rope;
mod top_k_top_p;

pub use batches::MAX_ROWS;
pub use cache_write::{cache_write, largest_size};
pub use laser_preprocess::laser_preprocess;
pub use norm::norm;
pub use rope::{Rotator, rotary};
pub use top_k_top_p::top_k_top_p;
