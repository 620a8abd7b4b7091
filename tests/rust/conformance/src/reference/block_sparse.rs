//! The three operators that attend to selected blocks of keys.

use mie_ops::{MIE_LAYOUT_BNSD, MIE_LAYOUT_TND};

use super::ending_in;
use super::sequences::Batch;
use super::softmax::Softmax;
use crate::approx::{Approx, dot};
use crate::dtype::{FLAGS, FLOATS, INDICES};
use crate::expected::{Answer, Expected};
use crate::{Array, Case, DType};

pub struct Blocks {
    pub batch: Batch,
    /// Query and key block sizes.
    pub block: [usize; 2],
    pub scale: f64,
    /// Aligned top-left.
    causal: bool,
    /// The multipliers of FP8 queries, keys and values.
    dequant: Option<[Array; 3]>,
}

impl Blocks {
    pub fn packed_or_padded(case: &Case, [key_heads, block, scale]: [&str; 3], lengths: [&str; 2]) -> Self {
        let layout = case.one_of("q_input_layout", &[MIE_LAYOUT_TND, MIE_LAYOUT_BNSD]);
        let batch = Batch::diffusion(case, layout, [0; 2], lengths.map(|name| case.sizes(name)));
        assert!(case.int("kv_input_layout") == layout && case.positive(key_heads) == batch.key_heads);
        let block = match case.sizes(block)[..] {
            [] if block == "block_shape" => [128, 128],
            [queries, keys] if queries > 0 && keys > 0 => [queries, keys],
            _ => panic!("{block} should be two positive sizes"),
        };
        Self { batch, block, scale: case.finite(scale), causal: false, dequant: None }
    }

    /// Gives the output, and hands each row's log-sum-exp to `statistic` with its `[item, token, head]`. `selected`
    /// lists the key blocks of a `[sequence, head, query block]`.
    fn attend(
        &self,
        case: &Case,
        selected: impl Fn([usize; 3]) -> Vec<usize>,
        mut statistic: impl FnMut([usize; 3], Approx),
    ) -> Expected {
        let Self { batch, block, .. } = self;
        let (values, dtype) = (batch.values(case), if self.dequant.is_some() { DType::Bf16 } else { batch.keys.dtype });
        assert!(FLOATS.contains(&dtype));
        let mut out = Expected::filled(case.unless_unrounded(dtype), case.tensor("query").shape(), 0.0)
            .in_layout(batch.layout, batch.heads);
        for (sequence, (query, key)) in batch.sequences.iter().enumerate() {
            let read = |tensor: usize, token: usize, head: usize| {
                let (view, span) = [(&batch.queries, query), (&batch.keys, key), (&values, key)][tensor];
                let mut row = view.row(&span.index(token, head));
                if let Some(scales) = &self.dequant {
                    let factor = scales[tensor].at(&[sequence, head, token / block[tensor.min(1)], 0]);
                    row.iter_mut().for_each(|value| *value *= factor);
                }
                row
            };
            for head in 0..batch.heads {
                for query_block in 0..query.len.div_ceil(block[0]) {
                    let tokens_of = |at: usize, size: usize, len: usize| at * size..((at + 1) * size).min(len);
                    let tokens = tokens_of(query_block, block[0], query.len);
                    let blocks = selected([sequence, head, query_block]);
                    let positions = blocks.into_iter().flat_map(|at| tokens_of(at, block[1], key.len));

                    let key_head = head / batch.group;
                    let fetch = |at| (at, read(1, at, key_head), read(2, at, key_head));
                    let rows: Vec<_> = positions.map(fetch).collect();

                    for token in tokens {
                        let (query_row, index) = (read(0, token, head), query.index(token, head));
                        let visible = || rows.iter().filter(|(at, ..)| !self.causal || *at <= token);
                        let scores: Vec<_> = visible().map(|(_, key, _)| dot(&query_row, key) * self.scale).collect();
                        let softmax = Softmax::new(&scores, None);
                        out.put(&index, &softmax.mix(case, visible().map(|(.., value)| value), batch.size));
                        statistic(index, softmax.log_sum_exp);
                    }
                }
            }
        }
        out
    }

    /// The query and key blocks of the tensors, or if they are packed, of the longest sequences.
    fn most_blocks(&self) -> [usize; 2] {
        let Batch { layout, queries, keys, sequences, .. } = &self.batch;
        let longest =
            sequences.iter().fold([0, 0], |most, (query, key)| [most[0].max(query.len), most[1].max(key.len)]);
        let tokens = if *layout == MIE_LAYOUT_TND { longest } else { [queries.shape()[1], keys.shape()[1]] };
        [0, 1].map(|side| tokens[side].div_ceil(self.block[side]))
    }

    /// A mask has a row for each query block, and no flag past the key blocks.
    fn assert_fits(&self, mask: &Array) {
        let ([rows, columns], [.., width]) = (self.most_blocks(), mask.of(FLAGS).sizes::<4>());
        let (items, heads) = (self.batch.sequences.len(), self.batch.heads);
        assert!(mask.shape()[..3] == [items, heads, rows] && width >= columns);
        for row in 0..items * heads * rows {
            assert!((columns..width).take(mask.distinct_columns()).all(|at| mask.at(&[
                row / rows / heads,
                row / rows % heads,
                row % rows,
                at
            ]) == 0.0));
        }
    }

