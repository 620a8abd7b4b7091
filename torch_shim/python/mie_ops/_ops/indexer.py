"""The lightning indexer and its gradient."""

from types import SimpleNamespace

import torch
from torch import Tensor

from mie_ops._ops.parts.casts import Products
from mie_ops._ops.parts.gradients import Gradient, Recorded, Results, Run, Tensors, is_on_cpu, stored_obstacle
from mie_ops._ops.parts.samples import Arguments, indexer_inputs, ints, pages
from mie_ops._ops.parts.shapes import Outputs, like_each
from mie_ops._ops.parts.splits import Split, along
from mie_ops._ops.record import Record


def _fake_picks(a: SimpleNamespace, count: int) -> Tensor:
    return a.query.new_empty(*a.query.shape[:-2], a.key.shape[-2], count, dtype=torch.int32)


def _lightning_indexer_fake(a: SimpleNamespace) -> Outputs:
    indices = _fake_picks(a, a.sparse_count)
    dtype = torch.float32 if a.key.element_size() == 1 else a.query.dtype
    return indices, a.query.new_empty(indices.shape if a.return_value else 0, dtype=dtype)


def _indexer_splits(a: SimpleNamespace) -> list[Split]:
    def outputs(axis: int) -> tuple[int | None, ...]:
        return (axis, axis if a.return_value else None) if hasattr(a, "return_value") else (axis,)

    # A score sums over the query heads of one key head, so those stay together.
    axis = a.query.ndim - 2
    queries, keys = ("query", "weights", "query_dequant_scale"), ("key", "key_dequant_scale")
    splits = [Split(a.key.shape[-2], along(axis, *queries) | along(a.key.ndim - 2, *keys), outputs(axis))]
    if a.layout_query == "BSND":
        lengths = ("actual_seq_lengths_query", "actual_seq_lengths_key", "cmp_residual")
        stored = keys if a.block_table is None else ("block_table",)
        splits.append(Split(a.query.shape[0], along(0, *queries, *stored, *lengths), outputs(0)))
    return splits


def _indexer_grad_splits(a: SimpleNamespace) -> list[Split]:
    tensors, axis = ("query", "key", "dy", "sparse_indices", "weights"), a.query.ndim - 2
    splits = [Split(a.key.shape[axis], along(axis, *tensors), (axis,) * 3)]
    if a.layout == "BSND":
        lengths = ("actual_seq_lengths_query", "actual_seq_lengths_key")
        splits.append(Split(a.query.shape[0], along(0, *tensors, *lengths), (0, 0, 0)))
    return splits


def _indexer_obstacle(a: SimpleNamespace) -> str | None:
    if obstacle := stored_obstacle(a.block_table, "layout_key is PA_BSND", key=a.key):
        return obstacle
    if not a.return_value:
        return "return_value is false, so there is no gradient"
    if a.cmp_ratio > 1 and not is_on_cpu(a.query):
        # The vendor's kernel counts each row's picks from the lengths alone, and would miss some.
        if a.cmp_residual is not None:
            return "cmp_residual is given, but Ascend has no gradient that takes it"
        if a.sparse_mode == 3 and (tokens := a.query.shape[-3]) > 1 and tokens % a.cmp_ratio:
            return f"query has {tokens} tokens, but Ascend's gradient needs a multiple of cmp_ratio"
    return None


def _indexer_forward(_: SimpleNamespace, run: Run) -> Recorded:
    result = run()
    return Recorded(result, result[:1])


def _indexer_backward(a: SimpleNamespace, saved: Tensors, grads: Results, _: object) -> Results:
    return torch.ops.mie_ops.lightning_indexer_grad(
        a.query, a.key, grads[1], saved[0], a.weights, a.actual_seq_lengths_query, a.actual_seq_lengths_key,
        a.layout_query, a.sparse_mode, a.pre_tokens, a.next_tokens, a.cmp_ratio,
    )  # fmt: skip


def _paged_indexer_sample() -> Arguments:
    lengths = {"actual_seq_lengths_query": ints(1, 3), "actual_seq_lengths_key": ints(2500, 700)}
    return indexer_inputs((3,), (40, 128)) | lengths | {"block_table": pages(2, 20), "layout_query": "TND"}


def _padded_indexer_sample() -> Arguments:
    return indexer_inputs((1, 4), (1, 2304))


def _indexer_grad_sample() -> Arguments:
    forward = _padded_indexer_sample()
    indices, values = torch.ops.mie_ops.lightning_indexer(**forward)
    return forward | {"dy": torch.randn_like(values), "sparse_indices": indices}


_CASTS = Products(("query", "key"), ("weights", "dy"), paged=("key",))

RECORDS = {
    "npu_lightning_indexer": Record(
        lambda a: _fake_picks(a, a.selected_count),
        _CASTS,
        _indexer_splits,
        gives_integers=True,
        sample=_paged_indexer_sample,
    ),
    "lightning_indexer": Record(
        _lightning_indexer_fake,
        _CASTS,
        _indexer_splits,
        Gradient(("query", "key", "weights"), _indexer_backward, _indexer_forward, _indexer_obstacle),
        sample=_padded_indexer_sample,
    ),
    "lightning_indexer_grad": Record(
        lambda a: like_each(a.query, a.key, a.weights), _CASTS, _indexer_grad_splits, sample=_indexer_grad_sample
    ),
}
