//! What the causal rules leave to a tile of queries, summed up for each vector of lanes.

use std::ops::Range;

use mie_core::ops::hstu::History;
use mie_simd::Isa;
use mie_tile::{Arena, pieces};

/// Keys widened at a time.
pub const CHUNK: usize = 96;

/// The start and end of some keys.
type Stretch = [usize; 2];

#[inline]
fn within([start, end]: Stretch, keys: &Range<usize>) -> Range<usize> {
    let start = start.clamp(keys.start, keys.end);
    start..end.clamp(start, keys.end)
}

/// From the first of some ranges that is not empty to the last.
#[inline]
fn hull(ranges: impl Iterator<Item = Range<usize>>) -> Option<Range<usize>> {
    ranges.filter(|range| !range.is_empty()).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
}

pub struct Visibility<'a> {
    lanes: usize,
    sequence: usize,
    rows: Range<usize>,
    /// For each row: its history and its targets.
    by_row: &'a mut [[Stretch; 2]],
    /// For each vector: the hulls of those two, and the history that all its lanes see.
    by_vector: &'a mut [[Stretch; 3]],
    /// For each vector: the keys that it last looked at, and their [`Sight::lanes`].
    looked_at: &'a mut [Stretch],
    seers: &'a mut [u16],
}

/// What one vector sees of at most `CHUNK` keys, counted from their first.
pub struct Sight<'a> {
    /// No lane sees a key outside it.
    pub seen: Range<usize>,
    /// The parts of `seen` that only some lanes see.
    pub edges: [Range<usize>; 2],
    /// For each key of the edges, a bit for each lane that sees it.
    pub lanes: &'a [u16],
}

impl<'a> Visibility<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa, rows: usize) -> Self {
        let (lanes, vectors) = (isa.lanes(), rows.div_ceil(isa.lanes()));
        Self {
            lanes,
            sequence: 0,
            rows: 0..0,
            by_row: arena.slice(&[rows]),
            by_vector: arena.slice(&[vectors]),
            looked_at: arena.slice(&[vectors]),
            seers: arena.slice(&[vectors, CHUNK + 1]),
        }
    }

    pub fn start(&mut self, sequence: usize, history: &History, rows: &Range<usize>) {
        // All heads see the same.
        if (self.sequence, &self.rows) == (sequence, rows) {
            return;
        }
        (self.sequence, self.rows) = (sequence, rows.clone());
        self.looked_at.fill([0; 2]);
        for (row, token) in self.by_row.iter_mut().zip(rows.clone()) {
            *row = history.visible_keys(token).map(|keys| [keys.start, keys.end]);
        }
        for (vector, rows) in self.by_vector.iter_mut().zip(self.by_row[..rows.len()].chunks(self.lanes)) {
            let [history, targets] = [0, 1].map(|which| {
                hull(rows.iter().map(|row| row[which][0]..row[which][1])).map_or([0; 2], |keys| [keys.start, keys.end])
            });
            let common = rows.iter().fold(history, |[start, end], [own, _]| [start.max(own[0]), end.min(own[1])]);
            *vector = [history, targets, common];
        }
    }

    /// `rows` start at a whole vector of the tile.
    fn vectors(&self, rows: &Range<usize>) -> &[[Stretch; 3]] {
        &self.by_vector[(rows.start - self.rows.start) / self.lanes..(rows.end - self.rows.start).div_ceil(self.lanes)]
    }

    /// The part of `keys` outside which none of `rows` sees any.
    pub fn reach(&self, rows: &Range<usize>, keys: &Range<usize>) -> Range<usize> {
        let stretches = self.vectors(rows).iter().flat_map(|vector| &vector[..2]);
        hull(stretches.map(|&stretch| within(stretch, keys))).unwrap_or(keys.start..keys.start)
    }

    /// The rows outside which none sees any of `keys`, counted from the tile's first.
    pub fn readers(&self, keys: &Range<usize>) -> Range<usize> {
        let vectors = self.vectors(&self.rows).iter().enumerate();
        let reading = vectors.filter(|(_, vector)| vector[..2].iter().any(|&seen| !within(seen, keys).is_empty()));
        hull(reading.map(|(at, _)| at * self.lanes..self.rows.len().min((at + 1) * self.lanes))).unwrap_or(0..0)
    }

    /// Whether one of the tile's rows might not see one of `keys`.
    pub fn has_edge(&self, keys: &Range<usize>) -> bool {
        self.vectors(&self.rows).iter().any(|&[.., common]| within(common, keys) != *keys)
    }

    /// Prepares the [`Self::sight`] of each vector of `rows`. The next head of a short sequence finds that done.
    pub fn look(&mut self, rows: &Range<usize>, keys: &Range<usize>) {
        let looking = [keys.start, keys.end];
        for own in pieces(rows.start - self.rows.start..rows.end - self.rows.start, self.lanes) {
            let vector = own.start / self.lanes;
            let sees_all = within(self.by_vector[vector][2], keys) == *keys;
            if sees_all || std::mem::replace(&mut self.looked_at[vector], looking) == looking {
                continue;
            }
            let seers = &mut self.seers[vector * (CHUNK + 1)..][..=keys.len()];
            seers.fill(0);
            // A lane's bit flips at both ends of each of its stretches.
            for (lane, row) in self.by_row[own].iter().enumerate() {
                for &stretch in row {
                    let part = within(stretch, keys);
                    seers[part.start - keys.start] ^= 1 << lane;
                    seers[part.end - keys.start] ^= 1 << lane;
                }
            }
            let mut bits = 0;
            for flips in seers {
                bits ^= *flips;
                *flips = bits;
            }
        }
    }

    /// For the vector that starts at `row`, which has [looked](Self::look) at `keys`.
    #[inline(always)]
    pub fn sight(&self, row: usize, keys: &Range<usize>) -> Sight<'_> {
        let vector = (row - self.rows.start) / self.lanes;
        let [history, targets, common] = self.by_vector[vector];
        let relative = |part: Range<usize>| part.start - keys.start..part.end - keys.start;
        let seen = hull([within(history, keys), within(targets, keys)].into_iter()).unwrap_or(keys.start..keys.start);
        let common = within(common, &seen);
        let edges = [relative(seen.start..common.start), relative(common.end..seen.end)];
        Sight { seen: relative(seen), edges, lanes: &self.seers[vector * (CHUNK + 1)..] }
    }
}
