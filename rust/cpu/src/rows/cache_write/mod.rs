//! `norm_rope_cache`: rows are normalised, turned, quantised and written to their slots.

mod hadamard;
mod quantise;

use hadamard::hadamard;
use mie_core::ops::cache_write::CacheWrite;
use mie_core::{Matrix, Output, Parts, Result, Tensor, Write, try_collect, try_with_capacity};
use mie_simd::{Simd, dispatch};
use mie_tile::{Grid, Scratch, narrow_row, prefetch_row, round_row};
use quantise::Quantiser;
pub use quantise::largest_size;

use super::batches::{COST_PER_ELEMENT, MAX_ROWS, each_batch, reserve, squeezed};
use super::norm::RootMeanSquare;
use super::rope::{Rotator, squeezed_rotation};
use crate::machine::Machine;

/// A row's place is fetched this many rows before it is written, as a store that misses holds up all later ones.
const ROWS_AHEAD: usize = 2;

struct Worker<'a> {
    norm: Option<RootMeanSquare<'a>>,
    rotator: Option<Rotator<'a>>,
    /// One quantised row.
    bytes: &'a mut [u8],
    scales: &'a mut [f32],
}

pub fn cache_write(problem: &CacheWrite, Machine { isa, threads, .. }: Machine) -> Result<()> {
    let (args, size) = (&problem.args, problem.args.x.size(2));
    problem.check_slots()?;
    if args.x.is_empty() {
        return Ok(());
    }
    let (x, rotation) = (&squeezed(args.x), problem.rotation.as_ref().map(squeezed_rotation));
    let normalised = args.gamma.as_ref().map(|gamma| (x.narrow(x.rank() - 1, 0..gamma.size(0)), gamma));
    let count = args.x.size(0) * args.x.size(1);
    let workers = threads.workers_for((count * size) as f64 * 4.0 * COST_PER_ELEMENT);
    let slots = args.slot_mapping.as_ref().map(|slots| slots.line(0));
    // One worker writes in order.
    let overwritten = slots.filter(|_| workers > 1).map_or(Ok(Vec::new()), overwritten)?;
    let scratch = &mut Scratch::take(threads);
    let mut workers = reserve(scratch, workers, x, |arena| Worker {
        norm: normalised.as_ref().map(|(x, gamma)| RootMeanSquare::new(arena, isa, x, gamma, args.epsilon)),
        rotator: rotation.as_ref().map(|rotation| Rotator::new(arena, isa, rotation)),
        bytes: arena.slice(&[size]),
        scales: arena.slice(&[size]),
    })?;
    each_batch((isa, threads), x, &mut workers, |worker, lines, rows| {
        let (mut places, dtype) = ([None; MAX_ROWS], x.dtype());
        for (place, line) in places.iter_mut().zip(lines.clone()) {
            *place = place_of(problem, slots, &overwritten, line);
        }
        let places = &places[..lines.len()];
        places.iter().take(ROWS_AHEAD).flatten().for_each(|&place| prefetch_place(&problem.cache, place));
        if let Some(norm) = &mut worker.norm {
            norm.apply(lines.clone(), rows);
        }
        if let Some(rotator) = &mut worker.rotator {
            let turning = &mut rows.from(0, if args.rope_first { 0 } else { size - rotator.size() });
            rotator.turn(lines.start, lines.len(), turning);
            dispatch!(isa, round(turning, [lines.len(), rotator.size()], dtype));
        }
        // The next batch's inputs. A table's row that all heads share is in the cache already.
        let later = |view| (lines.end < count).then(|| Tensor::lines_from(view, lines.end));
        let table = |at: usize| later(&rotation.as_ref()?.tables[at]).filter(|lines| lines.row_step() != 0);
        dispatch!(isa, finish_rows(problem, worker, rows, places, &[later(x), table(0), table(1)]));
    });
    Ok(())
}

