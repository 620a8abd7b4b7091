//! The indexer, its gradient, and attention over paged caches.

use mie_ops::{MIE_LAYOUT_BSND, MIE_LAYOUT_PA_BSND, MIE_LAYOUT_TND, MIE_UNSET};

use super::cache::{codes, format, packed, scales, tiles_of};
use super::{offsets, packed_rows};
use crate::draw::{Dims, Draw};
use crate::dtype::{FLOATS, QUANTISED};
use crate::{Array, Case, DType, Size};

/// Whether one sequence may have a page twice.
#[derive(Clone, Copy, PartialEq)]
enum Pages {
    Distinct,
    MayRepeat,
}

/// The queries or the keys of a batch.
struct Side {
    layout: i64,
    /// The sizes before the heads.
    lead: Vec<usize>,
    lengths: Vec<usize>,
    given_lengths: Option<Array>,
    table: Option<Array>,
}

impl Side {
    fn new(draw: &mut Draw, layout: i64, batch: usize, most: usize, pages: Pages) -> Self {
        let is_whole = layout == MIE_LAYOUT_BSND && draw.one_in(3);
        let lengths = if is_whole { vec![most; batch] } else { draw.lengths(batch, most) };
        Self::of_lengths(draw, layout, lengths, most, pages)
    }

    fn of_lengths(draw: &mut Draw, layout: i64, lengths: Vec<usize>, most: usize, pages: Pages) -> Self {
        match layout {
            MIE_LAYOUT_PA_BSND => Self::paged(draw, lengths, pages),
            MIE_LAYOUT_TND => Self::packed(draw, lengths, 1),
            _ => {
                let is_given = lengths.iter().any(|&len| len < most) || draw.one_in(3);
                let given_lengths = is_given.then(|| draw.counts(&lengths));
                Self { layout, lead: vec![lengths.len(), most], lengths, given_lengths, table: None }
            }
        }
    }

    /// The running totals are given from the `first` on.
    fn packed(draw: &mut Draw, lengths: Vec<usize>, first: usize) -> Self {
        let lead = vec![packed_rows(draw, &lengths)];
        let given_lengths = Some(draw.counts(&offsets(&lengths)[first..]));
        Self { layout: MIE_LAYOUT_TND, lead, lengths, given_lengths, table: None }
    }

    /// Pages are shuffled, and now and then shared.
    fn paged(draw: &mut Draw, lengths: Vec<usize>, pages: Pages) -> Self {
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let page_size = draw.piece(longest).min(2 * longest + 2);
        let width = longest.div_ceil(page_size) + draw.rng.usize(..2);
        let needed: usize = lengths.iter().map(|len| len.div_ceil(page_size)).sum();
        let fewest = if pages == Pages::Distinct { longest.div_ceil(page_size) } else { 0 };
        let pages = if draw.one_in(5) { needed.div_ceil(2).max(fewest) } else { needed + draw.rng.usize(..2) };
        let mut order: Vec<i64> = (0..pages as i64).collect();
        draw.rng.shuffle(&mut order);
        let mut next = order.into_iter().cycle();
        let used = lengths.iter().flat_map(|&len| (0..width).map(move |entry| entry * page_size < len));
        let entries = used.map(|used| if used { next.next().expect("there are pages") } else { -1 });
        let (table, given_lengths) = (draw.integers(&[lengths.len(), width], entries), draw.counts(&lengths));
        let lead = vec![pages, page_size];
        Self { layout: MIE_LAYOUT_PA_BSND, lead, lengths, given_lengths: Some(given_lengths), table: Some(table) }
    }

    fn shape(&self, rest: &[usize]) -> Vec<usize> {
        [&self.lead, rest].concat()
    }

    /// For each query token of the tensor, padding too, the value that `per_sequence` has for its sequence.
    fn per_token(&self, per_sequence: &[usize]) -> Vec<usize> {
        let tokens = |item: usize| if self.layout == MIE_LAYOUT_TND { self.lengths[item] } else { self.lead[1] };
        let mut values: Vec<_> = (0..self.lengths.len()).flat_map(|at| vec![per_sequence[at]; tokens(at)]).collect();
        values.resize(self.lead.iter().product(), 0);
        values
    }

