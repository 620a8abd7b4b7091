//! The library's own threads, for callers that lend none.

use std::sync::atomic::{AtomicUsize, Ordering};

use once_cell::race::OnceBox;
use rayon::{ThreadPool, ThreadPoolBuilder};

/// One worker's share of a call, given the worker's number. It never unwinds.
pub type Task<'a> = &'a (dyn Fn(usize) + Sync);

/// Cores that this process may use. Asking reads several files, so the answer is kept.
pub fn cores() -> usize {
    static CORES: AtomicUsize = AtomicUsize::new(0);
    if CORES.load(Ordering::Relaxed) == 0 {
        CORES.store(std::thread::available_parallelism().map_or(1, usize::from), Ordering::Relaxed);
    }
    CORES.load(Ordering::Relaxed)
}

/// A pool and the process that owns its threads. A forked child inherits the pool without them, so it links on one of
/// its own. No lock is involved, since `fork` could copy one while it is held.
struct Generation {
    process: u32,
    pool: ThreadPool,
    /// Threads that no call has.
    idle: AtomicUsize,
    next: OnceBox<Generation>,
}

fn current_pool() -> Option<&'static Generation> {
    static FIRST: OnceBox<Generation> = OnceBox::new();
    let process = std::process::id();
    let start = || {
        // The calling thread works too.
        let count = cores().max(2) - 1;
        let pool = ThreadPoolBuilder::new().num_threads(count).thread_name(|at| format!("mie_ops-{at}")).build();
        pool.map(|pool| Box::new(Generation { process, pool, idle: count.into(), next: OnceBox::new() }))
    };
    let mut link = &FIRST;
    loop {
        let generation = link.get_or_try_init(start).ok()?;
        if generation.process == process && generation.next.get().is_none() {
            return Some(generation);
        }
        link = &generation.next;
    }
}

/// Runs `own` here, and as many of `task(1..count)` as idle threads can take. A job is never queued behind another
/// call's, for which this one would have to wait. `own` gets a function that looks for idle threads, to call now and then.
pub fn share(count: usize, task: Task, own: impl FnOnce(&mut dyn FnMut())) {
    let Some(Generation { pool, idle, .. }) = current_pool() else { return own(&mut || {}) };
    let hire = || idle.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |idle| idle.checked_sub(1)).is_ok();
    pool.in_place_scope(|scope| {
        let mut next = 1;
        own(&mut || {
            while next < count && hire() {
                let index = next;
                scope.spawn(move |_| {
                    task(index);
                    idle.fetch_add(1, Ordering::Relaxed);
                });
                next += 1;
            }
        });
    });
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_call_does_not_wait_for_threads_that_another_holds() {
        let threads = current_pool().unwrap().pool.current_num_threads();
        let (held, release) = (&AtomicUsize::new(0), &Barrier::new(threads + 1));
        let hold = |_| {
            held.fetch_add(1, Ordering::Relaxed);
            release.wait();
        };
        let (done, is_done) = mpsc::channel();
        std::thread::scope(|scope| {
            share(threads + 1, &hold, |hire| {
                while held.load(Ordering::Relaxed) < threads {
                    hire();
                    std::thread::yield_now();
                }
                scope.spawn(|| {
                    share(2, &|_| {}, |hire| hire());
                    done.send(())
                });
                // The time-out only turns a deadlock into a failure.
                let outcome = is_done.recv_timeout(Duration::from_secs(60));
                release.wait();
                outcome.expect("the second call waited for the first");
            });
        });
    }
}
