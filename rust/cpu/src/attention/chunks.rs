//! Cuts a group's key runs into chunks, and widens each while the next is being fetched.

use mie_core::{Result, try_with_capacity};
use mie_simd::Isa;

use super::description::{Description, Form, KeyRun, KeyRuns};
use super::plan::Item;
use crate::scratch::Arena;
use crate::tile::{Grid, Lookahead};

/// A chunk of keys in f32.
pub struct Widened<'a> {
    /// `[chunk, key size + rope size]`
    pub keys: Grid<'a>,
    values: Option<Grid<'a>>,
}

impl<'a> Widened<'a> {
    pub fn new(arena: &mut Arena<'a>, form: &Form, chunk: usize) -> Self {
        let keys = Grid::new(arena, chunk, form.depth());
        Self { keys, values: (!form.shared).then(|| Grid::new(arena, chunk, form.value_size)) }
    }

    pub fn values(&self) -> &Grid<'a> {
        self.values.as_ref().unwrap_or(&self.keys)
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
        let mut count = 0;
        for (row, run) in self.runs() {
            let mut keys = widened.keys.from(row, 0);
            keys.load(isa, &run.keys);
            keys.scale(isa, [run.len(), run.keys.columns()], run.factors[0]);
            if let Some(rope) = &run.rope {
                keys.from(0, run.keys.columns()).load(isa, rope);
            }
            if let Some(values) = &mut widened.values {
                let mut values = values.from(row, 0);
                values.load(isa, &run.values);
                values.scale(isa, [run.len(), run.values.columns()], run.factors[1]);
            }
            count += run.len();
        }

        self.lists.next.clear();
        self.take(self.lists.size, true);
        lookahead.clear();
        for run in &self.lists.next {
            let values = widened.values.is_some().then_some(&run.values);
            [Some(&run.keys), run.rope.as_ref(), values].into_iter().flatten().for_each(|rows| lookahead.push(rows));
        }
        count
    }

    /// The runs of the chunk in hand, each with its first row in the chunk.
    pub fn runs(&self) -> impl Iterator<Item = (usize, &KeyRun<'a>)> {
        self.lists.current.iter().scan(0, |row, run| Some((std::mem::replace(row, *row + run.len()), run)))
    }
}
