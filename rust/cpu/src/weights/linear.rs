//! `linear`.

use std::ops::Range;

use mie_core::ops::linear::Linear;
use mie_core::{Output, Result};
use mie_simd::Isa;
use mie_tile::{Grid, Scratch, TOKENS_AT_ONCE, Tokens, TransposedProduct, WeightProduct, prefetch_row};

use super::{COST_OF_READING, add_bias, band, band_width, token_block, token_blocks};
use crate::machine::{Machine, Precision};

const TOKENS_AHEAD: usize = 3;
/// The hardware foresees the rest of a longer one.
const SHORT_ROW: usize = 256;
/// Up to this many tokens a transposed product waits for memory, which it reads in runs as long as a band is wide.
const FEW_TOKENS: usize = 8;
const LONGEST_RUN: usize = 1024;

enum Kind<'a> {
    Plain(WeightProduct<'a>),
    Transposed(TransposedProduct<'a>),
}

struct Worker<'a> {
    product: Kind<'a>,
    sums: Grid<'a>,
    bias: Grid<'a>,
}

pub fn linear(problem: &Linear, outputs: &[Output], Machine { isa, precision, threads }: Machine) -> Result<()> {
    let (&Linear { tokens, width, .. }, weights, out) = (problem, &problem.weights, &outputs[0]);
    if out.is_empty() {
        return Ok(());
    }
    let (blocks, transposed) = (token_blocks(0..tokens), problem.args.transposed);
    let size = (weights.count() * width) as f64 * problem.args.x.last_size().max(1) as f64;
    let workers = threads.workers_for(size * (tokens + COST_OF_READING) as f64);
    let unit = if transposed { TransposedProduct::ALIGNMENT } else { WeightProduct::OVERHANG };
    let band_size = if transposed && tokens <= FEW_TOKENS {
        let bands = width.div_ceil(LONGEST_RUN).next_multiple_of(workers.div_ceil(weights.count()));
        width.div_ceil(bands).next_multiple_of(unit)
    } else {
        band_width(width, unit, weights.count() * blocks.len(), workers)
    };
    let (bands, mut scratch) = (width.div_ceil(band_size), Scratch::take(threads));
    let items = weights.count() * bands * blocks.len();
    let mut workers = scratch.carve(|arena| {
        arena.alike(workers.min(items), |arena| {
            let product = if transposed {
                Kind::Transposed(TransposedProduct::new(arena, isa))
            } else {
                Kind::Plain(WeightProduct::new(arena, isa, precision == Precision::Fast))
            };
            let sums = Grid::new(arena, tokens.min(TOKENS_AT_ONCE), band_size);
            Ok(Worker { product, sums, bias: Grid::new(arena, 1, band_size) })
        })
    })?;
    // Neighbouring items share their weights, which then come from memory once.
    threads.run(&mut workers, items, |worker, item| {
        let (block, rest) = (token_block(&(0..tokens), item % blocks.len()), item / blocks.len());
        worker.run(isa, problem, (rest / bands, block, band(rest % bands, band_size, width)), out);
    });
    Ok(())
}

impl Worker<'_> {
    fn run(&mut self, isa: Isa, problem: &Linear, item: (usize, Range<usize>, Range<usize>), out: &Output) {
        let ((matrix, block, band), Linear { args, weights, .. }) = (item, problem);
        let line = |token: usize| (block.start + token) * weights.count() + matrix;
        // Tokens lie far apart, in the input and in the output, so each one's columns are asked for ahead.
        let later = |token: usize| line((token + TOKENS_AHEAD).min(block.len() - 1));
        let load = |token, columns: Range<usize>, out: &mut Grid| {
            if columns.len() <= SHORT_ROW {
                prefetch_row(&args.x.line(later(token)).slice_columns(columns.clone()), 0);
            }
            out.load(isa, args.x.line(line(token)).slice_columns(columns));
        };
        let (tokens, weights) = (Tokens { count: block.len(), load: &load }, &weights.matrix(matrix, 0));
        match &mut self.product {
            Kind::Plain(product) => product.multiply(tokens, weights, band.clone(), &mut self.sums),
            Kind::Transposed(product) => product.multiply(tokens, weights, band.clone(), &mut self.sums),
        }
        if let Some(bias) = &args.bias {
            add_bias(isa, bias.line(matrix).slice_columns(band.clone()), &mut self.bias, &mut self.sums, block.len());
        }
        for token in 0..block.len() {
            prefetch_row(&out.line(later(token)).slice_columns(band.clone()), 0);
            self.sums.from(token, 0).store(isa, out.line(line(token)).slice_columns(band.clone()));
        }
    }
}
