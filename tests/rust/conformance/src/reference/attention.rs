//! PyTorch's scaled dot-product attention.

use std::rc::Rc;

use super::sequences::Fetched;
use super::softmax::Softmax;
use crate::approx::{Approx, dot};
use crate::dtype::FLOATS;
use crate::expected::{Answer, Expected};
use crate::{Array, Case, DType};

/// The inputs, all `[B, heads, tokens, ..]`.
pub struct Dense {
    pub query: Array,
    pub key: Array,
    pub value: Array,
    pub scale: f64,
    mask: Option<Array>,
    is_causal: bool,
}

/// A key that a query attends to.
pub struct Seen {
    pub place: [usize; 3],
    pub key: Rc<Vec<f64>>,
    pub value: Rc<Vec<f64>>,
    /// What a mask adds to its score.
    pub bias: Option<f64>,
}

impl Seen {
    pub fn score(&self, query: &[f64], scale: f64) -> Approx {
        let score = dot(query, &self.key) * scale;
        self.bias.map_or(score, |bias| score + Approx::exact(bias))
    }
}

impl Dense {
    pub fn new(case: &Case) -> Self {
        let query = case.tensor("query").of(FLOATS).clone();
        let [key, value] = ["key", "value"].map(|name| case.tensor(name).of(&[query.dtype]));
        let ([items, heads, queries, size], [given, key_heads, keys, _]) = (query.sizes(), key.sizes());
        let value_size = value.sizes::<4>()[3];
        assert!(heads > 0 && heads % key_heads == 0 && size > 0 && value_size > 0);
        let [key, value] = [(key, size), (value, value_size)].map(|(rows, size)| {
            rows.shaped(&[given, key_heads, keys, size]).broadcast(&[items, key_heads, keys, size])
        });
        let dtypes = [FLOATS, &[DType::Bool]].concat();
        let mask = case.optional("attn_mask").map(|mask| mask.of(&dtypes).broadcast(&[items, heads, queries, keys]));
        let scale = if case.flag("has_scale") { case.finite("scale") } else { (size as f64).powf(-0.5) };
        Self { query, key, value, scale, mask, is_causal: case.flag("is_causal") }
    }

    /// Gives each query's index and keys. A key that no query sees is not read, and so becomes NaN.
    pub fn for_each_row(&self, mut visit: impl FnMut([usize; 3], &[Seen])) {
        let ([items, heads, queries, _], [_, key_heads, keys, _]) = (self.query.sizes(), self.key.sizes());
        for (item, head) in (0..items).flat_map(|item| (0..heads).map(move |head| (item, head))) {
            let (mut key_rows, mut value_rows) = (Fetched::default(), Fetched::default());
            for token in 0..queries {
                let seen = (0..keys).filter(|&at| !self.is_causal || at <= token).filter_map(|at| {
                    let bias = match self.mask.as_ref().map(|mask| (mask.dtype, mask.at(&[item, head, token, at]))) {
                        Some((DType::Bool, 0.0) | (_, f64::NEG_INFINITY)) => return None,
                        Some((DType::Bool, _)) | None => None,
                        Some((_, entry)) => Some(entry),
                    };
                    let place = [item, head / (heads / key_heads), at];
                    let key = key_rows.get(at, || self.key.row(&place));
                    Some(Seen { place, key, value: value_rows.get(at, || self.value.row(&place)), bias })
                });
                visit([item, head, token], &seen.collect::<Vec<_>>());
            }
        }
    }
}

pub fn attention(case: &Case) -> Answer {
    let (dense, terms) = (Dense::new(case), usize::from(case.flag("unrounded")));
    let ([items, heads, queries, _], size) = (dense.query.sizes(), dense.value.shape()[3]);
    let mut out = Expected::filled(case.unless_unrounded(dense.query.dtype), &[items, heads, queries, size], 0.0);
    let mut lse = Expected::filled(DType::F32, &[items, heads, queries, 2][..3 + terms], 0.0);
    dense.for_each_row(|index, seen| {
        let query = dense.query.row(&index);
        let softmax = Softmax::new(&seen.iter().map(|key| key.score(&query, dense.scale)).collect::<Vec<_>>(), None);
        lse.put(&index, [&[softmax.log_sum_exp][..], &[softmax.max, softmax.sum]][terms]);
        out.put(&index, &softmax.mix(case, seen.iter().map(|key| &*key.value), size));
    });
    [out, lse].into()
}
