//! The Ascend backend on the CANN stand-in, through the C ABI.

mod context;
mod failures;
mod lookup;
mod makers;
mod packages;
mod releases;
mod results;
mod support;
