//! The forward pass for a history with very few queries, as in cached inference. The rows are one token's heads.

use mie_core::ops::hstu::{History, Hstu};
use mie_core::{Output, Result};
use mie_simd::{Isa, Simd, dispatch};
use mie_tile::{Arena, BUNDLE, Encoding, FewQueries, FewSums, Grid, MAX_BLOCK, block_for, pieces};

use super::activation::weight;
use super::scores::QueryTile;
use crate::shared::keys::{KeyRun, KeyStream, Values, key_runs};

const CHUNK: usize = 64;

/// Whether a history's queries would leave most of the register tile's lanes idle.
pub fn suits(isa: Isa, problem: &Hstu, history: &History) -> bool {
    problem.mask.is_none() && history.spans.query.len <= (isa.lanes() / 4).max(1)
}

pub struct Few<'a> {
    isa: Isa,
    problem: &'a Hstu<'a>,
    queries: FewQueries<'a>,
    keys: KeyStream<'a>,
    /// `[CHUNK, block]`, a vector to a row.
    weights: Grid<'a>,
    sums: FewSums<'a>,
    stage: Grid<'a>,
}

impl<'a> Few<'a> {
    pub fn new(arena: &mut Arena<'a>, problem: &'a Hstu<'a>, isa: Isa) -> Result<Self> {
        let (encoding, size, value_size) =
            (Encoding::of(problem.keys.dtype()), problem.keys.size(3), problem.values.size(3));
        Ok(Self {
            isa,
            problem,
            queries: FewQueries::new(arena, isa, encoding, problem.group, [size, 0]),
            keys: KeyStream::new(arena, isa, encoding, CHUNK, [size, 0], Values::Apart(value_size))?,
            weights: Grid::vectors_of(arena, isa, CHUNK * MAX_BLOCK / isa.lanes()),
            sums: FewSums::new(arena, isa, encoding, [problem.group, value_size]),
            stage: FewSums::stage(arena, isa, value_size),
        })
    }

    /// Runs the tile's tokens for all heads that share a key head with the tile's, which is their first.
    pub fn run(&mut self, tile: &QueryTile, out: &Output) {
        let Self { isa, problem, .. } = *self;
        let (spans, heads, block) =
            (tile.history.spans, tile.head..tile.head + problem.group, block_for(isa, problem.group));
        let [keys, values] =
            [&problem.keys, &problem.values].map(|view| spans.key.head(view, tile.head / problem.group));
        let blocks = heads.len().div_ceil(block);
        for token in tile.rows.clone() {
            let queries = spans.query.token(&problem.queries, token).slice_rows(heads.clone());
            self.queries.load([Some(queries.into()), None], block, 1.0);
            self.sums.clear(block);
            for seen in tile.history.visible_keys(token).into_iter().filter(|seen| !seen.is_empty()) {
                self.keys
                    .start((key_runs(std::iter::once(KeyRun::new(keys, values).slice(seen.clone())), 0), seen.len()));
                for chunk in pieces(seen, CHUNK) {
                    self.keys.advance();
                    for (at, heads) in pieces(heads.clone(), block).enumerate() {
                        let scores = self.weights.at_mut(0, 0);
                        self.queries.score(at, self.keys.keys([at, blocks]), chunk.len(), scores);
                        for (rab, (row, head)) in problem.rab.iter().cycle().zip(heads.enumerate()) {
                            let bias = rab.matrix(&[tile.sequence, head]);
                            for (score, key) in scores[row..].iter_mut().step_by(block).zip(chunk.clone()) {
                                *score += bias.float(token, key);
                            }
                        }
                        dispatch!(isa, activate(problem, chunk.len() * block, &mut self.weights));
                        self.sums.add(
                            at,
                            &[1.0; MAX_BLOCK],
                            self.weights.at(0, 0),
                            self.keys.values([at, blocks]),
                            0..chunk.len(),
                        );
                    }
                }
            }
            for (at, heads) in pieces(heads.clone(), block).enumerate() {
                let out = spans.query.token(out, token).slice_rows(heads);
                self.sums.store(at, &[1.0; MAX_BLOCK], &mut self.stage, out.into());
            }
        }
    }
}

#[inline(always)]
fn activate<S: Simd>(simd: S, problem: &Hstu, count: usize, scores: &mut Grid) {
    let vectors = count.div_ceil(S::LANES);
    let mut scores = scores.column(simd, 0, vectors);
    for row in (0..vectors).step_by(BUNDLE) {
        scores.store(row, weight(scores.load(row, 0.0), problem.alpha, problem.scale as f32));
    }
}
