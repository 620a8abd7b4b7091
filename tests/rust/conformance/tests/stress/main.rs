//! The slow tests, in one program so that it is linked once.

mod capped;
mod fuzz;
mod memory;
mod threads;