/// The tokens whose slot a later one takes, in order.
fn overwritten(slots: Matrix) -> Result<Vec<usize>> {
    // The workers wait for this, so only the few slots whose low bits are not unique are sorted.
    let mask = (8 * slots.columns()).next_power_of_two() - 1;
    let mut counts = try_with_capacity(mask + 1)?;
    counts.resize(mask + 1, 0u8);
    let written = || slots.ints(0).zip(0..).filter(|&(slot, _)| slot >= 0);
    for (slot, _) in written() {
        counts[slot as usize & mask] = counts[slot as usize & mask].saturating_add(1);
    }
    let mut pairs = try_collect(written().filter(|&(slot, _)| counts[slot as usize & mask] > 1).map(Ok))?;
    pairs.sort_unstable_by_key(|&(slot, _)| slot);
    let earlier = pairs.chunk_by_mut(|a, b| a.0 == b.0).flat_map(|same| {
        same.sort_unstable();
        same[..same.len() - 1].iter().map(|&(_, token)| Ok(token))
    });
    let mut tokens = try_collect(earlier)?;
    tokens.sort_unstable();
    Ok(tokens)
}

/// The page, the row in it and the head that a line of `x` goes to.
#[inline]
fn place_of(problem: &CacheWrite, slots: Option<Matrix>, overwritten: &[usize], line: usize) -> Option<[usize; 3]> {
    let (heads, page_size) = (problem.args.x.size(1), problem.cache.rows.size(1));
    let (token, head) = (line / heads, line % heads);
    let Some(slots) = slots else { return Some([0, token, head]) };
    let slot = usize::try_from(slots.int(0, token)).ok()?;
    overwritten.binary_search(&token).is_err().then(|| [slot / page_size, slot % page_size, head])
}

#[inline(always)]
fn row_at<'a>(view: &Output<'a>, [page, row, head]: [usize; 3]) -> Matrix<'a, Write> {
    view.head_rows(page, head).slice_rows(row..row + 1)
}

#[inline(always)]
fn prefetch_place(cache: &Parts<Write>, place: [usize; 3]) {
    for view in [Some(&cache.rows), cache.scale.as_ref(), cache.rope.as_ref()].into_iter().flatten() {
        prefetch_row(&row_at(view, place), 0);
    }
}

#[inline(always)]
fn round<S: Simd>(simd: S, rows: &mut Grid, [count, size]: [usize; 2], dtype: mie_core::DType) {
    for row in 0..count {
        round_row(simd, dtype, &mut rows.at_mut(row, 0)[..size]);
    }
}

/// Meanwhile memory works on the places to come, and on the rows of `later`.
#[inline(always)]
fn finish_rows<S: Simd>(
    simd: S,
    problem: &CacheWrite,
    worker: &mut Worker,
    rows: &mut Grid,
    places: &[Option<[usize; 3]>],
    later: &[Option<Matrix>],
) {
    for (row, &place) in places.iter().enumerate() {
        if let Some(&Some(place)) = places.get(row + ROWS_AHEAD) {
            prefetch_place(&problem.cache, place);
        }
        later.iter().flatten().for_each(|later| prefetch_row(later, row));
        if let Some(place) = place {
            finish(simd, problem, worker, &mut rows.at_mut(row, 0)[..problem.args.x.size(2)], place);
        }
    }
}

/// The stages after RoPE.
#[inline(always)]
fn finish<S: Simd>(simd: S, problem: &CacheWrite, worker: &mut Worker, row: &mut [f32], place: [usize; 3]) {
    let CacheWrite { args, cache, .. } = problem;
    if args.hadamard {
        hadamard(row);
        round_row(simd, args.x.dtype(), row);
    }
    let (values, rope) = row.split_at_mut(cache.rows.size(3));
    if let Some(scale) = &cache.scale {
        let quantiser = Quantiser {
            dtype: cache.rows.dtype(),
            scale_dtype: scale.dtype(),
            round_scale: args.round_scale,
            min_amax: args.min_amax as f32,
        };
        quantiser.quantise(simd, values, &mut worker.scales[..scale.size(3)], worker.bytes);
        row_at(&cache.rows, place).set_bytes(0, &worker.bytes[..values.len()]);
        row_at(scale, place).set_floats(0, worker.scales);
    }
    if let Some(unused) = &problem.unused_rope {
        row_at(unused, place).fill(0.0);
    }
    for (view, values) in [(cache.scale.is_none().then_some(&cache.rows), values), (cache.rope.as_ref(), rope)] {
        match view.map(|view| row_at(view, place)) {
            Some(mut out) if out.has_dense_rows() => narrow_row(simd, values, &mut out, 0),
            Some(out) => out.set_floats(0, values),
            None => {}
        }
    }
}