    /// `[.., lists, width]` indices below each sequence's `stored`, with repeats, ended or interrupted by -1.
    fn indices(&self, draw: &mut Draw, stored: &[usize], [lists, width]: [usize; 2]) -> Array {
        let mut entries = Vec::new();
        for stored in self.per_token(stored).into_iter().flat_map(|stored| std::iter::repeat_n(stored, lists)) {
            let (end, in_order) = (draw.up_to(width), draw.one_in(4));
            for slot in 0..width {
                let empty = stored == 0 || slot == end || slot > end && !draw.one_in(4);
                entries.push(if empty {
                    -1
                } else {
                    (if in_order { slot % stored } else { draw.rng.usize(..stored) }) as i64
                });
            }
        }
        draw.integers(&self.shape(&[lists, width]), entries)
    }
}

/// Sets `query`, `key` and the query lengths. With `prompt_ratio`, each sequence is a whole prompt, compressed so much.
fn batch(draw: &mut Draw, case: &mut Case, dims: Dims, is_paged: bool, prompt_ratio: Option<usize>) -> [Side; 2] {
    let layout = draw.pick(&[MIE_LAYOUT_BSND, MIE_LAYOUT_TND]);
    let key_layout = if is_paged || (case.has("block_table") && draw.rng.bool()) { MIE_LAYOUT_PA_BSND } else { layout };
    let pages = if case.has("weights") { Pages::Distinct } else { Pages::MayRepeat };
    let query = Side::new(draw, layout, dims.batch, dims.queries, pages);
    let key = match prompt_ratio {
        Some(ratio) => {
            let lengths = query.lengths.iter().map(|len| len / ratio).collect();
            Side::of_lengths(draw, key_layout, lengths, dims.queries / ratio, pages)
        }
        None => Side::new(draw, key_layout, dims.batch, dims.keys, pages),
    };
    case.set("query", draw.floats(&query.shape(&[dims.heads, dims.size])))
        .set("key", draw.floats(&key.shape(&[dims.key_heads, dims.size])))
        .set("actual_seq_lengths_query", query.given_lengths.clone())
        .set("sparse_mode", draw.pick(&[0i64, 3]));
    [query, key]
}

fn weights(draw: &mut Draw, query: &Side, heads: usize) -> Array {
    let (dtype, axes) = (draw.own_or_f32(), draw.rng.usize(1..=2));
    draw.floats_of(dtype, &query.shape(&[heads, 1][..axes]))
}

/// The same work on rows of a format's `size`.
fn widened(dims: Dims, size: usize) -> Dims {
    let keys = (dims.keys * dims.size).div_ceil(size).min(dims.keys);
    Dims {
        key_heads: 1,
        heads: dims.heads / dims.key_heads,
        queries: dims.queries.min(40),
        keys: keys + keys.min(3),
        size,
        ..dims
    }
}

/// Replaces a tensor by quantised values, and sets their scales.
fn quantise(draw: &mut Draw, case: &mut Case, [name, scale]: [&str; 2], dtype: DType, tiles: usize) {
    let shape = case.tensor(name).shape().to_vec();
    case.set(name, codes(draw, dtype, &shape)).set(scale, scales(draw, &shape, tiles));
}

/// How many of `keys` to list or to see.
fn top_k(draw: &mut Draw, keys: usize) -> usize {
    if draw.size == Size::Large { draw.up_to(keys) } else { draw.piece(keys).min(2 * keys + 3) }
}

