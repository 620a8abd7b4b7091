//! Which units run whole, and the bands and rounds of the others.

use std::ops::Range;

use mie_core::{Result, try_push};
use mie_tile::Threads;

use super::shape::{Shape, Unit};

/// The heads of a sequence of up to this many keys run one after another, so that each can fetch the rows of the next.
pub const SHORT: usize = 128;
/// Cut units run together until their sums take the larger of these.
const ROUND_BYTES: usize = 16 << 20;
const ROUND_BYTES_PER_WORKER: usize = 3 << 20;
const UNITS_PER_WORKER: usize = 3;
/// Waves take about this much longer than whole units, which leave workers idle at the end.
const COST_OF_CUTTING: f64 = 1.2;
/// In all the units of a round. A wave then has two to four blocks for each worker, on average.
const BANDS_PER_WORKER: usize = 8;

/// Cuts a list of items, each given by its sequence and that one's keys, into what a worker takes together: the heads of
/// a short sequence, if `sequences` are plenty, and else single items.
pub fn batches(items: impl Iterator<Item = [usize; 2]>, sequences: usize, workers: usize) -> Result<Vec<Range<usize>>> {
    let (mut batches, mut last) = (Vec::<Range<usize>>::new(), None);
    for (at, [sequence, keys]) in items.enumerate() {
        let joins = last.replace(sequence) == Some(sequence) && keys <= SHORT;
        match batches.last_mut().filter(|_| joins && sequences >= workers * UNITS_PER_WORKER) {
            Some(batch) => batch.end += 1,
            None => try_push(&mut batches, at..at + 1)?,
        }
    }
    Ok(batches)
}

/// One query band of a cut unit. Its number in the round is the slot of its dq.
#[derive(Debug, Clone)]
pub struct Band {
    pub unit: Unit,
    pub index: usize,
    /// The slots of dk and dv, one for each of the unit's key bands.
    pub key_slots: Range<usize>,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub workers: usize,
    /// Costliest first.
    pub whole: Vec<Unit>,
    pub batches: Vec<Range<usize>>,
    pub rounds: Vec<Vec<Band>>,
    /// The sizes of the bands.
    pub band_tiles: usize,
    pub band_keys: usize,
}

impl Plan {
    pub fn new(shape: &Shape, scores: impl Fn(usize) -> f64, threads: &Threads) -> Result<Self> {
        let &Shape { isa, sequences, gradients: [_, dk, dv], .. } = shape;
        let (key_heads, group, size, value_size) = (dk.size(2), shape.group(), dk.size(3), dv.size(3));
        let cost = |at: usize| scores(at) * (group * (3 * size + 2 * value_size)) as f64;
        let total = key_heads as f64 * (0..sequences.len()).map(cost).sum::<f64>();
        let (workers, key_bytes) = (threads.workers_for(total), (size + value_size) * size_of::<f32>());
        let mut plan = Self { workers, ..Self::default() };

        let largest = (0..sequences.len()).map(cost).fold(0.0, f64::max);
        let turns = (sequences.len() * key_heads).div_ceil(workers);
        let is_even = (turns * workers) as f64 * largest <= total * COST_OF_CUTTING;

        let mut cut = Vec::new();
        for (sequence, spans) in sequences.iter().enumerate() {
            if spans.query.len > 0 && spans.key.len > 0 {
                let unfair = workers > 1 && !is_even && cost(sequence) > total / (workers * UNITS_PER_WORKER) as f64;
                let list =
                    if unfair || spans.key.len * key_bytes > shape.whole_bytes { &mut cut } else { &mut plan.whole };
                (0..key_heads).try_for_each(|key_head| try_push(list, Unit { sequence, key_head }))?;
            }
        }
        plan.whole.sort_unstable_by(|a, b| cost(b.sequence).total_cmp(&cost(a.sequence)).then(a.cmp(b)));
        let whole = plan.whole.iter().map(|unit| [unit.sequence, sequences[unit.sequence].key.len]);
        plan.batches = batches(whole, sequences.len(), workers)?;

        let extents = |unit: &Unit| shape.extents(unit.sequence);
        let [tiles, keys] = [0, 1].map(|side| cut.iter().map(|unit| extents(unit)[side]).max().unwrap_or(1));
        let tile_bytes = group * shape.panels_per_tile() * isa.panel_width() * size * size_of::<f32>();
        let most_bytes = ROUND_BYTES.max(workers * ROUND_BYTES_PER_WORKER);
        // As many of the costliest units as the round is worth.
        let costliest = cut.iter().map(|unit| cost(unit.sequence)).fold(1.0, f64::max);
        let worth = (cut.iter().map(|unit| cost(unit.sequence)).sum::<f64>() / costliest) as usize;
        let together = worth.min(most_bytes / (tiles * tile_bytes + keys * key_bytes)).max(1);
        let bands = (workers * BANDS_PER_WORKER).div_ceil(together);
        plan.band_tiles = tiles.div_ceil(bands);
        plan.band_keys = keys.div_ceil(bands).next_multiple_of(shape.chunk);
        let (mut round_bytes, mut key_slots) = (0, 0..0);
        for unit in &cut {
            let [tiles, keys] = extents(unit);
            let (query_bands, key_bands) = (tiles.div_ceil(plan.band_tiles), keys.div_ceil(plan.band_keys));
            let bytes = query_bands * plan.band_tiles * tile_bytes + key_bands * plan.band_keys * key_bytes;
            if plan.rounds.is_empty() || round_bytes + bytes > most_bytes {
                try_push(&mut plan.rounds, Vec::new())?;
                (round_bytes, key_slots) = (0, 0..0);
            }
            (round_bytes, key_slots) = (round_bytes + bytes, key_slots.end..key_slots.end + key_bands);
            let round = plan.rounds.last_mut().expect("pushed above");
            (0..query_bands)
                .try_for_each(|index| try_push(round, Band { unit: *unit, index, key_slots: key_slots.clone() }))?;
        }
        Ok(plan)
    }
}
