//! RoPE, the latent cache's write and the compressor.

use mie_core::ops::cache_write::CacheWrite;
use mie_core::ops::compressor::Compressor;
use mie_core::ops::rotary::{Rotary, RotaryMode};
use mie_core::{DType, Result};

use super::versions::versions;
use crate::chip::Chip;
use crate::entry::{Entry, Launch};
use crate::limit::{self};
use crate::plan::{Plan, in_place};
use crate::refusal::{limit, unsupported};
use crate::target::Target;
use crate::view::View;

pub(super) fn rotary(plan: &mut Plan, problem: &Rotary, out: View, chip: Chip) -> Result<()> {
    let (args, mode) = (&problem.args, problem.rotation.mode);
    let (x, rank) = (&args.input, args.input.rank());
    limit::size(x, rank - 1, "last size", "less than 896", |size| size < 896)?;
    limit!(
        mode != RotaryMode::InterleaveHalf || chip == Chip::A5,
        "rotary_mode is {mode}, but {chip} needs half or interleave"
    );
    let mut tables = problem.rotation.tables;
    tables.iter().try_for_each(|table| limit::same_dtype(table, x))?;
    // The kernel takes tables of one shape and of x's rank, with a whole last axis.
    let is_shared =
        |axis: &usize| x.size(*axis) == 1 || problem.rotation.tables.iter().all(|table| table.strides()[*axis] == 0);
    let takes_pattern = match **x.shape() {
        [_, _, _] | [_, _, _, _] if chip == Chip::A5 => true,
        [batch, heads, tokens, _] => [0, 1].iter().all(is_shared) && batch * heads <= 8 * tokens && !is_shared(&2),
        _ => false,
    };
    // Any other becomes `[T, N, D]` with `[T, 1, D]` tables, where N spans the inner axes that share them.
    let first_narrowed = if takes_pattern { 0 } else { rank - 1 - (0..rank - 1).rev().take_while(is_shared).count() };
    for axis in (first_narrowed..rank - 1).filter(is_shared) {
        tables = tables.map(|table| table.narrow(axis, 0..1));
    }
    let mut views = [plan.contiguous(x)?, plan.contiguous(&tables[0])?, plan.contiguous(&tables[1])?, out];
    if !takes_pattern {
        let (rows, size) = (x.shape()[..first_narrowed].iter().product(), x.last_size());
        views = views.map(|view| view.reshape(&[rows, view.shape.elements() / (rows * size), size]));
    }
    let [x, cos, sin, out] = views;
    plan.push(Launch::Rotary { x, cos, sin, mode: [0, 1, 3][mode as usize], out });
    Ok(())
}

