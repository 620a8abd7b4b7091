"""Valid calls of the backward passes and the indexer's losses. What they take from a forward, ours has made."""

import math

import torch

from references.gradients import joined, visible
from references.layouts import by_head
from support.caches import sparse_mla
from support.call import Call
from support.deepseek import sparse_flash
from support.diffusion import attention, block_sparse
from support.packing import LENGTHS, packings, uniform_packings


def _d_out(queries, out):
    heads = out.shape[1 if queries.layout == "BNSD" else -2]
    return queries.random("d_out", heads, out.shape[-1], dtype=out.dtype)


def _d_lse(queries, statistic):
    """For statistics that are `[.., key heads, tokens, group]`."""
    row = statistic.shape[-3], statistic.shape[-1]
    return queries.random("d_lse", *row, dtype=torch.float32).transpose(-3, -2).contiguous()


def _taking(*sides):
    """For outputs that lie as these sides do. Empty ones belong to no sequence."""

    def sequence(outputs, item):
        return [side.take(x, item) for side, x in zip(sides, outputs, strict=False) if side and x.ndim > 1]

    return sequence


def sparse_flash_grad(lengths=LENGTHS, layout="BSND", spare=2, merged=False, through_lse=False, **options):
    """With `merged`, the key is the value, and that is not passed."""
    forward = sparse_flash(lengths, layouts=(layout, layout), spare=spare, **{"shared_value": merged} | options)
    (queries, keys), (out, maxima, sums) = packings(lengths, layout, spare=spare), forward.run()
    names = "query key value sparse_indices scale_value sparse_block_size query_rope key_rope sparse_mode skip_holes"
    arguments = {name: forward.arguments[name] for name in [*names.split(), "sinks"] if name in forward.arguments}
    arguments |= {
        "actual_seq_qlen": forward.actual_seq_lengths_query,
        "actual_seq_kvlen": forward.actual_seq_lengths_kv,
    }
    arguments |= {
        "d_out": _d_out(queries, out),
        "out": out,
        "softmax_max": maxima,
        "softmax_sum": sums,
        "layout": layout,
        "d_lse": _d_lse(queries, sums) if through_lse else None,
    }
    call = Call("npu_sparse_flash_attention_grad", _taking(queries, keys, keys, queries, keys), **arguments)
    return call.but(value=None) if merged else call


def sparse_mla_grad(lengths=LENGTHS, layout="BSND", spare=2, through_lse=False, **options):
    forward = sparse_mla(lengths, layouts=(layout, layout), spare=spare, **options)
    (queries, keys), (out, lse) = packings(lengths, layout, spare=spare), forward.run()
    skipped = ("ori_block_table", "cmp_block_table", "return_softmax_lse")
    arguments = {name: value for name, value in forward.arguments.items() if name not in skipped}
    saved = {"dout": _d_out(queries, out), "attn_out": out, "softmax_lse": lse}
    saved["d_lse"] = _d_lse(queries, lse) if through_lse else None
    return Call("sparse_flash_mla_grad", _taking(queries, keys), **arguments, **saved)


def block_sparse_backward(lengths=LENGTHS, layout="BNSD", spare=2, through_lse=False, **options):
    spare = 0 if layout == "TND" else spare
    forward = block_sparse(lengths, layout=layout, spare=spare, **options)
    (queries, keys), (out, lse) = packings(lengths, layout, spare=spare), forward.run()
    saved = {"d_out": _d_out(queries, out), "attention_out": out, "softmax_lse": lse}
    saved["d_lse"] = _d_out(queries, lse) if through_lse else None
    return Call("npu_block_sparse_attention_backward", _taking(queries, keys, keys), **forward.arguments, **saved)


def attention_backward(lengths=LENGTHS, through_lse=False, **options):
    forward = attention(lengths, **options)
    (queries, keys), (out, statistics) = uniform_packings(lengths, "BNSD"), forward.but(unrounded=True).run()
    saved = {"d_out": _d_out(queries, out).to(forward.query.dtype), "out": out, "statistics": statistics}
    saved["d_lse"] = _d_out(queries, statistics)[..., 0] if through_lse else None
    return Call("attention_backward", _taking(queries, keys, keys), **saved, **forward.arguments)


def _with_indexer(name, arguments, sides, index_heads, index_size):
    (queries, keys), dtype = sides, arguments["query"].dtype
    size = index_size or arguments["query"].shape[-1]
    indexer = {
        "query_index": queries.random("index query", index_heads, size, dtype=dtype),
        "key_index": keys.random("index key", 1, size, dtype=dtype),
        "weights": queries.random("weights", index_heads, dtype=dtype) * size**-0.5,
        "actual_seq_qlen": queries.length_tensor().tolist(),
        "actual_seq_klen": keys.length_tensor().tolist(),
        "layout": queries.layout,
    }
    return Call(name, _taking(queries, keys, queries), **arguments | indexer)


def sparse_kl_loss(lengths=LENGTHS, layout="BSND", spare=2, index_heads=3, index_size=None, **options):
    forward = sparse_flash(lengths, layouts=(layout, layout), spare=spare, lists=1, **options)
    names = "query key sparse_indices scale_value query_rope key_rope sinks sparse_mode skip_holes"
    arguments = {name: forward.arguments[name] for name in names.split() if name in forward.arguments}
    arguments |= dict(zip(("softmax_max", "softmax_sum"), forward.run()[1:], strict=True))
    sides = packings(lengths, layout, spare=spare)
    return _with_indexer("npu_sparse_lightning_indexer_grad_kl_loss", arguments, sides, index_heads, index_size)


def dense_kl_loss(
    lengths=LENGTHS, dtype=torch.bfloat16, heads=4, key_heads=None, size=24, layout="BSND", spare=2, rope=0,
    index_heads=3, index_size=None, statistics=False, sparse_mode=3,
):  # fmt: skip
    sides, key_heads, scale = packings(lengths, layout, spare=spare), key_heads or heads, (size + rope) ** -0.5
    arguments = {"scale_value": scale, "sparse_mode": sparse_mode}
    arguments |= dict.fromkeys(["softmax_max", "softmax_sum", "softmax_max_index", "softmax_sum_index"])
    for name, side, count in zip(("query", "key"), sides, (heads, key_heads), strict=True):
        arguments[name] = side.random(name, count, size, dtype=dtype)
        arguments[f"{name}_rope"] = side.random(f"{name} rope", count, rope, dtype=dtype) if rope else None
    if statistics:
        rows, parts = [joined(arguments[name], arguments[f"{name}_rope"]) for name in ("query", "key")], []
        for item, pair in enumerate(lengths):
            query, key = (by_head(side.take(x, item), heads) for side, x in zip(sides, rows, strict=True))
            logits = (scale * query @ key.mT).masked_fill(~visible(*pair, sparse_mode), -math.inf)
            parts.append(logits.logsumexp(-1).T.unflatten(1, (key_heads, heads // key_heads)))
        lse = sides[0].pack(parts, (key_heads, heads // key_heads), torch.float32).transpose(-3, -2).contiguous()
        arguments |= {"softmax_max": lse - 1, "softmax_sum": torch.full_like(lse, math.e)}
    return _with_indexer("npu_dense_lightning_indexer_grad_kl_loss", arguments, sides, index_heads, index_size)
