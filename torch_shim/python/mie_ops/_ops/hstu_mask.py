"""The gradient of a floating HSTU mask, such as a learned decay.

It is a private operator, because a graph cannot hold a loop over sequences. That loop keeps its memory to one
sequence's scores.
"""

import itertools
from types import SimpleNamespace

import torch
from torch import Tensor

from mie_ops._torch import private
from mie_ops._torch.library import overload


def _visible(a: SimpleNamespace, item: int, queries: int, keys: int) -> Tensor:
    """bool [1, queries, keys]: where the causal rules give a bias any gradient."""
    q, k = (a.q.new_ones(tokens, 1, 1, dtype=torch.float32) for tokens in (queries, keys))
    counts = {name: x[item : item + 1] for name in ("num_context", "num_target") if (x := vars(a)[name]) is not None}
    one_sequence = {
        "grad": q, "q": q, "k": k, "v": k, "max_seqlen_q": queries, "max_seqlen_k": keys, "mask": None, "alpha": 1.0,
        "seq_offset_q": torch.tensor([0, queries]), "seq_offset_k": torch.tensor([0, keys]), "scale": 1.0,
        "rab": q.new_zeros(()).expand(1, 1, queries, keys),
    }  # fmt: skip
    return torch.ops.mie_ops.hstu_attention_backward(**vars(a) | one_sequence | counts)[3][0] != 0


def _products(left: Tensor, right: Tensor) -> Tensor:
    """[Lq, N, D] and [Lk, Nk, D] give f32 [N, Lq, Lk]."""
    return torch.einsum("ingd,jnd->ngij", left.float().unflatten(1, (right.shape[1], -1)), right.float()).flatten(0, 1)


def _mask_gradient(a: SimpleNamespace) -> Tensor:
    total = a.mask.new_zeros(a.mask.shape, dtype=torch.promote_types(a.mask.dtype, torch.float32))
    scale = a.scale or 1 / max(a.max_seqlen_q, 1)
    spans = (itertools.starmap(slice, itertools.pairwise(x.tolist())) for x in (a.seq_offset_q, a.seq_offset_k))
    for item, (rows, keys) in enumerate(zip(*spans, strict=True)):
        scores = _products(a.q[rows], a.k[keys])
        _, height, width = scores.shape
        if a.rab is not None:
            scores += a.rab[item % len(a.rab), :, :height, :width]
        # The clamp gives a bias of -inf its limit, 0.
        terms = torch.nn.functional.silu((a.alpha * scores).clamp_min(-1e3)) * _products(a.grad[rows], a.v[keys])
        if a.causal:
            terms = terms.where(_visible(a, item, height, width), 0)
        part = total[item % len(total), :, :height, :width]
        part.add_(terms.sum_to_size(part.shape), alpha=scale)
    return total.to(a.mask.dtype)


def gradient(a: SimpleNamespace) -> Tensor:
    with torch.autocast(a.grad.device.type, enabled=False):
        return _mask_gradient(a)


def schema() -> str:
    """It takes the arguments of `hstu_attention_backward`."""
    arguments = str(private.schema(overload("hstu_attention_backward"))).partition("(")[2].rpartition(" -> ")[0]
    return f"({arguments} -> Tensor"
