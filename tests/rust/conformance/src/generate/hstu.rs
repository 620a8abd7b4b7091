//! Jagged histories, for the forward and the backward.

use super::{offsets, packed_rows};
use crate::draw::{Dims, Draw};
use crate::{Case, DType};

pub fn hstu(draw: &mut Draw, case: &mut Case) {
    let Dims { batch, key_heads, heads, mut queries, mut keys, size } = draw.dims();
    let self_attention = draw.rng.bool();
    if self_attention {
        queries = (queries * keys).isqrt();
        keys = queries;
    }
    let query_lengths = draw.lengths(batch, queries);
    let key_lengths = if self_attention { query_lengths.clone() } else { draw.lengths(batch, keys) };
    let [query_tokens, key_tokens] = [&query_lengths, &key_lengths].map(|lengths| packed_rows(draw, lengths));
    let value_size = if draw.rng.bool() { size } else { draw.extent().min(2 * size) };
    let scores = [batch, heads, queries + draw.rng.usize(..2), keys + draw.rng.usize(..2)];
    case.set("q", draw.floats(&[query_tokens, heads, size]))
        .set("k", draw.floats(&[key_tokens, key_heads, size]))
        .set("v", draw.floats(&[key_tokens, key_heads, value_size]))
        .set("seq_offset_q", draw.counts(&offsets(&query_lengths)))
        .set("seq_offset_k", draw.counts(&offsets(&key_lengths)))
        .set("max_seqlen_q", scores[2])
        .set("max_seqlen_k", scores[3])
        .set("alpha", draw.scale(size))
        .set("scale", draw.pick(&[0.0, 1.0, -0.3]));
    if case.has("grad") {
        case.set("grad", draw.floats(&[query_tokens, heads, value_size])).set("need_drab", !draw.one_in(4));
    }
    if draw.rng.bool() {
        let (dtype, shape) = (draw.own_or_f32(), draw.broadcastable(&scores, 2));
        case.set("rab", draw.floats_of(dtype, &shape));
    }
    if draw.one_in(3) {
        let (dtype, shape) =
            (draw.pick(&[DType::Bool, draw.dtype, DType::F32, DType::F64]), draw.broadcastable(&scores, 2));
        case.set("mask", draw.array(dtype, &shape, |draw| draw.pick(&[0.0, 1.0, 1.0, -0.5])));
    }
    if draw.one_in(3) {
        return;
    }
    let most_targets = if draw.rng.bool() { &query_lengths } else { &key_lengths };
    let targets: Vec<_> = most_targets.iter().map(|&len| draw.rng.usize(..=len)).collect();
    case.set("causal", true).set("num_target", draw.maybe(|draw| draw.counts(&targets)));
    if draw.rng.bool() {
        for name in ["max_attn_len", "min_full_attn_seq_len", "contextual_seq_len"] {
            let most = draw.pick(&[0, 3, keys / 2, keys + 2]);
            case.set(name, draw.rng.usize(..=most));
        }
        return;
    }
    let contexts: Vec<_> =
        query_lengths.iter().zip(&targets).map(|(len, &at)| draw.rng.usize(..=len.saturating_sub(at))).collect();
    case.set("num_context", draw.maybe(|draw| draw.counts(&contexts)))
        .set("target_group_size", draw.pick(&[1i64, 1, 2, 3, 32]));
}
