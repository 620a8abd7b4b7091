//! `adaln`, `adaln_v2`, `layernorm` and `npu_rms_norm`. A row is read where it lies, once for its moments and once for its result.

mod affine;
mod batch;
mod moments;
mod rms;
mod source;

use std::ops::Range;

use affine::Affine;
use batch::{Batch, NARROW};
use mie_core::ops::norm::{Args, Norm};
use mie_core::{Matrix, Output, Result, Tensor, Write};
use mie_simd::{Simd, Vector, inlined};
use mie_tile::{Float, Scratch, dispatch_float, fetch_step, narrow_row, store_steps};
use source::{MAX_ROWS, Source};

use super::batches::COST_PER_ELEMENT;
use crate::machine::Machine;

pub use rms::RootMeanSquare;

/// Items are long, so that workers do not fault in the same huge page.
const ITEMS_PER_WORKER: usize = 16;

struct Job<'a> {
    problem: &'a Norm<'a>,
    /// Weight and bias, with their axes merged as far as their strides allow.
    parameters: [Option<Tensor<'a>>; 2],
    out: Matrix<'a, Write>,
    /// The mean and the reciprocal deviation.
    statistics: [Option<Matrix<'a, Write>>; 2],
}

pub fn norm(problem: &Norm, outputs: &[Output], Machine { isa, threads, .. }: Machine) -> Result<()> {
    let (rows, width) = (problem.rows(), problem.width());
    let is_centred = !matches!(problem.args, Args::Rms);
    let statistic = |at: usize| outputs.get(at).map(Output::flat);
    let statistics = if is_centred { [statistic(1), statistic(2)] } else { [None, statistic(1)] };
    if rows == 0 || width == 0 {
        statistics.into_iter().zip([0.0, f32::NAN]).for_each(|(out, value)| _ = out.inspect(|out| out.fill(value)));
        return Ok(());
    }
    let x = &problem.x.merge_trailing(problem.first_axis);
    let parameters = [problem.weight, problem.bias].map(|given| given.map(|given| given.merge_trailing(0)));
    let job = Job { problem, parameters, out: outputs[0].flat(), statistics };

    let workers = threads.workers_for(rows as f64 * width as f64 * COST_PER_ELEMENT).min(rows);
    let has_two_stages = problem.modulation.is_some() && problem.weight.or(problem.bias).is_some();
    let mut scratch = Scratch::take(threads);
    let mut workers = scratch.carve(|arena| {
        arena.each(workers, |arena, _| {
            let source = Source::new(arena, isa, x, width, is_centred);
            (Affine::new(arena, source.block, has_two_stages), source)
        })
    })?;
    let item_rows = rows.div_ceil(if workers.len() > 1 { workers.len() * ITEMS_PER_WORKER } else { 1 });
    threads.run(&mut workers, rows.div_ceil(item_rows), |(affine, source), item| {
        let rows = item * item_rows..rows.min((item + 1) * item_rows);
        dispatch_float!(isa, source.encoding(), normalise_rows(&job, affine, source, rows.clone()));
    });
    Ok(())
}

#[inline(always)]
fn normalise_rows<S: Simd, E: Float>(
    simd: S,
    _: E,
    job: &Job,
    affine: &mut Affine,
    source: &mut Source,
    mut rows: Range<usize>,
) {
    let (Job { problem, out, .. }, width, ahead) = (job, source.width, source.bytes_in_hand());
    let mut batch = Batch::default();
    while !rows.is_empty() {
        // All the moments first, so that their square roots overlap.
        let count = source.start(rows.clone());
        batch.measure::<S, E>(simd, source, count, problem.epsilon);
        let modulation = problem.modulation.as_ref().map(|both| both.each_ref().map(|all| all.lines_from(rows.start)));
        for columns in source.blocks() {
            affine.place::<S, E>(simd, &job.parameters, width, &columns);
            if width <= NARROW && width.is_multiple_of(2 * S::LANES) && batch.unusual == 0 && modulation.is_none() {
                let out = out.slice_columns(rows.start * width..(rows.start + count) * width);
                write_as_one_row::<S, E>(simd, source, &batch, affine, out);
                continue;
            }
            for at in 0..count {
                if let Some(both) = modulation {
                    let own = both.map(|lines| lines.slice_rows(at..at + 1).slice_columns(columns.clone()));
                    affine.modulate::<S, E>(simd, own);
                }
                let (values, first) = (source.block::<E>(at, &columns), (rows.start + at) * width);
                let out = out.slice_columns(first + columns.start..first + columns.end);
                let (factor, rest) = (simd.splat(batch.rstd[at]), simd.splat(batch.rest[at]));
                if batch.unusual >> at & 1 == 0 {
                    write::<S, E>(simd, values, affine, ahead, out, inlined!(|value| value.mul_add(factor, rest)));
                    continue;
                }
                let moments = &batch.moments[at];
                write::<S, E>(
                    simd,
                    values,
                    affine,
                    ahead,
                    out,
                    inlined!(|value| match moments.pivot {
                        Some(pivot) => (value - simd.splat(pivot)).mul_add(factor, rest),
                        None => moments.in_full_precision(simd, value),
                    }),
                );
            }
        }
        for (out, values) in job.statistics.iter().zip([&batch.mean, &batch.rstd]) {
            if let Some(out) = out {
                narrow_row(simd, values, &mut out.slice_columns(rows.start..rows.start + count), 0);
            }
        }
        rows.start += count;
    }
}

/// [`write`] for all rows in hand, which are whole steps and too short to pay for its set-up.
#[inline(always)]
fn write_as_one_row<S: Simd, E: Float>(simd: S, source: &Source, batch: &Batch, affine: &Affine, out: Matrix<Write>) {
    let (step, width, ahead) = (2 * S::LANES, source.width, source.bytes_in_hand());
    let (gain, offset, later_out) =
        (&affine.gain[..width], &affine.offset[..width], out.row_extent(0).0.addr() + ahead);
    let (mut row, mut column, mut values) = (0, 0, &source.row::<E>(0)[..width]);
    store_steps::<S, E>(
        out,
        inlined!(|at| {
            if column == width {
                (row, column, values) = (row + 1, 0, &source.row::<E>(row + 1)[..width]);
            }
            let (factor, rest) = (simd.splat(batch.rstd[row % MAX_ROWS]), simd.splat(batch.rest[row % MAX_ROWS]));
            let own = column..column + step;
            column += step;
            fetch_step::<S, E>(later_out + at * step * size_of::<E::Bits>());
            let operands = (&values[own.clone()], [&gain[own.clone()], &offset[own]]);
            one_step::<S, E>(simd, operands, ahead, inlined!(|value| value.mul_add(factor, rest)))
        }),
    );
}

/// Writes one block of a row, and meanwhile fetches what lies `ahead` bytes after its values and its result.
#[inline(always)]
fn write<S: Simd, E: Float>(
    simd: S,
    values: &[E::Bits],
    affine: &Affine,
    ahead: usize,
    out: Matrix<Write>,
    normalise: impl Fn(S::V) -> S::V + Copy,
) {
    let (step, later_out) = (2 * S::LANES, out.row_extent(0).0.addr() + ahead);
    let len = out.columns().next_multiple_of(step);
    let (values, gain, offset) = (&values[..len], &affine.gain[..len], &affine.offset[..len]);
    store_steps::<S, E>(
        out,
        inlined!(|at| {
            fetch_step::<S, E>(later_out + at * step * size_of::<E::Bits>());
            let operands = (&values[at * step..][..step], [&gain[at * step..][..step], &offset[at * step..][..step]]);
            one_step::<S, E>(simd, operands, ahead, normalise)
        }),
    );
}

#[inline(always)]
fn one_step<S: Simd, E: Float>(
    simd: S,
    (values, [gain, offset]): (&[E::Bits], [&[f32]; 2]),
    ahead: usize,
    normalise: impl Fn(S::V) -> S::V,
) -> [S::V; 2] {
    fetch_step::<S, E>(values.as_ptr().addr() + ahead);
    let [first, second] = E::load(simd, values);
    [
        normalise(first).mul_add(simd.load(gain), simd.load(offset)),
        normalise(second).mul_add(simd.load(&gain[S::LANES..]), simd.load(&offset[S::LANES..])),
    ]
}
