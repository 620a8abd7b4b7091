//! What several kernel families use.

pub mod keys;
pub mod owners;
pub mod padding;
pub mod softmax;
pub mod squares;
pub mod top_k;
pub mod waves;
