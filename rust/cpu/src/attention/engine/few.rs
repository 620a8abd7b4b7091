//! Attention for groups of few rows, whose keys and values are read where they lie.

use std::ops::Range;

use mie_core::{Result, Stacked};
use mie_simd::{Isa, MAX_LANES};
use mie_tile::{Arena, FewQueries, FewSums, Grid, MAX_BLOCK, ROWS_AT_ONCE, block_for, largest_block, pieces};

use super::description::{Description, Geometry, Group, Softmax};
use super::plan::{Grain, Item};
use super::worker::Products;
use crate::machine::Precision;
use crate::shared::keys::{KeyStream, Values};
use crate::shared::softmax::{self, MAX_ROW, STATISTICS_ROWS, SUM_ROW};

/// Keys, or values, for each pass over the queries and the sums. Wide ones do not all fit L1, and the products fetch theirs.
const CHUNK_BYTES: usize = 80 << 10;
/// Keys that fill tiles of three and of four.
const WHOLE_TILES: usize = 3 * ROWS_AT_ONCE;
/// Elements of keys and values in a segment, which makes its merge a few percent of its work.
const SEGMENT_ELEMENTS: usize = 1 << 17;
/// The scores of a rounded window up to this size are kept between its two phases.
const WHOLE_WINDOW: usize = 1024;

/// Up to this size, a group is better off here than on the register tile, which widens every key and gives rows lanes.
pub fn most_rows(isa: Isa, geometry: &Geometry) -> usize {
    let (lanes, depth) = (isa.lanes(), geometry.depth());
    // Summing a score's lanes costs as much as 48 elements of depth. A row that ends inside a step is copied.
    let fewest = if depth >= 4 * lanes && depth.is_multiple_of(2 * lanes) { lanes } else { lanes / 2 };
    (depth / 16).clamp(fewest, 2 * lanes)
}

pub struct Sums<'a> {
    isa: Isa,
    /// For each block, a vector of maxima and one of sums. Lane `i` belongs to the block's row `i % block`.
    statistics: Grid<'a>,
    values: FewSums<'a>,
}

impl Sums<'_> {
    /// Each block's number and rows.
    fn blocks(&self, rows: &Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        pieces(rows.clone(), self.values.block()).enumerate()
    }

    /// Sets the state before any of `keys`. The sink counts as a key that comes before all others.
    fn start(&mut self, group: &Group, rows: &Range<usize>, keys: &Range<usize>) {
        let block = block_for(self.isa, group.queries.rows());
        self.values.clear(block);
        for (at, rows) in self.blocks(rows) {
            let mut statistics = self.statistics.panel(at, STATISTICS_ROWS);
            softmax::reset(&mut statistics);
            for (lane, row) in rows.enumerate() {
                let Some(sink) = group.sink(row).filter(|_| keys.start == 0) else { break };
                statistics.at_mut(MAX_ROW, 0)[lane..self.isa.lanes()]
                    .iter_mut()
                    .step_by(block)
                    .for_each(|max| *max = sink);
                statistics.at_mut(SUM_ROW, lane)[0] = 1.0;
            }
        }
    }

    /// The whole sum of a row of block `at`.
    fn total(&self, at: usize, row: usize) -> f32 {
        let shares = &self.statistics.at(at * STATISTICS_ROWS + SUM_ROW, 0)[..self.isa.lanes()];
        pieces(row..shares.len(), self.values.block()).map(|lanes| shares[lanes.start]).sum()
    }
}

pub struct Few<'a> {
    isa: Isa,
    geometry: Geometry,
    /// Keys that go through the second product together.
    strip: usize,
    queries: FewQueries<'a>,
    blocks: usize,
    keys: KeyStream<'a>,
    /// One block's, a vector to a row.
    scores: Grid<'a>,
    spare: Grid<'a>,
    stage: Grid<'a>,
    /// One row of a mask.
    bias: &'a mut [f32],
}

fn strip(geometry: &Geometry) -> usize {
    // It orders the sums, so it must not depend on whether the values lie in the keys.
    let row = geometry.depth().max(geometry.value_size);
    (CHUNK_BYTES / (row * geometry.encoding.dtype().size()) / WHOLE_TILES).clamp(1, 5) * WHOLE_TILES
}

