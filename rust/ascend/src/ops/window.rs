//! `sparse_flash_mla` and both window operators, on `aclnnSparseFlashMla` and its quantised twin.

use mie_core::ops::window::{Side, Window};
use mie_core::{Cache, DType, Format, Layout, Operator, Result, Tensor};

use super::lists::{EmptySlot, Reading};
use super::versions::versions;
use super::visible::{NO_KEYS, Sequences};
use crate::chip::Chip;
use crate::entry::{Entry, Launch, Scalar};
use crate::guess::Guess;
use crate::limit::{self, longest};
use crate::plan::{Plan, in_place};
use crate::refusal::{limit, unsupported};
use crate::target::Target;
use crate::view::View;

const CAUSAL: i64 = 3;
/// The lengths of an index list that every release has kernels for on A2 and A3.
const TOP_K: [usize; 2] = [512, 1024];

pub(super) fn plan(plan: &mut Plan, problem: &Window, out: View, target: &Target) -> Result<()> {
    let offers_rows = |side: &&Side| holds_rows(&side.cache) && side.indices.is_none_or(|indices| !indices.is_empty());
    let (original, compressed) = (&problem.original, problem.compressed.as_ref().filter(offers_rows));
    let (window, sinks) = check_form(problem)?;
    check(problem, window, compressed, target.chip)?;
    // Rows that see no key, and rows past the last sequence, are not written.
    plan.zero(&[out]);
    if problem.batch == 0 || !holds_rows(&original.cache) {
        return Ok(());
    }

    let mut rows = |side: &Side| match problem.format {
        Some(_) => Ok(View { dtype: DType::F8E4M3, ..in_place(&side.given, true)? }),
        None => plan.contiguous(&side.given),
    };
    let (cache, cmp_cache) = (rows(original)?, compressed.map(rows).transpose()?);
    let (query, sinks) = (plan.contiguous(&problem.queries.select(0, 0))?, plan.convert(&sinks, DType::F32)?);
    let mut integers = |tensor: Option<Tensor>| plan.convert(&tensor.expect("the layouts need it"), DType::I32);
    let (table, query_offsets) = (integers(original.cache.table)?, integers(problem.placement.offsets)?);
    let lengths = integers(original.placement.and_then(|placement| placement.lengths))?;

    let cmp_table = plan.convert_optional(compressed.and_then(|compressed| compressed.cache.table), DType::I32)?;
    let cmp_ratio = compressed.map_or(1, |compressed| compressed.ratio as i64);
    let stored = plan.convert_optional(compressed.and_then(|side| side.placement?.lengths), DType::I32)?;
    let (cmp_lengths, cmp_residual) = match problem.residual {
        _ if cmp_ratio == 1 => (stored.or(compressed.map(|_| lengths)), None),
        Some(residual) => (stored, Some(plan.convert(&residual, DType::I32)?)),
        None => divide(plan, lengths, cmp_ratio),
    };
    let visible = |plan: &mut Plan| {
        let rows = cmp_lengths.expect("compressed rows have lengths");
        let keys = cmp_residual.map_or(rows, |rest| plan.add(rest, cmp_ratio, rows));
        let queries = Some(query_offsets.from(0, 1));
        let tokens =
            Sequences { rows: [1, query.shape[0]], is_packed: true, queries, keys }.visible(plan, true, NO_KEYS);
        plan.divide(tokens, cmp_ratio)
    };
    let (skip_holes, capacity) = (problem.skip_holes, compressed.map_or(0, |side| side.cache.capacity()));
    let reading = |given| Reading { given, skip_holes, capacity, block: 1, empty_slot: EmptySlot::Stale };
    let given = compressed.and_then(|side| side.indices).map(|indices| indices.select(0, 0));
    let lists = given.map(|given| reading(given).prepare(plan, visible)).transpose()?;
    let cmp_indices = lists.as_ref().map(|lists| {
        // The kernel would attend to the padding of a list that is shorter than the rows in sight.
        let given = lists.indices.shape[2];
        let padded = TOP_K.into_iter().find(|&size| size >= given && given >= capacity && target.chip != Chip::A5);
        plan.pad(lists.indices, DType::I32, (2, padded.unwrap_or(given)), -1)
    });

    // Without compressed rows, CANN's documents ask for mode 0 in one table and, for A2 and A3, for 3 in another.
    let is_causal = compressed.is_some() || (target.chip == Chip::A5) == plan.guess(target, Guess::OtherWindowMaskMode);
    let cmp_mask_mode = if is_causal { CAUSAL } else { 0 };
    let (metadata, window_left) = (plan.metadata(target, Guess::LargeWindowMetadata), window as i64 - 1);
    let [heads, head_size, batch] = [query.shape[1], query.shape[2], problem.batch].map(|size| size as i64);
    let (max_queries, max_keys) = (longest(query.shape[0]), longest(original.cache.capacity()));
    let max_cmp_keys = longest(capacity);
    let (cmp_top_k, has_cmp_cache) = (cmp_indices.map_or(0, |indices| indices.shape[2] as i64), compressed.is_some());
    let (scale, quant_mode) = (problem.scale, if problem.format == Some(Format::NpuV4) { 1 } else { 2 });
    let plain = [Entry::WindowMetadata, Entry::Window];
    for entry in problem.format.map_or(plain, |_| [Entry::QuantWindowMetadata, Entry::QuantWindow]) {
        plan.push(versions!(
            entry,
            [query_offsets, lengths, cmp_lengths, cmp_residual, cmp_ratio, cmp_mask_mode, window_left, metadata],
            WindowMetadata { heads, head_size, batch, max_queries, max_keys, max_cmp_keys, cmp_top_k, has_cmp_cache },
            Window { query, cache, cmp_cache, cmp_indices, table, cmp_table, sinks, scale, out },
            QuantWindowMetadata {
                heads,
                head_size,
                batch,
                max_queries,
                max_keys,
                max_cmp_keys,
                cmp_top_k,
                has_cmp_cache,
                quant_mode
            },
            QuantWindow { query, cache, cmp_cache, cmp_indices, table, cmp_table, sinks, scale, out, quant_mode }
        ));
    }
    if let Some(lists) = lists {
        lists.finish(plan, &[out], &[]);
    }
    Ok(())
}

