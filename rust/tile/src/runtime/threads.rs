//! Runs work items on the caller's threads or ours. Workers claim items from a counter and never wait on each other.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use mie_core::{Result, try_collect};
use mie_simd::DefaultModes;

use super::pool::{self, Task};
use super::scratch::{Arena, Deferred};

/// Runs a task for each number below the count, and returns when all have.
type ParallelFor<'a> = &'a dyn Fn(usize, Task);

/// Hears how many workers a phase has, and how long each of its items took.
type Stopwatch<'a> = &'a dyn Fn(usize, &[Duration]);

const MAX_WORKERS: usize = 1024;
/// Multiply-adds that make it worth waking another thread: some 10 microseconds.
const COST_PER_WORKER: f64 = 5e5;

pub struct Threads<'a> {
    count: usize,
    lent: Option<ParallelFor<'a>>,
    stopwatch: Option<Stopwatch<'a>>,
}

impl<'a> Threads<'a> {
    /// A `count` of 0 means one per core.
    pub fn new(count: usize, lent: Option<ParallelFor<'a>>) -> Self {
        Self { count: if count == 0 { pool::cores() } else { count.min(MAX_WORKERS) }, lent, stopwatch: None }
    }

    /// Plans for `count` threads, but runs and times each item on this one, so that a benchmark can simulate cores.
    pub fn timed(count: usize, stopwatch: Stopwatch<'a>) -> Self {
        Self { stopwatch: Some(stopwatch), ..Self::new(count, None) }
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.count
    }

    /// How many workers a job of `cost` multiply-adds deserves.
    #[inline]
    pub fn workers_for(&self, cost: f64) -> usize {
        ((cost / COST_PER_WORKER) as usize).clamp(1, self.count)
    }

    /// Calls `work(worker, item)` for each item below `items`. A worker's panic resumes here, once all have stopped.
    pub fn run<W: Send>(&self, workers: &mut [W], items: usize, work: impl Fn(&mut W, usize) + Sync) {
        self.run_ready(workers, |worker| Some(worker), items, work);
    }

    /// [`Self::run`] for workers that set themselves up, with the `layout` that reserved them. One that cannot takes
    /// no item.
    pub fn run_deferred<'s, W: Send>(
        &self,
        workers: &mut [Deferred<'s, W>],
        layout: impl Fn(&mut Arena<'s>) -> Result<W> + Sync,
        items: usize,
        work: impl Fn(&mut W, usize) + Sync,
    ) {
        self.run_ready(workers, |worker| worker.get(&layout), items, work);
    }

    fn run_ready<Slot: Send, W>(
        &self,
        workers: &mut [Slot],
        ready: impl Fn(&mut Slot) -> Option<&mut W> + Sync,
        items: usize,
        work: impl Fn(&mut W, usize) + Sync,
    ) {
        if let Some(stopwatch) = self.stopwatch {
            // Back to back, so that reading the clock does not count as work between the phases.
            let (mut times, mut start) = (Vec::with_capacity(items), Instant::now());
            for item in 0..items {
                work(ready(&mut workers[item % workers.len()]).expect("memory for a benchmark"), item);
                let end = Instant::now();
                times.push(end - std::mem::replace(&mut start, end));
            }
            return stopwatch(workers.len(), &times);
        }
        let next = AtomicUsize::new(0);
        let drain = |worker: &mut Slot, before_each: &mut dyn FnMut()| {
            let Some(worker) = ready(worker) else { return };
            let claims = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            for item in claims.take_while(|&item| item < items) {
                if item + 1 < items {
                    before_each();
                }
                work(worker, item);
            }
        };
        if workers.len().min(items) > 1
            && let Ok(slots) = try_collect(workers.iter_mut().take(items).map(|worker| Ok(Mutex::new(worker))))
        {
            self.fan_out(slots.len(), |index, before_each| drain(&mut claim(&slots[index]), before_each));
        }
        // All of a small job, and whatever a faulty callback left undone.
        if let Some(worker) = workers.first_mut() {
            drain(worker, &mut || {});
        }
    }

    fn fan_out(&self, count: usize, share: impl Fn(usize, &mut dyn FnMut()) + Sync) {
        let panic = Mutex::new(None);
        let guarded = |index, before_each: &mut dyn FnMut()| {
            let _modes = DefaultModes::enter();
            if let Err(payload) = catch_unwind(AssertUnwindSafe(|| share(index, before_each))) {
                panic.lock().expect("nothing panics under this lock").get_or_insert(payload);
            }
        };
        let task = |index| guarded(index, &mut || {});
        match self.lent {
            Some(parallel_for) => parallel_for(count, &task),
            None => pool::share(count, &task, |hire| guarded(0, hire)),
        }
        if let Ok(Some(payload)) = panic.into_inner() {
            resume_unwind(payload);
        }
    }
}

/// Takes memory that the plan gave to this work item alone. The lock only proves that.
pub fn claim<T>(slot: &Mutex<T>) -> MutexGuard<'_, T> {
    slot.try_lock().unwrap_or_else(|_| panic!("two work items claimed the same scratch"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn items_run(threads: &Threads) -> Vec<usize> {
        let mut workers = vec![Vec::new(); 4];
        threads.run(&mut workers, 100, |done, item| done.push(item));
        let mut done = workers.concat();
        done.sort_unstable();
        done
    }

    #[test]
    fn every_item_runs_once_whatever_the_callback_does() {
        let backwards = |count: usize, task: Task| (0..count).rev().for_each(task);
        let lazy = |_: usize, _: Task| {};
        for lent in [None, Some(&backwards as _), Some(&lazy as _)] {
            assert_eq!(items_run(&Threads::new(4, lent)), (0..100).collect::<Vec<_>>());
        }
    }

    #[test]
    #[should_panic(expected = "item 7")]
    fn a_workers_panic_reaches_the_caller() {
        Threads::new(4, None).run(&mut [(); 4], 100, |(), item| assert!(item != 7, "item 7"));
    }
}