pub fn indexer(draw: &mut Draw, case: &mut Case) {
    let (dims, format) =
        (draw.dims(), format(draw, &["index_fp8"], MIE_LAYOUT_PA_BSND).filter(|_| case.has("key_format")));
    let dims = format.map_or(dims, |_| widened(dims, 128));
    let ratio = if case.has("cmp_ratio") { draw.pick(&[1, 1, 2, 4, 128]) } else { 1 };
    let is_prompt = (2..dims.queries).contains(&ratio) && draw.rng.bool();
    let [query, key] = batch(draw, case, dims, format.is_some(), is_prompt.then_some(ratio));
    let stored =
        format.map(|_| DType::F8).or(draw.maybe(|draw| draw.pick(QUANTISED)).filter(|_| case.has("key_format")));
    match (format, stored) {
        (Some(format), _) => drop(case.set("key", packed(draw, format, &key.lead)).set("key_format", format.0)),
        (_, Some(dtype)) => quantise(draw, case, ["key", "key_dequant_scale"], dtype, 1),
        _ => {}
    }
    if let Some(dtype) = stored.filter(|_| !draw.one_in(3)) {
        quantise(draw, case, ["query", "query_dequant_scale"], dtype, 1);
    }
    case.set("weights", weights(draw, &query, dims.heads))
        .set("actual_seq_lengths_key", key.given_lengths)
        .set("block_table", key.table)
        .set("layout_query", query.layout)
        .set("layout_key", key.layout);
    let count = draw.piece(dims.keys);
    if case.has("selected_count") {
        case.set("selected_count", count);
        return;
    }
    let is_implied =
        is_prompt || case.int("sparse_mode") == 0 || query.lengths.iter().all(|len| len % ratio == 0 || *len == 1);
    let residuals: Vec<_> = (0..dims.batch).map(|_| draw.rng.usize(..ratio)).collect();
    case.set("sparse_count", count)
        .set("cmp_ratio", ratio)
        .set("cmp_residual", (!is_implied || draw.one_in(3)).then(|| draw.counts(&residuals)))
        .set("return_value", !draw.one_in(4));
}

pub fn indexer_grad(draw: &mut Draw, case: &mut Case) {
    let dims = draw.dims();
    let [query, key] = batch(draw, case, dims, false, None);
    let (count, dy_dtype) = (top_k(draw, dims.keys), draw.own_or_f32());
    let picks = [dims.key_heads, draw.or_empty(count)];
    let tensors = [query.indices(draw, &key.lengths, picks), draw.floats_of(dy_dtype, &query.shape(&picks))];
    for (name, mut tensor) in ["sparse_indices", "dy"].into_iter().zip(tensors) {
        if dims.key_heads == 1 && draw.rng.bool() {
            tensor.geometry.shape.remove(query.lead.len());
            tensor.geometry.strides.remove(query.lead.len());
        }
        case.set(name, tensor);
    }
    case.set("weights", weights(draw, &query, dims.heads))
        .set("actual_seq_lengths_key", key.given_lengths)
        .set("layout", query.layout)
        .set("cmp_ratio", draw.pick(&[1i64, 4]));
}

pub fn sparse_flash(draw: &mut Draw, case: &mut Case) {
    let (dims, format) =
        (draw.dims(), format(draw, &["mla_fp8", "npu_mla"], MIE_LAYOUT_BSND).filter(|_| case.has("kv_format")));
    let dims = format.map_or(dims, |_| widened(dims, 512));
    let [query, key] = batch(draw, case, dims, false, None);
    // Values are the keys, the start of each key, or a tensor of their own.
    let (mut value, value_size) = (case.tensor("key").clone(), draw.extent().min(2 * dims.size));
    match draw.rng.u8(..4) {
        0 | 1 => {}
        2 => value.geometry.shape[key.lead.len() + 1] = value_size.min(dims.size),
        _ => value = draw.floats(&key.shape(&[dims.key_heads, value_size])),
    }
    if draw.rng.bool() {
        let rope = draw.extent().min(dims.size + 1) * usize::from(!draw.one_in(8));
        case.set("query_rope", draw.floats(&query.shape(&[dims.heads, rope])))
            .set("key_rope", draw.floats(&key.shape(&[dims.key_heads, rope])));
    }
    let block = if draw.rng.bool() { 1 } else { draw.piece(dims.keys) };
    let stored: Vec<_> = key.lengths.iter().map(|len| len.div_ceil(block)).collect();
    let count = top_k(draw, dims.keys).div_ceil(block);
    let picks = [draw.pick(&[1, dims.key_heads]), draw.or_empty(count)];
    case.set("value", value);
    if let Some(format) = format {
        let (cache, rope) = (packed(draw, format, &key.lead), format.2.parts[2].1);
        case.set("key", cache.clone()).set("kv_format", format.0).set("key_rope", None);
        case.set("value", draw.rng.bool().then_some(cache))
            .set("query_rope", (rope > 0 || draw.one_in(3)).then(|| draw.floats(&query.shape(&[dims.heads, rope]))));
    } else if case.has("kv_format") && draw.one_in(3) {
        quantise_keys_and_values(draw, case);
    }
    case.set("sparse_indices", query.indices(draw, &stored, picks))
        .set("scale_value", draw.scale(dims.size))
        .set("block_table", key.table)
        .set("actual_seq_lengths_kv", key.given_lengths)
        .set("sparse_block_size", block)
        .set("layout_query", query.layout)
        .set("layout_kv", key.layout)
        .set("attention_mode", draw.pick(&[0i64, 2]))
        .set("return_softmax_lse", draw.rng.bool())
        .set("sinks", draw.maybe(|draw| draw.sinks(dims.heads)))
        .set("skip_holes", draw.pick(&[MIE_UNSET, 0, 1]));
}

