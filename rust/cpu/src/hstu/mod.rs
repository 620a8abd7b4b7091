//! Pointwise attention: HSTU forward and backward. Query tokens fill the lanes.

mod activation;
mod backward;
mod bias_gradient;
mod few;
mod forward;
mod scores;
mod slopes;
mod visibility;

use mie_core::ops::hstu::Hstu;
use mie_core::{Output, Result};

use crate::machine::Machine;

pub fn hstu(problem: &Hstu, outputs: &[Output], machine: Machine) -> Result<()> {
    let histories = &problem.sequences()?;
    let run = if problem.args.grad.is_some() { backward::backward } else { forward::forward };
    run(problem, histories, outputs, machine)
}
