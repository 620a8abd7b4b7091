//! The tile on int8 operands. Its sums are exact, and are rounded to f32 once.

use mie_core::Matrix;
use mie_simd::{IntegerDot, IntegerIsa, Isa, Simd, Slot, dispatch_integers, inlined};

use super::Product;
use super::product::product_by;
use super::relu::add_relu;
use crate::encoding::int8::pack_row;
use crate::{Arena, Grid, Lookahead};

/// Both operands.
pub struct Integers<'a> {
    isa: IntegerIsa,
    /// Of one row.
    slots: usize,
    rows: Grid<'a>,
    /// Each has a last row of what [`Slot::RaisedBytes`] adds to a lane's sums.
    panels: Grid<'a>,
    /// One row on its way into a lane.
    stage: &'a mut [f32],
}

impl<'a> Integers<'a> {
    /// `dot` works on the vectors of `isa`.
    pub fn new(arena: &mut Arena<'a>, (isa, dot): (Isa, IntegerIsa), [rows, depth, panels]: [usize; 3]) -> Self {
        let slots = depth.div_ceil(dot.slot().values());
        let (rows, panels) = (Grid::new(arena, rows, slots), Grid::panels(arena, isa, panels, slots + 1));
        Self { isa: dot, slots, rows, panels, stage: arena.slice(&[slots]) }
    }

    /// Makes each row of `source` a lane of panel `at`.
    pub fn load_panel(&mut self, at: usize, source: Matrix) {
        let (slot, mut panel) = (self.isa.slot(), self.panels.panel(at, self.slots + 1));
        panel.fill(0.0);
        for lane in 0..source.rows() {
            pack_row(slot, 0, &source, lane, self.stage);
            self.stage.iter().enumerate().for_each(|(row, &bits)| panel.at_mut(row, lane)[0] = bits);
            if slot == Slot::RaisedBytes {
                let sum: i32 = bytemuck::cast_slice::<_, i8>(self.stage).iter().map(|&value| i32::from(value)).sum();
                panel.at_mut(self.slots, lane)[0] = f32::from_bits((128 * sum) as u32);
            }
        }
    }

    /// Takes up rows of the left operand, from `first` on.
    pub fn load_rows(&mut self, first: usize, source: Matrix) {
        #[inline(always)]
        fn load<D: IntegerDot>(_: D, source: Matrix, slots: usize, mut grid: Grid) {
            let flip = if D::SLOT == Slot::RaisedBytes { 0x80 } else { 0 };
            for row in 0..source.rows() {
                pack_row(D::SLOT, flip, &source, row, &mut grid.at_mut(row, 0)[..slots]);
            }
        }
        dispatch_integers!(self.isa, load(source, self.slots, self.rows.from(first, 0)));
    }

    /// [`super::add_weighted_relu`] for the first `rows` rows and `lanes` lanes of panel `at`.
    pub fn add_weighted_relu(
        &mut self,
        at: usize,
        [rows, lanes]: [usize; 2],
        weights: &[f32],
        sums: &mut Grid,
        lookahead: &mut Lookahead,
    ) {
        #[inline(always)]
        fn add<D: IntegerDot>(
            dot: D,
            operands: Product,
            lanes: [&[f32]; 2],
            sums: &mut Grid,
            lookahead: &mut Lookahead,
        ) {
            let (simd, [excess, weights]) = (dot.simd(), lanes);
            product_by::<_, false>(
                (simd, D::SLOT.values()),
                inlined!(|left, right, sum| dot.step(left, right, sum)),
                operands,
                sums,
                lookahead,
                inlined!(|exact, sum, lane| {
                    add_relu(simd, dot.finish(exact, simd.load(&excess[lane..])), &weights[lane..], sum)
                }),
            );
        }
        let panel = self.panels.panel(at, self.slots + 1);
        let operands = Product::new(&self.rows, &panel, [rows, self.slots, lanes]);
        dispatch_integers!(self.isa, add(operands, [panel.at(self.slots, 0), weights], sums, lookahead));
    }
}
