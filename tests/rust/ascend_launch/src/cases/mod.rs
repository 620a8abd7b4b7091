//! Each family has a plain call of each operator, and lists of variants: those that every chip with the kernel takes,
//! those for one kind of chip, and those that an A2 must refuse.

pub mod attention;
pub mod caches;
pub mod diffusion;
pub mod hstu;
pub mod indexer;
pub mod lists;
pub mod mindie;
pub mod norm;
pub mod training;
pub mod weights;

use crate::Case;

/// Every variant that runs on an A2, and so on an A3.
pub fn for_a2() -> Vec<Case> {
    [
        indexer::for_a2(),
        attention::for_a2(),
        lists::for_a2(),
        diffusion::for_a2(),
        norm::for_a2(),
        caches::for_a2(),
        hstu::all(),
        training::for_a2(),
        weights::for_a2(),
        mindie::for_a2(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// The variants whose plans differ on the 950.
pub fn for_950() -> Vec<Case> {
    [
        indexer::for_950(),
        attention::for_950(),
        lists::for_950(),
        diffusion::for_950(),
        norm::for_950(),
        caches::for_950(),
        training::for_950(),
        weights::for_950(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// Calls with nothing to attend to, or nothing to write.
pub fn empty() -> Vec<Case> {
    [
        indexer::empty(),
        attention::empty(),
        diffusion::empty(),
        norm::empty(),
        hstu::empty(),
        training::empty(),
        weights::empty(),
        mindie::empty(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// Calls that the CPU takes and an A2 does not.
pub fn refused_on_a2() -> Vec<Case> {
    [
        indexer::refused(),
        attention::refused(),
        diffusion::refused(),
        norm::refused(),
        caches::refused(),
        hstu::refused(),
        training::refused(),
        weights::refused(),
        mindie::refused(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// A case: what it should reach or say, a plain call, and the fields in which it differs. `m` names the memory.
#[macro_export]
macro_rules! vary {
    ($expected:expr, |$m:ident| $base:expr $(, $field:ident = $value:expr)* $(,)?) => {
        $crate::case($expected, move |$m: &mut $crate::Memory| {
            #[allow(unused_mut)]
            let mut args = $base;
            $(args.$field = $value;)*
            args
        })
    };
}
