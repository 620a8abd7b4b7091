//! Seeded random calls of the operators that the makers' packages hold, on both sides of each limit.
//!
//! Every call is valid, so the CPU would take it. The sizes go far past what could be computed here.

use fastrand::Rng;
use mie_ops::*;

use crate::call::defaults;
use crate::{BF16, BOOL, Case, F8, F16, F32, I8, I32, Memory, case};

struct Draw<'a> {
    rng: Rng,
    m: &'a mut Memory,
}

impl Draw<'_> {
    fn pick<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.rng.usize(..values.len())]
    }

    /// `outside` lies past a limit. It is rare, so that many calls are within all of them.
    fn limited<T: Copy>(&mut self, inside: &[T], outside: &[T]) -> T {
        if self.rng.u8(..12) == 0 { self.pick(outside) } else { self.pick(inside) }
    }

    /// One of the `landmarks`, or any size up to one.
    fn size(&mut self, landmarks: &[i64]) -> i64 {
        let landmark = self.pick(landmarks);
        if self.rng.bool() { landmark } else { self.rng.i64(1..=landmark) }
    }

    fn flag(&mut self) -> i64 {
        self.rng.bool().into()
    }

    fn half(&mut self) -> mie_dtype {
        self.limited(&[BF16, F16], &[F32])
    }

    fn tensor(&mut self, dtype: mie_dtype, leading: &[i64], trailing: &[i64]) -> *const mie_tensor {
        self.m.random(dtype, &[leading, trailing].concat())
    }

    /// One that is never copied, and so always tidy.
    fn cache(&mut self, dtype: mie_dtype, leading: &[i64], trailing: &[i64]) -> *const mie_tensor {
        self.m.cache(dtype, &[leading, trailing].concat(), Vec::new())
    }

    fn tensor_if(&mut self, is_given: bool, dtype: mie_dtype, shape: &[i64]) -> *const mie_tensor {
        if is_given { self.m.random(dtype, shape) } else { std::ptr::null() }
    }

    fn sequences(&mut self) -> Sequences {
        let (batch, queries) = (self.size(&[1, 2, 16, 300, 1025, 5000]), self.size(&[1, 1, 4, 512, 4096, 200_000]));
        let keys = self.size(&[1, 2048, 8192, 131_072, 1 << 21]);
        let (is_packed, is_paged) = (self.rng.bool(), self.rng.bool());
        let layout_query = if is_packed { MIE_LAYOUT_TND } else { MIE_LAYOUT_BSND };
        let leading = |tokens| if is_packed { vec![tokens] } else { vec![batch, tokens] };
        let page = self.limited(&[16, 48, 128, 256, 1008, 1024], &[1, 8, 24, 1040]);
        let given = [is_packed || self.rng.bool(), is_packed || is_paged || self.rng.bool()];
        Sequences {
            batch,
            queries: leading(queries),
            keys: if is_paged { vec![self.size(&[1, 64, 50_000]), page] } else { leading(keys) },
            layouts: [layout_query, if is_paged { MIE_LAYOUT_PA_BSND } else { layout_query }],
            lengths: given.map(|is_given| self.tensor_if(is_given, I32, &[batch])),
            table: self.tensor_if(is_paged, I32, &[batch, (keys + page - 1) / page]),
        }
    }

    /// No list, one length for all, or one for each sequence.
    fn lengths(&mut self, batch: i64, tokens: i64) -> (*const i64, usize) {
        let count = self.pick(&[0, 0, 1, batch]);
        let lengths: Vec<i64> = (0..count).map(|_| self.size(&[tokens]) * i64::from(self.rng.u8(..16) > 0)).collect();
        (self.m.keep(&lengths), lengths.len())
    }
}

/// How a language model's batch is laid out. `queries` and `keys` are the leading sizes.
struct Sequences {
    batch: i64,
    queries: Vec<i64>,
    keys: Vec<i64>,
    layouts: [i64; 2],
    lengths: [*const mie_tensor; 2],
    table: *const mie_tensor,
}

