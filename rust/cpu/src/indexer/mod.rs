//! Score and select: the lightning indexer and its gradient. The heads that share a key head fill the lanes.

mod backward;
mod forward;
mod heads;
mod operands;
mod picks;
mod plan;
mod scores;
mod top_k;

pub use backward::backward;
pub use forward::forward;
