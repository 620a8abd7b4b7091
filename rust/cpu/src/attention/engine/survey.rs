//! Reads a dense mask in its own dtype, to find the keys that need no work and those that need no mask.

use std::ops::Range;

use mie_core::{Matrix, Row, Stacked};
use mie_simd::{Isa, Simd, dispatch};
use mie_tile::pieces;

/// What an entry does to its score. A column's *kinds* are those of all its entries.
const HIDES: u8 = 1;
const KEEPS: u8 = 2;
const BIASES: u8 = 4;

/// Columns that are read together.
const STRETCH: usize = 256;

/// `[rows, positions]`. Floats are added to the scores, and -inf removes one.
#[derive(Clone, Copy)]
pub struct Mask<'a> {
    pub entries: Stacked<'a>,
    /// What a flag that is not 0 does. It removes the score otherwise.
    pub flags_keep: bool,
}

/// What some rows make of some keys.
#[derive(Clone)]
pub struct Sight {
    /// From the first key that any row sees, to the last.
    pub keys: Range<usize>,
    /// Those among them that no row sees, if the mask does nothing else.
    pub holes: usize,
    /// Whether the rows differ or a score is changed, and whether one may then be removed.
    pub is_needed: bool,
    pub hides: bool,
}

impl Sight {
    pub fn all(keys: Range<usize>) -> Self {
        Self { keys, holes: 0, is_needed: false, hides: false }
    }
}

#[inline(always)]
fn kind(hides: bool, keeps: bool) -> u8 {
    u8::from(hides) * HIDES + u8::from(keeps) * KEEPS + u8::from(!hides & !keeps) * BIASES
}

impl Mask<'_> {
    /// Adds one row's kinds.
    #[inline(always)]
    fn read(&self, rows: &Matrix, row: usize, kinds: &mut [u8]) {
        #[inline(always)]
        fn add<T: Copy>(kinds: &mut [u8], entries: &[T], kind: impl Fn(T) -> u8) {
            kinds.iter_mut().zip(entries).for_each(|(kinds, &entry)| *kinds |= kind(entry));
        }
        let (keep, is_flags) = (self.flags_keep, rows.dtype().size() == 1);
        let rows = if is_flags { rows.as_flags() } else { *rows };
        let flag = |is_set: bool| if is_set == keep { KEEPS } else { HIDES };
        let float = |entry: f32| kind(entry == f32::NEG_INFINITY, entry == 0.0);
        match rows.row(row) {
            Row::Bool(entries) => add(kinds, entries, |entry| flag(entry != 0)),
            Row::Bf16(entries) => add(kinds, entries, |bits| kind(bits == 0xff80, bits << 1 == 0)),
            Row::F16(entries) => add(kinds, entries, |bits| kind(bits == 0xfc00, bits << 1 == 0)),
            Row::F32(entries) => add(kinds, entries, float),
            _ => kinds.iter_mut().enumerate().for_each(|(column, kinds)| {
                let entry = rows.float(row, column);
                *kinds |= if is_flags { flag(entry != 0.0) } else { float(entry) };
            }),
        }
    }

    /// The kinds of some columns. Unless `is_exact`, it stops once the mask is needed for all of them.
    fn kinds(&self, isa: Isa, columns: Range<usize>, is_exact: bool, kinds: &mut [u8]) {
        #[inline(always)]
        fn read_rows<S: Simd>(_: S, mask: &Mask, entries: Stacked, is_exact: bool, kinds: &mut [u8]) {
            let (mut last, mut count) = (std::ptr::null(), 0usize);
            for (_, rows) in entries.pieces() {
                let is_broadcast = rows.rows() > 1 && rows.row_extent(0) == rows.row_extent(1);
                for row in 0..if is_broadcast { 1 } else { rows.rows() } {
                    if std::mem::replace(&mut last, rows.row_extent(row).0) == rows.row_extent(row).0 {
                        continue;
                    }
                    mask.read(&rows, row, kinds);
                    count += 1;
                    let are_ends_seen = kinds[0] > HIDES && kinds[kinds.len() - 1] > HIDES;
                    if !is_exact && count.is_power_of_two() && are_ends_seen && kinds.iter().any(|&kinds| kinds > KEEPS)
                    {
                        return;
                    }
                }
            }
        }
        kinds.fill(0);
        dispatch!(isa, read_rows(self, self.entries.slice_columns(columns), is_exact, kinds));
    }

    /// Unless `is_exact`, a mask that is needed is taken to hide something.
    pub fn survey(&self, isa: Isa, keys: Range<usize>, is_exact: bool) -> Sight {
        let (mut ends, mut seen, mut mixtures) = (None::<Range<usize>>, 0, 0);
        for columns in pieces(keys.clone(), STRETCH) {
            let kinds = &mut [0; STRETCH][..columns.len()];
            self.kinds(isa, columns.clone(), is_exact, kinds);
            let (count, mixture) = kinds.iter().fold((0u16, 0), |(count, mixture), &kinds| {
                (count + u16::from(kinds > HIDES), mixture | if kinds > KEEPS { kinds } else { 0 })
            });
            if count > 0 {
                let first = kinds.iter().take_while(|&&kinds| kinds <= HIDES).count();
                let after = kinds.iter().rev().take_while(|&&kinds| kinds <= HIDES).count();
                ends = Some(ends.map_or(columns.start + first, |ends| ends.start)..columns.end - after);
            }
            (seen, mixtures) = (seen + usize::from(count), mixtures | mixture);
        }
        let (keys, is_needed) = (ends.unwrap_or(keys.start..keys.start), mixtures != 0);
        let holes = keys.len() - seen;
        let hides = is_needed && (!is_exact || holes > 0 || mixtures & HIDES != 0);
        Sight { keys, holes: if is_needed { 0 } else { holes }, is_needed, hides }
    }

    /// The runs among `keys` that the first row sees.
    pub fn runs(self, isa: Isa, keys: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let first_row = Self { entries: self.entries.slice_rows(0..1), ..self };
        pieces(keys, STRETCH).flat_map(move |columns| {
            let (mut kinds, mut at) = ([0; STRETCH], 0);
            first_row.kinds(isa, columns.clone(), true, &mut kinds[..columns.len()]);
            std::iter::from_fn(move || {
                let start = at + kinds[at..].iter().position(|&kinds| kinds > HIDES)?;
                at = start + kinds[start..].iter().take_while(|&&kinds| kinds > HIDES).count();
                Some(columns.start + start..columns.start + at)
            })
        })
    }
}