fn indexer(d: &mut Draw) -> mie_lightning_indexer_args {
    let (Sequences { batch, queries, keys, layouts, lengths, table }, dtype) = (d.sequences(), d.half());
    let (key_heads, size) = (d.limited(&[1], &[2]), d.limited(&[128], &[64, 127, 129, 256]));
    let heads = key_heads * d.limited(&[1, 2, 5, 8, 24, 32, 33, 63, 64, 64, 64], &[65, 128]);
    let (weights_dtype, weights_rank) = (d.pick(&[dtype, F32]), d.pick(&[1, 2]));
    let (any_count, cmp_ratio) = (d.size(&[2048]), d.limited(&[1, 1, 1, 1, 1, 1, 4, 128], &[129]));
    mie_lightning_indexer_args {
        query: d.tensor(dtype, &queries, &[heads, size]),
        key: d.tensor(dtype, &keys, &[key_heads, size]),
        weights: d.tensor(weights_dtype, &queries, &[heads, 1][..weights_rank]),
        actual_seq_lengths_query: lengths[0],
        actual_seq_lengths_key: lengths[1],
        block_table: table,
        layout_query: layouts[0],
        layout_key: layouts[1],
        sparse_count: d.limited(&[1, any_count, any_count, 2048, 3072, 7168, 8192], &[2049, 3071, 8193, 9216]),
        sparse_mode: d.pick(&[0, 3]),
        cmp_ratio,
        cmp_residual: d.tensor_if(cmp_ratio > 1, I32, &[batch]),
        return_value: d.flag(),
        ..defaults()
    }
}

fn sparse_flash(d: &mut Draw) -> mie_npu_sparse_flash_attention_args {
    let (Sequences { queries, keys, layouts, lengths, table, .. }, dtype) = (d.sequences(), d.half());
    let (key_heads, size) = (d.limited(&[1], &[2]), d.limited(&[512], &[128, 511, 576]));
    let heads = key_heads * d.limited(&[1, 2, 4, 8, 16, 32, 64, 128], &[3, 24, 127, 129, 256]);
    let (rope, has_rope) = (d.limited(&[64], &[32, 63, 128]), d.rng.u8(..4) > 0);
    let (key, other, count) = (
        d.tensor(dtype, &keys, &[key_heads, size]),
        d.tensor(dtype, &keys, &[key_heads, size]),
        d.size(&[1, 128, 2048, 2049, 20_000]),
    );
    let has_sinks = d.limited(&[false], &[true]);
    mie_npu_sparse_flash_attention_args {
        query: d.tensor(dtype, &queries, &[heads, size]),
        key,
        value: d.limited(&[key], &[other]),
        sparse_indices: d.tensor(I32, &queries, &[1, count]),
        scale_value: d.pick(&[0.04, 1.0, 0.0, -1.0]),
        block_table: table,
        actual_seq_lengths_query: lengths[0],
        actual_seq_lengths_kv: lengths[1],
        query_rope: d.tensor_if(has_rope, dtype, &[&queries[..], &[heads, rope]].concat()),
        key_rope: d.tensor_if(has_rope, dtype, &[&keys[..], &[key_heads, rope]].concat()),
        sparse_block_size: d.limited(&[1, 1, 1, 2, 4, 16, 64, 128], &[3, 48, 256]),
        layout_query: layouts[0],
        layout_kv: layouts[1],
        sparse_mode: d.pick(&[0, 3]),
        attention_mode: d.pick(&[0, 2]),
        return_softmax_lse: if table.is_null() { d.flag() } else { d.limited(&[0], &[1]) },
        sinks: d.tensor_if(has_sinks, F32, &[heads]),
        ..defaults()
    }
}