impl<'a> Few<'a> {
    /// Leaves block `at`'s scores of the chunk in `self.scores`, and gives the vectors that they fill.
    fn score(&mut self, at: usize, block: usize, keys: usize) -> usize {
        let (lanes, scores) = (self.isa.lanes(), self.scores.at_mut(0, 0));
        self.queries.score(at, self.keys.keys([at, self.blocks]), keys, scores);
        let vectors = (keys * block).div_ceil(lanes);
        scores[keys * block..vectors * lanes].fill(f32::NEG_INFINITY);
        vectors
    }

    /// Joins the chunk's values to block `at`, with the weights in `self.scores`.
    fn add_values(&mut self, at: usize, keys: usize, mut factors: &[f32], sums: &mut FewSums) {
        let values = self.keys.values([at, self.blocks]);
        for keys in pieces(0..keys, self.strip) {
            let weights = &self.scores.at(0, 0)[keys.start * sums.block()..];
            sums.add(at, factors, weights, values, keys);
            factors = &[1.0; MAX_BLOCK];
        }
    }

    /// `bias` has the block's rows and the chunk's keys.
    fn weigh(&mut self, at: usize, keys: usize, bias: Option<Stacked>, sums: &mut Sums) -> (usize, softmax::PerLane) {
        let (block, statistics) = (sums.values.block(), &mut sums.statistics.panel(at, STATISTICS_ROWS));
        let vectors = self.score(at, block, keys);
        for (row, bias) in bias.iter().flat_map(|bias| (0..bias.rows()).map(|row| (row, bias.row(row)))) {
            Grid::over(self.bias).load(self.isa, bias);
            let scores = self.scores.at_mut(0, row).iter_mut().step_by(block);
            scores.zip(&self.bias[..keys]).for_each(|(score, bias)| *score += bias);
        }
        (vectors, softmax::weigh_interleaved(self.isa, &mut self.scores, vectors, block, statistics))
    }

    /// Turns the weights in `self.scores` into rounded probabilities, and joins the values.
    fn add_rounded(&mut self, at: usize, [keys, vectors]: [usize; 2], sums: &mut Sums) {
        let sizes = [vectors, self.isa.lanes()];
        let (mut totals, block) = ([0.0; MAX_LANES], sums.values.block());
        for lane in 0..self.isa.lanes() {
            totals[lane] = if lane < block { sums.total(at, lane) } else { totals[lane - block] };
        }
        softmax::normalise(self.isa, &mut self.scores, sizes, &totals, self.geometry.encoding.dtype());
        self.add_values(at, keys, &[1.0; MAX_BLOCK], &mut sums.values);
    }
}

