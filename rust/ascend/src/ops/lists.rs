//! Lists of keys, in the form that the vendor's kernels assume.
//!
//! No kernel stops at a -1. Each takes as filled as many slots as the query sees keys, and reads no others. So the plan
//! moves the visible entries to the front, and gives NaN for a query whose list then still does not fit.

use mie_core::{DType, Result, Tensor};

use crate::entry::{Launch, Scalar};
use crate::plan::{Plan, strided};
use crate::refusal::limit;
use crate::view::View;

/// Lists are sorted as f32, for which every chip has a fast kernel. It holds the integers up to this.
const MOST_KEYS: usize = 1 << 24;

/// What a kernel does with a slot that it takes as filled, but that holds no visible key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum EmptySlot {
    Masked,
    /// It attends to whatever is left in its workspace.
    Stale,
    /// It reads and writes the row, even outside the keys.
    Followed,
}

pub(super) struct Lists {
    /// Contiguous int32, in the shape that was given.
    pub indices: View,
    /// `[queries, 1]`: whose results the kernel gets wrong.
    spoilt: Option<View>,
    /// The same for those without a key, whose results a kernel that masks leaves undefined.
    empty: Option<View>,
}

/// One call's lists, and how its kernel reads them.
pub(super) struct Reading<'a> {
    pub given: Tensor<'a>,
    /// `Some(false)` is the caller's promise that the lists fit as they are.
    pub skip_holes: Option<bool>,
    /// The most keys that a sequence may have.
    pub capacity: usize,
    /// Keys for each entry.
    pub block: usize,
    pub empty_slot: EmptySlot,
}

impl Reading<'_> {
    /// `visible` gives each query's number of keys.
    pub fn prepare(&self, plan: &mut Plan, visible: impl FnOnce(&mut Plan) -> View) -> Result<Lists> {
        let Self { given, capacity, block, empty_slot, .. } = *self;
        if self.skip_holes == Some(false) {
            return Ok(Lists { indices: plan.convert(&given, DType::I32)?, spoilt: None, empty: None });
        }
        limit!(
            capacity <= MOST_KEYS,
            "a sequence may have {capacity} keys, but Ascend puts {} in order for at most 2^24: \
             pass the indexer's lists with skip_holes false",
            given.name()
        );
        let shape = by_query(&given);
        let mut entries = visible(plan);
        if block > 1 {
            let rest = plan.filled(DType::I32, &[1], block as i64 - 1);
            entries = plan.add(entries, 1, rest);
            entries = plan.divide(entries, block as i64);
        }
        let entries = plan.stage(entries, DType::F32).reshape(&[shape[0], 1]);

        // Ascending order also puts last the one block that may be only partly visible, as the kernels need.
        let unsorted = plan.scratch(DType::F32, given.shape());
        plan.copy(strided(&given)?, unsorted);
        let source = unsorted.reshape(&shape);
        let is_hole = plan.result(DType::Bool, &shape, |target| Launch::Negative { source, target });
        plan.fill_where(source, is_hole, Scalar::Int(i32::MAX.into()));
        let order = plan.scratch(DType::I64, &shape);
        let sorted = plan.result(DType::F32, &shape, |target| Launch::Sort { source, target, order });
        plan.push(Launch::AtLeast { first: sorted, second: entries, target: is_hole });

        let slots = plan.counting(DType::F32, 0, shape[1]);
        let mut is_wrong = is_unread(plan, slots, entries);
        if empty_slot == EmptySlot::Masked {
            plan.fill_where(is_wrong, is_hole, Scalar::Int(0));
        } else {
            let first = is_wrong;
            is_wrong = plan.result(DType::Bool, &shape, |target| Launch::Differs { first, second: is_hole, target });
        }
        if block > 1 {
            // Repeats can put a whole block in the last slot, of which the kernel may read only a part.
            let repeats =
                plan.result(DType::Bool, &shape, |target| Launch::Below { first: sorted, second: slots, target });
            plan.fill_where(is_wrong, repeats, Scalar::Int(1));
        }
        plan.fill_where(sorted, is_hole, Scalar::Int(if empty_slot == EmptySlot::Followed { 0 } else { -1 }));
        let indices = View { dtype: DType::I32, ..unsorted };
        plan.copy(sorted, indices.reshape(&shape));
        let empty = (empty_slot == EmptySlot::Masked).then_some(is_hole.first(1, 1));
        Ok(Lists { indices, spoilt: Some(plan.any(is_wrong)), empty })
    }
}

fn by_query(lists: &Tensor) -> [usize; 2] {
    [lists.shape().elements() / lists.last_size(), lists.last_size()]
}

/// `[queries, top_k]`, from the numbers of the slots and the `[queries, 1]` counts of those that are read.
fn is_unread(plan: &mut Plan, slots: View, counts: View) -> View {
    let shape = [counts.shape[0], slots.shape[0]];
    plan.result(DType::Bool, &shape, |target| Launch::AtLeast { first: slots, second: counts, target })
}

impl Lists {
    /// For the indexer's gradient, where a hole can become key 0 with a `dy` of 0. Also gives that `dy`.
    pub fn weighted(plan: &mut Plan, [indices, dy]: [Tensor; 2], visible: View) -> Result<(Self, View)> {
        let shape = by_query(&indices);
        let copies = [plan.scratch(DType::I32, indices.shape()), plan.scratch(dy.dtype(), dy.shape())];
        plan.copy(strided(&indices)?, copies[0]);
        plan.copy(strided(&dy)?, copies[1]);
        let source = copies[0].reshape(&shape);
        let is_hole = plan.result(DType::Bool, &shape, |target| Launch::Negative { source, target });
        let slots = plan.counting(DType::I32, 0, shape[1]);
        let is_dropped = is_unread(plan, slots, visible.reshape(&[shape[0], 1]));
        for target in [source, copies[1].reshape(&shape), is_dropped] {
            plan.fill_where(target, is_hole, Scalar::Int(0));
        }
        Ok((Self { indices: copies[0], spoilt: Some(plan.any(is_dropped)), empty: None }, copies[1]))
    }

    /// After the kernel: `rows` are outputs with a part for each query, and `sums` those to which any query may add.
    pub fn finish(&self, plan: &mut Plan, rows: &[View], sums: &[View]) {
        let Some(spoilt) = self.spoilt else { return };
        let queries = spoilt.shape[0];
        for output in rows.iter().map(|output| output.reshape(&[queries, output.shape.elements() / queries])) {
            if let Some(empty) = self.empty {
                plan.fill_where(output, empty, Scalar::Int(0));
            }
            plan.fill_where(output, spoilt, Scalar::NAN);
        }
        if !sums.is_empty() {
            let any = plan.any(spoilt.reshape(&[queries]));
            sums.iter().for_each(|&output| plan.fill_where(output, any, Scalar::NAN));
        }
    }
}
