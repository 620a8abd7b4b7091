//! `sparse_flash_mla`.

use std::rc::Rc;

use mie_ops::{MIE_LAYOUT_BSND, MIE_LAYOUT_PA_BSND, MIE_LAYOUT_TND};

use super::paged_attention::{listed_keys, skips_holes};
use super::sequences::{Fetched, Span, assert_unlike_lengths, causal_keys, counts};
use super::softmax::Softmax;
use crate::approx::dot;
use crate::dtype::{FLOATS, INDICES};
use crate::expected::{Answer, Expected};
use crate::stored::Stored;
use crate::{Array, Case, DType};

pub struct Side {
    pub stored: Stored,
    pub spans: Vec<Span>,
    mode: i64,
    ratio: usize,
    /// Each sequence's tokens.
    tokens: Vec<usize>,
    pub indices: Option<Array>,
    list_lengths: Option<Array>,
}

/// The queries of a call, and its one or two sides.
pub struct Mla {
    pub layout: i64,
    pub queries: Array,
    pub spans: Vec<Span>,
    pub sides: Vec<Side>,
    pub sinks: Option<Vec<f64>>,
}

impl Mla {
    pub fn new(case: &Case) -> Self {
        let layout = case.one_of("layout_q", &[MIE_LAYOUT_BSND, MIE_LAYOUT_TND]);
        let key_layout = case.one_of("layout_kv", &[layout, MIE_LAYOUT_PA_BSND]);
        let queries = case.tensor("q").of(FLOATS).as_bsnd(layout, 0);
        let ([items, tokens, heads, size], offsets) = (queries.sizes(), case.optional("cu_seqlens_q"));
        assert_eq!(offsets.is_some(), layout == MIE_LAYOUT_TND);
        let (spans, mut sides) = (Span::placed(&queries, offsets, case.optional("seqused_q")), Vec::<Side>::new());
        for side in ["ori", "cmp"].into_iter().filter(|&side| side == "ori" || case.optional("cmp_kv").is_some()) {
            let [rows, scale, rope] = ["kv", "scale", "rope"].map(|name| format!("{side}_{name}"));
            let formats = ["v4_fp8", "npu_v4", "v41_fp8"];
            let stored = Stored::new(case, [&rows, &scale, &rope, "kv_format"], &formats, key_layout, queries.dtype);
            let [(values, dtype), _, (rope, _)] = stored.parts();
            assert!(
                stored.rows.shape()[2] == 1
                    && values + rope == size
                    && (stored.is_quantised() || dtype == queries.dtype)
            );
            let given = |name: &str| case.optional(&name.replace('*', side));
            let (table, offsets, lengths) = (given("*_block_table"), given("cu_seqlens_*_kv"), given("seqused_*_kv"));
            assert_eq!(
                [table.is_some(), offsets.is_some()],
                [MIE_LAYOUT_PA_BSND, MIE_LAYOUT_TND].map(|own| own == key_layout)
            );
            let own = match table {
                Some(table) => Span::paged(&stored.rows, table, counts(lengths.expect("lengths are missing"))),
                None => Span::placed(&stored.rows, offsets, lengths),
            };
            assert_eq!(own.len(), spans.len());
            let ratio = if side == "cmp" { case.positive("cmp_ratio") } else { 1 };
            let seen = match (sides.first(), case.optional("cmp_residual_kv").map(counts)) {
                (None, _) => own.iter().map(|span| span.len).collect(),
                (Some(original), None) => original.tokens.clone(),
                (_, Some(residuals)) => {
                    assert!(residuals.len() == own.len() && residuals.iter().all(|&residual| residual < ratio));
                    own.iter().zip(residuals).map(|(span, residual)| span.len * ratio + residual).collect()
                }
            };
            let per_token = |view: Array| {
                Some(view.of(INDICES).as_bsnd(layout, 0))
                    .filter(|view| view.shape()[..3] == [items, tokens, 1])
                    .expect("a wrong shape")
            };
            sides.push(Side {
                stored,
                spans: own,
                mode: case.one_of(&format!("{side}_mask_mode"), if side == "ori" { &[0, 3, 4] } else { &[0, 3] }),
                ratio,
                tokens: seen,
                indices: given("*_sparse_indices").cloned().map(per_token),
                list_lengths: given("*_topk_length").map(|lengths| per_token(lengths.with_axis(lengths.shape().len()))),
            });
        }
        for (name, view, other) in
            [("cu_seqlens_q", &queries, &sides[0].spans), ("cu_seqlens_ori_kv", &sides[0].stored.rows, &spans)]
        {
            case.optional(name)
                .inspect(|offsets| assert_unlike_lengths(view, &Span::from_offsets(view, offsets), Some(other)));
        }
        if let [original, compressed] = &sides[..] {
            let is_unmasked = compressed.mode == 0 && compressed.ratio > 1 && compressed.indices.is_none();
            assert!(original.mode == 0 || !is_unmasked, "queries would see later tokens");
            let used = compressed.spans.iter().zip(&spans).filter(|(_, query)| query.len > 0);
            used.for_each(|(rows, _)| rows.assert_ends_in_own_page(&compressed.stored.rows));
        }
        let window = [case.int("ori_win_left"), case.int("ori_win_right")];
        assert!(if sides[0].mode == 4 { window[0] >= -1 && window[1] == 0 } else { window == [-1, -1] });
        let sinks = case.optional("sinks").map(|sinks| sinks.of(FLOATS).shaped(&[heads]).values());
        Self { layout, queries, spans, sides, sinks }
    }

