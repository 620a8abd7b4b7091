//! What the caller chooses for a call.

use mie_simd::Isa;
use mie_tile::Threads;

/// Whether attention weights may be rounded to bf16 for a bf16 dot product, and tokens to int8 for 4-bit weights.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    Exact,
    Fast,
}

/// What every kernel runs on.
#[derive(Clone, Copy)]
pub struct Machine<'a> {
    pub isa: Isa,
    pub precision: Precision,
    pub threads: &'a Threads<'a>,
}
