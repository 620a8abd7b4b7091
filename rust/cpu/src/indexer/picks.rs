//! What the gradient's first pass leaves of one list for its second: the picks by owner, and their open ReLUs.

use crate::scratch::Arena;

/// Adjacent keys with one owner. Stripes are short because picks cluster.
pub const STRIPE: usize = 8;

/// A filled slot: its key, and the bits of its `dy`.
pub type Pick = [u32; 2];

/// Keys are numbered through the whole batch, and dealt in stripes to a power of two of owners.
#[derive(Clone, Copy)]
pub struct Owners(pub usize);

impl Owners {
    #[inline]
    pub fn of(self, key: usize) -> usize {
        (key / STRIPE) & (self.0 - 1)
    }

    /// A key's place among those of its owner.
    #[inline]
    pub fn place(self, key: usize) -> usize {
        ((key / STRIPE) >> self.0.ilog2()) * STRIPE + key % STRIPE
    }
}

pub struct SortedPicks<'a> {
    /// By owner, and for each in the order of their slots.
    pub picks: &'a mut [Pick],
    /// For each of those: a word for each vector of heads.
    pub open_bits: &'a mut [u16],
    /// Where each owner's picks end.
    ends: &'a mut [u32],
}

impl<'a> SortedPicks<'a> {
    pub fn bytes(top_k: usize, words: usize, owners: Owners) -> usize {
        top_k * (size_of::<Pick>() + words * size_of::<u16>()) + owners.0 * size_of::<u32>()
    }

    pub fn new(arena: &mut Arena<'a>, top_k: usize, words: usize, owners: Owners) -> Self {
        Self { picks: arena.slice(&[top_k]), open_bits: arena.slice(&[top_k, words]), ends: arena.slice(&[owners.0]) }
    }

    /// Sorts the picks of a sequence whose keys start at `first_key`, and writes where each has gone to `places`.
    pub fn sort(&mut self, picks: &[Pick], first_key: usize, places: &mut [u32]) {
        let owners = Owners(self.ends.len());
        let owner = |&[key, _]: &Pick| owners.of(first_key + key as usize);
        self.ends.fill(0);
        picks.iter().for_each(|pick| self.ends[owner(pick)] += 1);
        self.ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        for (pick, place) in picks.iter().zip(places) {
            let end = &mut self.ends[owner(pick)];
            (*place, self.picks[*end as usize]) = (*end, *pick);
            *end += 1;
        }
    }

    pub fn of(&self, owner: usize) -> std::ops::Range<usize> {
        owner.checked_sub(1).map_or(0, |before| self.ends[before] as usize)..self.ends[owner] as usize
    }
}
