//! A slab of tokens' picks, in the order in which their terms are added: by expert, then token, then slot.

use std::ops::Range;

use mie_core::Tensor;
use mie_tile::{Arena, TOKENS_AT_ONCE};

use super::token_blocks;

#[derive(Clone, Copy)]
pub struct Pick {
    pub expert: usize,
    pub token: usize,
    pub slot: usize,
}

pub struct Routing<'a> {
    pub tokens: Range<usize>,
    /// The expert, the token within the slab and the slot, in 16 bits each.
    picks: &'a mut [u64],
    /// Where each block of one expert's picks starts, and where the last ends.
    starts: &'a mut [usize],
    blocks: usize,
}

impl<'a> Routing<'a> {
    pub fn new(arena: &mut Arena<'a>, picks: usize, experts: usize) -> Self {
        let blocks = experts.min(picks) + picks / TOKENS_AT_ONCE;
        Self { tokens: 0..0, picks: arena.slice(&[picks]), starts: arena.slice(&[blocks + 1]), blocks: 0 }
    }

    /// The ids have been checked.
    pub fn sort(&mut self, ids: &Tensor, tokens: Range<usize>) {
        let mut count = 0;
        for (at, token) in tokens.clone().enumerate() {
            for (slot, id) in ids.line(token).ints(0).enumerate().filter(|&(_, id)| id >= 0) {
                self.picks[count] = (id as u64) << 32 | (at as u64) << 16 | slot as u64;
                count += 1;
            }
        }
        self.picks[..count].sort_unstable();
        (self.tokens, self.starts[0], self.blocks) = (tokens, 0, 0);
        for own in self.picks[..count].chunk_by(|first, second| first >> 32 == second >> 32) {
            let start = self.starts[self.blocks];
            for block in token_blocks(start..start + own.len()) {
                self.blocks += 1;
                self.starts[self.blocks] = block.end;
            }
        }
    }

    pub fn blocks(&self) -> usize {
        self.blocks
    }

    /// The numbers of a block's picks.
    pub fn block(&self, at: usize) -> Range<usize> {
        self.starts[at]..self.starts[at + 1]
    }

    pub fn pick(&self, at: usize) -> Pick {
        let field = |shift: u32| usize::from((self.picks[at] >> shift) as u16);
        Pick { expert: field(32), token: self.tokens.start + field(16), slot: field(0) }
    }
}