fn quantised_indexer(d: &mut Draw, ratios: &[i64]) -> mie_lightning_indexer_args {
    let (Sequences { batch, queries, keys, layouts, lengths, table }, dtype) = (d.sequences(), d.limited(&[I8], &[F8]));
    let (heads, size) = (d.limited(&[64, 64, 64, 64, 64, 64, 1, 24, 32], &[65]), d.limited(&[128], &[64]));
    let (weights_dtype, any_count, cmp_ratio) = (d.limited(&[F16], &[F32]), d.size(&[2048]), d.pick(ratios));
    let has_query_scale = d.rng.bool();
    mie_lightning_indexer_args {
        query: d.tensor(dtype, &queries, &[heads, size]),
        key: d.cache(dtype, &keys, &[1, size]),
        weights: d.tensor(weights_dtype, &queries, &[heads]),
        query_dequant_scale: d.tensor_if(has_query_scale, F16, &[&queries[..], &[heads]].concat()),
        key_dequant_scale: d.cache(F16, &keys, &[1]),
        actual_seq_lengths_query: lengths[0],
        actual_seq_lengths_key: lengths[1],
        block_table: table,
        layout_query: layouts[0],
        layout_key: layouts[1],
        sparse_count: d.limited(&[1, any_count, 2048], &[2049]),
        sparse_mode: if cmp_ratio > 1 { 3 } else { d.pick(&[0, 3]) },
        cmp_ratio,
        cmp_residual: d.tensor_if(cmp_ratio > 1, I32, &[batch]),
        return_value: d.limited(&[0], &[1]),
        ..defaults()
    }
}

fn quantised_flash(d: &mut Draw) -> mie_npu_sparse_flash_attention_args {
    let Sequences { queries, keys, layouts, lengths, table, .. } = d.sequences();
    let (dtype, stored) = (d.pick(&[BF16, F16]), d.limited(&[I8], &[F8]));
    let (heads, count) = (d.limited(&[1, 2, 4, 8, 16, 32, 64, 128], &[3, 48, 256]), d.size(&[1, 128, 2048, 20_000]));
    mie_npu_sparse_flash_attention_args {
        query: d.tensor(dtype, &queries, &[heads, 512]),
        query_rope: d.tensor(dtype, &queries, &[heads, 64]),
        key: d.cache(stored, &keys, &[1, 656]),
        kv_format: c"npu_mla".as_ptr(),
        sparse_indices: d.tensor(I32, &queries, &[1, count]),
        scale_value: d.pick(&[0.04, 1.0, 0.0, -1.0]),
        block_table: table,
        actual_seq_lengths_query: lengths[0],
        actual_seq_lengths_kv: lengths[1],
        sparse_block_size: d.limited(&[1, 1, 1, 2, 4, 8, 16], &[3, 32]),
        layout_query: layouts[0],
        layout_kv: layouts[1],
        sparse_mode: d.pick(&[0, 3]),
        return_softmax_lse: d.limited(&[0], &[1]),
        ..defaults()
    }
}

fn window(d: &mut Draw) -> mie_sparse_flash_mla_args {
    // The makers' copy was built for bf16 alone.
    let (dtype, batch, tokens) =
        (d.limited(&[BF16], &[F32]), d.size(&[1, 2, 16, 300, 5000]), d.size(&[1, 4, 512, 200_000]));
    let (heads, size) = (d.limited(&[1, 2, 4, 8, 16, 32, 64, 128], &[3, 256]), d.limited(&[512], &[128, 576]));
    let [(ori_kv, ori_block_table), compressed] = [(); 2].map(|()| {
        let page = d.limited(&[16, 48, 128, 1008, 1024], &[8, 24, 1040]);
        let (blocks, width) = (d.size(&[1, 64, 50_000]), d.size(&[1, 8, 2000]));
        (d.tensor(dtype, &[blocks, page], &[1, size]), d.tensor(I32, &[batch], &[width]))
    });
    let (is_compressed, is_listed) = d.pick(&[(false, false), (true, false), (true, true), (true, true)]);
    let ratio = if is_listed { d.limited(&[4], &[8]) } else { d.limited(&[128], &[4, 256]) };
    let any_count = d.size(&[1024]);
    let count = d.limited(&[512, 1024, any_count], &[1025]);
    let (cmp_kv, cmp_block_table) = if is_compressed { compressed } else { (std::ptr::null(), std::ptr::null()) };
    mie_sparse_flash_mla_args {
        q: d.tensor(dtype, &[tokens], &[heads, size]),
        ori_kv,
        cmp_kv,
        cmp_sparse_indices: d.tensor_if(is_listed, I32, &[tokens, 1, count]),
        ori_block_table,
        cmp_block_table,
        cu_seqlens_q: d.tensor(I32, &[batch + 1], &[]),
        seqused_ori_kv: d.tensor(I32, &[batch], &[]),
        seqused_cmp_kv: d.tensor_if(is_compressed, I32, &[batch]),
        cmp_residual_kv: d.tensor_if(is_compressed, I32, &[batch]),
        sinks: d.tensor(F32, &[heads], &[]),
        softmax_scale: d.pick(&[0.04, 1.0, 0.0, -1.0]),
        cmp_ratio: if is_compressed { ratio } else { 1 },
        ori_mask_mode: 4,
        cmp_mask_mode: 3,
        ori_win_left: d.limited(&[127], &[0, 128]),
        ori_win_right: 0,
        layout_q: MIE_LAYOUT_TND,
        layout_kv: MIE_LAYOUT_PA_BSND,
        ..defaults()
    }
}

