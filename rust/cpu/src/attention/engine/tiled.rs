//! Attention on the register tile: for each chunk of keys and each panel of query rows, scores, weights and a sum.

use std::ops::Range;

use mie_core::{DType, Result};
use mie_simd::Isa;

use super::chunks::KeyChunk;
use super::description::{Description, Geometry, Group, Softmax};
use super::plan::{Grain, Item};
use super::rounded::{RoundedWindow, SLIDE};
use super::sums::{Sums, panels};
use super::worker::Products;
use crate::Precision;
use crate::keys::Chunks;
use crate::scratch::Arena;
use crate::softmax::{self, MAX_ROW, STATISTICS_ROWS, SUM_ROW};
use crate::tile::{Combine, Grid, Lookahead, Panels, Product, Stack, Transposer, Weights, multiply, multiply_masked};

/// A window that widens to no more than this is held whole, and so is fetched only once for both phases.
const WHOLE_WINDOW_BYTES: usize = 2 << 20;

pub struct Tiled<'a> {
    space: Workspace<'a>,
    rounded: Option<RoundedWindow<'a>>,
}

/// The operands in hand, and the steps that every kind of softmax takes with them.
pub struct Workspace<'a> {
    pub isa: Isa,
    pub geometry: Geometry,
    pub chunk: usize,
    transposer: Transposer<'a>,
    pub lookahead: Lookahead<'a>,
    queries: Panels<'a>,
    pub chunks: Chunks<'a>,
    pub keys: KeyChunk<'a>,
    fast: Option<Fast<'a>>,
    /// Both one panel of `chunk` rows.
    pub scores: Grid<'a>,
    pub spare: Grid<'a>,
}

/// The operands of a second product in bf16.
struct Fast<'a> {
    values: Stack<'a>,
    weights: Stack<'a>,
    /// Only for a masked chunk. If it holds a NaN to hide, its product is the exact one.
    wide_values: Grid<'a>,
}

impl<'a> Products<'a> for Tiled<'a> {
    type Sums = Sums<'a>;

    fn grain(isa: Isa, geometry: &Geometry) -> Grain {
        let usual = if geometry.depth() <= 256 { 128 } else { 96 };
        let (chunk, segment) = match geometry.softmax {
            Softmax::Online { segment } => (usual, segment),
            Softmax::Rounded { max_keys } => {
                let is_whole = max_keys * geometry.depth().max(128) * size_of::<f32>() <= WHOLE_WINDOW_BYTES;
                (if is_whole { max_keys } else { usual }, usize::MAX)
            }
        };
        Grain { strip: isa.lanes(), panel: isa.panel_width(), chunk, segment, max_segments: 8 }
    }

    fn new(
        arena: &mut Arena<'a>,
        isa: Isa,
        precision: Precision,
        geometry: &Geometry,
        [rows, _]: [usize; 2],
    ) -> Result<Self> {
        let (is_rounded, chunk) =
            (matches!(geometry.softmax, Softmax::Rounded { .. }), Self::grain(isa, geometry).chunk);
        let fast = geometry.rounded_packing(isa, precision).map(|packing| Fast {
            values: Stack::new(arena, packing, chunk, geometry.value_size),
            weights: Stack::new(arena, packing, chunk, isa.panel_width()),
            wide_values: Grid::new(arena, chunk, geometry.value_size),
        });
        let space = Workspace {
            isa,
            geometry: *geometry,
            chunk,
            transposer: Transposer::new(arena, isa),
            lookahead: Lookahead::new(arena, 5 * chunk),
            queries: geometry.packing(isa).panels(arena, rows, geometry.depth()),
            chunks: Chunks::new(chunk)?,
            keys: KeyChunk::new(arena, isa, geometry, if is_rounded { chunk + SLIDE } else { chunk }, fast.is_some()),
            fast,
            scores: Grid::panels(arena, isa, 1, chunk),
            spare: Grid::panels(arena, isa, 1, chunk),
        };
        Ok(Self { rounded: is_rounded.then(|| RoundedWindow::new(arena, &space)), space })
    }

    fn sums(arena: &mut Arena<'a>, isa: Isa, geometry: &Geometry, rows: usize) -> Sums<'a> {
        Sums::new(arena, isa, geometry, rows)
    }

    fn start(&mut self, description: &'a dyn Description, group: &Group<'a>, item: &Item) {
        self.space.chunks.start(item.runs(description));
        self.space.pack_queries(group, &item.rows);
    }

    fn online(&mut self, group: &Group, rows: &Range<usize>, segment: Range<usize>, sums: &mut Sums) {
        let (space, masks) = (&mut self.space, &group.masks);
        let isa = space.isa;
        sums.start(group, rows, &segment);
        for number in 0..segment.len().div_ceil(space.chunk) {
            let loaded = space.advance();
            let masked = masks.is_any() && space.chunks.runs().any(|(_, run)| masks.may_hide(rows, run));
            let skip_zero = space.prepare_values(loaded, masked);

            for (at, rows) in panels(isa, rows) {
                let (seen, masks) =
                    if masked { masks.seen(isa, &rows, &space.chunks.current) } else { (loaded, *masks) };
                // The first chunk also sets the sums.
                if seen == 0 && number > 0 {
                    continue;
                }
                let keys = seen.max(1);
                let (sizes, mut panel) = ([keys, rows.len()], sums.panel(at));
                if let Some(mask) = masks.dense {
                    let first = space.chunks.current[0].position;
                    space.lookahead.push_all(mask.entries.slice_rows(rows.clone()).slice_columns(first..first + keys));
                }
                space.score(0, at, sizes);
                for (row, run) in space.chunks.runs().take_while(|&(row, _)| masked && row < keys) {
                    let (run, spare) =
                        (&run.slice(0..run.len().min(keys - row)), (&mut space.transposer, &mut space.spare));
                    masks.apply(isa, &rows, run, &mut space.scores.from(row, 0), spare);
                }
                let rescale = softmax::weigh(isa, &mut space.scores, sizes, &mut panel);
                if let Some(dropout) = &masks.dropout {
                    for (row, run) in space.chunks.runs() {
                        dropout.apply(&rows, &run.slice(0..run.len().min(keys - row)), &mut space.scores.from(row, 0));
                    }
                }
                let combine = if number == 0 { Combine::Overwrite } else { Combine::Rescale(&rescale) };
                space.add_values(sizes, skip_zero, combine, &mut panel.from(STATISTICS_ROWS, 0));
            }
        }
    }

    fn merge(total: &mut Sums, later: &mut Sums, rows: usize) {
        total.merge(later, rows);
    }

    fn finish(&mut self, total: &mut Sums, group: &Group, rows: &Range<usize>) {
        self.space.finish(total, group, rows);
    }

    fn rounded(&mut self, description: &'a dyn Description, item: &Item, next: Option<&Item>, sums: &mut Sums) {
        self.rounded.as_mut().expect("a rounded softmax").run(&mut self.space, description, item, next, sums);
    }
}

