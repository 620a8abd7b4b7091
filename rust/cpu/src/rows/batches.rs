//! A few rows at a time are widened, pass through their stages in L1, and are stored.

use std::ops::Range;

use mie_core::{Result, Tensor};
use mie_simd::Isa;
use mie_tile::{Arena, Grid, Scratch, Threads};

/// An element takes about as long as this many multiply-adds in the tile.
pub const COST_PER_ELEMENT: f64 = 16.0;
pub const MAX_ROWS: usize = 32;
/// Elements of the rows in hand, unless there is only one.
const BATCH_ELEMENTS: usize = 4096;
const ITEMS_PER_WORKER: usize = 8;

/// Drops leading axes of one element, so that the lines in hand together are neighbours along a longer one.
#[inline]
pub fn squeezed(mut tensor: Tensor) -> Tensor {
    while tensor.rank() > 2 && tensor.size(tensor.rank() - 2) == 1 {
        tensor = tensor.select(tensor.rank() - 2, 0);
    }
    tensor
}

/// Hands each batch of the lines of `x` to `work`, widened, with their numbers.
pub fn each_batch<W: Send>(
    (isa, threads): (Isa, &Threads),
    x: &Tensor,
    workers: &mut [(Grid, W)],
    work: impl Fn(&mut W, Range<usize>, &mut Grid) + Sync,
) {
    let (lines, most) = (x.shape().elements() / x.last_size(), batch_rows(x));
    let item_lines = lines.div_ceil(workers.len() * ITEMS_PER_WORKER).next_multiple_of(most);
    threads.run(workers, lines.div_ceil(item_lines), |(rows, worker), item| {
        let (mut first, end) = (item * item_lines, lines.min((item + 1) * item_lines));
        while first < end {
            let source = x.lines_from(first);
            let count = source.rows().min(most).min(end - first);
            rows.load(isa, source.slice_rows(0..count));
            work(worker, first..first + count, rows);
            first += count;
        }
    });
}

fn batch_rows(x: &Tensor) -> usize {
    (BATCH_ELEMENTS / x.last_size()).clamp(1, MAX_ROWS)
}

pub fn reserve<'a, W>(
    scratch: &'a mut Scratch,
    workers: usize,
    x: &Tensor,
    worker: impl Fn(&mut Arena<'a>) -> W,
) -> Result<Vec<(Grid<'a>, W)>> {
    scratch.carve(|arena| {
        arena.alike(workers, |arena| Ok((Grid::new(arena, batch_rows(x), x.last_size()), worker(arena))))
    })
}
