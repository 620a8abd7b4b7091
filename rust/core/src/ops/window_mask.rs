//! The `mask` of `sliding_window_attention`. pypto's kernel looks its window up in that constant table, which we have no
//! use for. Any other mask would be ignored, so it is refused.

use crate::{DType, Error, Matrix, Result, Row, Tensor, invalid, limits};

fn refusal(mask: &Tensor, fault: std::fmt::Arguments) -> Error {
    invalid!("{} {fault}, but must be None or a table from get_mask, as win_size alone sets the window", mask.name())
}

/// Bool `[tokens * heads, 4 * block]`.
pub(super) fn check_shape(mask: &Tensor) -> Result<()> {
    let (dtype, shape) = (mask.dtype(), mask.shape());
    let fits = dtype == DType::Bool && mask.rank() == 2 && shape[1] > 0 && shape[1].is_multiple_of(4);
    // Strides of 0 could make a table that takes years to read.
    let fits = fits && shape.elements() <= limits::TOKENS;
    if fits { Ok(()) } else { Err(refusal(mask, format_args!("has dtype {dtype} and shape {shape:?}"))) }
}

/// The rows of token `t` are true in the `block` columns from `block + t` on.
pub(super) fn check_contents(mask: &Tensor) -> Result<()> {
    let (table, [rows, columns]) = (mask.matrix(&[]), [0, 1].map(|axis| mask.size(axis)));
    let block = columns / 4;
    let heads = (0..rows).take_while(|&row| table.int(row, block) != 0).count().max(1);
    let is_right = |row: usize| {
        let [first, end] = [1, 2].map(|blocks| columns.min(blocks * block + row / heads));
        [(0..first, false), (first..end, true), (end..columns, false)]
            .into_iter()
            .all(|(part, flag)| part.is_empty() || is_all(&table.slice_columns(part), row, flag))
    };
    let wrong = (0..rows).find(|&row| !is_right(row)).or((!rows.is_multiple_of(heads)).then(|| rows - 1));
    wrong.map_or(Ok(()), |row| Err(refusal(mask, format_args!("has another window in row {row}"))))
}

fn is_all(flags: &Matrix, row: usize, flag: bool) -> bool {
    match flags.row(row) {
        Row::Bool(entries) => entries.iter().fold(true, |all, &entry| all & ((entry != 0) == flag)),
        _ => flags.ints(row).all(|entry| (entry != 0) == flag),
    }
}
