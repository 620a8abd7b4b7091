//! The checks and the kernel.

use std::fmt::Display;

use mie_core::{DType, Output, OutputSpec, Result, Tensor, ensure};

use crate::call::Checked;
use crate::context::mie_context;

pub struct Args<'a> {
    pub rows: Tensor<'a>,
    pub cache: Output<'a>,
    pub slots: Tensor<'a>,
    pub mirror: Option<Output<'a>>,
    pub order: &'a str,
    pub negate: Option<bool>,
}

pub enum Problem<'a> {
    Store(Args<'a>),
}

impl Args<'_> {
    pub fn check(self) -> Result<Self> {
        let order = self.order;
        ensure!(matches!(order, "forward" | "reversed"), "order is '{order}', but must be forward or reversed");
        ensure!(self.rows.rank() == 2 && self.cache.rank() == 2, "rows and cache must have 2 dimensions");
        self.rows.expect_dtype(DType::FLOATS)?;
        self.slots.expect_dtype(DType::INDICES)?;
        self.slots.expect_shape(&[self.rows.size(0)], "rows")?;
        for destination in self.mirror.iter().chain([&self.cache]) {
            destination.expect_dtype(DType::FLOATS)?;
            destination.expect_shape(&[self.cache.size(0), self.rows.size(1)], "cache and rows")?;
        }
        Ok(self)
    }
}

impl Checked for Problem<'_> {
    fn outputs(&self) -> Vec<OutputSpec> {
        Vec::new()
    }

    fn run(&self, _: &mie_context, destinations: &[Output], report: impl FnOnce(&dyn Display)) -> Result<()> {
        let Self::Store(Args { rows, cache, slots, order, negate, .. }) = self;
        let (rows, slots, count) = (rows.matrix(&[]), slots.line(0), cache.size(0) as i64);
        for (token, slot) in slots.ints(0).enumerate() {
            ensure!((-1..count).contains(&slot), "slots[{token}] is {slot}, but cache has {count} rows");
        }
        let factor = negate.map_or(1.0, |negate| if negate { -1.0 } else { 2.0 });
        for (token, slot) in slots.ints(0).enumerate().filter(|&(_, slot)| slot >= 0) {
            for column in 0..rows.columns() {
                let value = rows.float(token, if *order == "reversed" { rows.columns() - 1 - column } else { column });
                destinations.iter().for_each(|cache| cache.matrix(&[]).set(slot as usize, column, factor * value));
            }
        }
        report(&"scalar");
        Ok(())
    }
}
