//! `la_preprocess`: transposes to BNSD, converts to f16 and pads with zeros.

use mie_core::ops::laser_preprocess::LaserPreprocess;
use mie_core::{Output, Result};
use mie_tile::{Grid, Scratch};

use super::batches::COST_PER_ELEMENT;
use crate::machine::Machine;

/// Tokens of one head converted at a time. An item takes them for every head, so it reads one stretch of memory.
const TOKENS: usize = 128;

pub fn laser_preprocess(
    problem: &LaserPreprocess,
    outputs: &[Output],
    Machine { isa, threads, .. }: Machine,
) -> Result<()> {
    let elements: usize = outputs.iter().map(|output| output.shape().elements()).sum();
    let workers = threads.workers_for(elements as f64 * COST_PER_ELEMENT);
    let mut scratch = Scratch::take(threads);
    let mut workers = scratch.carve(|arena| arena.each(workers, |arena, _| Grid::new(arena, 1, outputs[0].size(3))))?;

    for (input, output) in problem.inputs.iter().zip(outputs) {
        let (tokens, padded) = (input.size(1), output.size(2));
        let pieces = padded.div_ceil(TOKENS);
        threads.run(&mut workers, input.size(0) * pieces, |stage, at| {
            let (item, first) = (at / pieces, at % pieces * TOKENS);
            let end = padded.min(first + TOKENS);
            let real_end = tokens.clamp(first, end);
            for head in 0..input.size(2) {
                let out = output.matrix(&[item, head]);
                if first < real_end {
                    stage.convert(
                        isa,
                        &input.head_rows(item, head).slice_rows(first..real_end),
                        out.slice_rows(first..real_end),
                    );
                }
                out.slice_rows(real_end..end).fill(0.0);
            }
        });
    }
    Ok(())
}
