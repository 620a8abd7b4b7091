//! `rainfusionattention`: key blocks from lists.

use mie_core::ops::rain::Rain;
use mie_core::{Layout, Output, Result};

use super::blocks::{Blocks, Selection};
use crate::attention::engine::description::GroupId;
use crate::machine::Machine;

pub fn rain(problem: &Rain, outputs: &[Output], machine: Machine) -> Result<()> {
    problem.check_lists()?;
    let Rain { ref qkv, block, scale, .. } = *problem;
    let lse = if qkv.layout == Layout::Tnd { outputs[1] } else { outputs[1].unsqueeze(3) };
    Blocks { selection: problem, qkv, block, scale, dequant: None, out: outputs[0], lse: Some(lse) }.run(machine)
}

impl Selection for Rain<'_> {
    fn key_blocks(&self, id: GroupId) -> impl Iterator<Item = usize> {
        self.key_blocks(id.sequence, id.head, id.index)
    }
}
