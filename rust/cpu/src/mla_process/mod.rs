//! `npu_mla_process`, a *slab* of tokens at a time. The items of the first product are bands of its rows, and those of
//! the second are heads. The little work before each, the caches' writes included, is done in the tokens' order.

mod projection;

use std::ops::Range;
use std::sync::Mutex;

use mie_core::ops::mla_process::{CacheMode, LATENT, MlaProcess, ROPE};
use mie_core::{Error, Matrix, Output, Result, WeightMatrix};
use mie_simd::{CACHE_LINE_BYTES, Isa};
use mie_tile::{ExactProduct, Grid, HOT_BYTES, Scratch, Tokens, TransposedProduct, claim, pieces};
use projection::{Projector, Scaler, normalise};

use crate::machine::Machine;
use crate::rows::{MAX_ROWS, Rotator};
use crate::weights::COST_OF_READING;

struct Worker<'a> {
    scaler: Scaler<'a>,
    rotator: Rotator<'a>,
    absorber: TransposedProduct<'a>,
    /// For each token: a head with its rope, and that head times `wuk`.
    head: Grid<'a>,
    absorbed: Grid<'a>,
}

pub fn mla_process(problem: &MlaProcess, outputs: &[Output], Machine { isa, threads, .. }: Machine) -> Result<()> {
    let (args, mode) = (&problem.args, problem.cache_mode);
    if mode != CacheMode::Plain {
        return Err(Error::Unsupported(format!(
            "cache_mode_opt is {mode}, but the CPU needs {}, as none of its operators reads a cache in NZ order",
            CacheMode::Plain
        )));
    }
    problem.check_contents()?;
    let (tokens, heads, size) = (args.input.size(0), args.wuk.size(0), args.wuk.size(1));
    if tokens == 0 {
        return Ok(());
    }
    let (projections, rotation) = (problem.projections(), problem.rotation());
    let (height, rows) = (tokens.min(MAX_ROWS), args.descale0.size(0));
    let weights: usize = [args.wdqkv, args.wuq, args.wuk].iter().map(|weight| weight.shape().elements()).sum();
    let workers = threads.workers_for(weights as f64 * (height + COST_OF_READING) as f64);
    let band = rows.div_ceil(rows.div_ceil(ExactProduct::BAND).next_multiple_of(workers)).next_multiple_of(2);
    let mut scratch = Scratch::take(threads);
    let (mut workers, mut bands, [mut down, mut up], [mut row, mut gamma]) = scratch.carve(|arena| {
        let workers = arena.alike(workers, |arena| {
            Ok(Worker {
                scaler: Scaler::new(arena, isa, height, args.input.dtype()),
                rotator: Rotator::new(arena, isa, &rotation),
                absorber: TransposedProduct::new(arena, isa),
                head: Grid::new(arena, height, size + ROPE),
                absorbed: Grid::new(arena, height, LATENT),
            })
        })?;
        let bands = arena.alike(rows.div_ceil(band), |arena| Ok(Mutex::new(Grid::new(arena, height, band))))?;
        let projectors = projections.each_ref().map(|projection| Projector::new(arena, isa, projection, height));
        Ok((workers, bands, projectors, [rows.max(args.input.size(1)), LATENT].map(|width| Grid::new(arena, 1, width))))
    })?;
    gamma.load(isa, args.gamma2.line(0));
    for slab in pieces(0..tokens, height) {
        down.restart(slab.len());
        for (at, token) in slab.clone().enumerate() {
            row.load(isa, args.input.line(token));
            down.quantise(at, row.at_mut(0, 0));
        }
        threads.run(&mut workers, bands.len(), |worker, item| {
            down.multiply(&mut worker.scaler, item * band..rows.min((item + 1) * band), &mut claim(&bands[item]));
        });
        up.restart(slab.len());
        for (at, token) in slab.clone().enumerate() {
            for (out, sums) in row.at_mut(0, 0)[..rows].chunks_mut(band).zip(&mut bands) {
                out.copy_from_slice(&sums.get_mut().expect("no worker has panicked").at(at, 0)[..out.len()]);
            }
            up.quantise(at, row.at_mut(0, LATENT + ROPE));
            normalise(isa, &mut row.at_mut(0, 0)[..LATENT], gamma.at(0, 0));
            workers[0].rotator.turn(token, 1, &mut row.from(0, LATENT));
            write_caches(isa, problem, token, &mut row);
        }
        threads.run(&mut workers, heads, |worker, head| worker.query(isa, problem, &up, (&slab, head), outputs));
    }
    Ok(())
}

fn write_caches(isa: Isa, MlaProcess { args, .. }: &MlaProcess, token: usize, row: &mut Grid) {
    let (slots, page) = (args.slotmapping.line(0), args.kv_cache.size(1));
    let Ok(slot) = usize::try_from(if token < slots.columns() { slots.int(0, token) } else { -1 }) else { return };
    for (cache, first) in [(&args.kv_cache, 0), (&args.kv_cache_rope, LATENT)] {
        row.from(0, first).store(isa, cache.head_rows(slot / page, 0).slice_rows(slot % page..slot % page + 1));
    }
}

/// Reads a small matrix into the cache as several streams. The transposed product would read it as one, which is slower,
/// and prefetches do not help.
fn fetch(matrix: &Matrix) {
    const STREAMS: usize = 8;
    let (rows, bytes) = (matrix.rows(), matrix.row_extent(0).1);
    let each = if (1..=HOT_BYTES).contains(&(rows * bytes)) { rows / STREAMS } else { 0 };
    for first in 0..each {
        let rows: [_; STREAMS] = std::array::from_fn(|stream| matrix.row_bytes(stream * each + first));
        for line in (0..bytes).step_by(CACHE_LINE_BYTES) {
            std::hint::black_box(rows.iter().fold(0, |bits, row| bits ^ row[line]));
        }
    }
}

impl Worker<'_> {
    fn query(
        &mut self,
        isa: Isa,
        problem: &MlaProcess,
        up: &Projector,
        item: (&Range<usize>, usize),
        outputs: &[Output],
    ) {
        let ((slab, head), wuk) = (item, &problem.args.wuk);
        let (size, out) = (wuk.size(1), |at: usize| outputs[at].select(1, head).matrix(&[]).slice_rows(slab.clone()));
        up.multiply(&mut self.scaler, head * (size + ROPE)..(head + 1) * (size + ROPE), &mut self.head);
        let load = |token, columns: Range<usize>, out: &mut Grid| {
            out.at_mut(0, 0)[..columns.len()].copy_from_slice(&self.head.at(token, 0)[columns]);
        };
        let (tokens, weights) =
            (Tokens { count: slab.len(), load: &load }, WeightMatrix::of_floats(wuk.matrix(&[head])));
        fetch(&weights.values);
        self.absorber.multiply(tokens, &weights, 0..LATENT, &mut self.absorbed);
        self.absorbed.store(isa, out(0));
        let rope = &mut self.head.from(0, size);
        self.rotator.turn(slab.start, slab.len(), rope);
        rope.store(isa, out(1));
    }
}
