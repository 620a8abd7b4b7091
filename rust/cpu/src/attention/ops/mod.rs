//! Each operator's description: which rows form a group, and which keys it visits.

pub mod ada_block_sparse;
pub mod block_sparse;
pub mod blocks;
pub mod dense;
pub mod picks;
pub mod rain;
pub mod window;
