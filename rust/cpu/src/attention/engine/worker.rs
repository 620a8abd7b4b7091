//! The attention loop: an item's keys in segments, whose softmaxes are merged in order.

use std::ops::Range;

use mie_core::Result;
use mie_simd::Isa;
use mie_tile::{Arena, pieces};

use super::description::{Description, Geometry, Group, GroupId, Softmax};
use super::plan::{Grain, Item};
use crate::machine::Precision;

/// One way to do the two products, with its operands. The group's shape alone chooses between the two that there are.
pub trait Products<'a>: Sized + Send {
    /// The running result of some query rows.
    type Sums: Send;

    fn grain(isa: Isa, geometry: &Geometry) -> Grain;
    /// For items of at most this many rows and keys.
    fn new(
        arena: &mut Arena<'a>,
        isa: Isa,
        precision: Precision,
        geometry: &Geometry,
        sizes: [usize; 2],
    ) -> Result<Self>;
    fn sums(arena: &mut Arena<'a>, isa: Isa, geometry: &Geometry, rows: usize) -> Self::Sums;

    fn pack(&mut self, group: &Group<'a>, rows: &Range<usize>);
    /// Goes to the start of an item's keys.
    fn start(&mut self, description: &'a dyn Description, item: &Item);
    /// Hears of the item that this worker runs after the one that it has started.
    fn expect(&mut self, description: &'a dyn Description, item: &Item);
    /// The item's next `keys` in one pass. The sums are left unnormalised.
    fn online(&mut self, group: &Group, rows: &Range<usize>, keys: Range<usize>, sums: &mut Self::Sums);
    fn merge(total: &mut Self::Sums, later: &mut Self::Sums, rows: usize);
    fn finish(&mut self, total: &mut Self::Sums, group: &Group, rows: &Range<usize>);
    /// All of an item whose probabilities are rounded. `next` is what this worker runs next.
    fn rounded(&mut self, description: &'a dyn Description, item: &Item, next: Option<&Item>, sums: &mut Self::Sums);
}

pub struct Worker<'a, P: Products<'a>> {
    pub products: P,
    is_rounded: bool,
    /// The queries in hand, which the next segment may share.
    packed: Option<(GroupId, Range<usize>)>,
    total: P::Sums,
    /// The segment in hand, after the first.
    later: P::Sums,
}

impl<'a, P: Products<'a>> Worker<'a, P> {
    pub fn new(
        arena: &mut Arena<'a>,
        isa: Isa,
        precision: Precision,
        geometry: &Geometry,
        sizes: [usize; 2],
    ) -> Result<Self> {
        let [total, later] = [(); 2].map(|()| P::sums(arena, isa, geometry, sizes[0]));
        let is_rounded = matches!(geometry.softmax, Softmax::Rounded { .. });
        Ok(Self { products: P::new(arena, isa, precision, geometry, sizes)?, is_rounded, packed: None, total, later })
    }

    /// Runs an item, and writes its rows unless it is one `part` of them. `next` is what this worker runs next.
    pub fn run(
        &mut self,
        description: &'a dyn Description,
        item: &Item,
        next: Option<&Item>,
        part: Option<&mut P::Sums>,
    ) {
        let Self { products, total, later, .. } = self;
        if self.is_rounded {
            return products.rounded(description, item, next, total);
        }
        let (group, rows) = (&description.group(item.group), &item.rows);
        products.start(description, item);
        if self.packed.replace((item.group, rows.clone())) != self.packed {
            products.pack(group, rows);
        }
        next.inspect(|next| products.expect(description, next));
        if let Some(part) = part {
            return products.online(group, rows, item.keys.clone(), part);
        }
        let first = 0..item.segment.min(item.keys.end);
        products.online(group, rows, first.clone(), total);
        for segment in pieces(first.end..item.keys.end, item.segment) {
            products.online(group, rows, segment, later);
            P::merge(total, later, rows.len());
        }
        products.finish(total, group, rows);
    }
}
