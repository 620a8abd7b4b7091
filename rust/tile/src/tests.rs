//! The tile and its packing at every edge, on small integers so that sums are exact.

mod guards;

use mie_core::{DType, Device, Matrix, Tensor};
use mie_simd::{IntegerIsa, Isa};

use crate::grid::Format;
use crate::{
    Combine, Grid, Integers, Lookahead, Packing, Product, Rows, Scratch, Stack, Threads, Transposer, multiply,
};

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
    let mut scratch = Scratch::take(&Threads::new(1, None));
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

/// A view of `elements` with these sizes and strides.
fn tensor<T, Access: Copy>(
    elements: &mut [T],
    dtype: DType,
    sizes: [usize; 2],
    strides: [usize; 2],
) -> Tensor<'_, Access> {
    assert!(
        size_of::<T>() == dtype.size() && (sizes[0] - 1) * strides[0] + (sizes[1] - 1) * strides[1] < elements.len()
    );
    let [shape, strides] = [sizes, strides].map(|axes| axes.map(|axis| axis as i64));
    // SAFETY: checked just above, and the slice stays borrowed.
    let tensor =
        unsafe { Tensor::from_raw("x", elements.as_mut_ptr().cast(), dtype, Device::Cpu, &shape, Some(&strides)) };
    tensor.unwrap()
}

fn matrix<T, Access: Copy>(
    elements: &mut [T],
    dtype: DType,
    sizes: [usize; 2],
    strides: [usize; 2],
) -> Matrix<'_, Access> {
    tensor(elements, dtype, sizes, strides).matrix(&[])
}

