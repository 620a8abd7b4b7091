//! The block estimate. A block whose weight is within rounding of the cut-off may be kept or dropped.

use super::sequences::Batch;
use super::softmax::Softmax;
use crate::approx::{Approx, ROUNDING, accumulate, dot};
use crate::expected::{Answer, Expected};
use crate::{Case, DType};

/// A block this far below the cut-off still counts as tied with it.
const TIE: f64 = 1e-5;

struct Rules {
    stride: usize,
    block: usize,
    scale: f64,
    causal: bool,
    keep_sink: bool,
    keep_last: bool,
    threshold: f32,
    row_sparse: f32,
}

impl Rules {
    /// `[query blocks][key blocks]`: the softmax of the antidiagonal sums, added up by blocks.
    fn weights(&self, queries: &[Vec<f64>], keys: &[Vec<f64>]) -> Vec<Vec<Approx>> {
        let (stride, per_block) = (self.stride, self.block / self.stride);
        let columns: Vec<Vec<f64>> = keys.chunks_exact(stride).map(<[_]>::concat).collect();
        let mut weights =
            vec![vec![Approx::exact(0.0); keys.len().div_ceil(self.block)]; queries.len().div_ceil(self.block)];
        let chunk = 128usize.next_multiple_of(per_block);
        for (row, tokens) in queries.chunks(stride).enumerate().filter(|_| !columns.is_empty()) {
            let mut reversed = vec![0.0; (stride - tokens.len()) * tokens[0].len()];
            reversed.extend(tokens.iter().rev().flatten());
            let seen = if self.causal { columns.len().min((row / chunk + 1) * chunk) } else { columns.len() };
            let scores: Vec<_> = columns[..seen].iter().map(|column| dot(&reversed, column) * self.scale).collect();
            for (column, weight) in Softmax::new(&scores, None).weights.into_iter().enumerate() {
                let sum = &mut weights[row / per_block][column / per_block..][..1];
                accumulate(sum, weight, &[1.0], per_block.min(queries.len()) * per_block.min(seen));
            }
        }
        weights
    }

    /// Which of a row's candidate blocks are kept: 1, 0, or either.
    fn select(&self, weights: &mut [Approx]) -> Vec<Approx> {
        let (count, either) = (weights.len(), Approx::between(0.0, 1.0));
        if count == 0 || self.causal && count <= 2 {
            return vec![Approx::exact(1.0); count];
        }
        let defined = weights.iter().all(|weight| weight.error.is_finite());
        for (at, forced) in [(count - 1, self.keep_last), (0, self.keep_sink)] {
            if forced {
                weights[at] = Approx::exact(0.0);
            }
        }
        let mut sorted: Vec<f64> = weights.iter().map(|weight| weight.value).collect();
        sorted.sort_by(|left, right| right.total_cmp(left));
        let total: f64 = sorted.iter().sum();
        let error = weights.iter().map(|weight| weight.error).fold(0.0, f64::max);
        let total_error =
            weights.iter().map(|weight| weight.error).sum::<f64>() + (count + 2) as f64 * ROUNDING * total;
        let reaching = |side: f64| {
            let (goal, mut sum) = (f64::from(self.threshold) * total + side * 2.0 * total_error, 0.0);
            let reached = |weight: &f64| {
                sum += weight;
                sum >= goal
            };
            if self.threshold < 1.0 { sorted.iter().position(reached).unwrap_or(count - 1) } else { count }
        };
        let cap = count as f32 * self.row_sparse;
        let capped = |rank: usize| if count >= 10 && rank as f32 > cap { (cap as usize).max(1) - 1 } else { rank };
        let ranks = (reaching(-1.0)..=reaching(1.0)).map(capped);
        let (first, last) = ranks.fold((count, 0), |(first, last), rank| (rank.min(first), rank.max(last)));
        let cutoff = |rank: usize| sorted.get(rank).unwrap_or(&0.0) - TIE;
        let keep = |at: usize| {
            let weight = weights[at].value;
            let rivals = sorted.partition_point(|&other| other >= weight - 2.0 * error);
            match () {
                () if at == 0 || self.keep_last && at == count - 1 => Approx::exact(1.0),
                () if !defined => either,
                () if rivals <= first + 1 || weight - 2.0 * error > cutoff(first) => Approx::exact(1.0),
                () if weight + 2.0 * error < cutoff(last) => Approx::exact(0.0),
                () => either,
            }
        };
        (0..count).map(keep).collect()
    }
}

pub fn estimate(case: &Case) -> Answer {
    let (batch, causal) = (Batch::estimated(case), case.flag("causal"));
    let rules = Rules {
        stride: case.positive("stride"),
        block: case.positive("sparse_size"),
        scale: case.finite("scale_value"),
        causal,
        keep_sink: case.flag("keep_sink"),
        keep_last: case.flag("keep_recent") || !causal,
        threshold: case.finite("threshold") as f32,
        row_sparse: case.finite("row_sparse") as f32,
    };
    assert!(rules.block.is_multiple_of(rules.stride) && rules.row_sparse > 0.0);
    let [rows, columns] = [&batch.queries, &batch.keys].map(|view| view.shape()[1].div_ceil(rules.block));
    let shape @ [.., width] = [batch.sequences.len(), batch.heads, rows, columns.next_multiple_of(32)];
    let (mut mask, mut counts) =
        (Expected::filled(DType::I8, &shape, 0.0), Expected::filled(DType::I32, &shape[..3], 0.0));
    for (item, (query, key)) in batch.sequences.iter().enumerate() {
        assert!(!causal || query.len == key.len);
        for head in 0..batch.heads {
            let weights = rules.weights(&query.rows(&batch.queries, head), &key.rows(&batch.keys, head / batch.group));
            for (row, mut weights) in weights.into_iter().enumerate().filter(|_| key.len > 0) {
                weights.truncate(if causal { row + 1 } else { usize::MAX });
                mask.put(&[item, head, row], &rules.select(&mut weights));
                counts.put(&[item, head, row], &[Approx::ANY]);
            }
        }
    }
    let counts_are_row_sums = move |outputs: &[Vec<f64>]| {
        for (row, &count) in outputs[0].chunks(width.max(1)).zip(&outputs[1]) {
            assert_eq!(row.iter().sum::<f64>(), count, "a count differs from the sum of its row");
        }
    };
    Answer { outputs: vec![mask, counts], rule: Some(Box::new(counts_are_row_sums)) }
}
