"""Valid calls of the DeepSeek operators. Keywords that a builder does not know go to the operator."""

import math

import torch

from references.layouts import cdiv
from support.call import Call
from support.packing import JUNK, LENGTHS, Packing, packings, randn

LAYOUT_PAIRS = [("BSND", "BSND"), ("TND", "TND"), ("BSND", "PA_BSND"), ("TND", "PA_BSND")]


def index_lists(queries, stored, lists, top_k=None, skip_holes=None):
    """Shuffled picks among each sequence's `stored` entries, visible or not, then -1, then junk if a -1 ends them.

    A sequence's last query has as many as fit, and the others have any number.
    """
    top_k = max(stored, default=0) + 2 if top_k is None else top_k
    parts, tail = [], JUNK if skip_holes is False else -1
    for tokens, count, source in zip(queries.lengths, stored, queries.generators("indices"), strict=True):
        most = min(count, top_k)
        picks = torch.rand(tokens, lists, count, generator=source).argsort()[..., :most]
        used = torch.randint(most + 1, (tokens, lists, 1), generator=source)
        used[-1:] = most
        picks, slots = torch.nn.functional.pad(picks, (0, top_k - most)), torch.arange(top_k)
        parts.append(picks.masked_fill(slots == used, -1).masked_fill(slots > used, tail))
    return queries.pack(parts, (lists, top_k), torch.int32, JUNK)


def _indexer_inputs(queries, keys, dtype, heads, key_heads, size):
    return {
        "query": queries.random("query", heads, size, dtype=dtype),
        "key": keys.random("key", key_heads, size, dtype=dtype),
        "weights": queries.random("weights", heads, dtype=dtype),
        "actual_seq_lengths_query": queries.length_tensor(),
        "actual_seq_lengths_key": keys.length_tensor(),
    }


def indexer(
    lengths=LENGTHS, dtype=torch.bfloat16, heads=4, key_heads=1, size=24, layouts=("BSND", "BSND"), page=16, spare=2,
    top_k=20, name="lightning_indexer", **rest,
):  # fmt: skip
    queries, keys = packings(lengths, *layouts, spare, page)
    arguments = _indexer_inputs(queries, keys, dtype, heads, key_heads, size)
    arguments["sparse_count" if name == "lightning_indexer" else "selected_count"] = top_k
    if rest.get("cmp_ratio", 1) > 1:
        arguments["cmp_residual"] = (torch.tensor(keys.lengths) % rest["cmp_ratio"]).int()
    layouts = {"layout_query": layouts[0], "layout_key": layouts[1], "block_table": keys.table}
    return Call(name, queries.take_each, **arguments | layouts | rest)


def indexer_grad(
    lengths=LENGTHS, dtype=torch.bfloat16, heads=4, key_heads=1, size=24, layout="BSND", spare=2, top_k=None, **rest
):
    queries, keys = packings(lengths, layout, spare=spare)
    indices = index_lists(queries, keys.lengths, key_heads, top_k)
    parts = [
        torch.randn(tokens, key_heads, count, generator=source)
        for tokens, count, source in zip(queries.lengths, keys.lengths, queries.generators("dy"), strict=True)
    ]
    parts = [torch.nn.functional.pad(part, (0, indices.shape[-1] - part.shape[-1])) for part in parts]
    dy = queries.pack(parts, indices.shape[-2:], dtype).masked_fill(indices < 0, math.nan)

    def sequence(outputs, item):
        return [side.take(output, item) for side, output in zip((queries, keys, queries), outputs, strict=True)]

    arguments = _indexer_inputs(queries, keys, dtype, heads, key_heads, size)
    return Call("lightning_indexer_grad", sequence, **arguments, dy=dy, sparse_indices=indices, layout=layout, **rest)


def _window_inputs(queries, keys, dtype, heads, size):
    return {
        "q": queries.random("query", heads, size, dtype=dtype),
        "ori_block_table": keys.table,
        "ori_kv": keys.random("key", 1, size, dtype=dtype),
        "seqused_kv": keys.length_tensor(),
        "sinks": randn(heads),
        "win_size": 37,
        "cu_seqlens_q": queries.offset_tensor(),
    }


def window(lengths=LENGTHS, dtype=torch.bfloat16, heads=4, size=24, page=16, spare=2, **rest):
    queries, keys = packings(lengths, "TND", "PA_BSND", spare, page)
    arguments = _window_inputs(queries, keys, dtype, heads, size) | {"mask": None}
    return Call("sliding_window_attention", queries.take_each, **arguments | rest)


def sparse_window(
    lengths=LENGTHS, dtype=torch.bfloat16, heads=4, size=24, page=16, cmp_page=5, spare=2, cmp_ratio=4, picks=True,
    top_k=None, **rest,
):  # fmt: skip
    queries, keys = packings(lengths, "TND", "PA_BSND", spare, page)
    compressed = Packing("PA_BSND", [length // cmp_ratio for length in keys.lengths], lengths, page=cmp_page)
    lists = index_lists(queries, compressed.lengths, 1, top_k, rest.get("skip_holes"))
    arguments = _window_inputs(queries, keys, dtype, heads, size) | {
        "cmp_block_table": compressed.table,
        "cmp_kv": compressed.random("compressed", 1, size, dtype=dtype),
        "cmp_ratio": cmp_ratio,
        "cmp_sparse_indices": lists if picks else None,
    }
    return Call("sparse_window_attention", queries.take_each, **arguments | rest)


def sparse_flash(
    lengths=LENGTHS, dtype=torch.bfloat16, heads=4, key_heads=1, size=24, layouts=("BSND", "BSND"), page=16, spare=2,
    value_size=None, shared_value=False, rope=0, block=1, lists=None, top_k=None, with_sinks=False, **rest,
):  # fmt: skip
    queries, keys = packings(lengths, *layouts, spare, page)
    key = keys.random("key", key_heads, size, dtype=dtype)
    value = key[..., :value_size] if shared_value else keys.random("value", key_heads, value_size or size, dtype=dtype)
    blocks = [cdiv(length, block) for length in keys.lengths]
    arguments = {
        "query": queries.random("query", heads, size, dtype=dtype),
        "key": key,
        "value": value,
        "sparse_indices": index_lists(queries, blocks, lists or key_heads, top_k, rest.get("skip_holes")),
        "scale_value": (size + rope) ** -0.5,
        "block_table": keys.table,
        "actual_seq_lengths_query": queries.length_tensor(),
        "actual_seq_lengths_kv": keys.length_tensor(),
        "query_rope": queries.random("query rope", heads, rope, dtype=dtype) if rope else None,
        "key_rope": keys.random("key rope", key_heads, rope, dtype=dtype) if rope else None,
        "sparse_block_size": block,
        "layout_query": layouts[0],
        "layout_kv": layouts[1],
        "return_softmax_lse": True,
        "sinks": randn(heads) if with_sinks else None,
    }

    def sequence(outputs, item):
        return queries.take_each([outputs[0], *(x.transpose(-3, -2) for x in outputs[1:])], item)

    return Call("npu_sparse_flash_attention", sequence, **arguments | rest)
