//! The tile and its packing at every edge, on small integers so that sums are exact.

use mie_core::{DType, Device, Matrix, Output, Tensor};
use mie_simd::Isa;

use super::{Combine, Format, Grid, Lookahead, Product, Transposer, multiply};
use crate::scratch::Scratch;

fn left(row: usize, step: usize) -> f32 {
    ((row * 7 + step * 3) % 11) as f32 - 5.0
}

fn right(step: usize, column: usize) -> f32 {
    ((step * 5 + column * 2) % 13) as f32 - 6.0
}

fn set(grid: &mut Grid, [rows, columns]: [usize; 2], value: impl Fn(usize, usize) -> f32) {
    grid.fill(0.0);
    for row in 0..rows {
        (0..columns).for_each(|column| grid.at_mut(row, column)[0] = value(row, column));
    }
}

fn check_product(isa: Isa, sizes @ [rows, depth, columns]: [usize; 3]) {
    let mut scratch = Scratch::take();
    let shapes = [[rows, depth], [depth, rows], [depth, columns], [rows + 1, columns]];
    let [mut a, mut a_transposed, mut b, mut out] =
        scratch.carve(|arena| Ok(shapes.map(|[rows, columns]| Grid::new(arena, rows, columns)))).unwrap();
    set(&mut a, [rows, depth], left);
    set(&mut a_transposed, [depth, rows], |step, row| left(row, step));
    set(&mut b, [depth, columns], right);
    let factors: Vec<f32> = (0..columns + 16).map(|column| column as f32).collect();

    for operands in [Product::new(&a, &b, sizes), Product::transposed(&a_transposed, &b, sizes)] {
        for (kind, combine) in [Combine::Overwrite, Combine::Add, Combine::Rescale(&factors)].into_iter().enumerate() {
            out.fill(2.0);
            multiply(isa, operands, combine, &mut out, &mut Lookahead::default());
            assert_product(isa, &out, sizes, |sum, column| [0.0, 2.0, 2.0 * factors[column]][kind] + sum);
            assert_eq!(out.at(rows, 0)[..columns], vec![2.0; columns]);
        }
    }
}

#[test]
fn products_at_every_edge() {
    for isa in Isa::available() {
        let (lanes, panel) = (isa.lanes(), isa.panel_width());
        for columns in [1, lanes, lanes + 1, panel - 1, panel, panel + 1, panel + 3 * lanes] {
            (1..=16).for_each(|rows| check_product(isa, [rows, 3, columns]));
        }
        for depth in [1, 2, 4, 5, 255, 256, 257] {
            check_product(isa, [11, depth, panel + 1]);
        }
    }
}

/// Calls `take` with `[rows, columns]` of bf16 values, laid out by rows or by columns.
fn with_bf16([rows, columns]: [usize; 2], by_rows: bool, value: fn(usize, usize) -> f32, take: impl FnOnce(&Matrix)) {
    let strides = if by_rows { [columns, 1] } else { [1, rows] };
    let mut bits = vec![0u16; rows * columns];
    for at in 0..bits.len() {
        let (row, column) = (at / columns, at % columns);
        bits[row * strides[0] + column * strides[1]] = (value(row, column).to_bits() >> 16) as u16;
    }
    let (shape, strides) = ([rows as i64, columns as i64], strides.map(|stride| stride as i64));
    // SAFETY: the vector has that shape, and outlives the view.
    let tensor: Tensor =
        unsafe { Tensor::from_raw("x", bits.as_mut_ptr().cast(), DType::Bf16, Device::Cpu, &shape, Some(&strides)) }
            .unwrap();
    take(&tensor.matrix(&[]));
}

fn assert_product(
    isa: Isa,
    out: &Grid,
    sizes @ [rows, depth, columns]: [usize; 3],
    finish: impl Fn(f32, usize) -> f32,
) {
    for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column))) {
        let sum = (0..depth).map(|step| left(row, step) * right(step, column)).sum();
        assert_eq!(out.at(row, column)[0], finish(sum, column), "{isa:?} {sizes:?} at {row}, {column}");
    }
}

