//! The library's own threads, for callers that lend none.

use std::sync::atomic::{AtomicUsize, Ordering};

use once_cell::race::OnceBox;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::Task;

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
    next: OnceBox<Generation>,
}

fn current_pool() -> Option<&'static ThreadPool> {
    static FIRST: OnceBox<Generation> = OnceBox::new();
    let process = std::process::id();
    let start = || {
        // The calling thread works too.
        let builder =
            ThreadPoolBuilder::new().num_threads(cores().max(2) - 1).thread_name(|at| format!("mie_ops-{at}"));
        builder.build().map(|pool| Box::new(Generation { process, pool, next: OnceBox::new() }))
    };
    let mut link = &FIRST;
    loop {
        let generation = link.get_or_try_init(start).ok()?;
        if generation.process == process && generation.next.get().is_none() {
            return Some(&generation.pool);
        }
        link = &generation.next;
    }
}

/// Runs `task(0..count)`; on the calling thread alone if no more can be started.
pub fn parallel_for(count: usize, task: Task) {
    let Some(pool) = current_pool() else { return task(0) };
    pool.in_place_scope(|scope| {
        for index in 1..count {
            scope.spawn(move |_| task(index));
        }
        task(0);
    });
}
