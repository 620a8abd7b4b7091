//! `ada_block_sparse_attention`: key blocks from a mask and counts, with a causal edge.

use mie_core::ops::ada_block_sparse::AdaBlockSparse;
use mie_core::{Output, Result};

use super::blocks::{Blocks, Selection};
use crate::attention::engine::description::GroupId;
use crate::attention::engine::masks::{Causal, Masks};
use crate::machine::Machine;

pub fn ada_block_sparse(problem: &AdaBlockSparse, outputs: &[Output], machine: Machine) -> Result<()> {
    problem.check_counts()?;
    let AdaBlockSparse { ref qkv, block, scale, .. } = *problem;
    Blocks { selection: problem, qkv, block: [block; 2], scale, dequant: None, out: outputs[0], lse: None }.run(machine)
}

impl Selection for AdaBlockSparse<'_> {
    fn key_blocks(&self, id: GroupId) -> impl Iterator<Item = usize> {
        self.key_blocks(id.sequence, id.head, id.index)
    }

    fn has_masks(&self) -> bool {
        self.args.causal
    }

    fn masks(&self, id: GroupId) -> Masks<'_> {
        let causal = Causal { position: id.index * self.block, rows_per_token: 1 };
        Masks { causal: self.args.causal.then_some(causal), ..Masks::default() }
    }
}
