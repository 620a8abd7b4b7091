//! `sparse_block_estimate`. `stride` tokens side by side make one *strided row*, and the product of a query's (in
//! reverse order) and a key's is the sum along one antidiagonal of their scores.

mod plan;
mod select;
mod weights;

use mie_core::ops::estimate::Estimate;
use mie_core::{Output, Result};
use mie_tile::{Packing, STREAMED_BYTES, Scratch};
use plan::{CAUSAL_ROWS, plan};
use select::select_blocks;
use weights::Weigher;

use crate::machine::Machine;

pub fn estimate(problem: &Estimate, outputs: &[Output], Machine { isa, threads, .. }: Machine) -> Result<()> {
    let (depth, rows_per_block) = (problem.stride * problem.qkv.head_size(), problem.block / problem.stride);
    let packing = Packing::of(isa, problem.qkv.keys.dtype(), &[problem.qkv.head_size()]);
    let tile_rows = (STREAMED_BYTES / packing.bytes(depth)).clamp(1, CAUSAL_ROWS).next_multiple_of(isa.panel_width());
    let items = plan(problem, tile_rows)?;
    let scores: f64 = items.iter().map(|item| (item.blocks.len() * rows_per_block) as f64 * item.keys as f64).sum();
    let workers = threads.workers_for(scores * depth as f64).min(items.len());
    let key_blocks = problem.qkv.keys.size(1).div_ceil(problem.block);
    let query_blocks = items.iter().map(|item| item.blocks.len()).max().unwrap_or(0);

    let mut scratch = Scratch::take(threads);
    let mut workers = scratch.carve(|arena| {
        arena.each(workers, |arena, _| {
            let weigher = Weigher::new(arena, isa, packing, depth, tile_rows, key_blocks);
            (
                weigher,
                arena.slice::<f32>(&[query_blocks, key_blocks]),
                arena.slice::<f32>(&[key_blocks]),
                arena.slice::<i8>(&[key_blocks]),
            )
        })
    })?;

    outputs.iter().for_each(|output| output.flat().fill(0.0));
    threads.run(&mut workers, items.len(), |(weigher, weights, sorted, mask), at| {
        let item = &items[at];
        weigher.weigh(problem, item, weights, key_blocks);
        let (masks, counts) = (outputs[0].matrix(&[item.sequence, item.head]), outputs[1].matrix(&[item.sequence]));
        let stored = problem.qkv.sequences[item.sequence].key.len.div_ceil(problem.block);
        for (row, block) in item.blocks.clone().enumerate().filter(|_| stored > 0) {
            let columns = if problem.args.causal { block + 1 } else { stored };
            let mask = &mut mask[..columns];
            select_blocks(problem, &mut weights[row * key_blocks..][..columns], &mut sorted[..columns], mask);
            let kept = mask.iter().map(|&kept| i32::from(kept));
            masks.set_ints(block, kept.clone());
            counts.slice_columns(block..block + 1).set_ints(item.head, std::iter::once(kept.sum()));
        }
    });
    Ok(())
}
