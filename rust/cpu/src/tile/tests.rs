//! The tile and its packing at every edge, on small integers so that sums are exact.

use mie_core::{DType, Device, Output, Tensor};
use mie_simd::Isa;

use super::{Combine, Grid, Lookahead, Product, Transposer, multiply};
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
            for (column, factor) in factors[..columns].iter().enumerate() {
                let old = [0.0, 2.0, 2.0 * factor][kind];
                for row in 0..rows {
                    let sum: f32 = (0..depth).map(|step| left(row, step) * right(step, column)).sum();
                    assert_eq!(out.at(row, column)[0], old + sum, "{isa:?} {sizes:?} at {row}, {column}");
                }
                assert_eq!(out.at(rows, column)[0], 2.0);
            }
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