impl<'a> Products<'a> for Few<'a> {
    type Sums = Sums<'a>;

    fn grain(isa: Isa, geometry: &Geometry) -> Grain {
        let (chunk, segment) = match geometry.softmax {
            Softmax::Online { .. } => (strip(geometry), SEGMENT_ELEMENTS / (geometry.depth() + geometry.value_size)),
            Softmax::Rounded { max_keys } => (max_keys.min(WHOLE_WINDOW).next_multiple_of(ROWS_AT_ONCE), usize::MAX),
        };
        let block = largest_block(isa);
        Grain { strip: block, panel: block, chunk, segment: segment.max(128), max_segments: 32 }
    }

    fn new(
        arena: &mut Arena<'a>,
        isa: Isa,
        _: Precision,
        geometry: &Geometry,
        [rows, keys]: [usize; 2],
    ) -> Result<Self> {
        let chunk = Self::grain(isa, geometry).chunk.min(keys.max(1).next_multiple_of(ROWS_AT_ONCE));
        let values = if geometry.shared { Values::InKeys } else { Values::Apart(geometry.value_size) };
        let sizes = [geometry.key_size, geometry.rope_size];
        Ok(Self {
            isa,
            geometry: *geometry,
            strip: strip(geometry),
            blocks: 0,
            queries: FewQueries::new(arena, isa, geometry.encoding, rows, sizes),
            keys: KeyStream::new(arena, isa, geometry.encoding, chunk, sizes, values)?,
            scores: Grid::vectors_of(arena, isa, chunk * MAX_BLOCK / isa.lanes()),
            spare: Grid::vectors_of(arena, isa, STATISTICS_ROWS),
            stage: FewSums::stage(arena, isa, geometry.value_size),
            bias: arena.slice(&[chunk]),
        })
    }

    fn sums(arena: &mut Arena<'a>, isa: Isa, geometry: &Geometry, rows: usize) -> Sums<'a> {
        let statistics = Grid::vectors_of(arena, isa, rows.div_ceil(4) * STATISTICS_ROWS);
        Sums { isa, statistics, values: FewSums::new(arena, isa, geometry.encoding, [rows, geometry.value_size]) }
    }

    fn pack(&mut self, group: &Group<'a>, rows: &Range<usize>) {
        let parts = [Some(group.queries), group.rope].map(|part| Some(part?.slice_rows(rows.clone())));
        let block = block_for(self.isa, group.queries.rows());
        self.queries.load(parts, block, group.scale);
        self.blocks = rows.len().div_ceil(block);
    }

    fn start(&mut self, description: &'a dyn Description, item: &Item) {
        if !self.keys.resume() {
            self.keys.start(item.runs(description));
        }
    }

    fn expect(&mut self, description: &'a dyn Description, item: &Item) {
        self.keys.queue(item.runs(description));
    }

    fn online(&mut self, group: &Group, rows: &Range<usize>, segment: Range<usize>, sums: &mut Sums) {
        sums.start(group, rows, &segment);
        for chunk in pieces(segment, self.keys.chunk) {
            let (keys, first) = (self.keys.advance(), group.masks.first_key + chunk.start);
            for (at, rows) in sums.blocks(rows) {
                let bias =
                    group.masks.dense.map(|mask| mask.entries.slice_rows(rows).slice_columns(first..first + keys));
                let (_, factors) = self.weigh(at, keys, bias, sums);
                self.add_values(at, keys, &factors, &mut sums.values);
            }
        }
    }

    fn merge(total: &mut Sums, later: &mut Sums, rows: usize) {
        for (at, _) in total.blocks(&(0..rows)) {
            let (old, new) =
                (&mut total.statistics.panel(at, STATISTICS_ROWS), &later.statistics.panel(at, STATISTICS_ROWS));
            let [old, new] = softmax::merge(total.isa, old, [0, total.isa.lanes()], new);
            total.values.merge(at, [&old, &new], &later.values);
        }
    }

    fn finish(&mut self, total: &mut Sums, group: &Group, rows: &Range<usize>) {
        for (at, rows) in total.blocks(rows) {
            let (mut sums, is_online) = ([0.0; MAX_BLOCK], matches!(self.geometry.softmax, Softmax::Online { .. }));
            (0..rows.len()).for_each(|row| sums[row] = total.total(at, row));
            let divisors = sums.map(|sum| if is_online && sum != 0.0 { sum } else { 1.0 });
            total.values.store(at, &divisors, &mut self.stage, group.out.slice_rows(rows.clone()));
            group.statistics.write(self.isa, rows, total.statistics.at(at * STATISTICS_ROWS + MAX_ROW, 0), &sums);
        }
    }

    fn rounded(&mut self, description: &'a dyn Description, item: &Item, _: Option<&Item>, sums: &mut Sums<'a>) {
        let (group, chunks) = (&description.group(item.group), item.keys.len().div_ceil(self.keys.chunk));
        self.start(description, item);
        self.pack(group, &item.rows);
        sums.start(group, &item.rows, &item.keys);
        for _ in 0..chunks {
            let keys = self.keys.advance();
            for (at, _) in sums.blocks(&item.rows) {
                let (vectors, _) = self.weigh(at, keys, None, sums);
                if chunks == 1 {
                    self.add_rounded(at, [keys, vectors], sums);
                }
            }
        }
        if chunks > 1 {
            self.start(description, item);
            for _ in 0..chunks {
                let (keys, block, lanes) = (self.keys.advance(), sums.values.block(), self.isa.lanes());
                for (at, _) in sums.blocks(&item.rows) {
                    // The maximum is final already, and the real sum must not count these keys again.
                    let maxima = sums.statistics.at(at * STATISTICS_ROWS + MAX_ROW, 0);
                    self.spare.at_mut(MAX_ROW, 0)[..lanes].copy_from_slice(&maxima[..lanes]);
                    let vectors = self.score(at, block, keys);
                    softmax::weigh_interleaved(self.isa, &mut self.scores, vectors, block, &mut self.spare);
                    self.add_rounded(at, [keys, vectors], sums);
                }
            }
        }
        self.finish(sums, group, &item.rows);
    }
}
