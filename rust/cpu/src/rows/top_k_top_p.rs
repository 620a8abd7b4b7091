//! `apply_top_k_top_p_custom`. Both rules keep all from some entry upwards, so a row needs that entry, and no sort.
//!
//! Rows are padded to whole vectors with -inf, which weighs nothing and changes no rank that matters.

use mie_core::Result;
use mie_core::ops::top_k_top_p::TopKTopP;
use mie_simd::{Isa, MAX_LANES, Simd, Vector, dispatch, exp};
use mie_tile::{Grid, Scratch};

use super::batches::COST_PER_ELEMENT;
use crate::machine::Machine;
use crate::shared::top_k::{Candidate, TopK, candidate, index_of, score_of};

/// A histogram of weights goes by the distance from the largest logit. Its last bin, from a distance of 64 on, weighs
/// less than any `1 - p`.
const BINS: usize = 1024;
const BINS_PER_UNIT: f32 = 16.0;

struct Worker<'a> {
    row: &'a mut [f32],
    candidates: &'a mut [Candidate],
}

pub fn top_k_top_p(TopKTopP { args }: &TopKTopP, Machine { isa, threads, .. }: Machine) -> Result<()> {
    let (rows, size, mut scratch) = (args.logits.size(0), args.logits.size(1), Scratch::take(threads));
    if args.logits.is_empty() {
        return Ok(());
    }
    let (workers, padded) =
        (threads.workers_for((rows * size) as f64 * COST_PER_ELEMENT), size.next_multiple_of(MAX_LANES));
    let mut workers = scratch.carve(|arena| {
        arena.alike(workers.min(rows), |arena| {
            Ok(Worker { row: arena.slice(&[padded]), candidates: arena.slice(&[padded + 1]) })
        })
    })?;
    threads.run(&mut workers, rows, |Worker { row, candidates }, at| {
        Grid::over(row).load(isa, args.logits.line(at));
        row[size..].fill(f32::NEG_INFINITY);
        let k = args.k.map(|k| k.line(0).int(0, at)).filter(|k| (1..size as i64).contains(k));
        let p = args.p.map(|p| p.line(0).float(0, at)).filter(|&p| p < 1.0);
        let least = k.map(|k| dispatch!(isa, kth_largest(row, k as usize, candidates)));
        match p.and_then(|p| last_kept(isa, row, least, p, candidates)) {
            Some((index, least)) => {
                drop_below(&mut row[..index], least.next_up());
                drop_below(&mut row[index..], least);
            }
            None => least.into_iter().for_each(|least| drop_below(row, least)),
        }
        Grid::over(row).store(isa, args.out.line(at));
    });
    Ok(())
}

fn drop_below(values: &mut [f32], least: f32) {
    values.iter_mut().for_each(|value| *value = if *value < least { f32::NEG_INFINITY } else { *value });
}

/// The numbers of the lanes whose bit is clear.
#[inline(always)]
fn other_lanes<S: Simd>(bits: u16) -> impl Iterator<Item = usize> {
    let mut rest = !u32::from(bits) & ((1 << S::LANES) - 1);
    std::iter::from_fn(move || {
        let lane = (rest != 0).then(|| rest.trailing_zeros() as usize)?;
        rest &= rest - 1;
        Some(lane)
    })
}

/// NaN counts as the largest.
#[inline(always)]
fn kth_largest<S: Simd>(simd: S, row: &[f32], k: usize, slots: &mut [Candidate]) -> f32 {
    let mut top = TopK::new(&mut slots[..TopK::slots_for(k, row.len())], k);
    let mut floor = simd.splat(f32::NEG_INFINITY);
    for values in row.chunks_exact(S::LANES) {
        let below = simd.load(values).less_bits(floor);
        if other_lanes::<S>(below).next().is_some() {
            // Only the value is wanted, so ties need no order.
            top.extend(other_lanes::<S>(below).map(|lane| candidate(values[lane], 0)));
            floor = simd.splat(top.floor());
        }
    }
    score_of(*top.best().iter().max().expect("k is at least 1"))
}

