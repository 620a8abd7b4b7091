//! `npu_block_sparse_attention_backward`: a tile lies in one query block.

use mie_core::ops::block_sparse_grad::BlockSparseGrad;
use mie_core::{Output, Result, try_collect};

use super::scorer::{Queries, Statistics};
use super::slopes::{Rows, backward_geometry};
use super::tiles::{Tiled, Tiles};
use crate::attention::engine::description::{Description, GroupId};
use crate::attention::ops::blocks::{Blocks, Selection, WHOLE_SEQUENCE};
use crate::machine::Machine;
use crate::shared::keys::KeyRun;
use crate::shared::waves::Tile;

struct Gradients<'a> {
    blocks: Blocks<'a, Kept<'a>>,
    scores: Vec<f64>,
}

pub fn block_sparse_grad(problem: &BlockSparseGrad, outputs: &[Output], machine: Machine) -> Result<()> {
    let BlockSparseGrad { forward, args, saved, .. } = problem;
    forward.check_mask()?;
    let block = if args.block_sparse_mask.is_some() { forward.block } else { [WHOLE_SEQUENCE; 2] };
    let (qkv, scale) = (&forward.qkv, forward.scale);
    let blocks = Blocks { selection: &Kept(problem), qkv, block, scale, dequant: None, out: outputs[0], lse: None };
    let scores = try_collect(qkv.sequences.iter().enumerate().map(|(sequence, spans)| {
        let count = spans.query.len.div_ceil(block[0]);
        let groups =
            (0..qkv.heads() * count).map(|at| GroupId { sequence, head: at / count, index: at % count, count: 1 });
        Ok(groups.map(|id| blocks.size(id)).map(|[rows, keys]| rows as f64 * keys as f64).sum::<f64>())
    }))?;
    let tiles = Tiles {
        geometry: backward_geometry(blocks.geometry(), saved.d_out.dtype()),
        tiled: &Gradients { blocks, scores },
        sequences: &qkv.sequences,
        gradients: [0, 1, 2].map(|at| qkv.layout.view(outputs[at], 0)),
        block_rows: block[0],
    };
    tiles.run(machine)
}

/// Without a mask, all keys are one block.
struct Kept<'a>(&'a BlockSparseGrad<'a>);

impl Selection for Kept<'_> {
    fn key_blocks(&self, id: GroupId) -> impl Iterator<Item = usize> + Send {
        let most = if self.0.args.block_sparse_mask.is_some() { usize::MAX } else { 1 };
        self.0.forward.key_blocks(id.sequence, id.head, id.index).take(most)
    }
}

impl Tiled for Gradients<'_> {
    fn scores(&self, sequence: usize) -> f64 {
        self.scores[sequence] / self.blocks.qkv.heads() as f64
    }

    fn rows(&self, tile: &Tile) -> Rows<'_> {
        let (Blocks { qkv, scale, .. }, BlockSparseGrad { saved, lse, .. }) = (&self.blocks, self.blocks.selection.0);
        let own = |view| qkv.sequences[tile.sequence].query.head(view, tile.head).slice_rows(tile.rows.clone());
        Rows {
            queries: Queries { rows: own(&qkv.queries), rope: None, scale: *scale },
            statistics: Statistics { maxima: own(lse), sums: None },
            out: own(&saved.out),
            d_out: own(&saved.d_out),
            d_lse: saved.d_lse.as_ref().map(own),
        }
    }

    fn runs(&self, &Tile { sequence, head, ref rows }: &Tile) -> impl Iterator<Item = KeyRun<'_>> {
        self.blocks.key_runs(GroupId { sequence, head, index: rows.start / self.blocks.block[0], count: 1 })
    }
}
