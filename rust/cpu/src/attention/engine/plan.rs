//! Divides attention into work items.
//!
//! Rows are independent, and a group's chunks and segments follow from its key count alone. The thread count decides
//! only which rows share an item and who runs each segment, so it cannot change a bit of the result.

use std::cmp::Reverse;
use std::ops::Range;

use mie_core::{Result, try_push, try_with_capacity};
use mie_tile::{STREAMED_BYTES, Threads, pieces};

use super::description::{Description, Geometry, GroupId};
use crate::shared::keys::KeyRuns;

const MAX_TILE_ROWS: usize = 512;
/// Tiles below this fraction of a worker's share are not worth dividing.
const FINEST_SHARE: f64 = 32.0;
/// Of what is left for each worker. A batch of up to `SHORT_BATCH` multiply-adds may take it all, since every batch
/// starts with keys that nothing has fetched.
const SHARE_IN_A_BATCH: f64 = 1.0 / 3.0;
const SHORT_BATCH: f64 = 2e7;
/// Reading a byte from beyond a core's own caches takes about as long as this many multiply-adds.
const COST_PER_BYTE: f64 = 2.0;

/// The pieces in which a kind of product works.
#[derive(Debug, Clone, Copy)]
pub struct Grain {
    /// Rows: the fewest that an item may start at a multiple of, and those that work best together. Powers of two.
    pub strip: usize,
    pub panel: usize,
    /// Keys taken at a time, and the fewest in a segment.
    pub chunk: usize,
    pub segment: usize,
    /// Bounds the memory of partial results, whatever the context length.
    pub max_segments: usize,
}

impl Grain {
    fn segment_of(&self, keys: usize) -> usize {
        if keys / 2 < self.segment {
            return keys.max(1);
        }
        keys.div_ceil((keys / self.segment).min(self.max_segments)).next_multiple_of(self.chunk)
    }
}

#[derive(Debug, Clone)]
pub struct Item {
    pub group: GroupId,
    pub rows: Range<usize>,
    /// Counted along the group's runs.
    pub keys: Range<usize>,
    pub segment: usize,
    /// For one segment of a divided tile: where to leave its result.
    pub part: Option<usize>,
}

impl Item {
    /// Its keys, and how many they are.
    pub fn runs<'a>(&self, description: &'a dyn Description) -> (KeyRuns<'a>, usize) {
        (description.runs(self.group, self.keys.start), self.keys.len())
    }
}

/// The segments of a divided tile.
#[derive(Debug, Clone)]
pub struct Merge {
    pub group: GroupId,
    pub rows: Range<usize>,
    pub parts: Range<usize>,
}

#[derive(Debug, Default)]
pub struct Plan {
    pub workers: usize,
    /// The most rows and keys of an item.
    pub largest: [usize; 2],
    pub items: Vec<Item>,
    /// Items that one worker takes together, shrinking towards the end. Neighbours share keys and output pages.
    pub batches: Vec<Range<usize>>,
    /// The rows of each part.
    pub parts: Vec<usize>,
    pub merges: Vec<Merge>,
}

