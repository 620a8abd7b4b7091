//! Operators that pass over each row on its own.

mod batches;
mod cache_write;
mod laser_preprocess;
mod norm;
mod rope;

pub use cache_write::cache_write;
pub use laser_preprocess::laser_preprocess;
pub use norm::norm;
pub use rope::rotary;
