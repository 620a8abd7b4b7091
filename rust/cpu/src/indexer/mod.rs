//! Score and select: the lightning indexer, its gradient and its loss. The heads that share a key head fill the lanes.

mod backward;
mod forward;
mod gates;
mod heads;
mod loss;
mod operands;
mod plan;
mod scores;

pub use backward::backward;
pub use forward::forward;
pub use loss::kl_loss;