/// Calls `take` with `[rows, columns]` of bf16 values, laid out by rows or by columns.
fn with_bf16([rows, columns]: [usize; 2], by_rows: bool, value: fn(usize, usize) -> f32, take: impl FnOnce(Matrix)) {
    let strides = if by_rows { [columns, 1] } else { [1, rows] };
    let mut bits = vec![0u16; rows * columns];
    for at in 0..bits.len() {
        let (row, column) = (at / columns, at % columns);
        bits[row * strides[0] + column * strides[1]] = (value(row, column).to_bits() >> 16) as u16;
    }
    take(matrix(&mut bits, DType::Bf16, [rows, columns], strides));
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
fn scaled_products_of_bf16_packed_along_rows() {
    for isa in Isa::available() {
        // Edges of a vector of pairs, of the transposer's stage, and of the product's block.
        for (case, depth) in [2, 30, 31, 32, 34, 126, 128, 130, 510, 512, 514].into_iter().enumerate() {
            let sizes @ [rows, _, columns] = [5 + case, depth, [1, 16, 17, 63, 64][case % 5].min(isa.panel_width())];
            let packing = Packing::of(isa, DType::Bf16, &[depth]);
            assert_eq!(packing.format == Format::Pairs, isa.has_pairs() && depth % 2 == 0);
            for by_rows in [true, false] {
                let mut scratch = Scratch::take(&Threads::new(1, None));
                let (mut transposer, mut a, mut b, mut out) = scratch
                    .carve(|arena| {
                        let (a, b) =
                            (packing.rows(arena, rows, depth), packing.panels(arena, 2 * isa.panel_width(), depth));
                        Ok((Transposer::new(arena, isa), a, b, Grid::new(arena, rows, columns)))
                    })
                    .unwrap();
                a.fill(f32::NAN);
                with_bf16([rows, depth], by_rows, left, |source| a.load(isa, source));
                let transposed = |column, step| right(step, column);
                with_bf16([columns, depth], by_rows, transposed, |source| b.load(&mut transposer, [1, 0], source, 0.5));
                out.fill(2.0);
                multiply(isa, b.product(1, &a, [rows, columns]), Combine::Add, &mut out, &mut Lookahead::default());
                assert_product(isa, &out, sizes, |sum, _| 2.0 + 0.5 * sum);
            }
        }
    }
}

#[test]
fn products_of_stacked_rows_ignore_the_row_after_an_odd_last() {
    for isa in Isa::available() {
        for (depth, columns) in [1, 2, 3, 128, 129].into_iter().flat_map(|d| [2, 16, 18, 66].map(|c| (d, c))) {
            let (sizes @ [rows, ..], packing) = ([7, depth, columns], Packing::of(isa, DType::Bf16, &[columns]));
            let mut scratch = Scratch::take(&Threads::new(1, None));
            let (mut weights, mut values, [mut a, mut b], mut out) = scratch
                .carve(|arena| {
                    let (weights, values) =
                        (Grid::new(arena, depth + 1, rows), packing.rows(arena, depth + 1, columns));
                    let stacks = [rows, columns].map(|columns| Stack::new(arena, packing, depth, columns));
                    Ok((weights, values, stacks, Grid::new(arena, rows, columns)))
                })
                .unwrap();
            set(&mut weights, [depth + 1, rows], |step, row| if step < depth { left(row, step) } else { f32::NAN });
            values.fill(f32::from_bits(u32::MAX));
            with_bf16([depth, columns], true, right, |source| values.load(isa, source));
            a.load(&weights, [depth, rows]);
            b.load(&values, [depth, columns]);
            let operands = Product::transposed(a.operand(&weights), b.operand(&values), sizes);
            multiply(isa, operands, Combine::Overwrite, &mut out, &mut Lookahead::default());
            assert_product(isa, &out, sizes, |sum, _| sum);
        }
    }
}

/// What a grid holds after loading `source`, row after row.
fn decoded(isa: Isa, source: Rows) -> Vec<f32> {
    let mut scratch = Scratch::take(&Threads::new(1, None));
    let mut grid = scratch.carve(|arena| Ok(Grid::new(arena, source.len(), source.columns()))).unwrap();
    grid.load(isa, source);
    (0..source.len()).flat_map(|row| grid.at(row, 0)[..source.columns()].to_vec()).collect()
}

#[test]
fn int8_loads_as_its_values_and_only_a_mask_as_flags() {
    let mut bytes: Vec<i8> = (i8::MIN..=i8::MAX).collect();
    for isa in Isa::available() {
        for step in [1, 3] {
            let values = (i8::MIN..=i8::MAX).step_by(step);
            let source = matrix(&mut bytes, DType::I8, [1, values.len()], [0, step]);
            assert_eq!(decoded(isa, source.into()), Vec::from_iter(values.clone().map(f32::from)));
            assert_eq!(
                decoded(isa, source.as_flags().into()),
                Vec::from_iter(values.map(|value| f32::from(value != 0)))
            );
        }
    }
}

#[test]
fn each_group_of_columns_takes_its_rows_scale() {
    for isa in Isa::available() {
        for (groups, width) in [1, 2, 7].into_iter().flat_map(|groups| [1, 15, 16, 17, 64].map(|width| (groups, width)))
        {
            let columns = groups * width;
            let mut scales: Vec<f32> = (0..3 * groups).map(|at| 0.25 * at as f32 - 1.5).collect();
            // As e4m3, 0x38 is 1 and each 8 more doubles it.
            let mut bytes: Vec<u8> = (0..3 * columns).map(|at| 0x38 + 8 * (at % 5) as u8).collect();
            for dtype in [DType::I8, DType::F8E4M3] {
                let value = |at: usize| if dtype == DType::I8 { f32::from(bytes[at]) } else { (1 << (at % 5)) as f32 };
                let expected = Vec::from_iter((columns..3 * columns).map(|at| value(at) * scales[at / width]));
                let values = matrix(&mut bytes, dtype, [3, columns], [columns, 1]);
                let rows = Rows::scaled(values, matrix(&mut scales, DType::F32, [3, groups], [groups, 1]));
                assert_eq!(decoded(isa, rows.slice(1..3)), expected);
            }
        }
    }
}

#[test]
#[should_panic(expected = "only quantised values take scales")]
fn bf16_takes_no_scales_since_it_may_lie_in_pairs() {
    with_bf16([1, 2], true, left, |values| _ = Rows::scaled(values, values));
}

#[test]
fn a_strided_destination_gets_its_elements_and_no_others() {
    for isa in Isa::available() {
        let (mut memory, mut scratch) = ([-1.0f32; 2 * 40], Scratch::take(&Threads::new(1, None)));
        let mut grid = scratch.carve(|arena| Ok(Grid::new(arena, 2, 17))).unwrap();
        set(&mut grid, [2, 17], |row, column| (row * 40 + column * 2) as f32);
        grid.store(isa, matrix(&mut memory, DType::F32, [2, 17], [40, 2]));
        assert_eq!(memory, std::array::from_fn(|at| if at % 2 == 0 && at % 40 < 34 { at as f32 } else { -1.0 }));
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
            let mut scratch = Scratch::take(&Threads::new(1, None));
            let (mut transposer, mut grid) =
                scratch.carve(|arena| Ok((Transposer::new(arena, isa), Grid::new(arena, columns, rows)))).unwrap();
            grid.fill(f32::NAN);
            transposer.load_scaled(
                &matrix(&mut source, DType::F32, [rows, columns], [columns, 1]).into(),
                2.0,
                &mut grid,
            );
            assert_eq!(grid.at(columns - 1, 0)[0], 2.0 * (columns - 1) as f32);
            assert!(grid.at(0, 0)[rows..rows.next_multiple_of(lanes)].iter().all(|&padding| padding == 0.0));
            transposer.store(&mut grid, matrix(&mut result, DType::F32, [rows, columns], [columns, 1]));
            assert!(result.iter().zip(&source).all(|(back, first)| *back == 2.0 * first));
        }
    }
}