impl Plan {
    /// `groups` come with their rows and keys. If they repeat, they are not divided.
    pub fn new(
        geometry: &Geometry,
        (groups, repeats): (&mut [(GroupId, [usize; 2])], usize),
        grain @ Grain { strip: lanes, panel, .. }: Grain,
        threads: &Threads,
    ) -> Result<Self> {
        if groups.is_empty() {
            return Ok(Self::default());
        }
        let row_size = geometry.depth() + geometry.value_size;
        // Packing a row and writing its result take about as long as 8 keys.
        let cost =
            |rows: usize, keys: usize| (((rows + lanes - 1) & !(lanes - 1)) * row_size) as f64 * (keys + 8) as f64;
        let total: f64 = groups.iter().map(|&(_, [rows, keys])| cost(rows, keys)).sum();
        let elements = if geometry.shared { geometry.depth() } else { row_size };
        let keys: f64 = groups.iter().map(|&(_, [_, keys])| keys as f64).sum();
        let reading = keys * (elements * geometry.encoding.dtype().size()) as f64 * COST_PER_BYTE;
        let (workers, items) =
            (threads.workers_for((total + reading) * repeats as f64), try_with_capacity(groups.len())?);
        let mut plan = Self { workers, items, batches: try_with_capacity(8 * workers)?, ..Self::default() };
        let max_rows = (STREAMED_BYTES / (row_size * size_of::<f32>())).clamp(1, MAX_TILE_ROWS).next_multiple_of(panel);
        // Costliest first, but only roughly, since neighbours share keys in cache.
        groups.sort_unstable_by_key(|&(id, [rows, keys])| {
            (Reverse((rows.min(max_rows) * keys).checked_ilog2()), id.sequence, id.head, id.index)
        });

        let (mut remaining, workers) = (total, plan.workers as f64);
        let finest = total / (workers * FINEST_SHARE);
        for &(group, [rows, keys]) in &*groups {
            let segment = grain.segment_of(keys);
            // Tiny groups come by the thousand, and the divisions below would take as long as their products.
            if rows <= max_rows && (1.5 * cost(rows, keys) < finest || rows <= lanes && keys <= segment) {
                remaining -= cost(rows, keys);
                try_push(&mut plan.items, Item { group, rows: 0..rows, keys: 0..keys, segment, part: None })?;
                continue;
            }
            for tile in pieces(0..rows, rows.div_ceil(rows.div_ceil(max_rows)).next_multiple_of(panel)) {
                // Dividing keys costs a merge, and dividing rows widens the keys again. So only the last tiles are
                // divided: those that would keep one worker busy after the others have finished.
                let fair = (remaining / workers).max(finest);
                let shares = if plan.workers > 1 && repeats == 1 { 1.5 * cost(tile.len(), keys) / fair } else { 0.0 };
                remaining -= cost(tile.len(), keys);
                let segments = if shares > 1.0 { keys.div_ceil(segment).max(1) } else { 1 };
                let part_rows = tile.len().div_ceil(((shares / segments as f64).round() as usize).max(1));
                // Whole panels, or else one of the tile's narrower strips.
                let unit = part_rows.next_power_of_two().clamp(lanes, panel);
                for rows in pieces(tile, part_rows.next_multiple_of(unit)) {
                    if segments == 1 {
                        try_push(&mut plan.items, Item { group, rows, keys: 0..keys, segment, part: None })?;
                        continue;
                    }
                    let first = plan.parts.len();
                    for keys in pieces(0..keys, segment) {
                        try_push(
                            &mut plan.items,
                            Item { group, rows: rows.clone(), keys, segment, part: Some(plan.parts.len()) },
                        )?;
                        try_push(&mut plan.parts, rows.len())?;
                    }
                    try_push(&mut plan.merges, Merge { group, rows, parts: first..plan.parts.len() })?;
                }
            }
        }
        let short = SHORT_BATCH / repeats as f64;
        let (mut first, mut taken, mut remaining, per_worker) = (0, 0.0, total, workers.recip());
        for (at, item) in plan.items.iter().enumerate() {
            plan.largest = [plan.largest[0].max(item.rows.len()), plan.largest[1].max(item.keys.len())];
            taken += cost(item.rows.len(), item.keys.len());
            let next = plan.items.get(at + 1).map_or(f64::INFINITY, |next| cost(next.rows.len(), next.keys.len()));
            let share = remaining * per_worker;
            if taken + next > (share * SHARE_IN_A_BATCH).max(share.min(short)) {
                try_push(&mut plan.batches, first..at + 1)?;
                (first, taken, remaining) = (at + 1, 0.0, remaining - taken);
            }
        }
        plan.workers = plan.workers.min(plan.batches.len());
        Ok(plan)
    }
}

#[cfg(test)]
mod tests {
    use super::super::description::{DECODING_SEGMENT, Softmax};
    use super::*;

    const DECODING: Geometry = Geometry {
        encoding: mie_tile::Encoding::Bf16,
        key_size: 512,
        rope_size: 64,
        value_size: 512,
        shared: true,
        softmax: Softmax::Online { segment: DECODING_SEGMENT },
    };

    fn grain([strip, panel]: [usize; 2]) -> Grain {
        Grain { strip, panel, chunk: 96, segment: DECODING_SEGMENT, max_segments: 8 }
    }

    fn plan(sizes: &[[usize; 2]], threads: usize) -> Plan {
        plan_for([8, 16], sizes, threads)
    }

    fn plan_for(widths: [usize; 2], sizes: &[[usize; 2]], threads: usize) -> Plan {
        let mut groups: Vec<_> = sizes
            .iter()
            .enumerate()
            .map(|(index, &size)| (GroupId { sequence: 0, head: 0, index, count: 1 }, size))
            .collect();
        Plan::new(&DECODING, (&mut groups, 1), grain(widths), &Threads::new(threads, None)).unwrap()
    }

    #[test]
    fn one_decoding_sequence_fills_64_threads() {
        assert_eq!(plan(&[[128, 2048]], 64).workers, 64);
    }

    #[test]
    fn the_heads_of_one_panel_are_divided_when_the_keys_are_too_few() {
        for widths in [[4, 16], [8, 16], [16, 64]] {
            for threads in [2, 4] {
                assert_eq!(plan_for(widths, &[[64, 640]], threads).workers, threads, "{widths:?}");
            }
        }
    }

    #[test]
    fn partial_results_do_not_grow_with_the_context() {
        assert_eq!(plan(&[[64, 1 << 20]], 2).parts, plan(&[[64, 1 << 24]], 2).parts);
    }

    #[test]
    fn items_cover_every_score_once_in_the_same_segments_at_any_thread_count() {
        let sizes = [[128, 5000], [1, 0], [17, 255], [70, 513]];
        for threads in [1, 2, 7, 64] {
            let mut scores = [0; 4];
            for item in plan(&sizes, threads).items {
                assert_eq!(item.segment, grain([8, 16]).segment_of(sizes[item.group.index][1]));
                assert!(item.keys.start.is_multiple_of(item.segment));
                scores[item.group.index] += item.rows.len() * item.keys.len();
            }
            assert_eq!(scores, sizes.map(|[rows, keys]| rows * keys));
        }
    }
}