fn quantise_keys_and_values(draw: &mut Draw, case: &mut Case) {
    let kind = draw.rng.u8(..6);
    for (name, scale) in [("key", "key_dequant_scale"), ("value", "value_dequant_scale")]
        .into_iter()
        .skip(usize::from(kind == 0))
        .take(if kind == 1 { 1 } else { 2 })
    {
        let (dtype, size) = (draw.pick(QUANTISED), *case.tensor(name).shape().last().expect("rows have a size"));
        let tiles = tiles_of(draw, size);
        quantise(draw, case, [name, scale], dtype, tiles);
    }
    if kind > 2 {
        let [value, scale] = ["key", "key_dequant_scale"].map(|name| case.tensor(name).clone());
        case.set("value", value).set("value_dequant_scale", scale);
    }
}

pub fn sparse_mla(draw: &mut Draw, case: &mut Case) {
    let layout = draw.pick(&[MIE_LAYOUT_BSND, MIE_LAYOUT_TND]);
    let key_layout = if case.has("ori_block_table") && draw.rng.bool() { MIE_LAYOUT_PA_BSND } else { layout };
    let (dims, format) =
        (draw.dims(), format(draw, &["v4_fp8", "npu_v4", "v41_fp8"], key_layout).filter(|_| case.has("kv_format")));
    let Dims { batch, heads, queries, keys, size, .. } = format.map_or(dims, |_| widened(dims, 512));
    // Sets a side's offsets and lengths. The second result has the lengths in use.
    let place = |draw: &mut Draw, case: &mut Case, name: &str, layout, most| {
        let side =
            Side::new(draw, layout, batch, most, if name == "cmp_kv" { Pages::Distinct } else { Pages::MayRepeat });
        let (mut used, mut given) = (side.lengths.clone(), side.given_lengths.clone());
        if layout == MIE_LAYOUT_TND {
            case.set(&format!("cu_seqlens_{name}"), draw.counts(&offsets(&side.lengths)));
            given = draw.maybe(|draw| {
                used.iter_mut().for_each(|len| *len = draw.up_to(*len));
                draw.counts(&used)
            });
        }
        case.set(&format!("seqused_{name}"), given);
        (side, used)
    };
    let ((query, _), ratio) = (place(draw, case, "q", layout, queries), draw.pick(&[1, 2, 4, 4, 128]));
    let has_compressed = !draw.one_in(4);
    for (name, most) in [("ori", keys), ("cmp", keys / ratio + 1)].into_iter().take(1 + usize::from(has_compressed)) {
        let named = |what: &str| format!("{name}_{what}");
        let ((side, stored), is_plain) = (place(draw, case, &named("kv"), key_layout, most), !case.has("kv_format"));
        let values = if is_plain || draw.rng.bool() { size } else { draw.rng.usize(1..=size) };
        let rows = format.map(|format| packed(draw, format, &side.lead));
        case.set(&named("kv"), rows.unwrap_or_else(|| draw.floats(&side.shape(&[1, values]))));
        if format.is_none() && !is_plain {
            let (dtypes, tiles) = ([QUANTISED, FLOATS].map(|all| draw.pick(all)), tiles_of(draw, values));
            if draw.one_in(3) {
                quantise(draw, case, [&named("kv"), &named("scale")], dtypes[0], tiles);
            }
            case.set(
                &named("rope"),
                (values < size).then(|| draw.floats_of(dtypes[1], &side.shape(&[1, size - values]))),
            );
        }
        if let Some(table) = side.table {
            case.set(&named("block_table"), table);
        }
        if draw.one_in(if name == "ori" { 4 } else { 2 }) {
            let (count, shape) = (top_k(draw, most), query.shape(&[1]));
            let lengths: Vec<_> = (0..shape.iter().product()).map(|_| draw.up_to(count) as i64).collect();
            case.set(&named("sparse_indices"), query.indices(draw, &stored, [1, count]))
                .set(&named("topk_length"), draw.maybe(|draw| draw.integers(&shape, lengths)));
        }
    }
    let (mode, residuals): (i64, Vec<_>) =
        (draw.pick(&[0, 3, 4, 4]), (0..batch).map(|_| draw.rng.usize(..ratio)).collect());
    if mode == 4 {
        case.set("ori_win_left", top_k(draw, keys) as i64 - draw.pick(&[1, 1, 2])).set("ori_win_right", 0i64);
    }
    if let Some((name, ..)) = format {
        case.set("kv_format", name);
    }
    let would_leak = mode != 0 && ratio > 1 && has_compressed && case.optional("cmp_sparse_indices").is_none();
    case.set("q", draw.floats(&query.shape(&[heads, size])))
        .set("cmp_residual_kv", draw.maybe(|draw| draw.counts(&residuals)).filter(|_| has_compressed))
        .set("sinks", draw.maybe(|draw| draw.sinks(heads)))
        .set("softmax_scale", draw.scale(size))
        .set("cmp_ratio", ratio)
        .set("ori_mask_mode", mode)
        .set("cmp_mask_mode", if would_leak { 3 } else { draw.pick(&[0i64, 3]) })
        .set("layout_q", layout)
        .set("layout_kv", key_layout)
        .set("return_softmax_lse", draw.rng.bool())
        .set("skip_holes", draw.pick(&[MIE_UNSET, 0, 1]));
}

