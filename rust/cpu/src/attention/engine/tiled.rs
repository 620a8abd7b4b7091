//! Attention on the register tile: for each chunk of keys and each panel of query rows, scores, weights and a sum.

use std::ops::Range;

use mie_core::Result;
use mie_simd::Isa;
use mie_tile::{Arena, Combine};

use super::description::{Description, Geometry, Group, Softmax};
use super::plan::{Grain, Item};
use super::rounded::{RoundedWindow, SLIDE};
use super::sums::{Sums, panels};
use super::worker::Products;
use super::workspace::Workspace;
use crate::machine::Precision;
use crate::shared::softmax::{self, STATISTICS_ROWS};

/// A window that widens to no more than this is held whole, and so is fetched only once for both phases.
const WHOLE_WINDOW_BYTES: usize = 2 << 20;

pub struct Tiled<'a> {
    space: Workspace<'a>,
    rounded: Option<RoundedWindow<'a>>,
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
        let space = Workspace::new(arena, isa, precision, geometry, [rows, chunk], if is_rounded { SLIDE } else { 0 })?;
        Ok(Self { rounded: is_rounded.then(|| RoundedWindow::new(arena, &space)), space })
    }

    fn sums(arena: &mut Arena<'a>, isa: Isa, geometry: &Geometry, rows: usize) -> Sums<'a> {
        Sums::new(arena, isa, geometry, rows)
    }

    fn pack(&mut self, group: &Group<'a>, rows: &Range<usize>) {
        self.space.pack_queries(group, rows);
    }

    fn start(&mut self, description: &'a dyn Description, item: &Item) {
        if !self.space.chunks.resume() {
            self.space.chunks.start(item.runs(description));
        }
    }

    /// The queries and results of a group of one chunk are as large as its keys, so they are fetched too.
    fn expect(&mut self, description: &'a dyn Description, item: &Item) {
        if item.keys.end.max(item.rows.end) <= self.space.chunk {
            self.space.upcoming.clear();
            description.announce(item.group, &mut self.space.upcoming);
        } else {
            self.space.chunks.queue(item.runs(description));
        }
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
                    if masked { masks.seen(isa, &rows, space.chunks.current()) } else { (loaded, *masks) };
                // The first chunk also sets the sums.
                if seen == 0 && number > 0 {
                    continue;
                }
                let keys = seen.max(1);
                let (sizes, mut panel) = ([keys, rows.len()], sums.panel(at));
                if let Some(mask) = masks.dense {
                    let first = space.chunks.current()[0].position;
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
