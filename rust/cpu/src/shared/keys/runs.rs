//! Runs of adjacent rows that are taken a chunk at a time.

use std::convert::identity;
use std::ops::{ControlFlow, Range};

use mie_core::{Cache, Matrix, Parts, Span, Tensor};
use mie_simd::inlined;
use mie_tile::Rows;

/// Keys that are adjacent in memory and in their sequence.
#[derive(Clone, Copy)]
pub struct KeyRun<'a> {
    pub keys: Rows<'a>,
    pub rope: Option<Matrix<'a>>,
    pub values: Rows<'a>,
    /// Of the first key. Only masks and sliding windows read it.
    pub position: usize,
}

impl<'a> KeyRun<'a> {
    #[inline]
    pub fn new(keys: impl Into<Rows<'a>>, values: impl Into<Rows<'a>>) -> Self {
        Self { keys: keys.into(), rope: None, values: values.into(), position: 0 }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn positions(&self) -> Range<usize> {
        self.position..self.position + self.len()
    }

    #[inline]
    pub fn slice(&self, rows: Range<usize>) -> Self {
        Self {
            keys: self.keys.slice(rows.clone()),
            rope: self.rope.map(|rope| rope.slice_rows(rows.clone())),
            position: self.position + rows.start,
            values: self.values.slice(rows),
        }
    }
}

/// One head of a sequence's keys, with their rope and values, which lie as the keys do.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    pub keys: &'a Cache<'a>,
    /// Absent if the keys serve.
    pub values: Option<&'a Parts<'a>>,
    /// Whether the keys' scales are left for the caller to apply.
    pub unscaled: bool,
    pub span: Span,
    pub head: usize,
}

impl<'a> Stored<'a> {
    /// Rows that are both keys and values.
    pub fn shared(keys: &'a Cache<'a>, span: Span, head: usize) -> Self {
        Self { keys, values: None, unscaled: false, span, head }
    }

    #[inline(always)]
    pub(super) fn run(&self, item: usize, tokens: Range<usize>, position: usize) -> KeyRun<'a> {
        let rows = identity(inlined!(|view: &Tensor<'a>| view.head_rows(item, self.head).slice_rows(tokens.clone())));
        let scaled = identity(inlined!(|parts: &Parts<'a>| match &parts.scale {
            Some(scale) if !self.unscaled => Rows::scaled(rows(&parts.rows), rows(scale)),
            _ => rows(&parts.rows).into(),
        }));
        let keys = scaled(self.keys);
        KeyRun { keys, rope: self.keys.rope.as_ref().map(rows), values: self.values.map_or(keys, scaled), position }
    }
}

/// A list that keys are appended to.
pub trait Sink<'a> {
    fn clear(&mut self);
    fn push_run(&mut self, run: &KeyRun<'a>);
    /// Takes an item and a token for each key.
    fn push_picked(&mut self, stored: &Stored<'a>, places: &[[usize; 2]]);
}

impl<'a> Sink<'a> for Vec<KeyRun<'a>> {
    fn clear(&mut self) {
        Vec::clear(self);
    }

    fn push_run(&mut self, run: &KeyRun<'a>) {
        self.push(*run);
    }

    fn push_picked(&mut self, stored: &Stored<'a>, places: &[[usize; 2]]) {
        self.extend(places.iter().map(|&[item, token]| stored.run(item, token..token + 1, 0)));
    }
}

pub trait Runs<'a> {
    /// Appends the next `count` keys.
    fn take(&mut self, count: usize, sink: &mut dyn Sink<'a>);
}

pub type KeyRuns<'a> = Box<dyn Runs<'a> + Send + 'a>;

/// `runs`, but for their first `skipped` keys.
pub fn key_runs<'a>(runs: impl Iterator<Item = KeyRun<'a>> + Send + 'a, skipped: usize) -> KeyRuns<'a> {
    let mut cursor = Box::new(Cursor { runs, rest: None });
    cursor.each(skipped, drop);
    cursor
}

/// The `count` keys of `first`, and then those of `second`.
pub fn joined<'a>(first: KeyRuns<'a>, count: usize, second: KeyRuns<'a>) -> KeyRuns<'a> {
    Box::new(Joined { parts: [first, second], left_in_first: count })
}

struct Joined<'a> {
    parts: [KeyRuns<'a>; 2],
    left_in_first: usize,
}

impl<'a> Runs<'a> for Joined<'a> {
    fn take(&mut self, count: usize, sink: &mut dyn Sink<'a>) {
        let first = count.min(self.left_in_first);
        self.left_in_first -= first;
        self.parts[0].take(first, sink);
        self.parts[1].take(count - first, sink);
    }
}

struct Cursor<'a, I> {
    runs: I,
    /// What is left of a run that the last chunk ended in.
    rest: Option<KeyRun<'a>>,
}

impl<'a, I: Iterator<Item = KeyRun<'a>>> Cursor<'a, I> {
    fn each(&mut self, mut count: usize, mut take: impl FnMut(KeyRun<'a>)) {
        if count == 0 {
            return;
        }
        let Self { runs, rest } = self;
        let first = rest.take();
        let mut step = |run: KeyRun<'a>| {
            let taken = count.min(run.len());
            if taken < run.len() {
                *rest = Some(run.slice(taken..run.len()));
            }
            take(run.slice(0..taken));
            count -= taken;
            if count == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let is_done = first.is_some_and(|run| step(run).is_break()) || runs.try_for_each(step).is_break();
        assert!(is_done, "fewer keys than the plan counted");
    }
}

impl<'a, I: Iterator<Item = KeyRun<'a>>> Runs<'a> for Cursor<'a, I> {
    fn take(&mut self, count: usize, sink: &mut dyn Sink<'a>) {
        self.each(count, |run| sink.push_run(&run));
    }
}
