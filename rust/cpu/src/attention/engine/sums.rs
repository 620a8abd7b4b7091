//! The running result of some query rows.

use std::ops::Range;

use mie_simd::Isa;
use mie_tile::{Arena, Grid, pieces};

use super::description::{Geometry, Group};
use crate::shared::softmax::{self, MAX_ROW, STATISTICS_ROWS, SUM_ROW};

/// In each panel, the softmax statistics and then the weighted sums, transposed.
pub struct Sums<'a> {
    isa: Isa,
    value_size: usize,
    panels: Grid<'a>,
}

impl<'a> Sums<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa, geometry: &Geometry, rows: usize) -> Self {
        let panels = Grid::panels(arena, isa, rows.div_ceil(isa.panel_width()), STATISTICS_ROWS + geometry.value_size);
        Self { isa, value_size: geometry.value_size, panels }
    }

    pub fn panel(&mut self, index: usize) -> Grid<'_> {
        self.panels.panel(index, STATISTICS_ROWS + self.value_size)
    }

    /// Sets the state before any of `keys`. The sink counts as a key that comes before all others.
    pub fn start(&mut self, group: &Group, rows: &Range<usize>, keys: &Range<usize>) {
        for (at, rows) in panels(self.isa, rows) {
            let mut panel = self.panel(at);
            if keys.is_empty() {
                panel.fill(0.0);
            }
            softmax::reset(&mut panel);
            for (lane, row) in rows.enumerate() {
                let Some(sink) = group.sink(row).filter(|_| keys.start == 0) else { break };
                panel.at_mut(MAX_ROW, lane)[0] = sink;
                panel.at_mut(SUM_ROW, lane)[0] = 1.0;
            }
        }
    }

    pub fn merge(&mut self, later: &mut Sums, rows: usize) {
        let Self { isa, value_size, .. } = *self;
        for (at, lanes) in panels(isa, &(0..rows)) {
            softmax::merge(isa, &mut self.panel(at), [value_size, lanes.len()], &later.panel(at));
        }
    }
}

/// Each panel's number and rows.
pub fn panels(isa: Isa, rows: &Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
    pieces(rows.clone(), isa.panel_width()).enumerate()
}
