"""DeepSeek's attention over a window, over the indexer's picks, and over both."""

import math

import torch

from references.caches import decoded, views
from references.expected import Near
from references.layouts import by_head, cdiv, deepseek_rows, deepseek_spans, from_offsets, offset_spans, positions
from references.softmax import Softmax


def empty_slots(indices, skip_holes):
    return (indices == -1).cumsum(-1) > 0 if skip_holes is False else indices == -1


def listed_counts(indices, keys, skip_holes, block=1):
    """`[..., keys]`: how often each key's block is in a list."""
    blocks, ended = cdiv(keys, block), empty_slots(indices, skip_holes)
    counts = torch.zeros(*indices.shape[:-1], blocks + 1, dtype=torch.float64)
    counts.scatter_add_(-1, indices.long().masked_fill(ended, blocks), torch.ones(indices.shape, dtype=torch.float64))
    return counts[..., torch.arange(keys) // block]


def windows(a):
    """For each sequence: its span of q, its keys, its queries' positions, and which keys are in their windows."""
    keys = deepseek_rows(a.ori_kv, "PA_BSND", a.seqused_kv, a.ori_block_table)
    for span, key in zip(from_offsets(a.cu_seqlens_q.tolist()), keys, strict=True):
        position = positions(len(a.q[span]), len(key))
        distance = position - torch.arange(len(key))
        yield span, key, position, (distance >= 0) & (distance < a.win_size)


def sliding_window_attention(a):
    out = Near.filled(a.q.shape, a.q.dtype)
    for span, key, _, in_window in windows(a):
        softmax = Softmax(a.q[span], key, a.q.shape[-1] ** -0.5, in_window, a.sinks)
        softmax.round_weights(a.q.dtype)
        out[span] = softmax.output(key)
    return (out,)


def sparse_window_attention(a):
    out = Near.filled(a.q.shape, a.q.dtype)
    scale = a.q.shape[-1] ** -0.5 if a.scale is None else a.scale
    all_compressed = deepseek_rows(a.cmp_kv, "PA_BSND", a.seqused_kv.long() // a.cmp_ratio, a.cmp_block_table)
    for (span, key, position, in_window), compressed in zip(windows(a), all_compressed, strict=True):
        counts = torch.arange(len(compressed)) < (position + 1) // a.cmp_ratio
        if a.cmp_sparse_indices is not None:
            counts = counts * listed_counts(a.cmp_sparse_indices[span][:, 0], len(compressed), a.skip_holes)
        rows = torch.cat([key, compressed])
        out[span] = Softmax(a.q[span], rows, scale, torch.cat([in_window, counts], dim=1), a.sinks).output(rows)
    return (out,)


def mla_rows(a, side):
    """Each sequence's stored rows on one side."""
    cache, scale, rope, table = (getattr(a, f"{side}_{name}") for name in ("kv", "scale", "rope", "block_table"))
    rows = decoded(*(views(cache, a.kv_format) if a.kv_format else (cache, scale, rope)))
    offsets, lengths = getattr(a, f"cu_seqlens_{side}_kv"), getattr(a, f"seqused_{side}_kv")
    if table is not None:
        return deepseek_rows(rows, "PA_BSND", lengths, table)
    return [rows[span] for span in offset_spans(rows, offsets, lengths)]


def mla_sequences(a):
    """For each sequence: its span of q, and for each side its rows and how often each query attends to each."""
    stored = {side: mla_rows(a, side) for side in ("ori", "cmp") if getattr(a, f"{side}_kv") is not None}
    for item, span in enumerate(offset_spans(a.q, a.cu_seqlens_q, a.seqused_q)):
        sides, queries = {}, len(a.q[span])
        for side, rows in stored.items():
            rows, tokens, ratio = rows[item], len(stored["ori"][item]), a.cmp_ratio if side == "cmp" else 1
            if side == "cmp" and a.cmp_residual_kv is not None:
                tokens = len(rows) * ratio + int(a.cmp_residual_kv[item])
            distance = (positions(queries, tokens) + 1) // ratio - 1 - torch.arange(len(rows))
            mode, left = getattr(a, f"{side}_mask_mode"), math.inf if a.ori_win_left < 0 else a.ori_win_left
            counts = ((distance >= 0) | (mode == 0)) & ((distance <= left) | (mode != 4))
            if (indices := getattr(a, f"{side}_sparse_indices")) is not None:
                if (lengths := getattr(a, f"{side}_topk_length")) is not None:
                    indices = indices.masked_fill(torch.arange(indices.shape[-1]) >= lengths[..., None], -1)
                counts = counts * listed_counts(indices[span][:, 0], len(rows), a.skip_holes)
            sides[side] = rows, counts.double()
        yield span, sides


def sparse_flash_mla(a):
    out, lse = Near.filled(a.q.shape, a.q.dtype), Near.filled((*a.q.shape[:-1], 1), torch.float32, -math.inf)
    for span, sides in mla_sequences(a):
        rows, counts = (torch.cat(parts, axis) for axis, parts in enumerate(zip(*sides.values(), strict=True)))
        softmax = Softmax(a.q[span], rows, a.softmax_scale, counts, a.sinks)
        out[span], lse[span] = softmax.output(rows), softmax.log_sum_exp()
    return out, lse.map(lambda x: x[..., 0].unsqueeze(-3)) if a.return_softmax_lse else Near.filled((0,), torch.float32)


def npu_sparse_flash_attention(a):
    parts = views(a.key, a.kv_format, a.query.dtype) if a.kv_format else (a.key, a.key_dequant_scale, a.key_rope)
    key = decoded(*parts[: 2 if a.query_rope is None else 3])
    value = decoded(*parts[:2]) if a.kv_format else decoded(a.value, a.value_dequant_scale)
    query = a.query if a.query_rope is None else torch.cat([a.query, a.query_rope], dim=-1)
    keys, values = (deepseek_rows(x, a.layout_kv, a.actual_seq_lengths_kv, a.block_table) for x in (key, value))
    heads, key_heads = query.shape[-2], key.shape[-2]
    out = Near.filled((*query.shape[:-1], value.shape[-1]), query.dtype)
    terms = Near.filled((*query.shape[:-1], 2), torch.float32)
    spans = deepseek_spans(query, a.layout_query, a.actual_seq_lengths_query)
    for span, key, value in zip(spans, keys, values, strict=True):
        limit = positions(len(query[span]), len(key)) + 1 if a.sparse_mode == 3 else torch.tensor([[len(key)]])
        counts = by_head(listed_counts(a.sparse_indices[span], len(key), a.skip_holes, a.sparse_block_size), heads)
        softmax = Softmax(query[span], key, a.scale_value, counts * (torch.arange(len(key)) < limit), a.sinks)
        out[span] = softmax.output(value)
        terms[span] = (x.masked_fill((limit[..., None] <= 0) & (a.sparse_mode == 3), 0) for x in softmax.terms())

    def statistic(at):
        return terms.map(lambda x: x[..., at].unflatten(-1, (key_heads, heads // key_heads)).transpose(-3, -2))

    return out, *(statistic(at) if a.return_softmax_lse else Near.filled((0,), torch.float32) for at in (0, 1))