/// CANN has one fused write that stores what ours does: V3.2's latent row, into two plain caches.
pub(super) fn cache_write(plan: &mut Plan, problem: &CacheWrite) -> Result<()> {
    let (args, cache) = (&problem.args, &problem.cache);
    limit!(!args.hadamard, "hadamard is true, but CANN has no such kernel: multiply by the matrix");
    limit!(
        cache.scale.is_none(),
        "cache holds {}, but CANN's quantisers store other bytes than this operator promises: use torch_npu's",
        cache.rows.dtype()
    );
    let only = "Ascend's fused write needs slot_mapping, cache_rope, a gamma that covers cache, and tables that cover \
                cache_rope in rotary_mode interleave-half; npu_rms_norm and npu_rotary_mul run the stages apart";
    let (Some(slots), Some(rope), Some(gamma), Some(cos), Some(sin)) =
        (&args.slot_mapping, &cache.rope, &args.gamma, &args.cos, &args.sin)
    else {
        return Err(unsupported!("an argument is missing, but {only}"));
    };
    let is_latent = gamma.size(0) == cache.rows.size(3) && cos.size(1) == rope.size(3) && !args.rope_first;
    let is_reordered = problem.rotation.is_some_and(|rotation| rotation.mode == RotaryMode::InterleaveHalf);
    limit!(is_latent && is_reordered, "the stages are others, but {only}");
    limit::half_precision(&args.x)?;
    limit::exactly(&args.x, 1, "head count", 1)?;
    limit::exactly(gamma, 0, "length", 512)?;
    limit::exactly(cos, 1, "last size", 64)?;
    [gamma, cos, sin].into_iter().try_for_each(|tensor| limit::same_dtype(tensor, &args.x))?;
    [&cache.rows, rope].into_iter().try_for_each(|tensor| limit::same_dtype(tensor, &args.x))?;
    limit::size(&cache.rows, 1, "block size", "a multiple of 16", |size| size.is_multiple_of(16))?;
    let (latent_cache, rope_cache, tokens) = (in_place(&cache.rows, false)?, in_place(rope, false)?, args.x.size(0));
    if tokens == 0 {
        return Ok(());
    }
    let mut by_token = |tensor| plan.contiguous(tensor).map(|view| view.reshape(&[tokens, 1, 1, tensor.last_size()]));
    let (x, cos, sin) = (by_token(&args.x)?, by_token(cos)?, by_token(sin)?);
    let (gamma, slots) = (plan.contiguous(gamma)?, plan.convert(slots, DType::I64)?);
    let [rope_out, latent_out] = [64, 512].map(|size| plan.scratch(x.dtype, &[tokens, 1, 1, size]));
    let epsilon = args.epsilon;
    plan.push(Launch::LatentWrite {
        x,
        gamma,
        cos,
        sin,
        slots,
        rope_cache,
        latent_cache,
        epsilon,
        rope_out,
        latent_out,
    });
    Ok(())
}

pub(super) fn compressor(plan: &mut Plan, problem: &Compressor, out: View, target: &Target) -> Result<()> {
    let (Compressor { args, ratio, coff, size, .. }, chip) = (problem, target.chip);
    let weights =
        problem.weights.as_ref().ok_or_else(|| unsupported!("wkv is missing, but Ascend needs the weights"))?;
    limit::half_precision(&args.x)?;
    limit!(matches!(size, 128 | 512), "ape makes rows of {size} channels, but Ascend needs 128 or 512");
    let fits = |hidden: usize| hidden.is_multiple_of(512) && (1024..=10240).contains(&hidden);
    limit::size(&problem.tokens, 3, "hidden size", "a multiple of 512 from 1024 to 10240", fits)?;
    limit!(
        (2..=128).contains(ratio) && (chip == Chip::A5 || ratio.is_power_of_two()),
        "cmp_ratio is {ratio}, but Ascend needs 2 to 128, and A3 a power of two"
    );
    limit::at_most(&args.state_cache, 1, "block size", 1024)?;
    let state = in_place(&args.state_cache, chip == Chip::A5)?;
    // What the kernel leaves in rows that it does not complete is not documented.
    plan.zero(&[out]);
    if args.x.is_empty() || problem.batch == 0 {
        return Ok(());
    }
    let (x, wkv, wgate) = (plan.contiguous(&args.x)?, plan.contiguous(&weights[0])?, plan.contiguous(&weights[1])?);
    let (ape, table) = (plan.contiguous(&args.ape)?, plan.convert(&problem.table, DType::I32)?);
    let mut integers = |tensor| plan.convert_optional(tensor, DType::I32);
    let (offsets, lengths, starts) = (integers(args.cu_seqlens)?, integers(args.seqused)?, integers(args.start_pos)?);
    // Only a gradient would need them.
    let members = [&out.shape[..out.shape.len() - 1], &[coff * ratio, *size]].concat();
    let (ratio, coff, page_stride) = (args.cmp_ratio, args.coff, state.strides[0] as i64);
    let launch = versions!(
        target.first_installed(&[Entry::Compressor, Entry::EarlyCompressor]),
        [x, wkv, wgate, state, ape, table, offsets, lengths, starts, ratio, coff, page_stride, out],
        Compressor { scores: plan.scratch(DType::F32, &members), kv: plan.scratch(DType::F32, &members) },
        EarlyCompressor {}
    );
    plan.push(launch);
    Ok(())
}
