//! The KL loss, as a source of the indexer's gradient: `dy` is the indexer's softmax less the attention's.

use mie_core::ops::kl_loss::KlLoss;
use mie_core::{Output, Result, Sequence};
use mie_simd::{Isa, MAX_LANES, Simd, Vector, dispatch, exp};
use mie_tile::{Arena, Scratch};

use super::backward::{Indexer, Source};
use crate::attention::Target;
use crate::machine::Machine;
use crate::shared::owners::List;

/// Past this many keys, a dense target is made for a vector of tokens and not a panel, as each keeps a record per key.
const MANY_KEYS: usize = 32 << 10;

struct Loss<'a> {
    problem: &'a KlLoss<'a>,
    sequences: &'a [Sequence],
    isa: Isa,
    longest: usize,
    together: usize,
}

pub fn kl_loss(problem: &KlLoss, outputs: &[Output], machine @ Machine { isa, .. }: Machine) -> Result<()> {
    let (KlLoss { indexer: batch, attention, weights, args, .. }, sequences) = (problem, &problem.sequences()?);
    let lengths = sequences.iter().map(|spans| [spans.query.len, spans.key.len]).filter(|&[tokens, _]| tokens > 0);
    let [tokens, keys] = lengths.fold([1, 0], |most, own| [most[0].max(own[0]), most[1].max(own[1])]);
    let (longest, together) = match problem.indices {
        Some(indices) => (indices.size(3), 1),
        None => (keys, tokens.min(if keys > MANY_KEYS { isa.lanes() } else { isa.panel_width() })),
    };
    let source_cost = attention.queries.size(2) * attention.keys.width();
    let indexer = Indexer {
        batch,
        query: &args.query_index,
        weights,
        layout: args.layout,
        sequences,
        longest,
        together,
        source_cost,
    };
    let source = Loss { problem, sequences, isa, longest, together };
    let loss = indexer.job(&source, outputs, isa).run(&mut Scratch::take(machine.threads), machine)?;
    outputs[3].flat().fill(loss as f32);
    Ok(())
}

impl<'a> Source<'a> for Loss<'a> {
    type Worker = Target<'a>;
    const NEEDS_SCORES: bool = true;

    fn worker(&'a self, arena: &mut Arena<'a>) -> Result<Target<'a>> {
        Ok(Target::new(arena, self.isa, self.problem, [self.longest, self.together]))
    }

    fn find_picks(&self, List { sequence, token, .. }: List, keys: &mut [u32], _: &mut [f32]) -> usize {
        let (sequence, set) = (&self.sequences[sequence], |(out, key): (&mut u32, usize)| *out = key as u32);
        match self.problem.list(sequence, token) {
            Some(list) => keys.iter_mut().zip(list.keys().map(|keys| keys.start)).map(set).count(),
            None => keys.iter_mut().zip(0..self.problem.visible(sequence, token)).map(set).count(),
        }
    }

    fn differentiate(&'a self, target: &mut Target<'a>, list: List, keys: &[u32], scores: &mut [f32]) -> f32 {
        let weights = target.weights(&self.sequences[list.sequence], list.token, keys);
        divergence(self.isa, weights, scores)
    }
}

/// Gives the divergence of the softmax of `scores` from `target` over its sum, and replaces the scores with its gradient.
/// A target without weight teaches nothing. NaN stays.
fn divergence(isa: Isa, target: &[f32], scores: &mut [f32]) -> f32 {
    #[inline(always)]
    fn exponentiate<S: Simd>(simd: S, scores: &mut [f32], max: f32) {
        let max = simd.splat(max);
        let (mut vectors, mut tail) = (scores.chunks_exact_mut(S::LANES), [0.0; MAX_LANES]);
        for vector in &mut vectors {
            exp(simd.load(vector) - max).store(vector);
        }
        let rest = vectors.into_remainder();
        tail[..rest.len()].copy_from_slice(rest);
        exp(simd.load(&tail) - max).store(&mut tail);
        rest.copy_from_slice(&tail[..rest.len()]);
    }
    let total = |values: &[f32]| values.iter().copied().map(f64::from).sum::<f64>();
    let (max, weight) = (scores.iter().copied().fold(f32::NEG_INFINITY, f32::max), total(target));
    if weight == 0.0 {
        scores.fill(0.0);
        return 0.0;
    }
    let factor = weight.recip();
    let shares = || target.iter().map(|&share| f64::from(share) * factor);
    // In logarithms, as a peaked softmax underflows.
    let terms = shares().zip(&*scores).filter(|&(p, _)| p != 0.0);
    let sum: f64 = terms.map(|(p, &score)| p * (p.ln() - f64::from(score - max))).sum();
    dispatch!(isa, exponentiate(scores, max));
    let inverse = total(scores).recip();
    scores.iter_mut().zip(shares()).for_each(|(score, p)| *score = (f64::from(*score) * inverse - p) as f32);
    (sum - inverse.ln()) as f32
}
