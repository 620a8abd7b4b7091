//! Plans a described call, reserves its scratch and runs its items.

use std::sync::Mutex;

use mie_core::{Result, try_collect};

use super::description::{Description, GroupId};
use super::plan::Plan;
use super::sums::Sums;
use super::worker::Worker;
use crate::Machine;
use crate::scratch::Scratch;
use crate::threads::claim;

pub fn attend(description: &dyn Description, groups: impl Iterator<Item = GroupId>, machine: Machine) -> Result<()> {
    let (Machine { isa, threads }, geometry) = (machine, description.geometry());
    let mut groups = try_collect(groups.map(|id| Ok((id, description.size(id)))))?;
    let plan = Plan::new(&geometry, &mut groups, [isa.lanes(), isa.panel_width()], threads)?;
    let max_rows = plan.items.iter().map(|item| item.rows.len()).max().unwrap_or(0);

    let mut scratch = Scratch::take();
    let (mut workers, parts) = scratch.carve(|arena| {
        Ok((
            try_collect((0..plan.workers).map(|_| Worker::new(arena, isa, geometry, [max_rows, plan.chunk])))?,
            arena.each(plan.parts.len(), |arena, at| Mutex::new(Sums::new(arena, isa, &geometry, plan.parts[at])))?,
        ))
    })?;

    description.fill_padding();
    threads.run(&mut workers, plan.batches.len(), |worker, at| {
        let batch = &plan.items[plan.batches[at].clone()];
        for (at, item) in batch.iter().enumerate() {
            worker.run(description, item, batch.get(at + 1), item.part.map(|part| claim(&parts[part])).as_deref_mut());
        }
    });
    threads.run(&mut workers, plan.merges.len(), |worker, at| {
        let merge = &plan.merges[at];
        let mut total = claim(&parts[merge.parts.start]);
        for later in &parts[merge.parts.clone()][1..] {
            total.merge(&mut claim(later), merge.rows.len());
        }
        worker.finish(&mut total, &description.group(merge.group), merge.rows.clone());
    });
    Ok(())
}
