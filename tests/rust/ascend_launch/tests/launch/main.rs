//! The Ascend backend on the CANN stand-in, through the C ABI.

mod failures;
mod lookup;
mod results;
mod support;
