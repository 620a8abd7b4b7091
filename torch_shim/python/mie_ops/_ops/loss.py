"""The indexer's two losses. Each is a sum over heads and the batch, so neither has a split."""

from collections.abc import Iterable
from types import SimpleNamespace

import torch
from torch import Tensor

from mie_ops._ops.parts.casts import Products, Several
from mie_ops._ops.parts.gradients import Gradient, Recorded, Run, Tensors, is_on_cpu
from mie_ops._ops.parts.samples import Arguments, attended, indexer_inputs, normal
from mie_ops._ops.parts.shapes import Outputs
from mie_ops._ops.record import Record


def _kl_loss_fake(a: SimpleNamespace) -> Outputs:
    dtype = torch.float32 if a.unrounded else None
    gradients = (x.new_empty(x.shape, dtype=dtype) for x in (a.query_index, a.key_index, a.weights))
    return *gradients, a.query.new_empty(1, dtype=torch.float32)


def _rounded_like_indexer(a: SimpleNamespace, gradients: Iterable[Tensor]) -> Tensors:
    return tuple(x.to(like.dtype) for x, like in zip(gradients, (a.query_index, a.key_index, a.weights), strict=True))


def _kl_forward(a: SimpleNamespace, run: Run) -> Recorded:
    """The gradients of a sum over tokens may lie outside f16 until the loss's own factor has been applied."""
    *gradients, loss = run(unrounded=a.unrounded or is_on_cpu(a.query))
    shown = tuple(gradients) if a.unrounded else _rounded_like_indexer(a, gradients)
    return Recorded((*shown, loss), tuple(gradients), shown)


_GRADIENT = Gradient(
    of=("query_index", "key_index", "weights"),
    forward=_kl_forward,
    backward=lambda a, saved, grads, _: _rounded_like_indexer(a, (x * grads[3] for x in saved)),
    detached=("softmax_max", "softmax_sum"),
    reads_constants=True,
)


def _trained_indexer(queries: int, keys: int) -> Arguments:
    """Small integers keep rounding from opening or closing a ReLU."""
    query, key, _ = indexer_inputs((1, queries), (1, keys)).values()
    return {"query_index": query[:, :, :8].contiguous(), "key_index": key, "weights": normal(1, queries, 8) / 32}


def _dense_kl_loss_sample() -> Arguments:
    query, key = normal(1, 8, 32, 128), normal(1, 24, 32, 128)
    scores = torch.einsum("bqnd,bknd->bnqk", query.float(), key.float()) / 12 + torch.full((8, 24), -torch.inf).triu(17)
    maxima = scores.amax(-1, keepdim=True)
    statistics = {"softmax_max": maxima, "softmax_sum": (scores - maxima).exp().sum(-1, keepdim=True)}
    rest = {"softmax_max_index": None, "softmax_sum_index": None, "scale_value": 1 / 12}
    return {"query": query, "key": key} | _trained_indexer(8, 24) | statistics | rest


_CASTS = Several(
    (Products(("query", "key", "query_rope", "key_rope")), Products(("query_index", "key_index"), ("weights",)))
)

RECORDS = {
    "npu_sparse_lightning_indexer_grad_kl_loss": Record(
        _kl_loss_fake, _CASTS, gradient=_GRADIENT, sample=lambda: attended()[0] | _trained_indexer(2, 1030)
    ),
    "npu_dense_lightning_indexer_grad_kl_loss": Record(
        _kl_loss_fake, _CASTS, gradient=_GRADIENT, sample=_dense_kl_loss_sample
    ),
}
