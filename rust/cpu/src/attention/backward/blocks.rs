//! `npu_block_sparse_attention_backward`: a tile is some tokens of one query block and head.

use std::ops::Range;
use std::slice;

use mie_core::ops::block_sparse_grad::BlockSparseGrad;
use mie_core::{Output, Result, try_collect};

use super::scorer::{Queries, Statistics};
use super::slopes::{Rows, Slopes, backward_geometry};
use crate::Machine;
use crate::attention::blocks::{Blocks, Selection, WHOLE_SEQUENCE};
use crate::attention::description::{Description, GroupId};
use crate::scratch::Scratch;
use crate::tile::{Combine, Product, multiply, pieces};
use crate::waves::{Shape, Sums, Tile, Waves};

const TILE_ROWS: usize = 128;
const CHUNK: usize = 128;
/// A tile meets few blocks in a band of keys, and packs its rows again for each band. So units stay whole for long.
const WHOLE_UNIT_BYTES: usize = 64 << 20;

pub fn block_sparse_grad(problem: &BlockSparseGrad, outputs: &[Output], machine: Machine) -> Result<()> {
    let (BlockSparseGrad { forward, args, .. }, Machine { isa, threads, .. }) = (problem, machine);
    let block = if args.block_sparse_mask.is_some() { forward.block } else { [WHOLE_SEQUENCE; 2] };
    let (qkv, scale) = (&forward.qkv, forward.scale);
    let blocks = Blocks { selection: &Kept(problem), qkv, block, scale, dequant: None, out: outputs[0], lse: None };
    let geometry = backward_geometry(blocks.geometry(), problem.saved.d_out.dtype());
    let scores = try_collect(qkv.sequences.iter().enumerate().map(|(sequence, spans)| {
        let count = spans.query.len.div_ceil(block[0]);
        let groups =
            (0..qkv.heads() * count).map(|at| GroupId { sequence, head: at / count, index: at % count, count: 1 });
        Ok(groups.map(|id| blocks.size(id)).map(|[rows, keys]| rows as f64 * keys as f64).sum::<f64>())
    }))?;
    let shape = Shape {
        isa,
        sequences: &qkv.sequences,
        gradients: [0, 1, 2].map(|at| qkv.layout.view(outputs[at], 0)),
        tile_rows: TILE_ROWS.min(block[0]),
        block_rows: block[0],
        chunk: CHUNK,
        whole_bytes: WHOLE_UNIT_BYTES,
    };
    let waves = Waves::new(shape, |sequence| scores[sequence] / qkv.heads() as f64, threads)?;
    let mut scratch = Scratch::take(threads);
    let (mut workers, slots) = scratch
        .carve(|arena| waves.reserve(arena, |arena| Slopes::new(arena, isa, &geometry, [CHUNK, shape.tile_rows])))?;
    waves.run(threads, (&mut workers, &slots), |kernel, tile, keys, sums| add_tile(&blocks, kernel, tile, keys, sums));
    Ok(())
}

/// Without a mask, all keys are one block.
struct Kept<'a>(&'a BlockSparseGrad<'a>);

impl Selection for Kept<'_> {
    fn key_blocks(&self, id: GroupId) -> impl Iterator<Item = usize> + Send {
        let most = if self.0.args.block_sparse_mask.is_some() { usize::MAX } else { 1 };
        self.0.forward.key_blocks(id.sequence, id.head, id.index).take(most)
    }
}

fn add_tile(blocks: &Blocks<Kept>, kernel: &mut Slopes, tile: Tile, keys: &Range<usize>, mut sums: Sums) {
    let (Tile { sequence, head, rows }, BlockSparseGrad { saved, lse, .. }) = (tile, blocks.selection.0);
    let runs = blocks.key_runs(GroupId { sequence, head, index: rows.start / blocks.block[0], count: 1 });
    // Chunks end at multiples of their size, wherever the range of keys does.
    let chunks = runs.take_while(|run| run.position < keys.end).flat_map(|run| {
        let (start, end) = (run.position.max(keys.start), run.positions().end.min(keys.end));
        let parts = pieces(if start < end { start - start % CHUNK..end } else { 0..0 }, CHUNK);
        parts.map(move |part| run.slice(part.start.max(start) - run.position..part.end - run.position))
    });
    let mut chunks = chunks.peekable();
    if chunks.peek().is_none() {
        return;
    }
    let own = |view| blocks.qkv.sequences[sequence].query.head(view, head).slice_rows(rows.clone());
    let queries = Queries { rows: own(&blocks.qkv.queries), rope: None, scale: blocks.scale };
    let statistics = Statistics { maxima: own(lse), sums: None };
    kernel.start(&Rows { queries, statistics, out: own(&saved.out), d_out: own(&saved.d_out) });
    kernel.load_queries(queries);
    while let Some(run) = chunks.next() {
        let (first, size) = (run.position - keys.start, blocks.qkv.head_size());
        let count = kernel.add_to_dq(&[run], chunks.peek().map_or(&[], slice::from_ref), &mut sums.dq);
        let Slopes { scorer, queries, d_out, weights, slopes, .. } = kernel;
        for ((left, right), sums) in [(&*slopes, &*queries), (weights, d_out)].into_iter().zip(&mut *sums.keys) {
            let operands = Product::new(left, right, [count, rows.len(), size]);
            multiply(scorer.isa, operands, Combine::Add, &mut sums.from(first, 0), &mut scorer.lookahead);
        }
    }
}
