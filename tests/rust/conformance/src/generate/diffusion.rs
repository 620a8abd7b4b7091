//! Dense and block-sparse attention, and the block estimate.

use mie_ops::{MIE_LAYOUT_BNSD, MIE_LAYOUT_BSH, MIE_LAYOUT_BSND, MIE_LAYOUT_TND};

use crate::draw::{Dims, Draw};
use crate::dtype::FLOATS;
use crate::{Array, Case, DType, Size};

/// Each pair is for the queries and then the keys.
struct Batch {
    layout: i64,
    lengths: [Vec<usize>; 2],
    /// The lengths as the caller lists them.
    listed: [Vec<usize>; 2],
    /// The lengths that size a block mask.
    most: [usize; 2],
}

impl Batch {
    /// Sets `query`, `key` and `value`.
    fn new(draw: &mut Draw, case: &mut Case, dims: Dims, layout: i64, ragged: bool) -> Self {
        let (Dims { batch, size, .. }, ragged) = (dims, ragged || layout == MIE_LAYOUT_TND);
        let mut most = [dims.queries, dims.keys];
        let lengths = most.map(|most| if ragged { draw.lengths(batch, most) } else { vec![most; batch] });
        for (name, side, heads) in [("query", 0, dims.heads), ("key", 1, dims.key_heads), ("value", 1, dims.key_heads)]
        {
            let shape = match layout {
                MIE_LAYOUT_TND => vec![lengths[side].iter().sum(), heads, size],
                MIE_LAYOUT_BNSD => vec![batch, heads, most[side], size],
                MIE_LAYOUT_BSND => vec![batch, most[side], heads, size],
                _ => vec![batch, most[side], heads * size],
            };
            if case.has(name) {
                let shared = name == "value" && draw.one_in(8);
                case.set(name, if shared { case.tensor("key").clone() } else { draw.floats(&shape) });
            }
        }
        if layout == MIE_LAYOUT_TND {
            most = [0, 1].map(|side| lengths[side].iter().copied().max().unwrap_or(0));
        }
        Self { layout, listed: if ragged { lengths.clone() } else { Default::default() }, lengths, most }
    }

    /// For `rainfusionattention` and `block_sparse_attention`.
    fn packed_or_padded(draw: &mut Draw, case: &mut Case, dims: Dims) -> Self {
        let (layout, ragged) = (draw.pick(&[MIE_LAYOUT_TND, MIE_LAYOUT_BNSD]), draw.rng.bool());
        case.set("q_input_layout", layout).set("kv_input_layout", layout);
        Self::new(draw, case, dims, layout, ragged)
    }

    /// For the estimate and its consumer, where one listed length may serve every sequence.
    fn padded(draw: &mut Draw, case: &mut Case, dims: Dims) -> Self {
        let (layout, ragged) = (draw.pick(&[MIE_LAYOUT_BNSD, MIE_LAYOUT_BSND, MIE_LAYOUT_BSH]), draw.rng.bool());
        let mut batch = Self::new(draw, case, dims, layout, ragged);
        for (side, name) in ["actual_seq_lengths", "actual_seq_lengths_kv"].into_iter().enumerate() {
            if draw.one_in(4) {
                batch.listed[side].truncate(1);
            }
            case.set(name, &*batch.listed[side]);
        }
        case.set("input_layout", batch.layout)
            .set("num_heads", dims.heads)
            .set("num_key_value_heads", dims.key_heads)
            .set("scale_value", draw.scale(dims.size))
            .set("causal", draw.rng.bool());
        batch
    }
}

/// Flags for so many `blocks` of queries and keys, in rows that zeros pad to `width`.
fn block_mask(draw: &mut Draw, dims: Dims, blocks: [usize; 2], width: usize) -> Array {
    let mask = draw.flags(&[dims.batch, dims.heads, blocks[0], width]);
    let padding = mask.geometry.positions().into_iter().enumerate().filter(|(at, _)| at % width >= blocks[1]);
    padding.for_each(|(_, position)| mask.storage[position].value.set(0.0));
    mask
}

