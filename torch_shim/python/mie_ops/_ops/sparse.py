"""Sparse flash attention and its gradient."""

from types import SimpleNamespace

import torch
from torch import Tensor

from mie_ops._ops.parts.casts import Products
from mie_ops._ops.parts.gradients import (
    Gradient,
    Results,
    Tensors,
    stored_obstacle,
    through_sums,
    upstream,
    with_statistics,
)
from mie_ops._ops.parts.samples import Arguments, attended, ints, normal, pages, picks
from mie_ops._ops.parts.shapes import Outputs, like_each
from mie_ops._ops.parts.splits import Split, along, by_heads
from mie_ops._ops.record import Record


def _sparse_flash_fake(a: SimpleNamespace) -> Outputs:
    *batch, tokens, heads, _ = a.query.shape
    key_heads = a.key.shape[-2]
    shape = (*batch, key_heads, tokens, heads // key_heads) if a.return_softmax_lse else (0,)
    statistics = (a.query.new_empty(shape, dtype=torch.float32) for _ in range(2))
    return a.query.new_empty(*a.query.shape[:-1], (a.query if a.kv_format else a.value).shape[-1]), *statistics


def _sparse_flash_splits(a: SimpleNamespace) -> list[Split]:
    def outputs(axis: int, statistics: int) -> tuple[int | None, ...]:
        return axis, *[statistics if a.return_softmax_lse else None] * 2

    queries, keys = (
        ("query", "query_rope", "sparse_indices"),
        ("key", "value", "key_rope", "key_dequant_scale", "value_dequant_scale"),
    )
    heads, key_heads = a.query.shape[-2], a.key.shape[-2]
    by_head = outputs(-2, -1 if key_heads == 1 else -3)
    splits = [by_heads(heads, key_heads, along(-2, *queries) | {"sinks": 0}, along(a.key.ndim - 2, *keys), by_head)]
    if a.layout_query == "BSND":
        lengths = ("actual_seq_lengths_query", "actual_seq_lengths_kv")
        stored = keys if a.block_table is None else ("block_table",)
        splits.append(Split(a.query.shape[0], along(0, *queries, *stored, *lengths), outputs(0, 0)))
    return splits


def _sparse_flash_grad_splits(a: SimpleNamespace) -> list[Split]:
    def outputs(axis: int) -> tuple[int | None, ...]:
        return tuple(None if getattr(a, name) is None else axis for name in inputs)

    inputs, statistics = ("query", "key", "value", "query_rope", "key_rope"), ("softmax_max", "softmax_sum", "d_lse")
    rows = (*inputs, "sparse_indices", "d_out", "out")
    splits = [Split(a.key.shape[-2], along(-2, *rows) | along(-3, *statistics) | {"sinks": 0}, outputs(-2))]
    if a.query.ndim == 4:
        lengths = ("actual_seq_qlen", "actual_seq_kvlen")
        splits.append(Split(a.query.shape[0], along(0, *rows, *statistics, *lengths), outputs(0)))
    return splits


def _sinks_gradient(
    logits: Tensor, grad: Tensor, out: Tensor, maxima: Tensor, sums: Tensor, d_lse: Tensor | None
) -> Tensor:
    """The last three are like sparse flash's statistics. A sum of 0 marks a row with neither key nor sink."""

    def by_head(statistic: Tensor) -> Tensor:
        return statistic.transpose(-3, -2).flatten(-2)

    maxima, sums = by_head(maxima), by_head(sums)
    weights = (logits.float() - maxima).masked_fill(logits == maxima, 0).exp() / sums  # which a sink of +inf needs
    terms = weights * ((0 if d_lse is None else by_head(d_lse)) - (grad.float() * out).sum(-1))
    return terms.masked_fill(sums == 0, 0).sum_to_size(logits.shape).to(logits.dtype)


def _sparse_flash_backward(a: SimpleNamespace, saved: Tensors, grads: Results, wanted: list[str]) -> Results:
    value, d_lse = None if a.value is a.key else a.value, through_sums(grads[2], saved[2])
    d_out, d_lse = upstream(grads[0], d_lse, saved[0], lambda x: x.transpose(-3, -2).flatten(-2)[..., None])
    d_query, d_key, d_value, *d_ropes = torch.ops.mie_ops.npu_sparse_flash_attention_grad(
        a.query, a.key, value, a.sparse_indices, d_out, *saved, a.scale_value, a.sparse_block_size, a.query_rope,
        a.key_rope, a.actual_seq_lengths_query, a.actual_seq_lengths_kv, a.layout_query, a.sparse_mode, a.pre_tokens,
        a.next_tokens, a.attention_mode, a.skip_holes, d_lse, a.sinks,
    )  # fmt: skip
    d_sinks = _sinks_gradient(a.sinks, d_out, saved[0], saved[1], saved[2], d_lse) if "sinks" in wanted else None
    return d_query, d_key, None if value is None else d_value, *d_ropes, d_sinks


def _sparse_flash_sample() -> Arguments:
    key = normal(8, 128, 1, 512)
    tensors = {"query": normal(3, 16, 512), "key": key, "value": key, "sparse_indices": picks(3, 290, 128)}
    rope = {"query_rope": normal(3, 16, 64), "key_rope": normal(8, 128, 1, 64)}
    lengths = {"actual_seq_lengths_query": ints(1, 3), "actual_seq_lengths_kv": ints(500, 300)}
    paging = {"block_table": pages(2, 4), "layout_query": "TND", "layout_kv": "PA_BSND"}
    return tensors | rope | lengths | paging | {"scale_value": 1 / 24, "attention_mode": 2}


def _sparse_flash_grad_sample() -> Arguments:
    call, out = attended()
    return call | {"value": None, "d_out": torch.randn_like(out), "out": out, "sparse_block_size": 1}


_ROWS = ("query", "key", "value", "query_rope", "key_rope")

RECORDS = {
    "npu_sparse_flash_attention": Record(
        _sparse_flash_fake,
        Products(_ROWS, paged=("key", "value", "key_rope"), queries=("query", "query_rope")),
        _sparse_flash_splits,
        Gradient(
            of=(*_ROWS, "sinks"),
            forward=with_statistics(constant=True),
            backward=_sparse_flash_backward,
            obstacle=lambda a: stored_obstacle(a.block_table, "layout_kv is PA_BSND", key=a.key, value=a.value),
            reads_constants=True,
        ),
        sample=_sparse_flash_sample,
    ),
    "npu_sparse_flash_attention_grad": Record(
        lambda a: like_each(a.query, a.key, a.value, a.query_rope, a.key_rope),
        Products(_ROWS, ("d_out", "out")),
        _sparse_flash_grad_splits,
        sample=_sparse_flash_grad_sample,
    ),
}
