//! `block_sparse_attention`: key blocks from a mask.

use mie_core::ops::block_sparse::BlockSparse;
use mie_core::{Output, Result};

use super::blocks::{Blocks, Selection, WHOLE_SEQUENCE};
use crate::attention::engine::description::GroupId;
use crate::machine::Machine;

pub fn block_sparse(problem: &BlockSparse, outputs: &[Output], machine: Machine) -> Result<()> {
    problem.check_mask()?;
    let BlockSparse { ref qkv, mut block, scale, dequant, .. } = *problem;
    if problem.args.block_sparse_mask.is_none() && dequant.is_none() {
        // Nothing tells the query blocks apart, and taller tiles widen the keys less often.
        block[0] = WHOLE_SEQUENCE;
    }
    Blocks { selection: problem, qkv, block, scale, dequant, out: outputs[0], lse: Some(outputs[1]) }.run(machine)
}

impl Selection for BlockSparse<'_> {
    fn key_blocks(&self, id: GroupId) -> impl Iterator<Item = usize> {
        self.key_blocks(id.sequence, id.head, id.index)
    }

    fn is_shared_by_heads(&self) -> bool {
        self.args.block_sparse_mask.is_none()
    }
}