pub fn laser(draw: &mut Draw, case: &mut Case) {
    let dims = draw.dims();
    Batch::new(draw, case, dims, MIE_LAYOUT_BNSD, false);
    let scores = [dims.batch, dims.heads, dims.queries, dims.keys];
    let mask_shape = |draw: &mut Draw| draw.broadcastable(&scores, 4).split_off(draw.pick(&[0, 0, 1, 2, 3, 4]));
    if draw.rng.bool() {
        let (shape, dtype) = (mask_shape(draw), draw.pick(FLOATS));
        let added =
            |draw: &mut Draw| if draw.one_in(3) { draw.pick(&[f64::NEG_INFINITY, -1e4]) } else { draw.number() };
        case.set("atten_mask", if draw.rng.bool() { draw.flags(&shape) } else { draw.array(dtype, &shape, added) });
    }
    if draw.one_in(3) {
        let (shape, dtype) = (mask_shape(draw), draw.pick(FLOATS));
        case.set("alibi_mask", draw.floats_of(dtype, &shape));
    }
    if draw.one_in(3) {
        let bytes = scores.iter().product::<usize>().div_ceil(8) + draw.rng.usize(..2);
        case.set("drop_mask", draw.array(DType::U8, &[bytes], |draw| draw.rng.u8(..).into()))
            .set("keep_prob", draw.pick(&[0.5, 0.9, 1.0]));
    }
    if dims.keys > 0 && draw.rng.bool() {
        case.set("pre_tokens", dims.keys - draw.up_to(dims.keys).max(1));
    }
    case.set("scale_value", draw.scale(dims.size))
        .set("head_num", dims.heads)
        .set("next_tokens", draw.pick(&[1, 1, dims.keys as i64 - 1, i64::MAX]))
        .set("is_high_precision", draw.rng.bool());
}

pub fn laser_preprocess(draw: &mut Draw, case: &mut Case) {
    let (batch, size, gain) = (draw.rng.usize(1..3), draw.extent(), draw.pick(&[1.0, 1.0, 1e5, 1e-5]));
    let batch = draw.or_empty(batch);
    for name in ["query", "key", "value"] {
        let (heads, dtype) = (draw.rng.usize(1..4), draw.pick(FLOATS));
        let tokens = match draw.size {
            Size::Large => 120_000 / (batch * heads * size),
            _ => draw.extent().min(4000 / size),
        };
        let shape = [batch, draw.or_empty(tokens), heads, size];
        case.set(name, draw.array(dtype, &shape, |draw| gain * draw.number()));
    }
    case.set("align_len", draw.extent().min(4000 / size));
}

pub fn rain(draw: &mut Draw, case: &mut Case) {
    let dims = draw.dims();
    let batch = Batch::packed_or_padded(draw, case, dims);
    let block = [draw.piece(dims.queries), draw.piece(dims.keys)];
    let width = dims.keys.div_ceil(block[1]) + draw.rng.usize(..3);
    let rows_of =
        |item: usize| vec![batch.lengths[1][item].div_ceil(block[1]); batch.lengths[0][item].div_ceil(block[0])];
    let key_blocks: Vec<usize> = (0..dims.batch).flat_map(rows_of).collect();
    let (mut entries, mut counts) = (Vec::new(), Vec::new());
    for blocks in key_blocks.iter().flat_map(|&blocks| std::iter::repeat_n(blocks, dims.heads)) {
        let mut list: Vec<i64> = (0..width).map(|at| if at < blocks { at as i64 } else { -1 }).collect();
        if draw.rng.bool() {
            draw.rng.shuffle(&mut list);
        }
        entries.extend(list);
        counts.push(draw.up_to(width) as i64);
    }
    case.set("select_idx", draw.integers(&[key_blocks.len(), dims.heads, width], entries))
        .set("select_num_idx", draw.integers(&[key_blocks.len(), dims.heads], counts))
        .set("blockshape", &block[..])
        .set("actual_seq_qlen", &*batch.listed[0])
        .set("actual_seq_kvlen", &*batch.listed[1])
        .set("head_num", dims.key_heads)
        .set("scale", draw.scale(dims.size))
        .set("inner_precise", draw.rng.bool())
        .set("block_size", draw.pick(&[0i64, 128]));
}

pub fn block_sparse(draw: &mut Draw, case: &mut Case) {
    if draw.one_in(4) {
        draw.dtype = DType::F8;
    }
    let dims = draw.dims();
    let batch = Batch::packed_or_padded(draw, case, dims);
    let given = (!draw.one_in(8)).then(|| [draw.piece(dims.queries), draw.piece(dims.keys)]);
    let (block, masked) = (given.unwrap_or([128, 128]), !draw.one_in(5));
    let blocks = [0, 1].map(|side| batch.most[side].div_ceil(block[side]));
    let width = blocks[1].next_multiple_of(draw.pick(&[1, 1, 32]));
    if draw.dtype == DType::F8 {
        let scales = [("q_dequant_scale", dims.heads, 0), ("k_dequant_scale", dims.key_heads, 1)];
        for (name, heads, side) in scales.into_iter().chain([("v_dequant_scale", dims.key_heads, 1)]) {
            case.set(name, draw.array(DType::F32, &[dims.batch, heads, blocks[side], 1], |draw| 0.1 + draw.rng.f64()));
        }
    }
    case.set("block_sparse_mask", masked.then(|| block_mask(draw, dims, blocks, width)))
        .set("block_shape", if given.is_some() { &block[..] } else { &[] })
        .set("actual_seq_lengths", &*batch.listed[0])
        .set("actual_seq_lengths_kv", &*batch.listed[1])
        .set("num_key_value_heads", dims.key_heads)
        .set("scale_value", draw.scale(dims.size))
        .set("inner_precise", draw.pick(&[0i64, 1, 4]))
        .set("softmax_lse_flag", draw.rng.bool())
        .set("unrounded", draw.one_in(4));
}

