//! The register tile, which does every product of many query rows.
//!
//! It broadcasts elements of its left operand against vectors of its right. Operators put whatever is reused on the
//! right, transposed once into *panels* (grids as wide as the tile), so that each lane is one query or head. Keys and
//! values then need no transposing, reductions over keys never cross lanes, and no head size needs padding.

mod integers;
mod masked;
mod packing;
mod pairs;
mod product;
mod relu;
mod squares;
mod transpose;

pub use integers::Integers;
pub use masked::{Weights, multiply_masked};
pub use packing::{Packing, Panels};
pub use pairs::Stack;
pub(crate) use product::DEPTH_BLOCK;
pub use product::{Combine, Product, multiply};
pub use relu::add_weighted_relu;
pub use transpose::Transposer;
