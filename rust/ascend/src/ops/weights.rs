//! What `linear` and `experts` share: which stored weights a chip takes, and their scales and biases.

use mie_core::{DType, Result, StoredWeights, Tensor, WeightFormat};

use crate::chip::Chip;
use crate::plan::{Plan, strided};
use crate::refusal::{limit, unsupported};
use crate::view::View;

pub(super) const CONVERT: &str = "use a bfloat16 or per-channel int8 conversion of the weights";
/// The columns under one scale of the vendor's mxfp4.
pub(super) const MX_GROUP: usize = 32;

/// Refuses what no product on this chip reads. Weights are never copied, so none is converted.
pub(super) fn check(weights: &StoredWeights, x: &Tensor, chip: Chip) -> Result<()> {
    let (values, format, dtype) = (&weights.values, weights.format, x.dtype());
    let name = values.name();
    let Some(scales) = &weights.scales else {
        limit!(
            values.dtype() == dtype,
            "{name} has dtype {format}, but Ascend needs the {dtype} of x: convert {name} once, when it is loaded"
        );
        return Ok(());
    };
    let (scale, across) = (scales.name(), scales.size(2));
    match format {
        WeightFormat::Int4 => {
            return Err(unsupported!("{name} is int4, but Ascend reads nibbles as two's complement: {CONVERT}"));
        }
        WeightFormat::E4m3 if across > 1 => {
            return Err(unsupported!(
                "{name} is e4m3 in blocks, but Ascend has no such product with {dtype}: {CONVERT}"
            ));
        }
        WeightFormat::Mxfp4 if across != weights.columns.div_ceil(MX_GROUP) => {
            return Err(unsupported!(
                "{scale} has {across} columns, but Ascend needs one for every 32 values: repeat them"
            ));
        }
        _ => {}
    }
    limit!(format == WeightFormat::Int8 || chip == Chip::A5, "{name} is {format}, but the {chip} lacks it: {CONVERT}");
    limit!(dtype != DType::F32, "x has dtype float32, but Ascend needs bfloat16 or float16 with {format} weights");
    limit!(
        values.is_contiguous(),
        "{name} has strides {:?}, but Ascend needs {format} weights to be contiguous: copy them once, when loaded",
        &values.strides()[usize::from(weights.count() == 1)..]
    );
    // The kernels take scales in x's dtype. bf16 has every float's range, but in f16 a small scale would vanish.
    let is_castable = scales.dtype() == dtype || (dtype == DType::Bf16 && scales.dtype() != DType::E8M0);
    limit!(
        format == WeightFormat::Mxfp4 || is_castable,
        "{scale} has dtype {}, but Ascend needs the {dtype} of x: convert it, if its values fit",
        scales.dtype()
    );
    Ok(())
}

/// The quantised and the grouped products of A2 and A3 count an axis in 16 bits.
pub(super) fn check_length(weights: &StoredWeights, length: usize, what: &str, chip: Chip) -> Result<()> {
    limit!(
        length <= 65535 || chip == Chip::A5,
        "{} has {length} {what}, but the {chip} takes at most 65535: split it over several calls",
        weights.values.name()
    );
    Ok(())
}

/// `scales`, a view of the weights' own, as contiguous `[matrices, rows, blocks across]` of `dtype`. The kernels have
/// no blocks of several rows, so such a block's scales are repeated.
pub(super) fn scales_by_row(plan: &mut Plan, weights: &StoredWeights, scales: View, dtype: DType) -> View {
    let ([count, down, across], rows) = ([0, 1, 2].map(|axis| scales.shape[axis]), weights.values.size(1));
    if down == rows {
        return plan.stage(scales, dtype);
    }
    // Each part of a matrix has its own grid, whose last block may be short.
    let parts = down.min(rows / weights.rows);
    let block = (rows / parts).min(1 << weights.shifts[0]);
    let whole_blocks = plan.stage(scales.repeated(2, block), dtype);
    let by_part = whole_blocks.reshape(&[count, parts, down / parts * block, across]);
    plan.stage(by_part.first(2, rows / parts), dtype).reshape(&[count, rows, across])
}

/// The dtype of the bias in the kernels that add it in f32 to bf16 products.
pub(super) fn wide_bias(x: &Tensor) -> DType {
    if x.dtype() == DType::Bf16 { DType::F32 } else { x.dtype() }
}

/// `bias` as the kernel's `dtype`, unless that would round it.
pub(super) fn bias(plan: &mut Plan, bias: Option<Tensor>, dtype: DType) -> Result<Option<View>> {
    let Some(bias) = bias else { return Ok(None) };
    let (name, given) = (bias.name(), bias.dtype());
    limit!(
        given == dtype || dtype == DType::F32,
        "{name} has dtype {given}, but Ascend needs the {dtype} of x: convert it, which rounds it"
    );
    Ok(Some(plan.stage(strided(&bias)?, dtype)))
}
