//! What the causal rules leave to a tile of queries, summed up for each vector of lanes.

use std::ops::Range;

use mie_core::ops::hstu::History;
use mie_simd::Isa;
use mie_tile::Arena;

/// Keys widened at a time.
pub const CHUNK: usize = 96;

/// The start and end of some keys.
type Stretch = [usize; 2];

fn within([start, end]: Stretch, keys: &Range<usize>) -> Range<usize> {
    let start = start.clamp(keys.start, keys.end);
    start..end.clamp(start, keys.end)
}

/// From the first of some ranges that is not empty to the last.
fn hull(ranges: impl Iterator<Item = Range<usize>>) -> Option<Range<usize>> {
    ranges.filter(|range| !range.is_empty()).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
}

pub struct Visibility<'a> {
    lanes: usize,
    rows: Range<usize>,
    /// For each row: its history and its targets.
    by_row: &'a mut [[Stretch; 2]],
    /// For each vector: the hulls of those two, and the history that all its lanes see.
    by_vector: &'a mut [[Stretch; 3]],
}

/// What one vector sees of at most `CHUNK` keys, counted from their first.
pub struct Sight {
    /// No lane sees a key outside it.
    pub seen: Range<usize>,
    /// The parts of `seen` that only some lanes see.
    pub edges: [Range<usize>; 2],
    /// For each key of the edges, a bit for each lane that sees it.
    pub lanes: [u16; CHUNK + 1],
}

impl<'a> Visibility<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa, rows: usize) -> Self {
        let lanes = isa.lanes();
        Self { lanes, rows: 0..0, by_row: arena.slice(&[rows]), by_vector: arena.slice(&[rows.div_ceil(lanes)]) }
    }

    pub fn start(&mut self, history: &History, rows: &Range<usize>) {
        self.rows = rows.clone();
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

    /// For the vector that starts at `row`.
    #[inline]
    pub fn sight(&self, row: usize, keys: &Range<usize>) -> Sight {
        let (first, rows) = (row - self.rows.start, row..self.rows.end.min(row + self.lanes));
        let relative = |part: Range<usize>| part.start - keys.start..part.end - keys.start;
        let seen = self.reach(&rows, keys);
        let common = within(self.by_vector[first / self.lanes][2], &seen);
        let edges = [seen.start..common.start, common.end..seen.end].map(relative);
        let mut sight = Sight { seen: relative(seen), edges, lanes: [0; _] };
        if common.len() < sight.seen.len() {
            // A lane's bit flips at both ends of each of its stretches.
            for (lane, row) in self.by_row[first..][..rows.len()].iter().enumerate() {
                for part in row.map(|stretch| relative(within(stretch, keys))) {
                    sight.lanes[part.start] ^= 1 << lane;
                    sight.lanes[part.end] ^= 1 << lane;
                }
            }
            let mut bits = 0;
            for flips in &mut sight.lanes[sight.seen.clone()] {
                bits ^= *flips;
                *flips = bits;
            }
        }
        sight
    }
}
