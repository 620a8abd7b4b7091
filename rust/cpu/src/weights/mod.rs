//! Weight products. An item is a block of tokens and a *band* of outputs, and makes whole sums, so no plan changes a bit.

mod activation;
mod experts;
mod linear;
mod routing;

use std::ops::Range;

pub use experts::experts;
pub use linear::linear;
use mie_core::Matrix;
use mie_simd::Isa;
use mie_tile::{Grid, TOKENS_AT_ONCE};

/// Reading a weight from memory takes about as long as this many multiply-adds.
pub const COST_OF_READING: usize = 8;
/// Outputs in a band: enough to pay for packing the tokens, and few enough for the sums to stay in L2 beside them.
const NARROW_BAND: usize = 128;
const WIDEST_BAND: usize = 512;

/// Cuts tokens into the fewest blocks, of nearly one size.
fn token_blocks(tokens: Range<usize>) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    (0..tokens.len().div_ceil(TOKENS_AT_ONCE)).map(move |at| token_block(&tokens, at))
}

fn token_block(tokens: &Range<usize>, at: usize) -> Range<usize> {
    let (start, count, blocks) = (tokens.start, tokens.len(), tokens.len().div_ceil(TOKENS_AT_ONCE));
    start + at * count / blocks..start + (at + 1) * count / blocks
}

/// The width of a band, a multiple of `unit`, such that `blocks` times the bands are whole rounds of the workers. Several
/// rounds even out their speeds, as long as bands stay wide.
fn band_width(outputs: usize, unit: usize, blocks: usize, workers: usize) -> usize {
    let width =
        |rounds: usize| outputs.div_ceil((rounds * workers / blocks.max(1)).max(1)).next_multiple_of(unit).max(unit);
    let wanted = if workers > 1 { [4, 2].into_iter().find(|&rounds| width(rounds) >= NARROW_BAND) } else { None };
    let fewest = (outputs.div_ceil(WIDEST_BAND) * blocks).div_ceil(workers);
    width(wanted.unwrap_or(1).max(fewest)).min(WIDEST_BAND)
}

fn band(at: usize, width: usize, outputs: usize) -> Range<usize> {
    at * width..outputs.min((at + 1) * width)
}

/// Adds one row of `bias`, widened in `room`, to the first `count` rows of `sums`.
fn add_bias(isa: Isa, bias: Matrix, room: &mut Grid, sums: &mut Grid, count: usize) {
    room.load(isa, bias);
    (0..count).for_each(|at| sums.from(at, 0).add(isa, [1, bias.columns()], room));
}
