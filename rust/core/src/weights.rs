//! Weights as checkpoints store them: `W[n, k] = value[n, k] * scale[n / bn, k / bk]`.

use std::fmt::{self, Display};

use crate::check::shape_of;
use crate::{DType, Matrix, Result, Tensor, ensure, invalid, limits};

/// The fewest columns that share a scale, unless a whole row is shorter.
const NARROWEST_BLOCK: usize = 32;
/// The shift of a block that is its whole axis.
const WHOLE_AXIS: u32 = limits::HIDDEN_SIZE.ilog2();

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WeightFormat {
    Bf16,
    F16,
    F32,
    E4m3,
    Int8,
    /// Two e2m1 to a byte, the first in its low nibble, under e8m0 scales.
    Mxfp4,
    /// The same order, in int32 words. A value is its nibble less 8.
    Int4,
}

impl WeightFormat {
    fn of_floats(dtype: DType) -> Option<Self> {
        match dtype {
            DType::Bf16 => Some(Self::Bf16),
            DType::F16 => Some(Self::F16),
            DType::F32 => Some(Self::F32),
            _ => None,
        }
    }

    fn of(values: &Tensor, scale: Option<&Tensor>, scale_name: &str) -> Result<Self> {
        use DType::{Bf16, E8M0, F8E4M3, F16, F32, I8, I32, U8};
        values.expect_dtype(&[Bf16, F16, F32, F8E4M3, I8, U8, I32])?;
        let (name, dtype) = (values.name(), values.dtype());
        let Some(scale) = scale else {
            let missing = || invalid!("{scale_name} is missing, but must come with {name} of dtype {dtype}");
            return Self::of_floats(dtype).ok_or_else(missing);
        };
        let (format, scales): (_, &[_]) = match (dtype, scale.dtype()) {
            (F8E4M3, _) => (Self::E4m3, &[F32, F16, Bf16, E8M0, U8]),
            (U8, _) | (I8, E8M0 | U8) => (Self::Mxfp4, &[E8M0, U8]),
            (I8, _) => (Self::Int8, &[F32, F16, Bf16, E8M0, U8]),
            (I32, _) => (Self::Int4, &[F32, F16, Bf16]),
            _ => return Err(invalid!("{scale_name} is given, but must not be, as {name} has dtype {dtype}")),
        };
        scale.expect_dtype(scales).map_err(|error| error.hint(format_args!("{name} has dtype {dtype}")))?;
        Ok(format)
    }

    #[inline]
    pub const fn bits(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::Bf16 | Self::F16 => 16,
            Self::E4m3 | Self::Int8 => 8,
            Self::Mxfp4 | Self::Int4 => 4,
        }
    }
}

impl Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["bfloat16", "float16", "float32", "e4m3", "int8", "mxfp4", "int4"][*self as usize])
    }
}

/// A stack of weight matrices, each of one part or of two, one below the other, that have their own grids of scales.
#[derive(Debug, Clone, Copy)]
pub struct StoredWeights<'a> {
    pub format: WeightFormat,
    /// `[matrices, parts * rows, stored columns]`
    pub values: Tensor<'a>,
    /// `[matrices, blocks down, blocks across]`, with uint8 as e8m0.
    pub scales: Option<Tensor<'a>>,
    /// Of one part, in values.
    pub rows: usize,
    pub columns: usize,
    /// The base 2 logarithms of a block's rows and columns.
    pub shifts: [u32; 2],
}

/// One part of one matrix.
#[derive(Debug, Clone, Copy)]
pub struct WeightMatrix<'a> {
    pub format: WeightFormat,
    pub values: Matrix<'a>,
    pub scales: Option<Matrix<'a>>,
    pub columns: usize,
    pub shifts: [u32; 2],
}

impl<'a> WeightMatrix<'a> {
    /// Panics unless they are bf16, f16 or f32.
    pub fn of_floats(values: Matrix<'a>) -> Self {
        let format = WeightFormat::of_floats(values.dtype()).expect("floats");
        Self { format, values, scales: None, columns: values.columns(), shifts: [WHOLE_AXIS; 2] }
    }
}

