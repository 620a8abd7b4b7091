//! `la`: one query block, and one key block that ends before the padding.

use mie_core::ops::laser::Laser;
use mie_core::{Output, Result, Tensor};

use super::blocks::{Blocks, Selection, WHOLE_SEQUENCE};
use super::description::GroupId;
use super::masks::{Dropout, Masks};
use crate::Machine;

pub fn laser(problem: &Laser, outputs: &[Output], machine: Machine) -> Result<()> {
    let Laser { qkv, padding, scale, .. } = problem;
    let block = [WHOLE_SEQUENCE, qkv.keys.size(1) - padding];
    let (out, lse) = (outputs[1], Some(outputs[0].unsqueeze(3)));
    Blocks { selection: problem, qkv, block, scale: *scale, dequant: None, out, lse }.run(machine)
}

impl<'a> Selection for Laser<'a> {
    fn key_blocks(&self, _: GroupId) -> impl Iterator<Item = usize> {
        0..1
    }

    fn is_shared_by_heads(&self) -> bool {
        true
    }

    fn has_masks(&self) -> bool {
        self.alibi_mask.or(self.atten_mask).or(self.args.drop_mask).is_some()
    }

    fn masks(&self, id: GroupId) -> Masks<'_> {
        let [queries, keys] = self.qkv.max_lengths();
        let dropout = self.args.drop_mask.as_ref().map(|bits| Dropout {
            bits: bits.line(0),
            first: (id.sequence * self.qkv.heads() + id.head) * queries * keys,
            pitch: keys,
            keep_prob: self.args.keep_prob as f32,
        });
        // Alibi first, so that a removed score stays removed whatever its bias.
        let rows = |mask: &Tensor<'a>| {
            mask.transpose(1, 2).stacked(id.sequence, [0..queries, id.head..id.head + id.count], true)
        };
        let dense = [&self.alibi_mask, &self.atten_mask].map(|mask| mask.as_ref().map(rows));
        Masks { causal: None, dense, dropout }
    }
}
