//! What the forward and backward passes share: a tile of queries against chunks of keys, without the hidden parts.

use std::ops::Range;

use mie_core::ops::hstu::{History, Hstu};
use mie_core::{DType, Layout, Matrix, Tensor};
use mie_simd::Isa;
use mie_tile::{Arena, Combine, Grid, Lookahead, Packing, Panels, Transposer, multiply, pieces};

use super::activation::Activation;
use super::visibility::{CHUNK, Visibility};
use crate::shared::waves::SHORT;

/// About how many scores of one head's `rows` the rules leave.
pub fn visible_scores(history: &History, rows: Range<usize>) -> f64 {
    if rows.is_empty() {
        return 0.0;
    }
    let keys: usize = history.visible_keys(rows.start.midpoint(rows.end)).iter().map(Range::len).sum();
    rows.len() as f64 * keys.max(1) as f64
}

/// Query tokens of one head. They start at a multiple of the panel width, so that panels do not depend on the plan.
#[derive(Clone)]
pub struct QueryTile<'a> {
    pub sequence: usize,
    pub history: &'a History,
    pub head: usize,
    pub rows: Range<usize>,
}

impl QueryTile<'_> {
    /// The tile's rows of a `[1, tokens, heads, size]` view.
    #[inline]
    pub fn of<'a, A: Copy>(&self, view: &Tensor<'a, A>, rows: &Range<usize>) -> Matrix<'a, A> {
        self.history.spans.query.head(view, self.head).slice_rows(rows.clone())
    }

    pub fn panels(&self, isa: Isa) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        pieces(self.rows.clone(), isa.panel_width()).enumerate()
    }
}

pub struct Scorer<'a> {
    pub problem: &'a Hstu<'a>,
    pub isa: Isa,
    pub transposer: Transposer<'a>,
    pub lookahead: Lookahead<'a>,
    /// The tile that follows a short sequence's last head, if that is known.
    pub next_sequence: Option<QueryTile<'a>>,
    /// `[CHUNK, size]` each, from the first key of the chunk in hand.
    keys: Grid<'a>,
    pub values: Grid<'a>,
    /// For dq, unless `keys` serve.
    wide_keys: Option<Grid<'a>>,
    queries: Panels<'a>,
    pub visibility: Visibility<'a>,
    /// One panel of `CHUNK` rows.
    mask: Grid<'a>,
}

/// Forward, the values meet f32 weights. Backward, they meet `grad`.
pub fn value_packing(problem: &Hstu, isa: Isa) -> Packing {
    Packing::of(isa, problem.args.grad.map_or(DType::F32, |_| problem.values.dtype()), &[problem.values.size(3)])
}

impl<'a> Scorer<'a> {
    pub fn new(arena: &mut Arena<'a>, problem: &'a Hstu<'a>, isa: Isa, rows: usize) -> Self {
        let (size, value_size, backward) = (problem.keys.size(3), problem.values.size(3), problem.args.grad.is_some());
        let packing = Packing::of(isa, problem.keys.dtype(), &[size]);
        Self {
            problem,
            isa,
            transposer: Transposer::new(arena, isa),
            lookahead: Lookahead::new(arena, 2 * (CHUNK + rows)),
            next_sequence: None,
            keys: packing.rows(arena, CHUNK, size),
            values: value_packing(problem, isa).rows(arena, CHUNK, value_size),
            wide_keys: backward.then(|| packing.wide_rows(arena, CHUNK, size)).flatten(),
            queries: packing.panels(arena, rows, size),
            visibility: Visibility::new(arena, isa, rows),
            mask: Grid::panels(arena, isa, 1, CHUNK),
        }
    }

    /// Takes up a tile, and gives what it sees of `keys`, if anything, from the start of a chunk.
    pub fn start(&mut self, tile: &QueryTile, keys: &Range<usize>) -> Option<Range<usize>> {
        self.visibility.start(tile.sequence, tile.history, &tile.rows);
        let seen = Some(self.visibility.reach(&tile.rows, keys)).filter(|seen| !seen.is_empty())?;
        for (at, rows) in tile.panels(self.isa) {
            self.queries.load(&mut self.transposer, [at, 0], tile.of(&self.problem.queries, &rows), 1.0);
        }
        Some(seen.start - seen.start % CHUNK..seen.end)
    }