pub fn ada_block_sparse(draw: &mut Draw, case: &mut Case) {
    let dims = draw.dims();
    let batch = Batch::padded(draw, case, dims);
    let block = draw.piece(dims.keys);
    let [rows, columns] = batch.most.map(|tokens| tokens.div_ceil(block));
    let width = columns + draw.pick(&[0, 0, 1, 5]);
    let mask = block_mask(draw, dims, [rows, columns], width);
    let positions = mask.geometry.positions();
    let is_set = |&&position: &&usize| mask.storage[position].value.get() != 0.0;
    let set = |row: usize| positions[row * width..][..columns].iter().filter(is_set).count();
    let counts: Vec<_> = (0..dims.batch * dims.heads * rows).map(|row| draw.up_to(set(row)) as i64).collect();
    case.set("sparse_count_table", draw.integers(&mask.shape()[..3], counts))
        .set("sparse_mask", mask)
        .set("sparse_size", block)
        .set("inner_precise", draw.rng.i64(0..4));
    if draw.one_in(3) {
        case.set("pre_tokens", dims.queries as i64 - 1).set("next_tokens", dims.keys.saturating_sub(1));
    }
}

pub fn estimate(draw: &mut Draw, case: &mut Case) {
    let mut dims = draw.dims();
    let stride: usize = draw.pick(if draw.size == Size::Tiny { &[1, 1, 2, 3] } else { &[1, 2, 3, 8] });
    // The scores have a row or a column for every `stride` tokens.
    let (square, stretch) = (draw.rng.bool(), stride.isqrt());
    if square {
        dims.queries = (dims.queries * dims.keys).isqrt();
        dims.keys = dims.queries;
    }
    (dims.queries, dims.keys) = (dims.queries * stretch, dims.keys * stretch);
    let batch = Batch::padded(draw, case, dims);
    if square {
        case.set("actual_seq_lengths_kv", &*batch.listed[0]);
    }
    case.set("causal", square && !draw.one_in(4))
        .set("stride", stride)
        .set("sparse_size", stride * draw.pick(&[1, 1, 2, 3, 5, 16]))
        .set("threshold", draw.pick(&[0.0, 0.3, 0.6, 0.85, 1.0]))
        .set("keep_sink", draw.rng.bool())
        .set("keep_recent", draw.rng.bool())
        .set("row_sparse", draw.pick(&[0.01, 0.2, 0.5, 1.0, 1.0]));
}

pub fn attention(draw: &mut Draw, case: &mut Case) {
    let Dims { batch, heads, key_heads, queries, keys, size, .. } = draw.dims();
    let key = [draw.pick(&[batch, batch, 1]), key_heads, keys, size];
    let value = [key[0], key_heads, keys, if draw.rng.bool() { size } else { draw.dims().size }];
    case.set("query", draw.floats(&[batch, heads, queries, size])).set("key", draw.floats(&key));
    case.set("value", if key == value && draw.one_in(4) { case.tensor("key").clone() } else { draw.floats(&value) });
    if !draw.one_in(4) {
        let shape = draw.broadcastable(&[batch, heads, queries, keys], 4).split_off(draw.pick(&[0, 0, 1, 2, 3, 4]));
        let (dtype, is_bias) = (if draw.rng.bool() { DType::Bool } else { draw.pick(FLOATS) }, draw.one_in(3));
        // Entries come in runs, from one to many tiles long.
        let (run, mut keeps) = (draw.pick(&[1, 3, 40, 400, 100_000]), true);
        let mask = draw.array(dtype, &shape, |draw| {
            keeps ^= draw.one_in(run + 1);
            match (dtype, keeps) {
                (DType::Bool, _) => keeps.into(),
                (_, false) => f64::NEG_INFINITY,
                _ if is_bias => draw.number(),
                _ => 0.0,
            }
        });
        case.set("attn_mask", mask);
    }
    case.set("is_causal", draw.one_in(3)).set("has_scale", draw.rng.bool()).set("scale", draw.scale(size));
    case.set("unrounded", draw.one_in(3));
}
