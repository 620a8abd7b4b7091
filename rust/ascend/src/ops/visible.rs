//! How many keys each query sees, worked out on the device, where the lengths are.

use mie_core::{Batch, DType, Layout};

use crate::entry::{Launch, Scalar};
use crate::limit::longest;
use crate::plan::Plan;
use crate::view::View;

/// Counts for rows of padding, which stay far from any real one when a position is added.
pub(super) const NO_KEYS: i64 = -(1 << 30);
pub(super) const ALL_KEYS: i64 = 1 << 30;

/// Lengths are contiguous int32 `[B]`.
pub(super) struct Sequences {
    /// The queries' items and tokens.
    pub rows: [usize; 2],
    pub is_packed: bool,
    /// Running totals if they are packed.
    pub queries: Option<View>,
    pub keys: View,
}

impl Sequences {
    /// `lengths` are the call's own, of the queries and the keys.
    pub fn of(plan: &mut Plan, batch: &Batch, layouts: [Layout; 2], lengths: [Option<View>; 2]) -> Self {
        let keys = match lengths[1] {
            None => plan.filled(DType::I32, &[batch.size], longest(batch.keys.capacity())),
            Some(ends) if layouts[1] == Layout::Tnd => {
                let offsets = plan.zeros(DType::I32, &[batch.size + 1]);
                plan.copy(ends, offsets.from(0, 1));
                plan.add(ends, -1, offsets.first(0, batch.size))
            }
            Some(lengths) => lengths,
        };
        let rows = [0, 1].map(|axis| batch.queries.size(axis));
        Self { rows, is_packed: layouts[0] == Layout::Tnd, queries: lengths[0], keys }
    }

    /// int32 `[items, tokens]`. A query that sees no key may get a negative count, and a row of padding gets about
    /// `padding`.
    pub fn visible(&self, plan: &mut Plan, is_causal: bool, padding: i64) -> View {
        let (rows, keys, batch) = (self.rows, self.keys, self.keys.shape[0]);
        // A causal query sees `keys - queries + ordinal` keys, and so `keys - end + ordinal` if it is packed.
        let ordinals = plan.counting(DType::I32, 1, rows[1]);
        let by_sequence = if is_causal {
            let queries = self.queries.unwrap_or_else(|| plan.filled(DType::I32, &[batch], rows[1] as i64));
            plan.add(keys, -1, queries)
        } else {
            keys
        };
        let by_row = match self.queries {
            Some(sorted) if self.is_packed => {
                let table = plan.pad(by_sequence, DType::I32, (0, batch + 1), padding);
                let places =
                    plan.result(DType::I32, &rows[1..], |target| Launch::Search { sorted, values: ordinals, target });
                plan.result(DType::I32, &rows[1..], |target| Launch::LookUp { table, places, target }).reshape(&rows)
            }
            lengths => {
                let source = by_sequence.repeated(1, rows[1]);
                let by_row = plan.result(DType::I32, &rows, |target| Launch::Copy { target, source });
                if let Some(first) = lengths.map(|lengths| lengths.reshape(&[batch, 1])) {
                    let is_padding =
                        plan.result(DType::Bool, &rows, |target| Launch::Below { first, second: ordinals, target });
                    plan.fill_where(by_row, is_padding, Scalar::Int(padding));
                }
                by_row
            }
        };
        if is_causal { plan.add(by_row, 1, ordinals) } else { by_row }
    }
}