fn experts(d: &mut Draw) -> mie_experts_args {
    let (dtype, any_count) = (d.pick(&[BF16, F16, F32]), d.size(&[1, 8, 256, 1024]));
    let (count, tokens) = (d.limited(&[any_count], &[1025]), d.size(&[1, 16, 4096, 200_000]));
    let (any_picks, any_hidden) = (d.size(&[1, 8, 64]).min(count), d.size(&[1, 2880, 7168, 65_535]));
    let (picks, hidden) = (d.limited(&[any_picks], &[count + 1]), d.limited(&[any_hidden], &[65_536]));
    mie_experts_args {
        x: d.tensor(dtype, &[tokens], &[hidden]),
        topk_ids: d.tensor(I32, &[tokens], &[picks]),
        topk_weights: d.tensor(F32, &[tokens], &[picks]),
        gate_up: d.cache(dtype, &[count], &[64, hidden]),
        down: d.cache(dtype, &[count], &[hidden, 32]),
        ..defaults()
    }
}

fn block_sparse(d: &mut Draw) -> mie_block_sparse_attention_args {
    let (dtype, size, is_packed) = (d.half(), d.limited(&[64, 128], &[32, 256]), d.rng.bool());
    let (batch, key_heads, group) = (d.size(&[1, 2, 64]), d.size(&[1, 8, 40]), d.size(&[1, 1, 4, 130]));
    let block = [d.size(&[1, 128, 128, 1024]), d.limited(&[128, 256, 384, 1024], &[64, 129])];
    let [(queries, query_lengths), (keys, key_lengths)] = [(); 2].map(|()| {
        let tokens = d.size(&[1, 128, 4096, 75_600]);
        let mut lengths: Vec<i64> = (0..batch).map(|_| d.size(&[tokens]) * i64::from(d.rng.u8(..64) > 0)).collect();
        lengths[0] = tokens;
        (tokens, lengths)
    });
    let mut rows = |heads, tokens, lengths: &[i64]| {
        let leading = if is_packed { vec![lengths.iter().sum(), heads] } else { vec![batch, heads, tokens] };
        d.tensor(dtype, &leading, &[size])
    };
    let query = rows(key_heads * group, queries, &query_lengths);
    let [key, value] = [(); 2].map(|()| rows(key_heads, keys, &key_lengths));
    let [rows, columns] = [(queries, block[0]), (keys, block[1])].map(|(tokens, block)| (tokens + block - 1) / block);
    let (columns, has_mask) = (d.pick(&[columns, columns, (columns + 31) / 32 * 32]), d.rng.u8(..4) > 0);
    let count = if is_packed || d.rng.bool() { batch as usize } else { 0 };
    let layout = if is_packed { MIE_LAYOUT_TND } else { MIE_LAYOUT_BNSD };
    mie_block_sparse_attention_args {
        query,
        key,
        value,
        block_sparse_mask: d.tensor_if(has_mask, I8, &[batch, key_heads * group, rows, columns]),
        block_shape: d.m.keep(&block),
        block_shape_count: 2,
        q_input_layout: layout,
        kv_input_layout: layout,
        num_key_value_heads: key_heads,
        scale_value: d.pick(&[0.09, 1.0, 0.0, -1.0]),
        inner_precise: d.pick(&[0, 1, 4]),
        actual_seq_lengths: d.m.keep(&query_lengths),
        actual_seq_lengths_count: count,
        actual_seq_lengths_kv: d.m.keep(&key_lengths),
        actual_seq_lengths_kv_count: count,
        softmax_lse_flag: d.flag(),
        ..defaults()
    }
}

