//! Gradients through lists of keys, in rounds of two passes.
//!
//! The first pass runs over lists: it finishes the queries' gradients, and keeps what the keys' need, sorted by owner.
//! The second runs over *owners*, each of which has some rows of the keys' gradient and adds their terms in the order
//! of list and slot. No sum is shared between threads, so the bits do not depend on how many there are.

use std::ops::Range;
use std::sync::{Mutex, RwLock};

use mie_core::{Result, Span, try_collect, try_with_capacity};
use mie_tile::{Arena, Grid, Lookahead, Scratch, claim, pieces};

use crate::machine::Machine;

/// Picks taken at a time. At DeepSeek's width, their rows and the panels then share 1 MiB of L2.
pub const CHUNK: usize = 72;
/// Adjacent keys with one owner. Stripes are short because picks cluster.
const STRIPE: usize = 8;
/// Bytes kept between the passes, unless that is too few lists to keep the workers busy.
const ROUND_BYTES: usize = 16 << 20;
const MAX_ROUND: usize = 4096;
/// Each owner widens every query, so there are more than this only if there are more workers.
const MANY_OWNERS: usize = 64;

/// Names the list of one query token and key head.
#[derive(Debug, Clone, Copy)]
pub struct List {
    pub sequence: usize,
    pub token: usize,
    pub key_head: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct Sizes {
    /// Multiply-adds of both passes.
    pub cost: f64,
    pub key_heads: usize,
    /// The most keys in a list.
    pub longest: usize,
    /// Tokens that one worker takes in a row, from a multiple of this on.
    pub together: usize,
    /// Of the keys' gradient.
    pub rows: usize,
    pub columns: usize,
    /// Values that are summed over all lists.
    pub tallies: usize,
}

pub trait Passes<'a>: Sync {
    type Worker: Send;
    /// What the first pass leaves of one list for the second.
    type Kept: Send + Sync;

    fn worker(&'a self, arena: &mut Arena<'a>) -> Result<Self::Worker>;
    fn kept(&self, arena: &mut Arena<'a>) -> Self::Kept;
    /// Writes the rows of the queries' gradients that have no list.
    fn fill_padding(&self);
    /// Must sort the list. The tallies start at 0.
    fn first_pass(&'a self, worker: &mut Self::Worker, list: List, record: &mut Record<Self::Kept>);
    fn load_queries(&self, worker: &mut Self::Worker, list: List);
    /// Makes a row of `terms` for each of some sorted picks of the list whose queries are in hand.
    fn terms(&self, worker: &mut Self::Worker, kept: &Self::Kept, picks: Range<usize>, terms: &mut Terms);
    /// Rounds the first row of `sums` into the gradient of key `row`.
    fn write(&self, row: usize, sums: &mut Grid);
}

pub struct Record<'a, Kept> {
    pub order: Order<'a>,
    pub kept: Kept,
    pub tallies: &'a mut [f32],
}

pub struct Terms<'a> {
    /// `[CHUNK, columns]`
    pub rows: Grid<'a>,
    /// Holds the sums that they will be added to.
    pub lookahead: Lookahead<'a>,
}

/// The rows of the keys' gradient are dealt in stripes to a power of two of owners.
#[derive(Clone, Copy)]
struct Owners(usize);

impl Owners {
    #[inline]
    fn of(self, row: usize) -> usize {
        (row / STRIPE) & (self.0 - 1)
    }

    /// A row's place among those of its owner.
    #[inline]
    fn place(self, row: usize) -> usize {
        ((row / STRIPE) >> self.0.ilog2()) * STRIPE + row % STRIPE
    }
}

/// A list's picks by owner, and for each in the order of their slots.
pub struct Order<'a> {
    /// For each sorted pick, its place in its owner's sums.
    owned: &'a mut [usize],
    /// Where each owner's picks end.
    ends: &'a mut [usize],
}

impl Order<'_> {
    /// Sorts picks, given as rows of the keys' gradient, and replaces each with where it has gone.
    pub fn sort(&mut self, picks: &mut [usize]) {
        let owners = Owners(self.ends.len());
        self.ends.fill(0);
        picks.iter().for_each(|&row| self.ends[owners.of(row)] += 1);
        self.ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        for pick in picks {
            let end = &mut self.ends[owners.of(*pick)];
            self.owned[*end] = owners.place(std::mem::replace(pick, *end));
            *end += 1;
        }
    }

    fn of(&self, owner: usize) -> Range<usize> {
        owner.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[owner]
    }
}