    /// The positions that a query attends to on one side.
    pub fn keys(&self, case: &Case, side: &Side, [item, token]: [usize; 2]) -> Vec<usize> {
        let (query, stored) = (&self.spans[item], side.spans[item].len);
        let end = if side.mode == 0 {
            stored
        } else {
            stored.min(causal_keys(token, query.len, side.tokens[item]) / side.ratio)
        };
        let left = usize::try_from(case.int("ori_win_left")).ok().filter(|_| side.mode == 4);
        let (first, index) = (left.map_or(0, |left| end.saturating_sub(left + 1)), query.index(token, 0));
        let Some(mut indices) = side.indices.clone() else { return (first..end).collect() };
        if let Some(count) = side.list_lengths.as_ref().map(|lengths| lengths.count(&[index[0], index[1], 0, 0])) {
            assert!(count <= indices.shape()[3]);
            indices.geometry.shape[3] = count;
        }
        listed_keys(skips_holes(case), &indices, index, 1, stored, end)
            .into_iter()
            .filter(|&key| key >= first)
            .collect()
    }
}

pub fn sparse_mla(case: &Case) -> Answer {
    let (mla, scale) = (Mla::new(case), case.finite("softmax_scale"));
    case.one_of("topk_value_mode", &[1]);
    let ([items, tokens, heads, size], skipped) = (mla.queries.sizes(), usize::from(mla.layout == MIE_LAYOUT_TND));
    let mut out = Expected::zeros_like(case.tensor("q")).in_layout(mla.layout, 0);
    let mut lse = Expected::filled(DType::F32, &[items, 1, tokens, heads][skipped..], f64::NEG_INFINITY);
    for (item, query) in mla.spans.iter().enumerate() {
        let mut fetched = [Fetched::default(), Fetched::default()];
        for token in 0..query.len {
            let mut rows: Vec<Rc<Vec<f64>>> = Vec::new();
            for (side, fetched) in mla.sides.iter().zip(&mut fetched) {
                let fetch = |at| fetched.get(at, || side.stored.row(&side.spans[item].index(at, 0)));
                rows.extend(mla.keys(case, side, [item, token]).into_iter().map(fetch));
            }
            for head in 0..heads {
                let (index, sink) = (query.index(token, head), mla.sinks.as_ref().map(|sinks| sinks[head]));
                let query_row = mla.queries.row(&index);
                let softmax =
                    Softmax::new(&rows.iter().map(|row| dot(&query_row, row) * scale).collect::<Vec<_>>(), sink);
                out.put(&index, &softmax.mix(case, rows.iter().map(|row| &**row), size));
                lse.put(&[index[0], 0, index[1], head][skipped..], &[softmax.log_sum_exp]);
                if sink.is_some_and(f64::is_nan) {
                    out.allow_nan(&index, size);
                }
            }
        }
    }
    let is_wild = mla.sides.iter().any(|side| side.stored.is_wild.get());
    Answer::from([out, lse.only_if(case.flag("return_softmax_lse"))]).open_if(is_wild)
}
