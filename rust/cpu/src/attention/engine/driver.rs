//! Plans a described call, reserves its scratch and runs its items.

use std::sync::Mutex;

use mie_core::{Result, try_push, try_with_capacity};
use mie_tile::{Arena, Deferred, Scratch, claim};

use super::description::{Description, Geometry, GroupId};
use super::few::{self, Few};
use super::plan::{Item, Plan};
use super::tiled::Tiled;
use super::worker::{Products, Worker};
use crate::machine::Machine;

/// Room that spares a decoding step from growing its lists.
const USUAL_GROUPS: usize = 16;

pub fn attend(
    description: &dyn Description,
    mut groups: impl Iterator<Item = GroupId>,
    machine: Machine,
) -> Result<()> {
    let (Machine { isa, threads, .. }, geometry) = (machine, &description.geometry());
    let (mut few, mut many) = (try_with_capacity(USUAL_GROUPS)?, try_with_capacity(USUAL_GROUPS)?);
    let (most_few, repeats) = (few::most_rows(isa, geometry), description.repeats());
    groups.try_for_each(|id| {
        let size = description.size(id);
        try_push(if size[0] <= most_few && !description.hides(id) { &mut few } else { &mut many }, (id, size))
    })?;
    let few = Plan::new(geometry, (&mut few, repeats), Few::grain(isa, geometry), threads)?;
    let many = Plan::new(geometry, (&mut many, repeats), Tiled::grain(isa, geometry), threads)?;

    let mut scratch = Scratch::take(threads);
    let (few, many) = scratch.carve(|arena| {
        Ok((Crew::<Few>::new(arena, machine, geometry, &few)?, Crew::<Tiled>::new(arena, machine, geometry, &many)?))
    })?;
    description.fill_padding();
    many.run(description, geometry, machine);
    few.run(description, geometry, machine);
    Ok(())
}

/// A plan and the memory that it needs.
struct Crew<'a, P: Products<'a>> {
    plan: &'a Plan,
    workers: Vec<Deferred<'a, Worker<'a, P>>>,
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
            workers: arena
                .deferred(plan.workers, |arena| Worker::new(arena, isa, precision, geometry, plan.largest))?,
            parts: arena
                .each(plan.parts.len(), |arena, at| Mutex::new(P::sums(arena, isa, geometry, plan.parts[at])))?,
        })
    }

    fn run(self, description: &'a dyn Description, geometry: &Geometry, Machine { isa, precision, threads }: Machine) {
        let Self { plan, mut workers, parts } = self;
        let repeats = description.repeats();
        let layout = |arena: &mut Arena<'a>| Worker::<P>::new(arena, isa, precision, geometry, plan.largest);
        threads.run_deferred(&mut workers, layout, plan.batches.len(), |worker, at| {
            let batch = &plan.items[plan.batches[at].clone()];
            for (at, item) in batch.iter().enumerate() {
                let (mut part, mut item) = (item.part.map(|part| claim(&parts[part])), item.clone());
                for _ in 1..repeats {
                    let next = Item {
                        group: GroupId { head: item.group.head + item.group.count, ..item.group },
                        ..item.clone()
                    };
                    worker.run(description, &item, Some(&next), None);
                    item = next;
                }
                worker.run(description, &item, batch.get(at + 1), part.as_deref_mut());
            }
        });
        threads.run_deferred(&mut workers, layout, plan.merges.len(), |worker, at| {
            let merge = &plan.merges[at];
            let mut total = claim(&parts[merge.parts.start]);
            for later in &parts[merge.parts.clone()][1..] {
                P::merge(&mut total, &mut claim(later), merge.rows.len());
            }
            worker.products.finish(&mut total, &description.group(merge.group), &merge.rows);
        });
    }
}
