//! Dense attention, and the preparation of its inputs.

use mie_ops::MIE_LAYOUT_BNSD;

use super::all_finite;
use super::sequences::Batch;
use super::softmax::Softmax;
use crate::approx::{Approx, dot};
use crate::dtype::{FLAGS, FLOATS};
use crate::expected::{Answer, Expected};
use crate::{Case, DType};

pub fn laser(case: &Case) -> Answer {
    let batch = Batch::diffusion(case, case.one_of("input_layout", &[MIE_LAYOUT_BNSD]), [0; 2], Default::default());
    let ([items, heads, queries, size], values) = (case.tensor("query").of(FLOATS).sizes(), batch.values(case));
    let (stored, padding) = (batch.keys.shape()[1], case.int("pre_tokens"));
    let padding = if padding == i32::MAX.into() { 0 } else { padding as usize };
    assert!(case.positive("head_num") == heads && (padding < stored || padding == 0));
    assert!(case.int("next_tokens") == 1 || case.int("next_tokens") >= stored as i64 - 1, "a band would hide keys");
    let masks = [("atten_mask", &[FLOATS, FLAGS].concat()[..]), ("alibi_mask", FLOATS)].map(|(name, dtypes)| {
        case.optional(name).map(|mask| mask.of(dtypes).broadcast(&[items, heads, queries, stored]))
    });
    let (drops, keep, scale) = (case.optional("drop_mask"), case.finite("keep_prob"), case.finite("scale_value"));
    assert!(keep > 0.0 && (keep == 1.0 || keep < 1.0 && drops.is_some()));
    assert!(
        drops
            .iter()
            .all(|drops| drops.of(&[DType::U8]).sizes::<1>()[0] >= (items * heads * queries * stored).div_ceil(8))
    );

    let mut statistics = Expected::filled(DType::F32, &[items, heads, queries], 0.0);
    let mut out = Expected::filled(DType::F32, &[items, heads, queries, size], 0.0);
    for (item, (query, key)) in batch.sequences.iter().enumerate() {
        let mut key = key.clone();
        key.len -= padding;
        for key_head in 0..batch.key_heads {
            let (keys, values) = (key.rows(&batch.keys, key_head), key.rows(&values, key_head));
            let finite = all_finite(keys.iter().chain(&values));
            for (head, token) in batch.heads_of(key_head).flat_map(|head| (0..queries).map(move |token| (head, token)))
            {
                let (query_row, index) = (batch.queries.row(&query.index(token, head)), [item, head, token]);
                let mut scores: Vec<_> = keys.iter().map(|key| dot(&query_row, key) * scale).collect();
                let mut removed = vec![false; scores.len()];
                for mask in masks.iter().flatten() {
                    for (at, score) in scores.iter_mut().enumerate() {
                        let entry = mask.at(&[item, head, token, at]);
                        if mask.dtype.is_float() {
                            *score = *score + Approx::exact(entry);
                            removed[at] |= entry == f64::NEG_INFINITY;
                        } else {
                            removed[at] |= entry != 0.0;
                        }
                    }
                }
                // NaN at a removed position has been read, so it may show.
                if masks[0].is_some()
                    && (!finite || scores.iter().any(|score| score.value.is_nan() || score.value == f64::INFINITY))
                {
                    statistics.allow_nan(&index, 1);
                    out.allow_nan(&index, size);
                }
                let kept: Vec<usize> = (0..scores.len()).filter(|&at| !removed[at]).collect();
                let mut softmax = Softmax::new(&kept.iter().map(|&at| scores[at]).collect::<Vec<_>>(), None);
                for (weight, at) in softmax.weights.iter_mut().zip(&kept) {
                    let element = ((item * heads + head) * queries + token) * stored + at;
                    let bit = drops.map_or(1, |drops| drops.count(&[element / 8]) >> (element % 8) & 1);
                    *weight = *weight * (bit as f64 / keep);
                }
                statistics.put(&index, &[softmax.log_sum_exp]);
                out.put(&index, &softmax.mix(case, kept.iter().map(|&at| &values[at]), size));
            }
        }
    }
    [statistics, out].into()
}

pub fn laser_preprocess(case: &Case) -> Answer {
    let [items, _, _, size] = case.tensor("query").sizes();
    let convert = |name| {
        let input = case.tensor(name).of(FLOATS);
        let [_, tokens, heads, _] = input.sizes();
        let shape = [items, heads, tokens.next_multiple_of(case.positive("align_len")), size];
        let mut out = Expected::filled(DType::F16, &shape, 0.0);
        let values = input.shaped(&[items, tokens, heads, size]).values();
        for (row, values) in values.chunks(size).enumerate() {
            let exact: Vec<_> = values.iter().copied().map(Approx::exact).collect();
            out.put(&[row / heads / tokens, row % heads, row / heads % tokens], &exact);
        }
        out
    };
    ["query", "key", "value"].map(convert).into()
}