    /// The `block_sparse_mask`, which may be as wide as the estimate's.
    pub fn mask<'a>(&self, case: &'a Case) -> Option<&'a Array> {
        let columns = self.most_blocks()[1];
        case.optional("block_sparse_mask").inspect(|mask| {
            self.assert_fits(mask);
            assert!([columns, columns.next_multiple_of(32)].contains(&mask.shape()[3]));
        })
    }

    fn key_blocks(&self, sequence: usize) -> usize {
        self.batch.sequences[sequence].1.len.div_ceil(self.block[1])
    }
}

pub fn rain(case: &Case) -> Answer {
    let blocks =
        Blocks::packed_or_padded(case, ["head_num", "blockshape", "scale"], ["actual_seq_qlen", "actual_seq_kvlen"]);
    let (batch, query) = (&blocks.batch, case.tensor("query"));
    assert!(case.optional("attn_mask").or(case.optional("block_table")).is_none());
    assert!(case.int("mask_type") == 0 && case.int("block_size") >= 0);
    case.flag("inner_precise");
    let (lists, counts) = (case.tensor("select_idx").of(INDICES), case.tensor("select_num_idx").of(INDICES));
    let rows = [batch.sequences.iter().map(|(query, _)| query.len.div_ceil(blocks.block[0])).sum(), batch.heads];
    assert!(lists.sizes::<3>()[..2] == rows && counts.shape() == rows);
    let selected = |[sequence, head, query_block]: [usize; 3]| {
        let earlier = batch.sequences[..sequence].iter().map(|(query, _)| query.len.div_ceil(blocks.block[0]));
        let row = earlier.sum::<usize>() + query_block;
        let slots = (0..counts.count(&[row, head])).filter(|&slot| lists.at(&[row, head, slot]) != -1.0);
        let mut list: Vec<usize> = slots.map(|slot| lists.count(&[row, head, slot])).collect();
        list.sort_unstable();
        assert!(
            list.is_sorted_by(|left, right| left < right) && list.iter().all(|&at| at < blocks.key_blocks(sequence))
        );
        list
    };
    // The second output has the query's first three sizes, whatever they mean.
    let mut lse = Expected::filled(query.dtype, &query.shape()[..3], f64::NEG_INFINITY);
    let out = blocks.attend(case, selected, |[item, token, head], value| match batch.layout {
        MIE_LAYOUT_TND => lse.row(&[token, head], batch.size).fill(value),
        _ => lse.put(&[item, head, token], &[value]),
    });
    [out, lse].into()
}

pub fn block_sparse(case: &Case) -> Answer {
    let lengths = ["actual_seq_lengths", "actual_seq_lengths_kv"];
    let mut blocks = Blocks::packed_or_padded(case, ["num_key_value_heads", "block_shape", "scale_value"], lengths);
    assert_eq!(case.sizes(lengths[0]).is_empty(), case.sizes(lengths[1]).is_empty());
    case.one_of("inner_precise", &[0, 1, 4]);
    case.flag("softmax_lse_flag");
    let (query, scales) = (case.tensor("query"), ["q_dequant_scale", "k_dequant_scale", "v_dequant_scale"]);
    assert!(scales.iter().all(|name| case.optional(name).is_some() == (query.dtype == DType::F8)));
    blocks.dequant = (query.dtype == DType::F8).then(|| scales.map(|name| case.tensor(name).of(&[DType::F32]).clone()));
    for (scale, side) in blocks.dequant.iter().flatten().zip([0, 1, 1]) {
        assert_eq!(scale.sizes::<4>()[2], blocks.most_blocks()[side]);
    }
    let mask = blocks.mask(case);
    let selected = |[sequence, head, query_block]: [usize; 3]| {
        let is_set = |&at: &usize| mask.is_none_or(|mask| mask.at(&[sequence, head, query_block, at]) != 0.0);
        (0..blocks.key_blocks(sequence)).filter(is_set).collect()
    };
    let mut lse = Expected::filled(DType::F32, &ending_in(query.shape(), &[1]), f64::NEG_INFINITY)
        .in_layout(blocks.batch.layout, 0);
    let out = blocks.attend(case, selected, |index, value| lse.put(&index, &[value]));
    [out, lse].into()
}

pub fn ada_block_sparse(case: &Case) -> Answer {
    let (batch, block) = (Batch::estimated(case), case.positive("sparse_size"));
    case.one_of("inner_precise", &[0, 1, 2, 3]);
    let rows = [batch.sequences.len(), batch.heads, batch.queries.shape()[1].div_ceil(block)];
    let (mask, counts) =
        (case.tensor("sparse_mask").of(FLAGS), case.tensor("sparse_count_table").of(INDICES).shaped(&rows));
    let columns = batch.keys.shape()[1].div_ceil(block);
    let [before, after] = [&batch.queries, &batch.keys].map(|view| view.shape()[1] as i64 - 1);
    let (pre, next) = (case.int("pre_tokens"), case.int("next_tokens"));
    assert!(pre >= before && (next == 0 || next >= after || next > 0 && case.flag("causal")), "a band would hide keys");
    let blocks = Blocks {
        batch,
        block: [block; 2],
        scale: case.finite("scale_value"),
        causal: case.flag("causal"),
        dequant: None,
    };
    blocks.assert_fits(mask);
    let selected = |row @ [sequence, head, query_block]: [usize; 3]| {
        let set: Vec<_> = (0..columns).filter(|&at| mask.at(&[sequence, head, query_block, at]) != 0.0).collect();
        set[..counts.count(&row)].to_vec()
    };
    [blocks.attend(case, selected, |_, _| {})].into()
}
