//! `adaln`, `adaln_v2` and `layernorm`. A row is read once, and stays in cache for its statistics and its result.

mod moments;

use mie_core::ops::norm::Norm;
use mie_core::{Matrix, Output, Result, Tensor, Write};
use mie_simd::{CACHE_LINE_BYTES, Simd, Vector, dispatch, inlined, prefetch};
use moments::Moments;

use crate::Machine;
use crate::scratch::Scratch;
use crate::tile::{narrow_with, widen_row};

/// An element takes about as long as this many multiply-adds in the tile.
pub const COST_PER_ELEMENT: f64 = 16.0;
/// Items are long, so that workers do not fault in the same huge page.
const ITEMS_PER_WORKER: usize = 16;

struct Job<'a> {
    width: usize,
    epsilon: f64,
    /// These three with their normalised axes merged, as far as their strides allow.
    x: Tensor<'a>,
    weight: Option<Tensor<'a>>,
    bias: Option<Tensor<'a>>,
    modulation: Option<[Tensor<'a>; 2]>,
    out: Matrix<'a, Write>,
    /// The mean and the reciprocal deviation.
    statistics: Option<[Matrix<'a, Write>; 2]>,
}

struct Worker<'a> {
    row: &'a mut [f32],
    /// The result is `normalised * gain + offset`.
    gain: &'a mut [f32],
    offset: &'a mut [f32],
    /// Only beside modulation.
    weight: &'a mut [f32],
    bias: &'a mut [f32],
}

pub fn norm(problem: &Norm, outputs: &[Output], Machine { isa, threads }: Machine) -> Result<()> {
    let (rows, width) = (problem.rows(), problem.width());
    let statistics = (outputs.len() > 1).then(|| [outputs[1].flat(), outputs[2].flat()]);
    if rows == 0 || width == 0 {
        statistics.into_iter().flatten().zip([0.0, f32::NAN]).for_each(|(out, value)| out.fill(value));
        return Ok(());
    }
    let job = Job {
        width,
        epsilon: problem.epsilon,
        x: problem.x.merge_trailing(problem.first_axis),
        weight: problem.weight.map(|weight| weight.merge_trailing(0)),
        bias: problem.bias.map(|bias| bias.merge_trailing(0)),
        modulation: problem.modulation,
        out: outputs[0].flat(),
        statistics,
    };

    let workers = threads.workers_for(rows as f64 * width as f64 * COST_PER_ELEMENT).min(rows);
    let affine_width = if job.has_two_stages() { width } else { 0 };
    let mut scratch = Scratch::take();
    let mut workers = scratch.carve(|arena| {
        arena.each(workers, |arena, _| {
            let [row, gain, offset, weight, bias] =
                [width, width, width, affine_width, affine_width].map(|len| arena.slice(&[len]));
            Worker { row, gain, offset, weight, bias }
        })
    })?;
    let item_rows = rows.div_ceil(if workers.len() > 1 { workers.len() * ITEMS_PER_WORKER } else { 1 });
    threads.run(&mut workers, rows.div_ceil(item_rows), |worker, item| {
        dispatch!(isa, normalise_rows(&job, worker, item * item_rows..rows.min((item + 1) * item_rows)));
    });
    Ok(())
}

impl Job<'_> {
    fn has_two_stages(&self) -> bool {
        self.modulation.is_some() && (self.weight.is_some() || self.bias.is_some())
    }
}

/// Widens row number `row` of a tensor whose rows are as long as `out`, and may span several lines.
#[inline(always)]
fn load_row<S: Simd>(simd: S, tensor: &Tensor, row: usize, out: &mut [f32]) {
    if tensor.last_size() == out.len() {
        return widen_row(simd, &tensor.line(row), 0, out);
    }
    let lines = out.len() / tensor.last_size();
    for (line, out) in out.chunks_exact_mut(tensor.last_size()).enumerate() {
        widen_row(simd, &tensor.line(row * lines + line), 0, out);
    }
}

#[inline(always)]
fn normalise_rows<S: Simd>(simd: S, job: &Job, worker: &mut Worker, rows: std::ops::Range<usize>) {
    let Worker { row: values, gain, offset, weight, bias } = worker;
    let affine = if job.has_two_stages() { [&mut *weight, &mut *bias] } else { [&mut *gain, &mut *offset] };
    for (out, (parameter, absent)) in affine.into_iter().zip([(&job.weight, 1.0), (&job.bias, 0.0)]) {
        match parameter {
            Some(parameter) => load_row(simd, parameter, 0, out),
            None => out.fill(absent),
        }
    }

    let (lines, last) = (job.width / job.x.last_size(), rows.end - 1);
    let mut loaded: Option<[Matrix; 2]> = None;
    for row in rows {
        if let Some([scale, shift]) = &job.modulation {
            let lines = [scale.line(row), shift.line(row)];
            if !loaded
                .replace(lines)
                .is_some_and(|old| old[0].is_same_view(&lines[0]) && old[1].is_same_view(&lines[1]))
            {
                widen_row(simd, &lines[0], 0, gain);
                widen_row(simd, &lines[1], 0, offset);
                modulate(gain, offset, weight, bias);
            }
        }
        let moments = Moments::of(simd, &job.x, row, values, job.epsilon);
        // The next row arrives while this one is written.
        let (ahead, element) = (job.x.line(lines * last.min(row + 1)).row_extent(0).0.addr(), job.x.dtype().size());

        let [rest, factor] = [simd.splat(moments.rest), simd.splat(moments.factor)];
        let mut out = job.out.slice_columns(row * job.width..(row + 1) * job.width);
        narrow_with(
            simd,
            [values, gain, offset],
            &mut out,
            0,
            inlined!(move |columns| {
                prefetch(ahead + columns.start * element);
                if columns.len() * element > CACHE_LINE_BYTES {
                    prefetch(ahead + columns.start * element + CACHE_LINE_BYTES);
                }
            }),
            inlined!(move |[value, gain, offset]| value.mul_add(factor, rest).mul_add(gain, offset)),
        );
        if let Some([means, deviations]) = job.statistics {
            means.set(0, row, moments.mean);
            deviations.set(0, row, moments.rstd);
        }
    }
}

/// Turns scale and shift into gain and offset. `weight` and `bias` are empty if they would change nothing.
#[inline(always)]
fn modulate(gain: &mut [f32], offset: &mut [f32], weight: &[f32], bias: &[f32]) {
    for gain in gain.iter_mut() {
        *gain += 1.0;
    }
    for ((gain, offset), (weight, bias)) in gain.iter_mut().zip(offset).zip(weight.iter().zip(bias)) {
        *offset += bias * *gain;
        *gain *= weight;
    }
}
