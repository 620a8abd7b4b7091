//! The keys that some query rows visit, wherever they lie.

mod chunks;
mod encoded;
mod lines;
mod picks;
mod runs;
mod stream;

pub use chunks::Chunks;
pub use runs::{KeyRun, KeyRuns, Stored, joined, key_runs};
pub use stream::{KeyStream, Values};
