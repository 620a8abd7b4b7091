//! The backward passes of softmax attention, and the indexer's losses. Each starts from a call of its forward. What
//! that would have saved is used as given, so it is often random here.

use mie_ops::MIE_LAYOUT_TND;

use crate::draw::Draw;
use crate::reference::ending_in;
use crate::{Array, Case, DType, Operator, Size};

/// Takes the arguments of a call of `forward` that has a gradient, and gives that call.
fn start_from(draw: &mut Draw, case: &mut Case, forward: &str, fits: impl Fn(&Case) -> bool) -> Case {
    let (operator, dtype) = (Operator::named(forward), draw.dtype);
    let is_plain = |(name, array): (&str, &Array)| {
        let is_stored_apart =
            name.ends_with("table") || name.ends_with("scale") || ["ori_rope", "cmp_rope"].contains(&name);
        !is_stored_apart && (array.dtype.size() > 1 || name.ends_with("mask"))
    };
    loop {
        let mut call = Case::new(operator);
        draw.dtype = dtype;
        (operator.generate)(draw, &mut call);
        if call.tensors().all(is_plain) && fits(&call) {
            case.take_from(&call);
            return call;
        }
    }
}

/// Keeps the weights within f32, whatever the statistics.
fn gentle_scale(draw: &mut Draw, query: &Array) -> f64 {
    draw.pick(&[1.0, 1.0, 1.0, -2.0, 0.0]) / (*query.shape().last().expect("rows have a size") as f64).sqrt()
}

fn set_saved(draw: &mut Draw, case: &mut Case, names: [&str; 2], shape: &[usize]) {
    for name in names {
        let dtype = if draw.one_in(4) { DType::F32 } else { draw.dtype };
        case.set(name, draw.floats_of(dtype, shape));
    }
}

/// Often replaces the saved `out` and statistics by the forward's own, since lists remake `d_out . out` only from those.
fn use_results(draw: &mut Draw, case: &mut Case, forward: &mut Case, names: &[&str]) {
    if matches!(draw.size, Size::Large | Size::Crowded) || draw.rng.bool() {
        return;
    }
    let heads = heads_of(case.tensor(names[0]));
    case.set("sinks", draw.maybe(|draw| draw.floats_of(DType::F32, &[heads])));
    forward.set("sinks", case.optional("sinks").cloned()).set("return_softmax_lse", true);
    // The weights may also sum to 1 beside an `out` that is not theirs.
    for (name, result) in names.iter().zip(forward.answer().outputs).skip(draw.one_in(4).into()) {
        case.set(name, result.to_array(case.tensor(name).dtype));
    }
}

fn set_d_lse(draw: &mut Draw, case: &mut Case, shape: &[usize]) {
    case.set("d_lse", draw.maybe(|draw| draw.floats_of(DType::F32, shape)));
}

fn maximum(draw: &mut Draw) -> f64 {
    if draw.one_in(50) { f64::NEG_INFINITY } else { 2.0 + draw.number() }
}

fn sum(draw: &mut Draw) -> f64 {
    draw.pick(&[1.0, 1.0, 2.5, 7.0, 7.0, 40.0, 0.0])
}

fn maxima(draw: &mut Draw, shape: &[usize]) -> Array {
    draw.array(DType::F32, shape, maximum)
}

/// `[.., key heads, tokens, group]`
fn statistics_shape(query: &Array, key_heads: usize) -> Vec<usize> {
    let &[.., tokens, heads, _] = query.shape() else { unreachable!("queries have heads") };
    ending_in(query.shape(), &[key_heads, tokens, heads / key_heads])
}

fn heads_of(rows: &Array) -> usize {
    rows.shape()[rows.shape().len() - 2]
}

/// Sets what the gradient and the losses take from sparse flash attention, and gives that call.
fn from_sparse_flash(draw: &mut Draw, case: &mut Case, fits: impl Fn(&Case) -> bool) -> Case {
    let forward = start_from(draw, case, "npu_sparse_flash_attention", fits);
    let shape = statistics_shape(forward.tensor("query"), heads_of(forward.tensor("key")));
    case.set("layout", forward.int("layout_query"))
        .set("scale_value", gentle_scale(draw, forward.tensor("query")))
        .set("softmax_max", maxima(draw, &shape))
        .set("softmax_sum", draw.array(DType::F32, &shape, sum));
    forward
}

pub fn sparse_flash_grad(draw: &mut Draw, case: &mut Case) {
    let mut forward = from_sparse_flash(draw, case, |_| true);
    case.set("actual_seq_qlen", forward.optional("actual_seq_lengths_query").cloned())
        .set("actual_seq_kvlen", forward.optional("actual_seq_lengths_kv").cloned());
    let merged = draw.one_in(3);
    let value = forward.tensor(if merged { "key" } else { "value" }).shape();
    set_saved(draw, case, ["d_out", "out"], &ending_in(forward.tensor("query").shape(), &value[value.len() - 1..]));
    if merged {
        case.set("value", None);
        forward.set("value", case.tensor("key").clone());
    }
    let shape = case.tensor("softmax_sum").shape().to_vec();
    set_d_lse(draw, case, &shape);
    use_results(
        draw,
        case,
        forward.set("scale_value", case.finite("scale_value")),
        &["out", "softmax_max", "softmax_sum"],
    );
}

