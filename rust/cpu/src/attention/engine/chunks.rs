//! Widens a chunk of keys while the next is being fetched.

use mie_core::Matrix;
use mie_simd::Isa;
use mie_tile::{Arena, Grid, Lookahead, Rows, prefetch_row};

use super::description::Geometry;
use crate::shared::keys::KeyRun;

/// A small L2 cache has lost the fetched rows again by the time they are widened, so the start of a run is asked for
/// once more, this many runs early.
const RUNS_AHEAD: usize = 2;

/// A chunk of keys and values, as the tile takes them.
pub struct KeyChunk<'a> {
    /// `[rows, key size + rope size]`
    pub packed: Grid<'a>,
    /// Absent if the keys serve.
    values: Option<Grid<'a>>,
    /// The keys as f32, if those are wanted and `packed` is not.
    wide: Option<Grid<'a>>,
    /// Whether values come from the keys' memory.
    shared: bool,
}

impl<'a> KeyChunk<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa, geometry: &Geometry, rows: usize, narrow_values: bool) -> Self {
        let (packing, Geometry { shared, value_size, .. }) = (geometry.packing(isa), *geometry);
        let packed = packing.rows(arena, rows, geometry.depth());
        let values = match (narrow_values, shared) {
            (true, _) => (!shared).then(|| packing.rows(arena, rows, value_size)),
            (false, true) => packing.wide_rows(arena, rows, value_size),
            (false, false) => Some(Grid::new(arena, rows, value_size)),
        };
        Self { packed, values, wide: None, shared }
    }

    /// Makes [`Self::wide`] hold f32 whatever the packing.
    pub fn keep_wide(&mut self, arena: &mut Arena<'a>, isa: Isa, geometry: &Geometry, rows: usize) {
        self.wide = geometry.packing(isa).wide_rows(arena, rows, geometry.depth());
    }

    pub fn wide(&self) -> &Grid<'a> {
        self.wide.as_ref().unwrap_or(&self.packed)
    }

    pub fn values(&self) -> &Grid<'a> {
        self.values.as_ref().unwrap_or(&self.packed)
    }

    /// Visits the distinct memory that loading `run` reads.
    #[inline(always)]
    fn sources(&self, run: &KeyRun, mut visit: impl FnMut(&Matrix)) {
        let values = (!self.shared).then_some(&run.values);
        visit(&run.keys.values());
        run.rope.as_ref().map(&mut visit);
        run.keys.scales().map(&mut visit);
        values.inspect(|values| visit(&values.values())).and_then(Rows::scales).map(visit);
    }

    fn load(&mut self, isa: Isa, row: usize, run: &KeyRun) {
        let load_keys = |mut keys: Grid| {
            keys.load_rows(isa, &run.keys);
            if let Some(rope) = run.rope {
                keys.after(run.keys.columns()).load(isa, rope);
            }
        };
        load_keys(self.packed.from(row, 0));
        if let Some(wide) = &mut self.wide {
            load_keys(wide.from(row, 0));
        }
        if let Some(values) = &mut self.values {
            values.from(row, 0).load(isa, run.values);
        }
    }

    /// Widens the `current` runs, queues the `next`, and counts the keys in hand.
    pub fn take(&mut self, isa: Isa, current: &[KeyRun], next: &[KeyRun], lookahead: &mut Lookahead) -> usize {
        let mut count = 0;
        for (at, run) in current.iter().enumerate() {
            if let Some(later) = current.get(at + RUNS_AHEAD) {
                self.sources(later, |rows| prefetch_row(rows, 0));
            }
            self.load(isa, count, run);
            count += run.len();
        }
        lookahead.clear();
        next.iter().for_each(|run| self.sources(run, |rows| lookahead.push(rows)));
        count
    }
}