fn holds_rows(cache: &Cache) -> bool {
    !cache.rows.is_empty() && cache.capacity() > 0
}

/// The compressed rows of each sequence, and the tokens left over.
fn divide(plan: &mut Plan, source: View, ratio: i64) -> (Option<View>, Option<View>) {
    let (rows, divisor) = (plan.divide(source, ratio), Scalar::Int(ratio));
    let rest = plan.result(DType::I32, &source.shape, |target| Launch::Remainder { source, divisor, target });
    (Some(rows), Some(rest))
}

/// Only the call that serves V4 is planned: for the others, the vendor's documents leave results open or disagree with its
/// reference. Gives the window and the sinks.
fn check_form<'a>(problem: &Window<'a>) -> Result<(usize, Tensor<'a>)> {
    let Window { layouts: [queries, keys], original, .. } = problem;
    limit!(
        problem.layouts == [Layout::Tnd, Layout::PaBsnd],
        "layout_q is {queries} and layout_kv is {keys}, but Ascend needs TND and PA_BBND"
    );
    limit!(
        !problem.returns_lse,
        "return_softmax_lse is true, but Ascend's is 0 for a row without keys, which would spoil a merge"
    );
    let unplanned = [problem.placement.lengths, original.indices].into_iter();
    if let Some(given) = unplanned.chain(problem.sides().map(|(_, side)| side.list_lengths)).flatten().next() {
        return Err(unsupported!("{} is given, but Ascend takes none", given.name()));
    }
    for (_, Side { cache, given, .. }) in problem.sides() {
        limit!(
            problem.format.is_some() || cache.scale.or(cache.rope).is_none(),
            "{} has a scale or a rope apart, but Ascend needs whole rows, or kv_format npu_v4 or v4_fp8",
            given.name()
        );
    }
    if let Some(compressed) = &problem.compressed {
        limit!(compressed.causal, "cmp_mask_mode is 0, but Ascend needs 3");
        limit!(
            problem.operator != Operator::SparseFlashMla || compressed.ratio == 1 || problem.residual.is_some(),
            "cmp_residual_kv is missing, but Ascend needs it when cmp_ratio is above 1"
        );
    }
    let window = original
        .window
        .ok_or_else(|| unsupported!("there is no window, but Ascend needs ori_mask_mode 4 and an ori_win_left"))?;
    Ok((window, problem.sinks.ok_or_else(|| unsupported!("sinks is missing, but Ascend needs it"))?))
}

fn check(problem: &Window, window: usize, compressed: Option<&Side>, chip: Chip) -> Result<()> {
    limit::latent_queries(&problem.queries, chip)?;
    limit::page_size(&problem.original.cache.rows)?;
    if let Some(format) = problem.format {
        limit!(chip == Chip::A5, "kv_format is {format}, but {chip} reads no quantised rows of V4; Ascend 950 does");
        limit!(format != Format::V41Fp8, "kv_format is {format}, but Ascend needs npu_v4 or v4_fp8");
        limit!(
            problem.queries.dtype() == DType::Bf16,
            "q has dtype float16, but Ascend needs bfloat16 for quantised rows"
        );
        let fits = |heads: usize| heads > 1 && heads.is_power_of_two();
        limit::size(&problem.queries, 2, "head count", "a power of two from 2 for quantised rows", fits)?;
    }
    let (name, less) = if problem.operator == Operator::SparseFlashMla { ("ori_win_left", 1) } else { ("win_size", 0) };
    limit!(window == 128 || chip == Chip::A5, "{name} is {}, but {chip} needs {}", window - less, 128 - less);
    let Some(Side { cache, ratio, indices, .. }) = compressed else { return Ok(()) };
    limit!(*ratio <= 128, "cmp_ratio is {ratio}, but Ascend needs at most 128");
    limit::page_size(&cache.rows)?;
    match indices {
        _ if chip == Chip::A5 => {}
        None => {
            limit!(*ratio == 128, "cmp_ratio is {ratio}, but without cmp_sparse_indices {chip} needs 128");
        }
        Some(indices) => {
            limit!(*ratio == 4, "cmp_ratio is {ratio}, but with cmp_sparse_indices {chip} needs 4");
            limit::size(indices, 3, "top-k", "at most 1024 on A2 and A3", |size| size <= TOP_K[1])?;
        }
    }
    Ok(())
}
