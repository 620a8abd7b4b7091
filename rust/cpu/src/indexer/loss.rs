//! The KL loss, as a source of the indexer's gradient: `dy` is the indexer's softmax less the attention's.

use mie_core::ops::kl_loss::KlLoss;
use mie_core::{Output, Result, Sequence};
use mie_simd::{Isa, MAX_LANES, Simd, Vector, dispatch, exp};

use super::backward::{Indexer, Source};
use crate::Machine;
use crate::attention::Target;
use crate::owners::List;
use crate::scratch::{Arena, Scratch};

/// The least probability whose logarithm the loss takes.
const FLOOR: f32 = 1e-8;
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
        let total = self.problem.args.sinks.map(|_| weights.iter().copied().map(f64::from).sum::<f64>());
        let divisor = total.filter(|&total| total > 0.0).unwrap_or(self.problem.attention.queries.size(2) as f64);
        let factor = divisor.recip();
        divergence(self.isa, weights.iter().map(|&weight| (f64::from(weight) * factor) as f32), scores)
    }
}

/// Gives the divergence of the softmax of `scores` from `target`, and replaces them with its gradient. NaN stays.
fn divergence(isa: Isa, target: impl Iterator<Item = f32>, scores: &mut [f32]) -> f32 {
    #[inline(always)]
    fn exponentiate<S: Simd>(simd: S, scores: &mut [f32]) {
        let max = simd.splat(scores.iter().copied().fold(f32::NEG_INFINITY, f32::max));
        let (mut vectors, mut tail) = (scores.chunks_exact_mut(S::LANES), [0.0; MAX_LANES]);
        for vector in &mut vectors {
            exp(simd.load(vector) - max).store(vector);
        }
        let rest = vectors.into_remainder();
        tail[..rest.len()].copy_from_slice(rest);
        exp(simd.load(&tail) - max).store(&mut tail);
        rest.copy_from_slice(&tail[..rest.len()]);
    }
    dispatch!(isa, exponentiate(scores));
    let factor = scores.iter().copied().map(f64::from).sum::<f64>().recip() as f32;
    let floored = |share: f32| if share < FLOOR { FLOOR } else { share };
    let terms = scores.iter_mut().zip(target).map(|(score, p)| {
        let y = *score * factor;
        *score = y - p;
        f64::from(p * (floored(p) / floored(y)).ln())
    });
    terms.sum::<f64>() as f32
}
