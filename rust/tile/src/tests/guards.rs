//! Safe calls that would reach outside their memory, or misread it, in a release build too.

use mie_core::{DType, Matrix, Tensor};
use mie_simd::{Isa, Portable};

use super::{matrix, tensor};
use crate::{
    Ahead, Arena, Bf16, Combine, Encoding, F32, FewQueries, FewSums, Grid, Lines, Lookahead, Packing, Picked, Product,
    ROWS_AT_ONCE, Rows, Scratch, Threads, multiply, store_affine,
};

const FOUR: Portable<4> = Portable;
const NARROW: Isa = Isa::Portable(FOUR);
const WIDE: Isa = Isa::Portable16(Portable);

fn scratch() -> Scratch {
    Scratch::take(&Threads::new(1, None))
}

fn row<T>(elements: &mut [T], dtype: DType) -> Matrix<'_> {
    matrix(elements, dtype, [1, elements.len()], [0, 1])
}

fn list<'a>(arena: &mut Arena<'a>, isa: Isa, encoding: Encoding, columns: usize) -> Lines<'a> {
    Lines::new(arena, isa, encoding, [1, columns])
}

/// One key times a query of ones, each made for its own instruction set.
fn score([query_isa, key_isa]: [Isa; 2], key: Matrix, block: usize) -> f32 {
    let (encoding, size) = (Encoding::of(key.dtype()), key.columns());
    let (mut ones, mut scratch) = (vec![1.0f32; size], scratch());
    let (mut queries, [own, rope]) = scratch
        .carve(|arena| {
            let queries = FewQueries::new(arena, query_isa, encoding, 1, [size, 0]);
            Ok((queries, [size, 0].map(|size| list(arena, key_isa, encoding, size))))
        })
        .unwrap();
    queries.load([Some(row(&mut ones, DType::F32).into()), None], block, 1.0);
    let (mut keys, mut scores) = ([own, rope], [0.0; 8 * ROWS_AT_ONCE]);
    keys.iter_mut().for_each(Lines::clear);
    keys[0].push(key);
    queries.score(0, (&keys, [Ahead::default(); 2]), 1, &mut scores);
    scores[0]
}

#[test]
fn rows_of_integers_are_scored_by_their_values() {
    for isa in Isa::available() {
        for (dtype, value) in [(DType::U8, 200.0), (DType::I8, -56.0), (DType::Bool, 1.0)] {
            assert_eq!(score([isa; 2], row(&mut [200u8; 64], dtype), 1), 64.0 * value);
        }
        assert_eq!(score([isa; 2], row(&mut [3i64; 64], DType::I64), 1), 192.0);
    }
}

#[test]
#[should_panic(expected = "another instruction set")]
fn keys_listed_for_narrower_vectors_are_not_scored() {
    score([WIDE, NARROW], row(&mut [1.0f32; 8], DType::F32), 1);
}

#[test]
#[should_panic(expected = "another instruction set")]
fn values_listed_for_narrower_vectors_are_not_added() {
    let (mut value, mut scratch) = ([1.0f32; 8], scratch());
    let (mut sums, mut values) = scratch
        .carve(|arena| Ok((FewSums::new(arena, WIDE, Encoding::F32, [1, 8]), list(arena, NARROW, Encoding::F32, 8))))
        .unwrap();
    values.clear();
    values.push(row(&mut value, DType::F32));
    sums.add(0, &[1.0], &[1.0], (&values, Ahead::default()), 0..1);
}

#[test]
#[should_panic(expected = "no block has 2 rows")]
fn a_block_has_one_of_three_sizes() {
    score([WIDE; 2], row(&mut [1.0f32; 8], DType::F32), 2);
}

#[test]
#[should_panic(expected = "overflow")]
fn the_pitch_of_a_list_does_not_wrap() {
    Arena::measure(|arena| Lines::new(arena, NARROW, Encoding::F32, [1, 1 << 62]));
}

#[test]
#[should_panic(expected = "E::DTYPE")]
fn a_list_is_read_only_as_its_own_dtype() {
    let mut scratch = scratch();
    let mut lines = scratch.carve(|arena| Ok(list(arena, NARROW, Encoding::F16, 8))).unwrap();
    lines.clear();
    lines.row::<Bf16>(0);
}

#[test]
#[should_panic(expected = "E::DTYPE")]
fn steps_are_stored_only_as_the_outputs_dtype() {
    let (mut out, zeros) = ([0i32; 8], &[0.0; 8][..]);
    let out = matrix(&mut out, DType::I32, [1, 8], [0, 1]);
    store_affine::<_, F32, _>(FOUR, out, [zeros; 2], [0; 2], |_| (zeros, |value| value), drop);
}

#[test]
#[should_panic(expected = "share a row equally")]
fn scales_divide_their_row() {
    Rows::scaled(row(&mut [0i8; 8], DType::I8), row(&mut [1.0f32; 3], DType::F32));
}

#[test]
#[should_panic(expected = "a row of scales")]
fn every_row_has_scales() {
    Rows::scaled(row(&mut [0i8; 8], DType::I8).repeat_row(0, 2), row(&mut [1.0f32], DType::F32));
}

#[test]
#[should_panic(expected = "share a row equally")]
fn picked_scales_divide_their_row_too() {
    let (mut values, mut scales) = ([0i8; 8], [1.0f32; 3]);
    let [rows, scales]: [Tensor; 2] =
        [tensor(&mut values, DType::I8, [1, 8], [0, 1]), tensor(&mut scales, DType::F32, [1, 3], [0, 1])]
            .map(|view| view.unsqueeze(0).unsqueeze(0));
    let picked = Picked { rows: &rows, scales: Some(&scales), head: 0, places: &[[0, 0]], ahead: &[] };
    Grid::over(&mut [0.0; 8]).load_picked(NARROW, &picked);
}

#[test]
#[should_panic(expected = "self.format")]
fn gathered_f32_does_not_go_into_pairs() {
    let mut scratch = scratch();
    let mut pairs = scratch.carve(|arena| Ok(Packing::of(WIDE, DType::Bf16, &[8]).rows(arena, 1, 8))).unwrap();
    pairs.gather(WIDE, &row(&mut [0.1f32; 8], DType::F32), 0..1);
}

/// With a pitch of 4, this many rows end where one does if the product wraps.
const WRAPPING_ROWS: usize = (1 << 62) + 1;

#[test]
#[should_panic(expected = "holds(")]
fn a_column_does_not_start_before_its_grid() {
    Grid::over(&mut [0.0; 4]).column(FOUR, usize::MAX - 3, 1);
}

#[test]
#[should_panic(expected = "holds the rows")]
fn the_rows_of_a_load_do_not_wrap() {
    Grid::over(&mut [0.0; 4]).load(NARROW, row(&mut [0.0f32; 4], DType::F32).repeat_row(0, WRAPPING_ROWS));
}

#[test]
#[should_panic(expected = "holds(")]
fn the_rows_of_a_product_do_not_wrap() {
    let mut memory = [[0.0; 4]; 3];
    let [left, right, mut out] = memory.each_mut().map(|row| Grid::over(row));
    let operands = Product::new(&left, &right, [WRAPPING_ROWS, 1, 4]);
    multiply(NARROW, operands, Combine::Overwrite, &mut out, &mut Lookahead::default());
}
