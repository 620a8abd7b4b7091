//! A call's memory and threads.

mod pool;
mod scratch;
mod threads;

pub use pool::Task;
pub use scratch::{Arena, Deferred, Scratch};
pub use threads::{Threads, claim};
