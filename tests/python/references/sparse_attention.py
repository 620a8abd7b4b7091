"""DeepSeek's attention over a window, over the indexer's picks, and over both."""

import math

import torch

from references.expected import Near
from references.layouts import by_head, cdiv, deepseek_rows, deepseek_spans, from_offsets, positions
from references.softmax import Softmax


def listed_counts(indices, keys, skip_holes, block=1):
    """`[..., keys]`: how often each key's block is in a list, which ends at its first -1 unless holes are skipped."""
    blocks, ended = cdiv(keys, block), indices == -1 if skip_holes else (indices == -1).cumsum(-1) > 0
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


def npu_sparse_flash_attention(a):
    query, key = a.query, a.key
    if a.query_rope is not None:
        query, key = torch.cat([query, a.query_rope], dim=-1), torch.cat([key, a.key_rope], dim=-1)
    keys, values = (deepseek_rows(x, a.layout_kv, a.actual_seq_lengths_kv, a.block_table) for x in (key, a.value))
    heads, key_heads = query.shape[-2], key.shape[-2]
    out = Near.filled((*query.shape[:-1], a.value.shape[-1]), query.dtype)
    maximum, total = (Near.filled((*query.shape[:-1], 1), torch.float32) for _ in range(2))
    spans = deepseek_spans(query, a.layout_query, a.actual_seq_lengths_query)
    for span, key, value in zip(spans, keys, values, strict=True):
        limit = positions(len(query[span]), len(key)) + 1 if a.sparse_mode == 3 else torch.tensor([[len(key)]])
        counts = by_head(listed_counts(a.sparse_indices[span], len(key), a.skip_holes, a.sparse_block_size), heads)
        softmax = Softmax(query[span], key, a.scale_value, counts * (torch.arange(len(key)) < limit), a.sinks)
        out[span] = softmax.output(value)
        blank = (softmax.maximum == -math.inf) | ((limit <= 0) & (a.sparse_mode == 3))
        sum_error = softmax.sum * (softmax.log_sum_error + softmax.maximum_error)
        maximum[span] = (x.masked_fill(blank, 0).transpose(0, 1) for x in (softmax.maximum, softmax.maximum_error))
        total[span] = (x.masked_fill(blank, 0).transpose(0, 1) for x in (softmax.sum, sum_error))

    def key_heads_first(x):
        return x[..., 0].unflatten(-1, (key_heads, heads // key_heads)).transpose(-3, -2)

    absent = Near.filled((0,), torch.float32)
    return out, *(x.map(key_heads_first) if a.return_softmax_lse else absent for x in (maximum, total))