/// What pypto's `get_mask` makes.
fn window_table(draw: &mut Draw) -> Array {
    let [tokens, heads, block] = [(); 3].map(|()| draw.rng.usize(1..4));
    let row = |row: usize| {
        (0..4 * block).map(move |column| f64::from((block..2 * block).contains(&column.wrapping_sub(row / heads))))
    };
    let flags: Vec<_> = (0..tokens * heads).flat_map(row).collect();
    Array::laid_out(DType::Bool, draw.geometry(&[tokens * heads, 4 * block], false), &flags)
}

pub fn window(draw: &mut Draw, case: &mut Case) {
    let Dims { batch, heads, queries, keys, size, .. } = draw.dims();
    let lengths = draw.lengths(batch, queries);
    let (query, key) =
        (Side::packed(draw, lengths, 0), Side::new(draw, MIE_LAYOUT_PA_BSND, batch, keys, Pages::MayRepeat));
    case.set("q", draw.floats(&query.shape(&[heads, size])))
        .set("ori_kv", draw.floats(&key.shape(&[1, size])))
        .set("ori_block_table", key.table)
        .set("seqused_kv", key.given_lengths)
        .set("sinks", draw.sinks(heads))
        .set("win_size", top_k(draw, keys))
        .set("cu_seqlens_q", query.given_lengths.clone());
    if !case.has("cmp_kv") {
        case.set("mask", draw.maybe(window_table));
        return;
    }
    let ratio = draw.pick(&[1, 2, 2, 4, 4, 128]);
    let compressed = Side::paged(draw, key.lengths.iter().map(|len| len / ratio).collect(), Pages::Distinct);
    let count = top_k(draw, keys / ratio);
    case.set("cmp_kv", draw.floats(&compressed.shape(&[1, size])))
        .set("cmp_block_table", compressed.table)
        .set("cmp_ratio", ratio)
        .set("cmp_sparse_indices", draw.maybe(|draw| query.indices(draw, &compressed.lengths, [1, count])))
        .set("has_scale", draw.rng.bool())
        .set("scale", draw.scale(size))
        .set("skip_holes", draw.pick(&[MIE_UNSET, 0, 1]));
}
