//! From one query block's weights to the key blocks that it keeps.

use mie_core::ops::estimate::Estimate;

/// Weights this close to the cut count as ties, and stay.
const SLACK: f32 = 1e-5;
/// Shorter rows are not capped by `row_sparse`.
const MIN_CAPPED_BLOCKS: usize = 10;

/// All three slices have one entry for each key block in reach, and there is at least one.
pub fn select_blocks(problem: &Estimate, weights: &mut [f32], sorted: &mut [f32], mask: &mut [i8]) {
    let (args, count) = (&problem.args, weights.len());
    if args.causal && count <= 2 {
        return mask.fill(1);
    }
    // Blocks that stay anyway do not count towards the threshold.
    let keep_last = args.keep_recent || !args.causal;
    if keep_last {
        weights[count - 1] = 0.0;
    }
    if args.keep_sink {
        weights[0] = 0.0;
    }
    sorted.copy_from_slice(weights);
    sorted.sort_unstable_by(|a, b| b.total_cmp(a));

    let (mut rank, mut cut) = (count, 0.0);
    if problem.threshold < 1.0 {
        let mut missing = f64::from(problem.threshold) * sorted.iter().map(|&weight| f64::from(weight)).sum::<f64>();
        let reached = sorted.iter().position(|&weight| {
            missing -= f64::from(weight);
            missing <= 0.0
        });
        rank = reached.unwrap_or(count - 1);
        cut = sorted[rank];
    }
    let cap = count as f32 * problem.row_sparse;
    if count >= MIN_CAPPED_BLOCKS && rank as f32 > cap {
        cut = sorted[(cap as usize).clamp(1, count) - 1];
    }

    for (kept, weight) in mask.iter_mut().zip(weights) {
        // A difference, since `cut - SLACK` is `cut` again for large weights. NaN stays, so that attention shows it.
        let dropped = cut - *weight >= SLACK;
        *kept = i8::from(!dropped);
    }
    mask[0] = 1;
    mask[count - 1] |= i8::from(keep_last);
}