pub fn sparse_mla_grad(draw: &mut Draw, case: &mut Case) {
    let mut forward = start_from(draw, case, "sparse_flash_mla", |_| true);
    let query = &forward.tensor("q").clone();
    let (has_scale, scale) = (!query.shape().ends_with(&[1]) || draw.rng.bool(), gentle_scale(draw, query));
    set_saved(draw, case, ["dout", "attn_out"], query.shape());
    set_d_lse(draw, case, &statistics_shape(query, 1));
    case.set("softmax_lse", maxima(draw, &statistics_shape(query, 1)))
        .set("sinks", draw.maybe(|draw| draw.floats_of(DType::F32, &[heads_of(query)])))
        .set("has_softmax_scale", has_scale)
        .set("softmax_scale", scale)
        .set("has_cmp_ratio", forward.int("cmp_ratio") > 1 || draw.rng.bool());
    use_results(
        draw,
        case,
        forward.set("softmax_scale", if has_scale { scale } else { 1.0 }),
        &["attn_out", "softmax_lse"],
    );
}

pub fn attention_grad(draw: &mut Draw, case: &mut Case) {
    let forward = start_from(draw, case, "attention", |_| true);
    let query = forward.tensor("query");
    set_saved(draw, case, ["d_out", "out"], &ending_in(query.shape(), &forward.tensor("value").shape()[3..]));
    set_d_lse(draw, case, &query.shape()[..3]);
    let terms: Vec<_> =
        (0..query.shape()[..3].iter().product()).flat_map(|_: usize| [maximum(draw), sum(draw)]).collect();
    case.set("statistics", Array::laid_out(DType::F32, draw.geometry(&ending_in(query.shape(), &[2]), false), &terms))
        .set("scale", gentle_scale(draw, query));
}

pub fn block_sparse_grad(draw: &mut Draw, case: &mut Case) {
    let forward = start_from(draw, case, "block_sparse_attention", |_| true);
    let query = forward.tensor("query");
    set_saved(draw, case, ["d_out", "attention_out"], query.shape());
    set_d_lse(draw, case, &ending_in(query.shape(), &[1]));
    case.set("softmax_lse", maxima(draw, &ending_in(query.shape(), &[1])))
        .set("scale_value", gentle_scale(draw, query));
}

pub fn kl_loss(draw: &mut Draw, case: &mut Case) {
    let fits = |call: &Case| call.int("sparse_block_size") == 1 && heads_of(call.tensor("sparse_indices")) == 1;
    let forward = from_sparse_flash(draw, case, fits);
    let [query, key] = ["query", "key"].map(|name| forward.tensor(name).shape());
    for (name, given) in [("actual_seq_qlen", "actual_seq_lengths_query"), ("actual_seq_klen", "actual_seq_lengths_kv")]
    {
        let lengths = forward.optional(given).map(Array::values).unwrap_or_default();
        case.set(name, &*lengths.into_iter().map(|len| len as usize).collect::<Vec<_>>());
    }
    let (heads, size) = (draw.extent().min(4 * query[query.len() - 2]), draw.extent().min(2 * query[query.len() - 1]));
    let (dtype, by_head) = (draw.own_or_f32(), ending_in(query, &[heads, 1]));
    let weights_shape = &by_head[..by_head.len() - draw.rng.usize(..2)];
    // Now and then the indexer's softmax is so peaked that it underflows.
    let gain = draw.pick(&[1.0, 1.0, 1.0, 300.0]) / ((heads * size) as f64).sqrt();
    case.set("query_index", draw.floats(&ending_in(query, &[heads, size])))
        .set("key_index", draw.floats(&ending_in(key, &[1, size])))
        .set("weights", draw.array(dtype, weights_shape, |draw| gain * draw.number()));
    // A sink or a window may have left the listed keys less weight than f32 can hold.
    let (shape, lift) = (case.tensor("softmax_max").shape().to_vec(), draw.pick(&[0.0, 0.0, 120.0]));
    case.set("softmax_max", draw.array(DType::F32, &shape, |draw| lift + maximum(draw)))
        .set("unrounded", draw.one_in(3))
        .set("scale_value", draw.pick(&[1.0, 2.0, -2.0]) / (query[query.len() - 1] as f64).sqrt());
    if case.has("softmax_max_index") {
        if draw.rng.bool() {
            case.set("softmax_max", None).set("softmax_sum", None);
        }
        if draw.rng.bool() {
            let shape = statistics_shape(forward.tensor("query"), 1);
            let given = maxima(draw, &shape[..shape.len() - 1]);
            case.set("softmax_max_index", given.clone()).set("softmax_sum_index", given);
        }
    }
    // Without sequences there are no totals to list, and so there may be no packed rows.
    let is_unlisted = case.int("layout") == MIE_LAYOUT_TND && case.sizes("actual_seq_qlen").is_empty();
    if is_unlisted {
        case.set("actual_seq_qlen", &[0usize][..]).set("actual_seq_klen", &[0usize][..]);
    }
}