impl<'a> StoredWeights<'a> {
    /// `values` has 2 or 3 dimensions, and rows that `parts` divides.
    pub(crate) fn new(values: Tensor<'a>, scale: Option<Tensor<'a>>, scale_name: &str, parts: usize) -> Result<Self> {
        let format = WeightFormat::of(&values, scale.as_ref(), scale_name)?;
        let stack = if values.rank() == 2 { values.unsqueeze(0) } else { values };
        let (rows, columns) = (stack.size(1) / parts, stack.size(2) * (8 * values.dtype().size() / format.bits()));
        let mut weights = Self { format, values: stack, scales: None, rows, columns, shifts: [WHOLE_AXIS; 2] };
        stack.expect_size(0, "matrix count", 0..=limits::MATRICES)?;
        stack.expect_size(1, "row count", 0..=limits::HIDDEN_SIZE)?;
        ensure!(columns <= limits::HIDDEN_SIZE, "{} are too many: the limit is 2^20", weights.width());
        if let Some(scale) = scale {
            weights.add_scales(scale, &values, parts)?;
        }
        Ok(weights)
    }

    fn add_scales(&mut self, given: Tensor<'a>, values: &Tensor, parts: usize) -> Result<()> {
        let (name, shape, leading) = (given.name(), given.shape(), values.rank() - 2);
        let mut scales = if given.dtype() == DType::U8 { given.bytes_as(DType::E8M0) } else { given };
        if shape.elements() == 1 {
            scales = scales.merge_trailing(0);
        } else {
            ensure!(
                given.rank() == values.rank() && shape[..leading] == values.shape()[..leading],
                "{name} has shape {shape:?}, but must have one element, or the rank and leading sizes of {}",
                shape_of(values)
            );
            let (down, across) = (shape[leading], shape[leading + 1]);
            ensure!(
                down == 1 || down.is_multiple_of(parts),
                "{name} has {down} rows, but must have 1 or an even count, as each half of {} has its own",
                values.name()
            );
            let part = if parts == 1 { "" } else { "each half of " };
            self.shifts[0] = block_shift(self.rows, down.div_ceil(parts)).ok_or_else(|| {
                invalid!(
                    "{name} has {down} rows, but no block that is a power of two cuts the {} rows of {part}{} into {}",
                    self.rows,
                    values.name(),
                    down / parts
                )
            })?;
            self.shifts[1] = block_shift(self.columns, across).ok_or_else(|| {
                let width = self.width();
                invalid!("{name} has {across} columns, but no block that is a power of two cuts {width} into {across}")
            })?;
            ensure!(
                1 << self.shifts[1] >= NARROWEST_BLOCK,
                "{name} has {across} columns, which cut {} into blocks of {}, but a block must have at least 32",
                self.width(),
                1 << self.shifts[1]
            );
        }
        while scales.rank() < 3 {
            scales = scales.unsqueeze(0);
        }
        self.scales = scales.broadcast_to(&[self.count(), scales.size(1), scales.size(2)]);
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.values.size(0)
    }

    /// Names the columns in values, and the format that was inferred.
    pub(crate) fn width(&self) -> impl Display {
        fmt::from_fn(|f| write!(f, "the {} columns of {}, read as {},", self.columns, self.values.name(), self.format))
    }

    #[inline]
    pub fn matrix(&self, index: usize, part: usize) -> WeightMatrix<'a> {
        let values = self.values.matrix(&[index]).slice_rows(part * self.rows..(part + 1) * self.rows);
        let scales = self.scales.as_ref().map(|scales| {
            let all = scales.matrix(&[index]);
            all.slice_rows(part * (all.rows() / 2)..all.rows())
        });
        WeightMatrix { format: self.format, values, scales, columns: self.columns, shifts: self.shifts }
    }
}

/// The block that gives `count` scales to `length` values, the last of them perhaps short.
fn block_shift(length: usize, count: usize) -> Option<u32> {
    if count <= 1 {
        return (count == 1 || length == 0).then_some(WHOLE_AXIS);
    }
    let block = length.div_ceil(count).next_power_of_two();
    (length.div_ceil(block) == count).then_some(block.ilog2())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_of_scales_means_the_one_power_of_two_that_fits() {
        for length in 2..600_usize {
            for count in 2..=length + 1 {
                let fitting = (0..11).find(|shift| length.div_ceil(1 << shift) == count);
                assert_eq!(block_shift(length, count), fitting, "{count} scales on {length} values");
            }
        }
        assert_eq!([block_shift(576, 5), block_shift(576, 0), block_shift(0, 2)], [Some(7), None, None]);
    }
}
