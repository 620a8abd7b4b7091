//! Sizes past which a call is refused. `docs/operators.md` lists them.

/// Axes of a tensor.
pub const RANK: usize = 8;
/// The product of a tensor's non-zero sizes, and its extent in bytes. Index arithmetic cannot overflow below it.
pub const ELEMENTS: usize = 1 << 56;
pub const HEAD_SIZE: usize = 4096;
/// The rows or columns of a weight.
pub const HIDDEN_SIZE: usize = 1 << 20;
/// Weights in a stack, and the experts that a token picks.
pub const MATRICES: usize = 1 << 16;
pub const HEADS: usize = 1 << 16;
/// Sequences in a batch.
pub const SEQUENCES: usize = 1 << 24;
/// Queries or keys in a sequence, since indices are int32.
pub const TOKENS: usize = i32::MAX as usize;
pub const TOP_K: usize = 1 << 20;
/// `stride` times the head size in `sparse_block_estimate`.
pub const STRIDED_ROW: usize = 1 << 20;
/// The residual streams of `hyper_connection`, and its rounds of Sinkhorn's iteration.
pub const STREAMS: usize = 16;
pub const ITERATIONS: usize = 1 << 10;
/// The columns of a product of int8, whose sums then fit int32.
pub const INTEGER_DEPTH: usize = 1 << 16;
