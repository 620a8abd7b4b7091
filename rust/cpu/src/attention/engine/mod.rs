//! The forward loop, and what an operator tells it.

pub mod chunks;
pub mod description;
pub mod driver;
pub mod few;
pub mod masks;
mod plan;
mod rounded;
mod sums;
pub mod survey;
mod tiled;
mod worker;
mod workspace;
