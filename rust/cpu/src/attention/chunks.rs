//! Cuts a group's key runs into chunks, and widens each while the next is being fetched.

use mie_core::{Matrix, Result, try_with_capacity};
use mie_simd::Isa;

use super::description::{Description, Geometry};
use super::plan::Item;
use crate::keys::{KeyRun, KeyRuns};
use crate::scratch::Arena;
use crate::tile::{Grid, Lookahead, prefetch_row};

/// A small L2 cache has lost the fetched rows again by the time they are widened, so the start of a run is asked for
/// once more, this many runs early.
const RUNS_AHEAD: usize = 2;

/// A chunk of keys and values, as the tile takes them.
pub struct KeyChunk<'a> {
    /// `[rows, key size + rope size]`
    pub packed: Grid<'a>,
    /// Absent if the keys serve.
    values: Option<Grid<'a>>,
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
        Self { packed, values, shared }
    }

    pub fn values(&self) -> &Grid<'a> {
        self.values.as_ref().unwrap_or(&self.packed)
    }

    /// The distinct memory that loading `run` reads.
    fn sources<'run>(&self, run: &'run KeyRun) -> impl Iterator<Item = &'run Matrix<'run>> {
        [Some(run.keys.bulk()), run.rope.as_ref(), (!self.shared).then_some(run.values.bulk())].into_iter().flatten()
    }

    fn load(&mut self, isa: Isa, row: usize, run: &KeyRun) {
        let mut keys = self.packed.from(row, 0);
        keys.load(isa, run.keys);
        if let Some(rope) = run.rope {
            keys.after(run.keys.columns()).load(isa, rope);
        }
        if let Some(values) = &mut self.values {
            values.from(row, 0).load(isa, run.values);
        }
    }
}

/// The runs of the chunk in hand, and of the one after it.
pub struct Chunks<'a> {
    /// Keys in a chunk, and so the most runs.
    size: usize,
    runs: Option<KeyRuns<'a>>,
    /// The item's keys that are not yet listed.
    remaining: usize,
    current: Vec<KeyRun<'a>>,
    next: Vec<KeyRun<'a>>,
}

impl<'a> Chunks<'a> {
    pub fn new(size: usize) -> Result<Self> {
        Ok(Self { size, runs: None, remaining: 0, current: try_with_capacity(size)?, next: try_with_capacity(size)? })
    }

    /// Goes to the start of an item's keys, and gives the runs of their first chunk.
    pub fn start(&mut self, description: &'a dyn Description, item: &Item) -> &[KeyRun<'a>] {
        (self.runs, self.remaining) = (Some(description.runs(item.group, item.keys.start)), item.keys.len());
        self.list_next();
        &self.next
    }

    fn list_next(&mut self) {
        let count = self.size.min(self.remaining);
        self.next.clear();
        self.runs.as_mut().expect("an item has started").take(count, &mut self.next);
        self.remaining -= count;
    }

    /// Widens the next chunk, queues the one after it, and gives its length.
    pub fn advance(&mut self, isa: Isa, chunk: &mut KeyChunk, lookahead: &mut Lookahead) -> usize {
        std::mem::swap(&mut self.current, &mut self.next);
        let mut count = 0;
        for (at, (row, run)) in self.runs().enumerate() {
            if let Some(later) = self.current.get(at + RUNS_AHEAD) {
                chunk.sources(later).for_each(|rows| prefetch_row(rows, 0));
            }
            chunk.load(isa, row, run);
            count += run.len();
        }

        self.list_next();
        lookahead.clear();
        for run in &self.next {
            chunk.sources(run).for_each(|rows| lookahead.push(rows));
        }
        count
    }

    /// The runs of the chunk in hand, each with its first row in the chunk.
    pub fn runs(&self) -> impl Iterator<Item = (usize, &KeyRun<'a>)> {
        self.current.iter().scan(0, |row, run| Some((std::mem::replace(row, *row + run.len()), run)))
    }
}
