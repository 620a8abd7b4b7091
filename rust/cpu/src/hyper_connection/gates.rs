//! From the weight's products to `pre`, `post` and `comb`. Each lane is a token, since Sinkhorn's chain is long and narrow.

use mie_core::ops::hyper_connection::HyperConnection;
use mie_simd::{Bundle, Isa, MAX_LANES, Simd, Vector, dispatch, exp};
use mie_tile::Arena;

type Lanes = [f32; MAX_LANES];

pub struct Gates<'a> {
    isa: Isa,
    problem: &'a HyperConnection<'a>,
    /// For each row of the weight.
    rows: &'a mut [Lanes],
    one_lane: &'a mut [f32],
}

impl<'a> Gates<'a> {
    pub fn new(arena: &mut Arena<'a>, isa: Isa, problem: &'a HyperConnection<'a>) -> Self {
        let rows = problem.args.weight.size(0);
        Self { isa, problem, rows: arena.slice(&[rows]), one_lane: arena.slice(&[rows]) }
    }

    pub fn clear(&mut self) {
        self.rows.fill([0.0; MAX_LANES]);
    }

    /// Adds one token's products with the rows from `first` on.
    pub fn add(&mut self, lane: usize, first: usize, sums: &[f32]) {
        self.rows[first..].iter_mut().zip(sums).for_each(|(row, sum)| row[lane] += sum);
    }

    /// `factors` normalise the tokens.
    pub fn activate(&mut self, factors: &Lanes) {
        dispatch!(self.isa, activate(self.problem, self.rows, factors));
    }

    pub fn of_lane(&mut self, lane: usize) -> &[f32] {
        self.one_lane.iter_mut().zip(&*self.rows).for_each(|(value, row)| *value = row[lane]);
        self.one_lane
    }
}

#[inline(always)]
fn activate<S: Simd>(
    simd: S,
    HyperConnection { args, is_head }: &HyperConnection,
    rows: &mut [Lanes],
    factors: &Lanes,
) {
    let (count, epsilon) = (args.streams.size(1), simd.splat(args.epsilon as f32));
    let (scales, biases) = (args.scale.line(0), args.bias.line(0));
    for (at, row) in rows.iter_mut().enumerate() {
        let (part, mix) = ((at / count).min(2), simd.load(row) * simd.load(factors));
        let logit = mix.mul_add(simd.splat(scales.float(0, part)), simd.splat(biases.float(0, at)));
        let [sigmoid] = Bundle([logit]).sigmoid().0.0;
        [sigmoid + epsilon, sigmoid + sigmoid, logit][part].store(row);
    }
    if *is_head {
        return;
    }
    let comb = &mut rows[2 * count..];
    for row in comb.chunks_exact_mut(count) {
        let (mut largest, mut sum) = (simd.load(&row[0]), simd.splat(0.0));
        for entry in &*row {
            largest = largest.max(simd.load(entry));
        }
        for entry in &mut *row {
            let weight = exp(simd.load(entry) - largest);
            sum = sum + weight;
            weight.store(entry);
        }
        for entry in row {
            (simd.load(entry) / sum + epsilon).store(entry);
        }
    }
    // The softmax stands for the first pass over the rows. Then columns and rows take turns.
    for pass in 1..2 * args.iterations {
        let (between, along) = if pass % 2 == 1 { (1, count) } else { (count, 1) };
        for line in 0..count {
            let mut sum = simd.splat(0.0);
            for at in 0..count {
                sum = sum + simd.load(&comb[line * between + at * along]);
            }
            for at in 0..count {
                let entry = &mut comb[line * between + at * along];
                (simd.load(entry) / (sum + epsilon)).store(entry);
            }
        }
    }
}