    /// Whether one of the tile's rows might not see one of `keys`.
    pub fn may_hide(&self, keys: &Range<usize>) -> bool {
        self.problem.mask.is_some() || self.visibility.has_edge(keys)
    }

    /// Widens what the tile sees of a chunk, and gives those keys. `end` is where the chunks to come stop.
    pub fn load(&mut self, tile: &QueryTile, chunk: &Range<usize>, end: usize) -> Range<usize> {
        let keys = self.visibility.reach(&tile.rows, chunk);
        if !keys.is_empty() {
            self.lookahead.clear();
            let head = |view| tile.history.spans.key.head(view, tile.head / self.problem.group);
            for (view, grid) in [(&self.problem.keys, &mut self.keys), (&self.problem.values, &mut self.values)] {
                grid.load(self.isa, head(view).slice_rows(keys.clone()));
                self.lookahead.push(&head(view).slice_rows(keys.end..end.min(keys.end + CHUNK)));
            }
            if keys.end == end && end <= SHORT {
                if tile.head + 1 < self.problem.queries.size(2) {
                    self.look_ahead_to(&QueryTile { head: tile.head + 1, ..tile.clone() });
                } else if let Some(next) = self.next_sequence.take() {
                    self.look_ahead_to(&next);
                }
            }
            if let Some(grid) = &mut self.wide_keys {
                grid.load(self.isa, head(&self.problem.keys).slice_rows(keys.clone()));
            }
        }
        keys
    }

    fn look_ahead_to(&mut self, next: &QueryTile) {
        let Hstu { queries, args, group, .. } = self.problem;
        let keys = next.history.spans.key.len.min(CHUNK);
        self.lookahead.push(&next.of(queries, &next.rows));
        if let Some(grad) = &args.grad {
            self.lookahead.push(&next.of(&Layout::Tnd.view(*grad, 0), &next.rows));
        }
        for view in [&self.problem.keys, &self.problem.values] {
            self.lookahead.push(&next.history.spans.key.head(view, next.head / group).slice_rows(0..keys));
        }
    }

    /// In the backward pass: the keys in hand as f32, and the lookahead for their product.
    pub fn wide_keys(&mut self) -> (&mut Grid<'a>, &mut Lookahead<'a>) {
        (self.wide_keys.as_mut().unwrap_or(&mut self.keys), &mut self.lookahead)
    }

    /// Writes `q . k + rab` of panel `at` and `keys` to `scores`. `loaded` is the first key in hand.
    pub fn score(
        &mut self,
        tile: &QueryTile,
        (at, rows): &(usize, Range<usize>),
        keys: &Range<usize>,
        loaded: usize,
        scores: &mut Grid,
    ) -> Activation<'_> {
        let Self { problem, isa, .. } = *self;
        let (left, sizes) = (self.keys.from(keys.start - loaded, 0), [keys.len(), rows.len()]);
        multiply(isa, self.queries.product(*at, &left, sizes), Combine::Overwrite, scores, &mut self.lookahead);

        let part = |dense: &Tensor<'a>| {
            dense.matrix(&[tile.sequence, tile.head]).slice_rows(rows.clone()).slice_columns(keys.clone())
        };
        if let Some(rab) = &problem.rab {
            self.transposer.load(part(rab), &mut self.mask);
            scores.add(isa, sizes, &self.mask);
        }
        if let Some(mask) = &problem.mask {
            self.transposer.load(part(mask), &mut self.mask);
        }
        self.visibility.look(rows, keys);
        Activation {
            keys: keys.clone(),
            rows: rows.clone(),
            alpha: problem.alpha,
            scale: problem.scale as f32,
            visibility: &self.visibility,
            mask: problem.mask.is_some().then_some(&self.mask),
        }
    }
}
