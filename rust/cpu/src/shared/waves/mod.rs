//! Gradients through tiles of queries and ranges of keys: dq, dk and dv in one pass over the scores.
//!
//! A *unit* is one sequence and key head. Most units run whole. One that is too large for that is cut into bands of
//! queries and of keys, and its blocks run in waves along the antidiagonals. No two blocks of a wave share a band, and
//! each band meets its blocks in ascending order, as it does in a whole unit. So the sums, and their bits, are the same
//! either way.

mod plan;
mod shape;

use std::ops::Range;
use std::sync::Mutex;

use mie_core::Result;
use mie_tile::{Arena, Grid, Threads, Transposer, claim};
use plan::Plan;
pub use plan::{SHORT, batches};
pub use shape::{Shape, Sums, Tile};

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
