//! Gradients through tiles of queries and ranges of keys: dq, dk and dv in one pass over the scores.
//!
//! A *unit* is one sequence and key head. Most units run whole. One that is too large for that is cut into bands of
//! queries and of keys, and its blocks run in waves along the antidiagonals. No two blocks of a wave share a band, and
//! each band meets its blocks in ascending order, as it does in a whole unit. So the sums, and their bits, are the same
//! either way.

mod plan;

use std::ops::Range;
use std::sync::Mutex;

use mie_core::{Output, Result, Sequence};
use mie_simd::Isa;

use plan::{Plan, Unit};
pub use plan::{SHORT, batches};

use crate::Threads;
use crate::padding::fill_padding;
use crate::scratch::Arena;
use crate::threads::claim;
use crate::tile::{Grid, Transposer, pieces};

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

pub struct Worker<'a, Own> {
    pub own: Own,
    transposer: Transposer<'a>,
    /// For whole units: one tile of dq, and all of dk and dv.
    dq: Grid<'a>,
    key_sums: [Grid<'a>; 2],
}

/// The sums of the bands of cut units.
pub struct Slots<'a> {
    dq: Vec<Mutex<Grid<'a>>>,
    keys: Vec<Mutex<[Grid<'a>; 2]>>,
}

pub struct Waves<'a> {
    shape: Shape<'a>,
    plan: Plan,
}

impl Shape<'_> {
    fn group(&self) -> usize {
        self.gradients[0].size(2) / self.gradients[1].size(2)
    }

    /// A sequence's tiles and keys.
    fn extents(&self, sequence: usize) -> [usize; 2] {
        let (Sequence { query, key }, block) = (self.sequences[sequence], self.block_rows);
        [query.len / block * block.div_ceil(self.tile_rows) + (query.len % block).div_ceil(self.tile_rows), key.len]
    }

    fn rows_of(&self, tile: usize, tokens: usize) -> Range<usize> {
        let per_block = self.block_rows.div_ceil(self.tile_rows);
        let block = tile / per_block * self.block_rows;
        let start = block + tile % per_block * self.tile_rows;
        start..(start + self.tile_rows).min(block + self.block_rows).min(tokens)
    }

    fn panels_per_tile(&self) -> usize {
        self.tile_rows.div_ceil(self.isa.panel_width())
    }

    /// Padding, and sequences that have only queries or only keys.
    fn fill_unreached_rows(&self) {
        for (at, view) in self.gradients.iter().enumerate() {
            let sides =
                self.sequences.iter().map(|&Sequence { query, key }| if at == 0 { [query, key] } else { [key, query] });
            fill_padding(view, sides.clone().map(|[own, _]| own), 0.0);
            for [own, _] in sides.filter(|[_, other]| other.len == 0) {
                (0..own.len).for_each(|token| own.token(view, token).fill(0.0));
            }
        }
    }

    /// Adds the terms of some tiles against `keys`. A sum starts with the block that has its first terms, and is written
    /// by the one that has its last.
    fn block(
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
                dq.rows(0..panels.len() * size).fill(0.0);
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

impl<'a> Waves<'a> {
    /// `scores` counts those of each sequence, for an average head.
    pub fn new(shape: Shape<'a>, scores: impl Fn(usize) -> f64, threads: &Threads) -> Result<Self> {
        Ok(Self { shape, plan: Plan::new(&shape, scores, threads)? })
    }

    pub fn reserve<'s, Own>(
        &self,
        arena: &mut Arena<'s>,
        own: impl Fn(&mut Arena<'s>) -> Own,
    ) -> Result<(Vec<Worker<'s, Own>>, Slots<'s>)> {
        let Self { shape: shape @ Shape { isa, gradients: [dq, dk, dv], .. }, plan } = self;
        let dq = |arena: &mut _, tiles: usize| Grid::panels(arena, *isa, tiles * shape.panels_per_tile(), dq.size(3));
        let key_sums = |arena: &mut _, keys| [dk, dv].map(|view| Grid::new(arena, keys, view.size(3)));
        let whole_keys = plan.whole.iter().map(|unit| shape.sequences[unit.sequence].key.len).max().unwrap_or(0);
        let query_slots = plan.rounds.iter().map(Vec::len).max().unwrap_or(0);
        let key_slots = plan.rounds.iter().flatten().map(|band| band.key_slots.end).max().unwrap_or(0);
        let workers = arena.each(plan.workers, |arena, _| Worker {
            own: own(arena),
            transposer: Transposer::new(arena, *isa),
            dq: dq(arena, 1),
            key_sums: key_sums(arena, whole_keys),
        })?;
        let slots = Slots {
            dq: arena.each(query_slots, |arena, _| Mutex::new(dq(arena, plan.band_tiles * shape.group())))?,
            keys: arena.each(key_slots, |arena, _| Mutex::new(key_sums(arena, plan.band_keys)))?,
        };
        Ok((workers, slots))
    }

    /// Writes all gradients. `add` adds the terms of one tile against a range of keys.
    pub fn run<Own: Send>(
        &self,
        threads: &Threads,
        (workers, slots): (&mut [Worker<Own>], &Slots),
        add: impl Fn(&mut Own, Tile, &Range<usize>, Sums) + Sync,
    ) {
        let Self { shape, plan } = self;
        shape.fill_unreached_rows();
        for round in &plan.rounds {
            for wave in 0..round.iter().map(|band| band.index + band.key_slots.len()).max().unwrap_or(0) {
                threads.run(workers, round.len(), |Worker { own, transposer, .. }, slot| {
                    let band = &round[slot];
                    let Some(key_band) = wave.checked_sub(band.index).filter(|&at| at < band.key_slots.len()) else {
                        return;
                    };
                    let [tiles, keys] = shape.extents(band.unit.sequence);
                    let tiles = band.index * plan.band_tiles..tiles.min((band.index + 1) * plan.band_tiles);
                    let keys = key_band * plan.band_keys..keys.min((key_band + 1) * plan.band_keys);
                    let (mut dq, mut key_sums) =
                        (claim(&slots.dq[slot]), claim(&slots.keys[band.key_slots.start + key_band]));
                    let add = |tile, keys: &_, sums: Sums| add(own, tile, keys, sums);
                    shape.block((band.unit, [tiles, keys]), (transposer, &mut dq, &mut key_sums), add);
                });
            }
        }
        threads.run(workers, plan.batches.len(), |Worker { own, transposer, dq, key_sums }, at| {
            for &unit in &plan.whole[plan.batches[at].clone()] {
                let add = |tile, keys: &_, sums: Sums| add(own, tile, keys, sums);
                shape.block((unit, shape.extents(unit.sequence).map(|end| 0..end)), (transposer, dq, key_sums), add);
            }
        });
    }
}
