//! Both window operators, on `aclnnSparseFlashMla`.

use mie_core::ops::window::{Compressed, Window};
use mie_core::{Cache, DType, Result};

use super::{longest, versions};
use crate::entry::{Entry, Launch, Scalar};
use crate::guess::Guess;
use crate::limit::{self, limit};
use crate::plan::{Plan, strided};
use crate::target::{Chip, Target};
use crate::view::View;

const CAUSAL: i64 = 3;
/// The lengths of an index list that A2 and A3 have kernels for.
const TOP_K: [usize; 2] = [512, 1024];

pub(super) fn plan(plan: &mut Plan, problem: &Window, out: View, target: &Target) -> Result<()> {
    let args = &problem.args;
    let offers_rows = |compressed: &Compressed| {
        holds_rows(&compressed.cache) && compressed.indices.is_none_or(|indices| !indices.is_empty())
    };
    let compressed = problem.compressed.filter(offers_rows);
    check(problem, compressed.as_ref(), target.chip)?;
    // Rows that see no key, and rows past the last sequence, are not written.
    plan.zero(&[out]);
    if problem.batch == 0 || !holds_rows(&problem.cache) {
        return Ok(());
    }

    let (query, cache) = (plan.contiguous(&args.q)?, plan.contiguous(&args.ori_kv)?);
    let table = plan.convert(&args.ori_block_table, DType::I32)?;
    let query_offsets = plan.convert(&args.cu_seqlens_q, DType::I32)?;
    let lengths = plan.convert(&args.seqused_kv, DType::I32)?;
    let sinks = plan.convert(&args.sinks, DType::F32)?;

    let cmp_cache = plan.convert_optional(compressed.map(|compressed| compressed.cache.rows), query.dtype)?;
    let cmp_table = plan.convert_optional(compressed.and_then(|compressed| compressed.cache.table), DType::I32)?;
    let cmp_indices = compressed.and_then(|compressed| compressed.indices).as_ref().map(strided).transpose()?;
    let cmp_indices = cmp_indices.map(|indices| {
        let given = indices.shape[2];
        let padded = TOP_K.into_iter().find(|&size| size >= given && target.chip != Chip::A5);
        plan.pad(indices, DType::I32, (2, padded.unwrap_or(given)), -1)
    });
    let cmp_ratio = compressed.map_or(1, |compressed| compressed.ratio as i64);
    let (cmp_lengths, cmp_residual) =
        if cmp_ratio > 1 { divide(plan, lengths, cmp_ratio) } else { (compressed.map(|_| lengths), None) };

    // Without compressed rows, CANN's documents ask for mode 0 in one table and, for A2 and A3, for 3 in another.
    let is_causal = compressed.is_some() || (target.chip == Chip::A5) == plan.guess(target, Guess::OtherWindowMaskMode);
    let cmp_mask_mode = if is_causal { CAUSAL } else { 0 };
    let (metadata, window_left) = (plan.metadata(target, Guess::LargeWindowMetadata), problem.window as i64 - 1);
    for entry in [Entry::WindowMetadata, Entry::Window] {
        plan.push(versions!(
            entry,
            [query_offsets, lengths, cmp_lengths, cmp_residual, cmp_ratio, cmp_mask_mode, window_left, metadata],
            WindowMetadata {
                heads: query.shape[1] as i64,
                head_size: query.shape[2] as i64,
                batch: problem.batch as i64,
                max_queries: longest(query.shape[0]),
                max_keys: longest(problem.cache.capacity()),
                max_cmp_keys: compressed.map_or(0, |compressed| longest(compressed.cache.capacity())),
                cmp_top_k: cmp_indices.map_or(0, |indices| indices.shape[2] as i64),
                has_cmp_cache: compressed.is_some(),
            },
            Window { query, cache, cmp_cache, cmp_indices, table, cmp_table, sinks, scale: problem.scale, out }
        ));
    }
    Ok(())
}

fn holds_rows(cache: &Cache) -> bool {
    !cache.rows.is_empty() && cache.capacity() > 0
}

/// The compressed rows of each sequence, and the tokens left over.
fn divide(plan: &mut Plan, source: View, ratio: i64) -> (Option<View>, Option<View>) {
    let [rows, rest] = [(); 2].map(|()| plan.scratch(DType::I32, &source.shape));
    plan.push(Launch::Quotient { source, divisor: Scalar::Int(ratio), target: rows });
    plan.push(Launch::Remainder { source, divisor: Scalar::Int(ratio), target: rest });
    (Some(rows), Some(rest))
}

fn check(problem: &Window, compressed: Option<&Compressed>, chip: Chip) -> Result<()> {
    limit::latent_queries(&problem.queries, chip)?;
    limit::page_size(&problem.cache.rows)?;
    let window = problem.args.win_size;
    limit!(window == 128 || chip == Chip::A5, "win_size is {window}, but {chip} needs 128");
    let Some(Compressed { cache, ratio, indices, skip_holes }) = compressed else { return Ok(()) };
    limit::no_holes(indices.and(*skip_holes))?;
    limit!(*ratio <= 128, "cmp_ratio is {ratio}, but Ascend needs at most 128");
    limit::page_size(&cache.rows)?;
    match indices {
        _ if chip == Chip::A5 => {}
        None => {
            limit!(*ratio == 128, "cmp_ratio is {ratio}, but without cmp_sparse_indices {chip} needs 128");
        }
        Some(indices) => {
            limit!(*ratio == 4, "cmp_ratio is {ratio}, but with cmp_sparse_indices {chip} needs 4");
            limit::size(indices, 2, "top-k", "at most 1024 on A2 and A3", |size| size <= TOP_K[1])?;
        }
    }
    Ok(())
}
