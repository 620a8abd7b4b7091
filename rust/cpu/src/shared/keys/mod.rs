//! The keys that some query rows visit, wherever they lie.

mod chunks;
mod encoded;
mod picks;
mod runs;
mod stream;

pub use chunks::Chunks;
pub use picks::Stored;
use runs::Runs;
pub use runs::{KeyRun, KeyRuns, joined, key_runs};
pub use stream::{KeyStream, Values};