impl Workspace<'_> {
    pub fn pack_queries(&mut self, group: &Group, rows: &Range<usize>) {
        for (at, rows) in panels(self.isa, rows) {
            for (first, part) in [(0, Some(group.queries)), (self.geometry.key_size, group.rope)] {
                if let Some(part) = part {
                    self.queries.load(&mut self.transposer, [at, first], part.slice_rows(rows.clone()), group.scale);
                }
            }
        }
    }

    /// Widens the next chunk, and gives its length.
    pub fn advance(&mut self) -> usize {
        self.chunks.advance();
        self.keys.take(self.isa, &self.chunks.current, &self.chunks.next, &mut self.lookahead)
    }

    /// Readies the chunk's values, and says whether weights of 0 must be left out of their product.
    fn prepare_values(&mut self, keys: usize, masked: bool) -> Option<Weights> {
        let (sizes, mut values) = ([keys, self.geometry.value_size], self.keys.values());
        if let Some(fast) = &mut self.fast {
            fast.values.load(values, sizes);
            for (row, run) in self.chunks.runs().take_while(|_| masked) {
                fast.wide_values.from(row, 0).load(self.isa, run.values);
            }
            values = &fast.wide_values;
        }
        (masked && values.has_non_finite(self.isa, sizes)).then_some(Weights::Right)
    }

    /// Leaves in `self.scores` those of the keys from row `first` on against panel `at`. `sizes` count keys and lanes.
    pub fn score(&mut self, first: usize, at: usize, sizes: [usize; 2]) {
        let keys = self.keys.packed.from(first, 0);
        let operands = self.queries.product(at, &keys, sizes);
        multiply(self.isa, operands, Combine::Overwrite, &mut self.scores, &mut self.lookahead);
    }

    /// Joins the chunk's values to `sums`, with the weights in `self.scores`.
    pub fn add_values(
        &mut self,
        [keys, lanes]: [usize; 2],
        skip_zero: Option<Weights>,
        combine: Combine,
        sums: &mut Grid,
    ) {
        let (values, weights) = match (&mut self.fast, skip_zero) {
            (None, _) => (self.keys.values(), &self.scores),
            (Some(fast), Some(_)) => (&fast.wide_values, &self.scores),
            (Some(fast), None) => {
                fast.weights.load(&self.scores, [keys, lanes]);
                (fast.values.operand(self.keys.values()), fast.weights.operand(&self.scores))
            }
        };
        let operands = Product::transposed(values, weights, [self.geometry.value_size, keys, lanes]);
        multiply_masked(self.isa, operands, skip_zero, combine, sums, &mut self.lookahead);
    }

    pub fn finish(&mut self, total: &mut Sums, group: &Group, rows: &Range<usize>) {
        for (at, rows) in panels(self.isa, rows) {
            let mut panel = total.panel(at);
            let (statistics, mut values) = panel.split(STATISTICS_ROWS);
            if let Softmax::Online { .. } = self.geometry.softmax {
                let sizes = [self.geometry.value_size, rows.len()];
                softmax::normalise(self.isa, &mut values, sizes, statistics.at(SUM_ROW, 0), DType::F32);
            }
            self.transposer.store(&mut values, group.out.slice_rows(rows.clone()));
            group.statistics.write(self.isa, rows, statistics.at(MAX_ROW, 0), statistics.at(SUM_ROW, 0));
        }
    }
}
