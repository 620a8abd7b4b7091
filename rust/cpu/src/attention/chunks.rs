//! Cuts a group's key runs into chunks, and widens each while the next is being fetched.

use std::ops::Range;

use mie_core::{Matrix, Result, try_with_capacity};
use mie_simd::Isa;

use super::description::{Description, Form, KeyRun, KeyRuns, Softmax};
use super::plan::Item;
use crate::scratch::Arena;
use crate::tile::{Format, Grid, Lookahead, prefetch_row};

/// Positions that a window can slide before it is widened afresh.
const SLIDE: usize = 32;
/// A small L2 cache has lost the fetched rows again by the time they are widened, so the start of a run is asked for
/// once more, this many runs early.
const RUNS_AHEAD: usize = 2;

/// A chunk of keys, as the tile takes them.
pub struct Widened<'a> {
    /// `[chunk, key size + rope size]`
    keys: Grid<'a>,
    /// Absent if the keys serve.
    values: Option<Grid<'a>>,
    /// Whether values come from the keys' memory.
    shared: bool,
    /// The row at which the chunk in hand starts.
    first: usize,
    /// For sliding windows: the sequence and positions that the rows hold, and how many there is room for.
    held: (usize, Range<usize>),
    capacity: usize,
}

impl<'a> Widened<'a> {
    pub fn new(arena: &mut Arena<'a>, form: &Form, format: Format, chunk: usize) -> Self {
        let capacity = if let Softmax::Rounded { .. } = form.softmax { chunk + SLIDE } else { chunk };
        let keys = Grid::operand(arena, format, capacity, form.depth());
        let values = (!form.shared || format == Format::Pairs).then(|| Grid::new(arena, capacity, form.value_size));
        Self { keys, values, shared: form.shared, first: 0, held: (0, 0..0), capacity }
    }

    pub fn keys(&mut self) -> Grid<'_> {
        self.keys.from(self.first, 0)
    }

    pub fn values(&mut self) -> Grid<'_> {
        self.values.as_mut().unwrap_or(&mut self.keys).from(self.first, 0)
    }

    /// The values of the window in hand, in the keys' format.
    pub fn window_values(&mut self) -> Grid<'_> {
        match &mut self.values {
            Some(values) => values.from(0, 0).holding(Format::Pairs),
            None => self.keys.from(self.first, 0),
        }
    }

    /// The distinct memory that loading `run` reads.
    fn sources<'run>(&self, run: &'run KeyRun) -> impl Iterator<Item = &'run Matrix<'run>> {
        [Some(&run.keys), run.rope.as_ref(), (!self.shared).then_some(&run.values)].into_iter().flatten()
    }

    fn load(&mut self, isa: Isa, row: usize, run: &KeyRun) {
        let mut keys = self.keys.from(row, 0);
        keys.load(isa, &run.keys);
        keys.scale(isa, [run.len(), run.keys.columns()], run.factors[0]);
        if let Some(rope) = &run.rope {
            keys.from(0, keys.format().slots(run.keys.columns())).load(isa, rope);
        }
        if let Some(values) = &mut self.values {
            let mut values = values.from(row, 0);
            values.load(isa, &run.values);
            values.scale(isa, [run.len(), run.values.columns()], run.factors[1]);
        }
    }

    /// Takes up a whole window of `keys` consecutive positions. Of one that has only slid on, just the new rows are read.
    pub fn slide(&mut self, isa: Isa, sequence: usize, runs: KeyRuns, sizes @ [keys, _]: [usize; 2]) {
        assert!(self.shared);
        let mut runs = runs.peekable();
        let Some(start) = runs.peek().map(|run| run.position) else { return };
        let (held_sequence, held) = &self.held;
        if *held_sequence != sequence || !held.contains(&start) || start + keys > held.start + self.capacity {
            self.held = (sequence, start..start);
        }
        self.first = start - self.held.1.start;
        for run in runs {
            let new = run.slice(self.held.1.end.saturating_sub(run.position).min(run.len())..run.len());
            if new.len() > 0 {
                self.keys.from(self.held.1.len(), 0).load(isa, &new.keys);
                self.held.1.end += new.len();
            }
        }
        if let Some(values) = &mut self.values {
            // Afresh, since each step changes which rows are partners.
            values.from(0, 0).holding(Format::Pairs).pair_rows(isa, &self.keys.from(self.first, 0), sizes);
        }
    }
}

/// The runs of the chunk in hand, and of the one after it.
pub struct RunLists<'a> {
    /// Keys in a chunk, and so the most runs.
    size: usize,
    current: Vec<KeyRun<'a>>,
    next: Vec<KeyRun<'a>>,
}

impl RunLists<'_> {
    pub fn new(size: usize) -> Result<Self> {
        Ok(Self { size, current: try_with_capacity(size)?, next: try_with_capacity(size)? })
    }
}

pub struct Chunks<'a, 'lists> {
    runs: KeyRuns<'a>,
    /// What is left of a run that the last chunk ended in.
    rest: Option<KeyRun<'a>>,
    remaining: usize,
    lists: &'lists mut RunLists<'a>,
}

impl<'a, 'lists> Chunks<'a, 'lists> {
    pub fn new(description: &'a dyn Description, item: &Item, lists: &'lists mut RunLists<'a>) -> Self {
        lists.next.clear();
        let mut chunks = Self { runs: description.runs(item.group), rest: None, remaining: item.keys.end, lists };
        chunks.take(item.keys.start, false);
        chunks.take(chunks.lists.size, true);
        chunks
    }

    fn take(&mut self, count: usize, keep: bool) {
        let end = self.remaining.saturating_sub(count);
        while self.remaining > end {
            let mut run = self.rest.take().or_else(|| self.runs.next()).expect("as many keys as the plan counted");
            let wanted = self.remaining - end;
            if wanted < run.len() {
                self.rest = Some(run.slice(wanted..run.len()));
                run = run.slice(0..wanted);
            }
            self.remaining -= run.len();
            if keep {
                self.lists.next.push(run);
            }
        }
    }

    /// Widens the next chunk, queues the one after it, and gives its length.
    pub fn advance(&mut self, isa: Isa, widened: &mut Widened, lookahead: &mut Lookahead) -> usize {
        std::mem::swap(&mut self.lists.current, &mut self.lists.next);
        (widened.first, widened.held.1) = (0, 0..0);
        let mut count = 0;
        for (at, (row, run)) in self.runs().enumerate() {
            if let Some(later) = self.lists.current.get(at + RUNS_AHEAD) {
                widened.sources(later).for_each(|rows| prefetch_row(rows, 0));
            }
            widened.load(isa, row, run);
            count += run.len();
        }

        self.lists.next.clear();
        self.take(self.lists.size, true);
        lookahead.clear();
        for run in &self.lists.next {
            widened.sources(run).for_each(|rows| lookahead.push(rows));
        }
        count
    }

    /// The runs of the chunk in hand, each with its first row in the chunk.
    pub fn runs(&self) -> impl Iterator<Item = (usize, &KeyRun<'a>)> {
        self.lists.current.iter().scan(0, |row, run| Some((std::mem::replace(row, *row + run.len()), run)))
    }
}