/// Runs both passes for the lists of all `queries`, and gives the sums of their tallies.
pub fn run<'a, P: Passes<'a>>(
    passes: &'a P,
    sizes: Sizes,
    queries: impl Iterator<Item = Span> + Clone,
    scratch: &'a mut Scratch,
    Machine { isa, threads, .. }: Machine,
) -> Result<Vec<f64>> {
    let Sizes { key_heads, longest, together, rows, columns, .. } = sizes;
    let count = key_heads * queries.clone().map(|span| span.len.div_ceil(together)).sum::<usize>();
    let mut batches = queries.enumerate().flat_map(|(sequence, span)| {
        let heads = move |tokens: Range<usize>| (0..key_heads).map(move |head| (sequence, tokens.clone(), head));
        pieces(0..span.len, together).flat_map(heads)
    });
    let workers = threads.workers_for(sizes.cost);
    let owners = Owners(if workers > 1 { (2 * workers).min(workers.max(MANY_OWNERS)).next_power_of_two() } else { 1 });
    let record = |arena: &mut Arena<'a>| Record {
        order: Order { owned: arena.slice(&[longest]), ends: arena.slice(&[owners.0]) },
        kept: passes.kept(arena),
        tallies: arena.slice(&[sizes.tallies]),
    };
    let fitting = (ROUND_BYTES / Arena::measure(record)).min(MAX_ROUND) / together;
    let per_round = fitting.max(1).next_multiple_of(workers).min(count);

    let (mut round, mut totals) = (try_with_capacity(per_round)?, try_collect((0..sizes.tallies).map(|_| Ok(0.0)))?);
    let (mut workers, records, sums) = scratch.carve(|arena| {
        let terms =
            |arena: &mut _| Terms { rows: Grid::new(arena, CHUNK, columns), lookahead: Lookahead::new(arena, CHUNK) };
        let owned_rows = rows.div_ceil(STRIPE * owners.0) * STRIPE;
        Ok((
            arena.alike(workers, |arena| Ok((passes.worker(arena)?, terms(arena))))?,
            arena.alike(per_round * together, |arena| Ok(RwLock::new(record(arena))))?,
            arena.each(owners.0, |arena, _| Mutex::new(Grid::new(arena, owned_rows, columns)))?,
        ))
    })?;

    passes.fill_padding();
    threads.run(&mut workers, owners.0, |_, owner| claim(&sums[owner]).fill(0.0));
    for _ in pieces(0..count, per_round.max(1)) {
        round.clear();
        round.extend(batches.by_ref().take(per_round));
        let batch = |at: usize| {
            let (sequence, tokens, key_head) = round[at].clone();
            tokens.map(move |token| List { sequence, token, key_head }).zip(&records[at * together..])
        };
        let lists =
            || (0..round.len()).flat_map(batch).map(|(list, record)| (list, record.read().expect("unpoisoned")));
        threads.run(&mut workers, round.len(), |(worker, _), at| {
            for (list, record) in batch(at) {
                let record = &mut record.write().expect("unpoisoned");
                record.tallies.fill(0.0);
                passes.first_pass(worker, list, record);
            }
        });
        threads.run(&mut workers, owners.0, |(worker, terms), owner| {
            let sums = &mut claim(&sums[owner]);
            for (list, record) in lists().filter(|(_, record)| !record.order.of(owner).is_empty()) {
                passes.load_queries(worker, list);
                for picks in pieces(record.order.of(owner), CHUNK) {
                    let owned = &record.order.owned[picks.clone()];
                    terms.lookahead.clear();
                    owned.iter().for_each(|&row| terms.lookahead.push_slice(&sums.at(row, 0)[..columns]));
                    passes.terms(worker, &record.kept, picks, terms);
                    sums.scatter_add(isa, owned.iter().copied(), columns, &terms.rows);
                }
            }
        });
        for (_, record) in lists().take_while(|_| sizes.tallies > 0) {
            totals.iter_mut().zip(&*record.tallies).for_each(|(total, &term)| *total += f64::from(term));
        }
    }
    threads.run(&mut workers, owners.0, |_, owner| {
        let sums = &mut claim(&sums[owner]);
        for row in pieces(owner * STRIPE..rows, STRIPE).step_by(owners.0).flatten() {
            passes.write(row, &mut sums.from(owners.place(row), 0));
        }
    });
    Ok(totals)
}
