//! Block-sparse attention from a block mask, in whichever of CANN's three versions is the oldest that will do.

use mie_core::ops::block_sparse::BlockSparse;
use mie_core::{DType, Result};

use super::qkv::{lengths, list};
use super::versions::versions;
use crate::chip::Chip;
use crate::entry::{Entry, Scalar};
use crate::limit::{self};
use crate::plan::Plan;
use crate::refusal::limit;
use crate::target::Target;
use crate::view::View;

const VERSIONS: [Entry; 3] = [Entry::BlockSparse, Entry::BlockSparseV2, Entry::BlockSparseV3];

pub(super) fn plan(plan: &mut Plan, problem: &BlockSparse, outputs: &[View], target: &Target) -> Result<()> {
    let (args, qkv, chip, is_fp8) = (&problem.args, &problem.qkv, target.chip, problem.dequant.is_some());
    limit::rounded(args.unrounded)?;
    if is_fp8 {
        limit!(chip == Chip::A5, "query has dtype float8_e4m3fn, but {chip} needs bfloat16 or float16");
    } else {
        limit::half_precision(&args.query)?;
    }
    limit::block_sparse(&qkv.queries, "block_shape", args.block_shape[1], chip)?;

    // The kernel skips rows with nothing to attend to.
    let (out, lse) = (outputs[0], outputs[1]);
    plan.zero(&[out]);
    plan.fill(lse, Scalar::Float(f64::NEG_INFINITY));
    if args.key.is_empty() {
        return Ok(());
    }

    let (query, key, value) =
        (plan.contiguous(&args.query)?, plan.contiguous(&args.key)?, plan.contiguous(&args.value)?);
    let (mask, [q_scale, k_scale, v_scale]) = block_tables(plan, problem)?;
    let [query_lengths, key_lengths] = lengths(qkv)?;
    let (block_shape, key_heads, scale) = (list(args.block_shape)?, args.num_key_value_heads, args.scale_value);
    let [query_layout, key_layout] = [qkv.layout.c_name(); 2];
    // Most releases have no other softmax on the 950, and say so only when it is too late to try again.
    let inner_precise =
        if chip == Chip::A5 { 4 } else { (args.inner_precise == 1 && query.dtype == DType::F16).into() };
    plan.push(versions!(
        target.first_installed(&VERSIONS[usize::from(is_fp8)..]),
        [
            query,
            key,
            value,
            mask,
            block_shape,
            query_lengths,
            key_lengths,
            query_layout,
            key_layout,
            key_heads,
            scale,
            inner_precise,
            out,
            lse
        ],
        BlockSparse {},
        BlockSparseV2 { q_scale, k_scale, v_scale },
        BlockSparseV3 { q_scale, k_scale, v_scale, quant_mode: is_fp8.into() }
    ));
    Ok(())
}

/// The mask, which the kernel needs even for dense attention, and the FP8 scales. None may have spare blocks.
pub(super) fn block_tables(plan: &mut Plan, problem: &BlockSparse) -> Result<(View, [Option<View>; 3])> {
    let qkv = &problem.qkv;
    let [rows, columns] = [0, 1].map(|side| qkv.max_lengths()[side].div_ceil(problem.block[side]));
    let mask = match problem.args.block_sparse_mask {
        Some(mask) => plan.flags(&mask.narrow(2, 0..rows).narrow(3, 0..columns))?,
        None => plan.filled(DType::I8, &[qkv.sequences.len(), qkv.heads(), rows, columns], 1),
    };
    let mut scales = [None; 3];
    for (at, scale) in problem.dequant.iter().flatten().enumerate() {
        scales[at] = Some(plan.contiguous(&scale.narrow(2, 0..if at == 0 { rows } else { columns }))?);
    }
    Ok((mask, scales))
}
