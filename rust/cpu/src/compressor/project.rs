//! The compressor's two weight products. Prefill and decode both use the products of few rows, and so have the same bits.

use std::ops::Range;

use mie_core::{Matrix, Tensor};
use mie_simd::Isa;
use mie_tile::{Arena, Encoding, Fetch, FewQueries, Grid, Lines, MAX_BLOCK, ROWS_AT_ONCE, block_for, pieces};

/// Tokens that share a pass over the weights.
pub const MAX_TOKENS: usize = 64;
/// A block of tokens this deep stays in L1 while the weights pass it.
const DEPTH: usize = 512;

pub struct Projector<'a> {
    isa: Isa,
    weights: &'a [Tensor<'a>; 2],
    tokens: FewQueries<'a>,
    /// Some columns of the weights' rows, and the next such. Neither has a second part.
    lines: [[Lines<'a>; 2]; 2],
    fetched: [Fetch<'a>; 2],
    /// For each block of tokens, `[rows, block]`: the totals, and one stretch of the depth.
    totals: Grid<'a>,
    terms: &'a mut [f32],
}

impl<'a> Projector<'a> {
    /// For at most `rows` rows of both weights together.
    pub fn new(arena: &mut Arena<'a>, isa: Isa, weights: &'a [Tensor<'a>; 2], rows: usize) -> Self {
        let (encoding, sizes) = (Encoding::of(weights[0].dtype()), [weights[0].size(1).min(DEPTH), 0]);
        let block_size = rows.next_multiple_of(ROWS_AT_ONCE) * MAX_BLOCK;
        Self {
            isa,
            weights,
            tokens: FewQueries::new(arena, isa, encoding, MAX_TOKENS, sizes),
            lines: [(); 2].map(|()| sizes.map(|size| Lines::new(arena, isa, encoding, [rows, size]))),
            fetched: [(); 2].map(|()| Fetch::new(arena, rows)),
            totals: Grid::new(arena, MAX_TOKENS / 4, block_size),
            terms: arena.slice(&[block_size]),
        }
    }

    /// Gives each token a row of `out`: its products with the `rows` of the first weight, and then of the second.
    pub fn project(&mut self, tokens: &[Matrix<'a>], rows: &[Range<usize>], out: &mut Grid) {
        let (depth, block) = (self.weights[0].size(1), block_for(self.isa, tokens.len()));
        let (blocks, count) = (tokens.len().div_ceil(block), 2 * rows.iter().map(Range::len).sum::<usize>());
        let list = |[lines, none]: &mut [Lines<'a>; 2], start: usize| {
            lines.clear();
            none.clear();
            for weight in self.weights.iter().filter(|_| start < depth) {
                let columns = weight.matrix(&[]).slice_columns(start..depth.min(start + DEPTH));
                rows.iter().for_each(|rows| lines.push(columns.slice_rows(rows.clone())));
            }
        };
        list(&mut self.lines[1], 0);
        self.totals.rows(0..blocks).fill(0.0);
        for columns in pieces(0..depth, DEPTH) {
            self.lines.swap(0, 1);
            list(&mut self.lines[1], columns.end);
            self.tokens.load_rows(tokens.iter().map(|token| token.slice_columns(columns.clone())), block);
            for at in 0..blocks {
                self.fetched[0].choose(&self.lines[0][0], self.lines[1][0].listed(), [at, blocks]);
                self.tokens.score(at, (&self.lines[0], &self.fetched), count, self.terms);
                self.totals.from(at, 0).add(self.isa, [1, count * block], &Grid::over(self.terms));
            }
        }
        for token in 0..tokens.len() {
            let totals = self.totals.at(token / block, token % block).iter().step_by(block);
            out.at_mut(token, 0)[..count].iter_mut().zip(totals).for_each(|(out, &total)| *out = total);
        }
    }
}