#[test]
fn products_of_pairs_packed_along_rows() {
    for isa in Isa::available().filter(|isa| isa.has_pairs()) {
        // Edges of a vector of pairs, of the transposer's stage, and of the product's block.
        for (case, depth) in [2, 30, 32, 34, 126, 128, 130, 510, 512, 514].into_iter().enumerate() {
            let sizes @ [rows, _, columns] = [5 + case, depth, [1, 16, 17, 63, 64, 65][case % 6]];
            for by_rows in [true, false] {
                let mut scratch = Scratch::take();
                let (mut transposer, mut a, mut b, mut out) = scratch
                    .carve(|arena| {
                        let a = Grid::operand(arena, Format::Pairs, rows, depth);
                        let b = Grid::new(arena, depth / 2, columns).holding(Format::Pairs);
                        Ok((Transposer::new(arena, isa), a, b, Grid::new(arena, rows, columns)))
                    })
                    .unwrap();
                [&mut a, &mut b].into_iter().for_each(|grid| grid.fill(f32::NAN));
                with_bf16([rows, depth], by_rows, left, |source| a.load(isa, source));
                let transposed = |column, step| right(step, column);
                with_bf16([columns, depth], by_rows, transposed, |source| transposer.load(source, 1.0, &mut b));
                out.fill(2.0);
                multiply(
                    isa,
                    Product::new(&a, &b, sizes).times(0.5),
                    Combine::Add,
                    &mut out,
                    &mut Lookahead::default(),
                );
                assert_product(isa, &out, sizes, |sum, _| 2.0 + 0.5 * sum);
            }
        }
    }
}

#[test]
fn products_of_paired_rows_ignore_the_row_after_an_odd_last() {
    for isa in Isa::available().filter(|isa| isa.has_pairs()) {
        for (depth, columns) in [1, 2, 3, 128, 129].into_iter().flat_map(|d| [2, 16, 18, 66].map(|c| (d, c))) {
            let sizes @ [rows, ..] = [7, depth, columns];
            let mut scratch = Scratch::take();
            let shapes = [[depth + 1, rows], [depth + 1, columns], [depth, rows], [depth, columns], [rows, columns]];
            let [mut weights, values, a, b, mut out] =
                scratch.carve(|arena| Ok(shapes.map(|[rows, columns]| Grid::new(arena, rows, columns)))).unwrap();
            let [mut values, mut a, mut b] = [values, a, b].map(|grid| grid.holding(Format::Pairs));
            set(&mut weights, [depth + 1, rows], |step, row| if step < depth { left(row, step) } else { f32::NAN });
            values.fill(f32::from_bits(u32::MAX));
            with_bf16([depth, columns], true, right, |source| values.load(isa, source));
            a.pair_rows(isa, &weights, [depth, rows]);
            b.pair_rows(isa, &values, [depth, columns]);
            multiply(isa, Product::transposed(&a, &b, sizes), Combine::Overwrite, &mut out, &mut Lookahead::default());
            assert_product(isa, &out, sizes, |sum, _| sum);
        }
    }
}

#[test]
fn transposing_there_and_back_keeps_every_element() {
    for isa in Isa::available() {
        let lanes = isa.lanes();
        for (rows, columns) in
            [1, lanes - 1, lanes, lanes + 1].into_iter().flat_map(|r| [1, lanes, 127, 128, 129].map(|c| (r, c)))
        {
            let mut source: Vec<f32> = (0..rows * columns).map(|at| at as f32).collect();
            let mut result = vec![0.0f32; rows * columns];
            let shape = [rows as i64, columns as i64];
            // SAFETY: both vectors have that shape, and outlive the views.
            let (input, output): (Tensor, Output) = unsafe {
                (
                    Tensor::from_raw("x", source.as_mut_ptr().cast(), DType::F32, Device::Cpu, &shape, None).unwrap(),
                    Tensor::from_raw("y", result.as_mut_ptr().cast(), DType::F32, Device::Cpu, &shape, None).unwrap(),
                )
            };
            let mut scratch = Scratch::take();
            let (mut transposer, mut grid) =
                scratch.carve(|arena| Ok((Transposer::new(arena, isa), Grid::new(arena, columns, rows)))).unwrap();
            grid.fill(f32::NAN);
            transposer.load(&input.matrix(&[]), 2.0, &mut grid);
            assert_eq!(grid.at(columns - 1, 0)[0], 2.0 * (columns - 1) as f32);
            assert!(grid.at(0, 0)[rows..rows.next_multiple_of(lanes)].iter().all(|&padding| padding == 0.0));
            transposer.store(&mut grid, output.matrix(&[]));
            assert!(result.iter().zip(&source).all(|(back, first)| *back == 2.0 * first));
        }
    }
}