/// `values` give the two operands' elements by their place.
fn check_integers(isas: (Isa, IntegerIsa), [rows, depth, lanes]: [usize; 3], values: [fn(usize) -> i8; 2]) {
    let mut scratch = Scratch::take(&Threads::new(1, None));
    let (mut operands, mut sums) = scratch
        .carve(|arena| Ok((Integers::new(arena, isas, [rows, depth, 2]), Grid::panels(arena, isas.0, 1, rows))))
        .unwrap();
    let mut keys: Vec<_> = (0..rows * depth).map(values[0]).collect();
    let mut heads: Vec<_> = (0..lanes * depth).map(values[1]).collect();
    operands.load_rows(0, matrix(&mut keys, DType::I8, [rows, depth], [depth, 1]));
    operands.load_panel(1, matrix(&mut heads, DType::I8, [lanes, depth], [depth, 1]));
    sums.fill(0.0);
    operands.add_weighted_relu(1, [rows, lanes], &[-2.0; 64], &mut sums, &mut Lookahead::default());
    for (row, key) in keys.chunks(depth).enumerate() {
        for (lane, head) in heads.chunks(depth).enumerate() {
            let dot: i32 = key.iter().zip(head).map(|(&a, &b)| i32::from(a) * i32::from(b)).sum();
            assert_eq!(sums.at(row, lane)[0], -2.0 * dot.max(0) as f32, "{isas:?}, depth {depth}, at {row}, {lane}");
        }
    }
}

#[test]
fn integer_products_are_exact_on_every_instruction() {
    for isa in Isa::available() {
        for dot in IntegerIsa::available(isa) {
            for (case, depth) in [1, 2, 3, 4, 5, 31, 32, 33, 128, 1023, 1024].into_iter().enumerate() {
                let sizes = [1 + case, depth, [1, 16, 17, 63, 64][case % 5].min(isa.panel_width())];
                check_integers((isa, dot), sizes, [|at| (at * 37) as i8, |at| (at * 101 + 3) as i8]);
                // Pairs of these products overflow 16 bits.
                check_integers((isa, dot), sizes, [|_| i8::MIN; 2]);
                check_integers((isa, dot), sizes, [|_| i8::MAX; 2]);
            }
            // Past the harness's capture, for the emulators' scripts to see.
            std::io::Write::write_all(&mut std::io::stdout(), format!("ran {dot:?}\n").as_bytes()).unwrap();
        }
    }
}