fn laser(d: &mut Draw) -> mie_la_args {
    let (dtype, size) = (d.limited(&[F16], &[BF16, F32]), d.limited(&[128], &[64, 127, 256]));
    let (batch, key_heads, group) = (d.size(&[1, 2, 64]), d.size(&[1, 8, 40, 300]), d.size(&[1, 1, 4, 130]));
    let [queries, keys] = [(); 2].map(|()| 256 * d.size(&[1, 4, 128, 2000]) + d.limited(&[0], &[1, 128, 255]));
    let has_mask = d.limited(&[false], &[true]);
    mie_la_args {
        query: d.tensor(dtype, &[batch, key_heads * group], &[queries, size]),
        key: d.tensor(dtype, &[batch, key_heads], &[keys, size]),
        value: d.tensor(dtype, &[batch, key_heads], &[keys, size]),
        atten_mask: d.tensor_if(has_mask, BOOL, &[queries, keys]),
        scale_value: d.pick(&[0.09, 1.0, 0.0, -1.0]),
        head_num: key_heads * group,
        pre_tokens: d.limited(&[0, 1, 40, 255], &[256, 300]).min(keys - 1),
        next_tokens: d.pick(&[keys - 1, 1, i32::MAX.into()]),
        is_high_precision: d.flag(),
        ..defaults()
    }
}

fn laser_preprocess(d: &mut Draw) -> mie_la_preprocess_args {
    let (dtype, size) = (d.half(), d.limited(&[128], &[64, 127, 256]));
    let (batch, heads) = (d.size(&[1, 2, 64]), d.size(&[1, 24, 24, 244, 245, 734, 735]));
    let [query, key, value] = [(); 3].map(|()| {
        let tokens = d.size(&[1, 256, 4096, 500_000]) * d.limited(&[1], &[1, 34, 0]);
        let (dtype, heads) = (d.limited(&[dtype], &[dtype, F16]), d.limited(&[heads], &[heads, 1]));
        d.tensor(dtype, &[batch, tokens], &[heads, size])
    });
    mie_la_preprocess_args { query, key, value, align_len: d.size(&[1, 256, 512, 100_000]), ..defaults() }
}

fn block_shape(layout: i64, [batch, heads, tokens, size]: [i64; 4]) -> Vec<i64> {
    match layout {
        MIE_LAYOUT_BNSD => vec![batch, heads, tokens, size],
        MIE_LAYOUT_BSND => vec![batch, tokens, heads, size],
        _ => vec![batch, tokens, heads * size],
    }
}

const PADDED_LAYOUTS: [i64; 3] = [MIE_LAYOUT_BNSD, MIE_LAYOUT_BSND, MIE_LAYOUT_BSH];

fn estimate(d: &mut Draw) -> mie_sparse_block_estimate_args {
    let (dtype, input_layout, causal) = (d.half(), d.pick(&PADDED_LAYOUTS), d.flag());
    // Its tiling walks every block of every head, so at most one of these is large.
    let most = d.pick(&[[1, 1, 1], [2, 8, 4], [1, 40, 1], [300, 2, 1], [1, 300, 1], [1, 2, 130]]);
    let [batch, key_heads, group] = most.map(|most| d.size(&[most]));
    let (size, any_keys) = (d.size(&[64, 128, 128, 512, 1024, 4096]), d.size(&[128, 1280, 4096, 131_072]));
    let keys = d.limited(&[any_keys], &[131_073, 200_000]);
    let key_lengths = d.lengths(batch, keys);
    let queries = if causal == 1 { keys } else { d.size(&[1, keys, 300_000]) };
    let query_lengths = if causal == 1 { key_lengths } else { d.lengths(batch, queries) };
    mie_sparse_block_estimate_args {
        query: d.m.random(dtype, &block_shape(input_layout, [batch, key_heads * group, queries, size])),
        key: d.m.random(dtype, &block_shape(input_layout, [batch, key_heads, keys, size])),
        actual_seq_lengths: query_lengths.0,
        actual_seq_lengths_count: query_lengths.1,
        actual_seq_lengths_kv: key_lengths.0,
        actual_seq_lengths_kv_count: key_lengths.1,
        input_layout,
        stride: d.limited(&[8], &[4, 16]),
        sparse_size: d.limited(&[128], &[64, 256]),
        num_heads: key_heads * group,
        num_key_value_heads: key_heads,
        scale_value: d.pick(&[0.01, 1.0, 0.0, -1.0]),
        threshold: d.pick(&[0.0, 0.85, 1.0, 2.0]),
        causal,
        keep_sink: d.flag(),
        keep_recent: d.flag(),
        row_sparse: d.limited(&[0.1, 0.5, 1.0, 2.0], &[0.0005, 0.09]),
        ..defaults()
    }
}

