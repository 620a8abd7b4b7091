//! Fixed checks of the weight products. They reach every format and kernel, which a few seeded cases would not.

mod decoding;
mod edges;
mod fast;
mod order;

pub use decoding::{
    a_nan_byte_spoils_only_its_own_outputs, a_nan_scale_spoils_only_its_own_outputs, every_code_decodes_exactly,
};
pub use edges::{empty_sums_are_zero, sums_of_small_integers_are_exact_at_every_edge};
pub use fast::fast_precision_is_close_and_repeatable;
pub use order::{a_row_of_linear_depends_on_nothing_else, a_token_of_experts_depends_on_nothing_else};

use crate::DType::*;
use crate::array::Geometry;
use crate::draw::Draw;
use crate::generate::weights::{Storage, WHOLE, experts_of, linear_of};
use crate::{Array, Case, Operator, Size};

/// Calls a macro with the name of each check.
#[macro_export]
macro_rules! with_weight_checks {
    ($callback:ident) => {
        $callback! {
            every_code_decodes_exactly,
            a_nan_byte_spoils_only_its_own_outputs,
            a_nan_scale_spoils_only_its_own_outputs,
            empty_sums_are_zero,
            sums_of_small_integers_are_exact_at_every_edge,
            a_row_of_linear_depends_on_nothing_else,
            a_token_of_experts_depends_on_nothing_else,
            fast_precision_is_close_and_repeatable,
        }
    };
}

/// Every format and dtype of scales. By their blocks, 8-bit weights scale the values, the sums or the tokens.
const STORAGES: [Storage; 15] = [
    Storage(Bf16, None),
    Storage(F16, None),
    Storage(F32, None),
    Storage(F8, Some((F32, [128, 128]))),
    Storage(F8, Some((E8M0, [32, 32]))),
    Storage(F8, Some((Bf16, [1, WHOLE]))),
    Storage(I8, Some((F16, [128, 128]))),
    Storage(I8, Some((F32, [1, 64]))),
    Storage(I8, Some((Bf16, [WHOLE, WHOLE]))),
    Storage(U8, Some((U8, [1, 32]))),
    Storage(I8, Some((E8M0, [32, 128]))),
    Storage(I32, Some((Bf16, [1, 32]))),
    Storage(I32, Some((F32, [1, 128]))),
    Storage(I32, Some((F16, [1, 64]))),
    Storage(I32, Some((F32, [1, WHOLE]))),
];

/// Tensors are contiguous. Activations are f32, whose bits show any change in the order of a sum.
fn draw_f32(seed: usize, integers: bool) -> Draw {
    let mut draw = Draw::new(Size::Edges, seed as u64);
    (draw.dtype, draw.integers, draw.is_tidy) = (F32, integers, true);
    draw
}

fn linear(draw: &mut Draw, storage: Storage, [tokens, rows, columns]: [usize; 3], transposed: bool) -> Case {
    let mut case = Case::new(Operator::named("linear"));
    linear_of(draw, &mut case, storage, &[tokens], &[rows, columns], transposed);
    case
}

/// With the arguments of [`experts_of`].
fn experts(draw: &mut Draw, name: &str, storages: [Storage; 2], sizes: [usize; 5], is_silu: bool) -> Case {
    let mut case = Case::new(Operator::named(name));
    experts_of(draw, &mut case, storages, sizes, is_silu);
    case
}

/// The same call with every tensor in column-major order.
fn column_major(case: &Case) -> Case {
    let mut other = case.clone();
    for (name, array) in case.tensors() {
        let shape = array.shape();
        let strides = (0..shape.len()).map(|axis| shape[..axis].iter().product::<usize>() as isize).collect();
        other.set(name, Array::laid_out(array.dtype, Geometry::strided(shape, strides), &array.values()));
    }
    other
}
