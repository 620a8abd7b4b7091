//! PyTorch's scaled dot-product attention.

use super::softmax::Softmax;
use crate::approx::{Approx, dot};
use crate::dtype::FLOATS;
use crate::expected::{Answer, Expected};
use crate::{Case, DType};

pub fn attention(case: &Case) -> Answer {
    let query = case.tensor("query").of(FLOATS);
    let [key, value] = ["key", "value"].map(|name| case.tensor(name).of(&[query.dtype]));
    let ([items, heads, queries, size], [given, key_heads, keys, _]) = (query.sizes(), key.sizes());
    let value_size = value.sizes::<4>()[3];
    assert!(heads > 0 && heads % key_heads == 0 && size > 0 && value_size > 0);
    let key = key.shaped(&[given, key_heads, keys, size]).broadcast(&[items, key_heads, keys, size]);
    let value = value.shaped(&[given, key_heads, keys, value_size]).broadcast(&[items, key_heads, keys, value_size]);
    let dtypes = [FLOATS, &[DType::Bool]].concat();
    let mask = case.optional("attn_mask").map(|mask| mask.of(&dtypes).broadcast(&[items, heads, queries, keys]));
    let scale = if case.flag("has_scale") { case.finite("scale") } else { (size as f64).powf(-0.5) };
    let is_causal = case.flag("is_causal");

    let mut out = Expected::filled(query.dtype, &[items, heads, queries, value_size], 0.0);
    let mut lse = Expected::filled(DType::F32, &[items, heads, queries], 0.0);
    for (item, head) in (0..items).flat_map(|item| (0..heads).map(move |head| (item, head))) {
        let [key_rows, value_rows] = [&key, &value]
            .map(|all| (0..keys).map(|at| all.row(&[item, head / (heads / key_heads), at])).collect::<Vec<_>>());
        for token in 0..queries {
            let (index, query_row) = ([item, head, token], query.row(&[item, head, token]));
            let added = |at: usize| match mask.as_ref().map(|mask| (mask.dtype, mask.at(&[item, head, token, at]))) {
                Some((DType::Bool, 0.0)) => f64::NEG_INFINITY,
                Some((DType::Bool, _)) | None => 0.0,
                Some((_, entry)) => entry,
            };
            let seen: Vec<_> =
                (0..keys).filter(|&at| (!is_causal || at <= token) && added(at) != f64::NEG_INFINITY).collect();
            let score = |&at: &usize| dot(&query_row, &key_rows[at]) * scale + Approx::exact(added(at));
            let softmax = Softmax::new(&seen.iter().map(score).collect::<Vec<_>>(), None);
            lse.put(&index, &[softmax.log_sum_exp]);
            out.put(&index, &softmax.mix(case, seen.iter().map(|&at| &value_rows[at]), value_size));
        }
    }
    [out, lse].into()
}
