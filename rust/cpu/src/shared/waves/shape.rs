//! A call's tiles and keys, and one block of them.

use std::ops::Range;

use mie_core::{Output, Sequence};
use mie_simd::Isa;
use mie_tile::{Grid, Transposer, pieces};

use crate::shared::padding::fill_padding;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Unit {
    pub sequence: usize,
    pub key_head: usize,
}

/// How a call's queries and keys divide. It must not depend on the thread count, since it orders the sums.
#[derive(Clone, Copy)]
pub struct Shape<'a> {
    pub isa: Isa,
    pub sequences: &'a [Sequence],
    /// dq, dk and dv, each `[items, tokens, heads, size]`.
    pub gradients: [Output<'a>; 3],
    /// A tile has at most `tile_rows` tokens, and lies in one block of `block_rows`.
    pub tile_rows: usize,
    pub block_rows: usize,
    /// Ranges of keys start at multiples of this.
    pub chunk: usize,
    /// The most that a worker keeps of dk and dv for a whole unit.
    pub whole_bytes: usize,
}

/// Query tokens of one head.
pub struct Tile {
    pub sequence: usize,
    pub head: usize,
    pub rows: Range<usize>,
}

/// In f32: the panels of one tile's dq, and `[keys, size]` of dk and dv from the first key of a range on.
pub struct Sums<'s, 'a> {
    pub dq: Grid<'s>,
    pub keys: &'s mut [Grid<'a>; 2],
}

impl Shape<'_> {
    pub(super) fn group(&self) -> usize {
        self.gradients[0].size(2) / self.gradients[1].size(2)
    }

    /// A sequence's tiles and keys.
    pub(super) fn extents(&self, sequence: usize) -> [usize; 2] {
        let (Sequence { query, key }, block) = (self.sequences[sequence], self.block_rows);
        [query.len / block * block.div_ceil(self.tile_rows) + (query.len % block).div_ceil(self.tile_rows), key.len]
    }

    fn rows_of(&self, tile: usize, tokens: usize) -> Range<usize> {
        let per_block = self.block_rows.div_ceil(self.tile_rows);
        let block = tile / per_block * self.block_rows;
        let start = block + tile % per_block * self.tile_rows;
        start..(start + self.tile_rows).min(block + self.block_rows).min(tokens)
    }

    pub(super) fn panels_per_tile(&self) -> usize {
        self.tile_rows.div_ceil(self.isa.panel_width())
    }

    /// Padding, and sequences that have only queries or only keys.
    pub(super) fn fill_unreached_rows(&self) {
        for (at, view) in self.gradients.iter().enumerate() {
            let sides =
                self.sequences.iter().map(|&Sequence { query, key }| if at == 0 { [query, key] } else { [key, query] });
            fill_padding(view, sides.clone().map(|[own, _]| own), 0.0);
            for [own, _] in sides.filter(|[_, other]| other.len == 0) {
                (0..own.len).for_each(|token| own.token(view, token).fill(0.0));
            }
        }
    }

    /// Adds the terms of some tiles against `keys`. A sum starts with the block that has its first terms, and is
    /// written by the one that has its last.
    pub(super) fn block(
        &self,
        (Unit { sequence, key_head }, [tiles, keys]): (Unit, [Range<usize>; 2]),
        (transposer, dq, key_sums): (&mut Transposer, &mut Grid, &mut [Grid; 2]),
        mut add: impl FnMut(Tile, &Range<usize>, Sums),
    ) {
        let (&Self { isa, gradients: [out, dk, dv], .. }, spans) = (self, self.sequences[sequence]);
        if tiles.start == 0 {
            key_sums.iter_mut().for_each(|sums| sums.rows(0..keys.len()).fill(0.0));
        }
        let (first_keys, last_keys, size) = (keys.start == 0, keys.end == spans.key.len, out.size(3));
        let heads = key_head * self.group()..(key_head + 1) * self.group();
        for (at, (tile, head)) in tiles.clone().flat_map(|tile| heads.clone().map(move |head| (tile, head))).enumerate()
        {
            let rows = self.rows_of(tile, spans.query.len);
            let panels = pieces(rows.clone(), isa.panel_width());
            // With all keys in this block, a tile's dq need not outlast the tile.
            let mut dq = dq.panel(if first_keys && last_keys { 0 } else { at }, self.panels_per_tile() * size);
            if first_keys {
                dq.rows(0..panels.clone().count() * size).fill(0.0);
            }
            add(Tile { sequence, head, rows }, &keys, Sums { dq: dq.from(0, 0), keys: key_sums });
            for (at, rows) in panels.enumerate().filter(|_| last_keys) {
                transposer.store(&mut dq.panel(at, size), spans.query.head(&out, head).slice_rows(rows));
            }
        }
        if tiles.end == self.extents(sequence)[0] {
            for (sums, view) in key_sums.iter().zip([&dk, &dv]) {
                sums.store(isa, spans.key.head(view, key_head).slice_rows(keys.clone()));
            }
        }
    }
}
