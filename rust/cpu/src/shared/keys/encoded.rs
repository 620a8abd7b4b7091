//! A chunk of keys that must be decoded, listed so that they can be fetched first.

use std::convert::identity;
use std::ops::Range;

use mie_core::{Matrix, Parts, Result, try_with_capacity};
use mie_simd::{CACHE_LINE_BYTES, inlined, prefetch};
use mie_tile::{Ahead, Arena, Picked, Rows};

use super::lines::KeyLines;
use super::runs::Sink;
use super::{KeyRun, Stored};

enum Piece<'a> {
    Run(KeyRun<'a>),
    Picks(Stored<'a>),
}

/// Addresses that cover a key's scales and its usual rope.
type Extras = [usize; 4];

#[inline(always)]
fn bytes(rows: &Matrix, row: usize) -> Range<usize> {
    let (start, len) = rows.row_extent(row);
    start.addr()..start.addr() + len
}

pub struct Encoded<'a> {
    /// Each with its keys.
    pieces: Vec<(Piece<'a>, Range<usize>)>,
    len: usize,
    /// For each key: its item and token if it is picked, and where it, its value and its extras lie.
    places: &'a mut [[usize; 2]],
    addresses: [&'a mut [usize]; 2],
    extras: &'a mut [Extras],
    /// Of the last key and value.
    bytes: [usize; 2],
}

impl<'a> Encoded<'a> {
    pub fn new(arena: &mut Arena<'a>, keys: usize) -> Result<Self> {
        let (places, addresses) = (arena.slice(&[keys]), [(); 2].map(|()| arena.slice(&[keys])));
        Ok(Self {
            pieces: try_with_capacity(keys)?,
            len: 0,
            places,
            addresses,
            extras: arena.slice(&[keys]),
            bytes: [0; 2],
        })
    }

    pub fn keys(&self) -> Ahead<'_> {
        Ahead { rows: &self.addresses[0][..self.len], bytes: self.bytes[0] }
    }

    pub fn values(&self) -> Ahead<'_> {
        Ahead { rows: &self.addresses[1][..self.len], bytes: self.bytes[1] }
    }

    /// Asks for the start of each row at once, where no product comes before theirs.
    pub fn prefetch(&self) {
        self.keys().rows.iter().chain(self.extras[..self.len].as_flattened()).for_each(|&address| prefetch(address));
    }

    /// Takes the bytes of a key, its value, its scales and its rope.
    #[inline(always)]
    fn note(&mut self, [key, value, scales, rope]: [Range<usize>; 4]) {
        (self.addresses[0][self.len], self.addresses[1][self.len]) = (key.start, value.start);
        self.bytes = [key.len(), value.len()];
        self.extras[self.len] =
            [scales.start, rope.start, rope.start + CACHE_LINE_BYTES.min(rope.len() / 2), rope.end - 1];
        self.len += 1;
    }

    /// Fetches the extras of `next` meanwhile, which the products do not.
    pub fn decode(&self, lines: &mut KeyLines, next: &Self) {
        for (piece, rows) in &self.pieces {
            let ahead = &next.extras[rows.start.min(next.len)..rows.end.min(next.len)];
            match piece {
                Piece::Run(run) => {
                    ahead.as_flattened().iter().for_each(|&address| prefetch(address));
                    lines.push_decoded(&run.keys, run.rope.map(Rows::from).as_ref(), &run.values);
                }
                Piece::Picks(stored) => {
                    let (head, places) = (stored.head, &self.places[rows.clone()]);
                    let picked = |rows, scales| Picked { rows, scales, head, places, ahead: &[] };
                    let scaled =
                        |parts: &'a Parts| picked(&parts.rows, parts.scale.as_ref().filter(|_| !stored.unscaled));
                    let rope = stored.keys.rope.as_ref().map(|rope| picked(rope, None));
                    let values = scaled(stored.values.unwrap_or(stored.keys));
                    lines.push_decoded(&Picked { ahead, ..scaled(stored.keys) }, rope.as_ref(), &values);
                }
            }
        }
    }
}

impl<'a> Sink<'a> for Encoded<'a> {
    fn clear(&mut self) {
        self.pieces.clear();
        self.len = 0;
    }

    fn push_run(&mut self, run: &KeyRun<'a>) {
        self.pieces.push((Piece::Run(*run), self.len..self.len + run.len()));
        let (keys, values) = (&run.keys.values(), &run.values.values());
        let (scales, rope) = (run.keys.scales().unwrap_or(keys), run.rope.as_ref().unwrap_or(keys));
        for row in 0..run.len() {
            self.note([bytes(keys, row), bytes(values, row), bytes(scales, row), bytes(rope, row)]);
        }
    }

    fn push_picked(&mut self, stored: &Stored<'a>, places: &[[usize; 2]]) {
        self.pieces.push((Piece::Picks(*stored), self.len..self.len + places.len()));
        self.places[self.len..][..places.len()].copy_from_slice(places);
        let (keys, values) = (&stored.keys.rows, &stored.values.unwrap_or(stored.keys).rows);
        let (scales, rope) = (stored.keys.scale.as_ref().unwrap_or(keys), stored.keys.rope.as_ref().unwrap_or(keys));
        let Some(&[item, token]) = places.first() else { return };
        let views = [keys, values, scales, rope];
        let locators = views.map(|view| view.row_locator(stored.head));
        let sizes = views.map(|view| bytes(&view.head_rows(item, stored.head), token).len());
        for &place in places {
            let at = identity(inlined!(|part: usize| {
                let start = locators[part](place).addr();
                start..start + sizes[part]
            }));
            // As in `Lines::push_picked`.
            prefetch(at(0).start);
            self.note([at(0), at(1), at(2), at(3)]);
        }
    }
}
