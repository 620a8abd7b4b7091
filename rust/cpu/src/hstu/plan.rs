//! Divides HSTU's backward pass.
//!
//! A *unit* is one sequence and key head, whose five products are done in a single pass. Most units run whole. One that
//! is too large for that is cut into bands of queries and of keys, and its blocks run in waves along the antidiagonals.
//! No two blocks of a wave share a band, and each band meets its blocks in ascending order, as it does in a whole unit.
//! So the sums, and their bits, are the same either way.

use std::ops::Range;

use mie_core::ops::hstu::History;
use mie_core::{Result, try_push};

use super::scores::{CHUNK, SHORT};
use crate::Threads;

/// The most that a worker keeps of dk and dv for a whole unit.
const WHOLE_UNIT_BYTES: usize = 4 << 20;
/// Cut units run together until their sums take the larger of these.
const ROUND_BYTES: usize = 16 << 20;
const ROUND_BYTES_PER_WORKER: usize = 3 << 20;
const UNITS_PER_WORKER: usize = 3;
/// Waves take about this much longer than whole units, which leave workers idle at the end.
const COST_OF_CUTTING: f64 = 1.2;
/// In all the units of a round. A wave then has two to four blocks for each worker, on average.
const BANDS_PER_WORKER: usize = 8;

/// About how many scores of one head's `rows` the rules leave.
pub fn visible_scores(history: &History, rows: Range<usize>) -> f64 {
    if rows.is_empty() {
        return 0.0;
    }
    let keys: usize = history.visible_keys(rows.start.midpoint(rows.end)).iter().map(Range::len).sum();
    rows.len() as f64 * keys.max(1) as f64
}

/// Cuts a list of items, given by their sequences, into what a worker takes together: the heads of a short history, if
/// such are plenty, and else single items.
pub fn batches(histories: &[History], items: impl Iterator<Item = usize>, workers: usize) -> Result<Vec<Range<usize>>> {
    let (mut batches, mut last) = (Vec::<Range<usize>>::new(), None);
    for (at, sequence) in items.enumerate() {
        let joins = last.replace(sequence) == Some(sequence) && histories[sequence].spans.key.len <= SHORT;
        match batches.last_mut().filter(|_| joins && histories.len() >= workers * UNITS_PER_WORKER) {
            Some(batch) => batch.end += 1,
            None => try_push(&mut batches, at..at + 1)?,
        }
    }
    Ok(batches)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Unit {
    pub sequence: usize,
    pub key_head: usize,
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
    /// Query rows that share each chunk. It follows from the head sizes alone, since it orders the sums of dk and dv.
    pub tile_rows: usize,
    /// Costliest first.
    pub whole: Vec<Unit>,
    pub rounds: Vec<Vec<Band>>,
    pub query_band: usize,
    pub key_band: usize,
}

impl Plan {
    pub fn new(
        histories: &[History],
        [key_heads, group]: [usize; 2],
        [size, value_size]: [usize; 2],
        threads: &Threads,
    ) -> Result<Self> {
        let cost = |at: usize| {
            visible_scores(&histories[at], 0..histories[at].spans.query.len)
                * (group * (3 * size + 2 * value_size)) as f64
        };
        let total = key_heads as f64 * (0..histories.len()).map(cost).sum::<f64>();
        let (workers, key_bytes) = (threads.workers_for(total), (size + value_size) * size_of::<f32>());
        let mut plan = Self { workers, tile_rows: if size + value_size <= 128 { 128 } else { 64 }, ..Self::default() };

        let largest = (0..histories.len()).map(cost).fold(0.0, f64::max);
        let turns = (histories.len() * key_heads).div_ceil(workers);
        let is_even = (turns * workers) as f64 * largest <= total * COST_OF_CUTTING;

        let mut cut = Vec::new();
        for (sequence, History { spans, .. }) in histories.iter().enumerate() {
            if spans.query.len > 0 && spans.key.len > 0 {
                let unfair = workers > 1 && !is_even && cost(sequence) > total / (workers * UNITS_PER_WORKER) as f64;
                let list =
                    if unfair || spans.key.len * key_bytes > WHOLE_UNIT_BYTES { &mut cut } else { &mut plan.whole };
                (0..key_heads).try_for_each(|key_head| try_push(list, Unit { sequence, key_head }))?;
            }
        }
        plan.whole.sort_unstable_by(|a, b| cost(b.sequence).total_cmp(&cost(a.sequence)).then(a.cmp(b)));

        let lengths = |unit: &Unit| [histories[unit.sequence].spans.query.len, histories[unit.sequence].spans.key.len];
        let [queries, keys] = [0, 1].map(|side| cut.iter().map(|unit| lengths(unit)[side]).max().unwrap_or(1));
        let (query_bytes, most_bytes) =
            (group * size * size_of::<f32>(), ROUND_BYTES.max(workers * ROUND_BYTES_PER_WORKER));
        // As many of the costliest units as the round is worth.
        let costliest = cut.iter().map(|unit| cost(unit.sequence)).fold(1.0, f64::max);
        let worth = (cut.iter().map(|unit| cost(unit.sequence)).sum::<f64>() / costliest) as usize;
        let together = worth.min(most_bytes / (queries * query_bytes + keys * key_bytes)).max(1);
        let bands = (workers * BANDS_PER_WORKER).div_ceil(together);
        plan.query_band = queries.div_ceil(bands).next_multiple_of(plan.tile_rows);
        plan.key_band = keys.div_ceil(bands).next_multiple_of(CHUNK);
        let (mut round_bytes, mut key_slots) = (0, 0..0);
        for unit in &cut {
            let (query_bands, key_bands) =
                (lengths(unit)[0].div_ceil(plan.query_band), lengths(unit)[1].div_ceil(plan.key_band));
            let bytes = query_bands * plan.query_band * query_bytes + key_bands * plan.key_band * key_bytes;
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