fn ada(d: &mut Draw) -> mie_ada_block_sparse_attention_args {
    let (dtype, input_layout) = (d.half(), d.pick(&PADDED_LAYOUTS));
    let (any_batch, any_size) = (d.size(&[1, 2, 8, 129, 1000]), d.size(&[64, 128, 128, 240]));
    let (batch, size) = (d.limited(&[any_batch], &[65_535, 65_536, 65_537]), d.limited(&[any_size], &[241, 256]));
    let any_heads = d.size(&[2, 40, 256]);
    let (key_heads, group) = d.limited(
        &[(any_heads, 1), (any_heads, 1), (2, 4), (4, 64), (1, 65), (1, 67), (2, 128), (1, any_heads)],
        &[(257, 1), (5, 64)],
    );
    let [queries, keys] = [(); 2].map(|()| d.size(&[1, 128, 4096, 75_600, if batch > 1000 { 128 } else { 1 << 21 }]));
    let (heads, block) = (key_heads * group, d.limited(&[128], &[64, 256]));
    let [rows, columns] = [queries, keys].map(|tokens| (tokens + block - 1) / block);
    let (columns, mask_dtype) = (d.pick(&[columns, columns + 1, (columns + 31) / 32 * 32]), d.pick(&[I8, BOOL]));
    let (query_lengths, key_lengths) = (d.lengths(batch, queries), d.lengths(batch, keys));
    mie_ada_block_sparse_attention_args {
        query: d.m.random(dtype, &block_shape(input_layout, [batch, heads, queries, size])),
        key: d.m.random(dtype, &block_shape(input_layout, [batch, key_heads, keys, size])),
        value: d.m.random(dtype, &block_shape(input_layout, [batch, key_heads, keys, size])),
        sparse_mask: d.m.random(mask_dtype, &[batch, heads, rows, columns]),
        sparse_count_table: d.m.random(I32, &[batch, heads, rows]),
        input_layout,
        sparse_size: block,
        num_heads: heads,
        num_key_value_heads: key_heads,
        scale_value: d.pick(&[0.09, 1.0, 0.0, -1.0]),
        causal: d.flag(),
        inner_precise: d.pick(&[0, 1, 2, 3]),
        pre_tokens: d.pick(&[214_748_647, 214_748_647, queries - 1, i64::MAX]),
        next_tokens: d.pick(&[0, 0, keys - 1, i64::MAX]),
        actual_seq_lengths: query_lengths.0,
        actual_seq_lengths_count: query_lengths.1,
        actual_seq_lengths_kv: key_lengths.0,
        actual_seq_lengths_kv_count: key_lengths.1,
        ..defaults()
    }
}

/// A call that reaches `entry`, unless it is refused or another version serves it.
pub fn draw(entry: &'static str, seed: u64) -> Case {
    macro_rules! seeded {
        ($($name:literal: $arguments:expr),+ $(,)?) => {
            match entry {
                $($name => case(entry, move |m| $arguments(&mut Draw { rng: Rng::with_seed(seed), m })),)+
                _ => panic!("nothing draws a call of {entry}"),
            }
        };
    }
    seeded!(
        "LightningIndexer": indexer,
        "QuantLightningIndexer": |d| quantised_indexer(d, &[1]),
        "QuantLightningIndexerV2": |d| quantised_indexer(d, &[2, 4, 4, 4, 128, 3]),
        "SparseFlashAttention": sparse_flash,
        "KvQuantSparseFlashAttention": quantised_flash,
        "SparseFlashMla": window,
        "MoeInitRoutingV3": experts,
        "BlockSparseAttention": block_sparse,
        "LaserAttention": laser,
        "LaPreprocess": laser_preprocess,
        "SparseBlockEstimate": estimate,
        "AdaBlockSparseAttention": ada,
    )
}
