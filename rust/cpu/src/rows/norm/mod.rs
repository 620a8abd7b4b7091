//! `adaln`, `adaln_v2`, `layernorm` and `npu_rms_norm`. A row is read where it lies, once for its moments and once for its result.

mod affine;
mod batch;
mod moments;
mod rms;
mod source;
mod writer;

use std::borrow::Cow;
use std::ops::Range;

use affine::Affine;
use batch::{Batch, NARROW};
use mie_core::ops::norm::{Args, Norm};
use mie_core::{Matrix, Output, Result, Tensor, Write};
use mie_simd::Simd;
use mie_tile::{Float, Scratch, dispatch_float, narrow_row, pieces};
use source::Source;
use writer::Writer;

use super::batches::COST_PER_ELEMENT;
use crate::machine::Machine;

pub use rms::RootMeanSquare;

/// Items are long, so that workers do not fault in the same huge page.
const ITEMS_PER_WORKER: usize = 16;

struct Job<'a> {
    problem: &'a Norm<'a>,
    /// Weight and bias, with their axes merged as far as their strides allow.
    parameters: [Option<&'a Tensor<'a>>; 2],
    out: Matrix<'a, Write>,
    /// The mean and the reciprocal deviation.
    statistics: [Option<Matrix<'a, Write>>; 2],
}

/// [`Tensor::merge_trailing`], without a copy of the view if there is nothing to merge.
#[inline(always)]
fn merged<'t, 'a>(tensor: &'t Tensor<'a>, first: usize) -> Cow<'t, Tensor<'a>> {
    if tensor.rank() > first + 1 { Cow::Owned(tensor.merge_trailing(first)) } else { Cow::Borrowed(tensor) }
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
    let x = &*merged(&problem.x, problem.first_axis);
    let (weight, bias) =
        (problem.weight.as_ref().map(|all| merged(all, 0)), problem.bias.as_ref().map(|all| merged(all, 0)));
    let parameters = [weight.as_deref(), bias.as_deref()];
    let job = Job { problem, parameters, out: outputs[0].flat().wrapped(width), statistics };

    let workers = threads.workers_for(rows as f64 * width as f64 * COST_PER_ELEMENT).min(rows);
    let has_two_stages = problem.modulation.is_some() && (weight.is_some() || bias.is_some());
    let mut scratch = Scratch::take(threads);
    let mut workers = scratch.carve(|arena| {
        arena.alike(workers, |arena| {
            let source = Source::new(arena, isa, x, width, is_centred);
            Ok((Affine::new(arena, source.block, has_two_stages), source))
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
fn normalise_rows<'a, S: Simd, E: Float>(
    simd: S,
    _: E,
    job: &Job<'a>,
    affine: &mut Affine,
    source: &mut Source,
    mut rows: Range<usize>,
) {
    let (Job { problem, out, .. }, width) = (job, source.width);
    let mut batch = Batch::default();
    while !rows.is_empty() {
        // Unless the rows are chained, all the moments come first, so that their square roots overlap.
        let (count, is_chained) = (source.start(rows.clone()), source.is_chained());
        batch.measure::<S, E>(simd, source, if is_chained { 1 } else { count }, problem.epsilon);
        let modulation = problem.modulation.as_ref().map(|both| both.each_ref().map(|all| all.lines_from(rows.start)));
        for columns in source.blocks() {
            affine.place::<S, E>(simd, job.parameters, width, &columns);
            source.take_up(&columns);
            let out = out.slice_rows(rows.start..rows.start + count).slice_columns(columns.clone());
            // Rows that are treated alike share the set-up, for which narrow ones are too short to pay.
            let together = if !is_chained && batch.unusual == 0 && modulation.is_none() { count } else { 1 };
            for own in pieces(0..count, together) {
                if let Some([scale, shift]) = modulation {
                    let part = |lines: Matrix<'a>| lines.slice_rows(own.clone()).slice_columns(columns.clone());
                    affine.modulate::<S, E>(simd, [part(scale), part(shift)]);
                }
                let (writer, out) = (Writer { source, batch: &batch, affine }, out.slice_rows(own.clone()));
                let has_next = is_chained && own.end < count;
                let sums = if has_next && batch.is_usual(own.start) {
                    Some(writer.write_and_sum_next::<S, E>(simd, own.start, out))
                } else {
                    writer.write::<S, E>(simd, own.start, out);
                    None
                };
                if has_next {
                    batch.measure_row::<S, E>(simd, source, own.end, sums, problem.epsilon);
                }
            }
        }
        for (out, values) in job.statistics.iter().zip([&batch.mean, &batch.rstd]) {
            match out.map(|out| out.slice_columns(rows.start..rows.start + count)) {
                Some(mut out) if width <= NARROW => narrow_row(simd, values, &mut out, 0),
                // Too few for a vector.
                Some(out) => out.set_floats(0, values),
                None => {}
            }
        }
        rows.start += count;
    }
}
