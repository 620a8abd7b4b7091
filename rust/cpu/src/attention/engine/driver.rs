//! Plans a described call, reserves its scratch and runs its items.

use std::sync::Mutex;

use mie_core::{Result, try_push};
use mie_tile::{Arena, Scratch, Threads, claim};

use super::description::{Description, Geometry, GroupId};
use super::few::{self, Few};
use super::plan::Plan;
use super::tiled::Tiled;
use super::worker::{Products, Worker};
use crate::machine::Machine;

pub fn attend(description: &dyn Description, groups: impl Iterator<Item = GroupId>, machine: Machine) -> Result<()> {
    let (Machine { isa, threads, .. }, geometry) = (machine, &description.geometry());
    let (mut few, mut many) = (Vec::new(), Vec::new());
    for id in groups {
        let size = description.size(id);
        try_push(
            if few::suits(isa, geometry, size[0]) && !description.hides(id) { &mut few } else { &mut many },
            (id, size),
        )?;
    }
    let few = Plan::new(geometry, &mut few, Few::grain(isa, geometry), threads)?;
    let many = Plan::new(geometry, &mut many, Tiled::grain(isa, geometry), threads)?;

    let mut scratch = Scratch::take(threads);
    let (few, many) = scratch.carve(|arena| {
        Ok((Crew::<Few>::new(arena, machine, geometry, &few)?, Crew::<Tiled>::new(arena, machine, geometry, &many)?))
    })?;
    description.fill_padding();
    many.run(description, threads);
    few.run(description, threads);
    Ok(())
}

/// A plan and the memory that it needs.
struct Crew<'a, P: Products<'a>> {
    plan: &'a Plan,
    workers: Vec<Worker<'a, P>>,
    parts: Vec<Mutex<P::Sums>>,
}

impl<'a, P: Products<'a>> Crew<'a, P> {
    fn new(
        arena: &mut Arena<'a>,
        Machine { isa, precision, .. }: Machine,
        geometry: &Geometry,
        plan: &'a Plan,
    ) -> Result<Self> {
        Ok(Self {
            plan,
            workers: arena.alike(plan.workers, |arena| Worker::new(arena, isa, precision, geometry, plan.largest))?,
            parts: arena
                .each(plan.parts.len(), |arena, at| Mutex::new(P::sums(arena, isa, geometry, plan.parts[at])))?,
        })
    }

    fn run(self, description: &'a dyn Description, threads: &Threads) {
        let Self { plan, mut workers, parts } = self;
        threads.run(&mut workers, plan.batches.len(), |worker, at| {
            let batch = &plan.items[plan.batches[at].clone()];
            for (at, item) in batch.iter().enumerate() {
                let mut part = item.part.map(|part| claim(&parts[part]));
                worker.run(description, item, batch.get(at + 1), part.as_deref_mut());
            }
        });
        threads.run(&mut workers, plan.merges.len(), |worker, at| {
            let merge = &plan.merges[at];
            let mut total = claim(&parts[merge.parts.start]);
            for later in &parts[merge.parts.clone()][1..] {
                P::merge(&mut total, &mut claim(later), merge.rows.len());
            }
            worker.products.finish(&mut total, &description.group(merge.group), &merge.rows);
        });
    }
}