/// The index and value of the smallest entry that top-p keeps among those from `least` on. Of equal entries, the earlier
/// is the smaller. There is none if the softmax is NaN.
fn last_kept(isa: Isa, row: &[f32], least: Option<f32>, p: f32, slots: &mut [Candidate]) -> Option<(usize, f32)> {
    let weight = |entries: &[Candidate], largest: f32| -> f64 {
        entries.iter().map(|&entry| f64::from((score_of(entry) - largest).exp())).sum()
    };
    // The weight that may be dropped.
    let allowance =
        |total: f64| (!total.is_nan()).then(|| if p > 0.0 { (1.0 - f64::from(p)) * total } else { f64::MAX });
    let (mut open, largest, mut spare) = match least {
        Some(least) => {
            let open = dispatch!(isa, gather(row, Among::From(least.max(f32::MIN)), &mut *slots));
            let largest = score_of(*open.iter().min()?);
            let spare = allowance(weight(open, largest))?;
            (open, largest, spare)
        }
        None => {
            let mut bins = [0.0; BINS];
            let largest = dispatch!(isa, weigh(row, &mut bins));
            let (mut spare, mut bin) = (allowance(bins.iter().sum())?, BINS - 1);
            while bin > 0 && bins[bin] <= spare {
                (spare, bin) = (spare - bins[bin], bin - 1);
            }
            (dispatch!(isa, gather(row, Among::Bin(largest, bin as f32), &mut *slots)), largest, spare)
        }
    };
    while open.len() > 1 {
        let half = open.len() / 2;
        open.select_nth_unstable(half);
        let (larger, smaller) = open.split_at_mut(half);
        let dropped = weight(smaller, largest);
        (open, spare) = if dropped <= spare { (larger, spare - dropped) } else { (smaller, spare) };
    }
    open.first().map(|&last| (!index_of(last) as usize, score_of(last)))
}

/// Adds each entry's weight to its bin, and gives the largest entry.
#[inline(always)]
fn weigh<S: Simd>(simd: S, row: &[f32], bins: &mut [f64; BINS]) -> f32 {
    let (mut largest, mut lanes) = (simd.splat(f32::NEG_INFINITY), [[f32::NEG_INFINITY; MAX_LANES]; 2]);
    for values in row.chunks_exact(S::LANES) {
        largest = largest.max(simd.load(values));
    }
    largest.store(&mut lanes[0]);
    let (largest, last) = (lanes[0].into_iter().fold(f32::NEG_INFINITY, f32::max), simd.splat((BINS - 1) as f32));
    for values in row.chunks_exact(S::LANES) {
        let (values, largest) = (simd.load(values), simd.splat(largest));
        let place = (largest - values) * simd.splat(BINS_PER_UNIT);
        place.if_less(last, place, last).store(&mut lanes[0]);
        exp(values - largest).store(&mut lanes[1]);
        for lane in 0..S::LANES {
            bins[lanes[0][lane] as i32 as usize % BINS] += f64::from(lanes[1][lane]);
        }
    }
    largest
}

#[derive(Clone, Copy)]
enum Among {
    /// This value and those above, with any NaN.
    From(f32),
    /// The largest entry, and the number of a bin.
    Bin(f32, f32),
}

#[inline(always)]
fn gather<'s, S: Simd>(simd: S, row: &[f32], among: Among, slots: &'s mut [Candidate]) -> &'s mut [Candidate] {
    let mut count = 0;
    for (at, values) in row.chunks_exact(S::LANES).enumerate() {
        let left_out = match among {
            Among::From(least) => simd.load(values).less_bits(simd.splat(least)),
            Among::Bin(largest, bin) => {
                let place = (simd.splat(largest) - simd.load(values)) * simd.splat(BINS_PER_UNIT);
                place.less_bits(simd.splat(bin)) | !place.less_bits(simd.splat(bin + 1.0))
            }
        };
        for lane in other_lanes::<S>(left_out) {
            // With its index inverted, the later of equal entries is the better candidate.
            slots[count] = candidate(values[lane], !((at * S::LANES + lane) as u32) as usize);
            count += 1;
        }
    }
    &mut slots[..count]
}
