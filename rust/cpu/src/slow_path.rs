//! Calls that get the right result several times slower than they need to.

use mie_core::{Batch, Problem, Tensor};

/// Below this many elements, copying costs about as much as the call itself.
const MANY_ELEMENTS: usize = 1 << 18;
/// A key that more query rows share is copied once for all of them.
const FEW_ROWS: usize = 16;

/// Names the cause and the way out, if there is one.
pub fn slow_path(problem: &Problem) -> Option<String> {
    match problem {
        Problem::Indexer(indexer) => keys_of(&indexer.batch),
        Problem::SparseFlash(flash) => keys_of(&flash.batch),
        Problem::Window(window) => decoded(&window.queries, window.batch, &window.original.cache.rows),
        Problem::Attention(attention) => {
            let [queries, keys, values] = &attention.views;
            [keys, values].into_iter().find_map(|rows| decoded(queries, queries.size(0), rows))
        }
        Problem::Norm(norm) => copied(&norm.x),
        Problem::Rotary(rotary) => copied(&rotary.args.input),
        Problem::CacheWrite(write) => copied(&write.args.x),
        Problem::Linear(linear) => copied(&linear.args.weight),
        Problem::Experts(experts) => copied(&experts.args.gate_up).or_else(|| copied(&experts.args.down)),
        Problem::HyperConnection(mix) => copied(&mix.args.weight).or_else(|| copied(&mix.args.streams)),
        Problem::MlaProcess(mla) => [&mla.args.wdqkv, &mla.args.wuq, &mla.args.wuk].into_iter().find_map(copied),
        Problem::TopKTopP(filter) => copied(&filter.args.logits),
        _ => None,
    }
}

fn keys_of(batch: &Batch) -> Option<String> {
    decoded(&batch.queries, batch.size, &batch.keys.rows)
}

/// Both views are `[items, tokens, heads, size]`.
fn decoded(queries: &Tensor, sequences: usize, keys: &Tensor) -> Option<String> {
    let rows = queries.shape()[..3].iter().product::<usize>() / (sequences * keys.size(2)).max(1);
    copied(keys).filter(|_| rows <= FEW_ROWS)
}

fn copied(rows: &Tensor) -> Option<String> {
    let (name, &stride) = (rows.name(), rows.strides().last()?);
    (!matches!(stride, 0 | 1) && rows.shape().elements() >= MANY_ELEMENTS).then(|| {
        format!(
            "{name} has a last stride of {stride}, so its rows are copied element by element; \
             the result is right, and comes several times faster if the last axis is contiguous"
        )
    })
}
