"""HSTU attention over jagged histories."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from workloads.common import Workload, compiled, ints, ops, rand

ALPHA = 0.125


def attention(
    lengths: list[int], causal: bool = False, window: int = 0, *, heads: int, dim: int, backward: bool = False
) -> Workload:
    q, k, v, grad = (rand(sum(lengths), heads, dim) for _ in range(4))
    offsets, most = ints([0, *lengths]).cumsum(0).int(), max(lengths)
    args = (q, k, v, offsets, offsets, most, most, None, None, ALPHA, 0.0, causal, None, None, 1, window)

    def masked(weights: Tensor) -> Tensor:
        weights = weights.triu(-window) if window else weights
        return weights.tril() if causal else weights

    def head(q: Tensor, k: Tensor, v: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
        x = q @ k.mT * ALPHA
        if not backward:
            return (masked(F.silu(x)) @ v / most,)
        gate = x.sigmoid()
        ds = masked((grad @ v.mT) * gate * (1 + x * (1 - gate)) * (ALPHA / most))
        return ds @ k, ds.mT @ q, masked(x * gate / most).mT @ grad

    def peer(step: Callable[..., tuple[Tensor, ...]]) -> Tensor:
        outs = []
        for item in zip(*(t.transpose(0, 1).float().split(lengths, 1) for t in (q, k, v, grad)), strict=True):
            group = 2 if item[0].shape[1] > 256 else heads  # keeps the scores in cache
            outs.append(torch.cat([step(*part)[0] for part in zip(*(t.split(group) for t in item), strict=True)]))
        return torch.cat(outs, 1).transpose(0, 1).bfloat16()

    def scores(n: int) -> float:
        behind = max(n - window - 1, 0) if window else 0
        return (n * (n + 1) - behind * (behind + 1)) / 2 if causal else n * n

    compiled_head = compiled(head, dynamic=True)
    return Workload(
        f"{len(lengths)} histories of {min(lengths)} to {most}, {heads} heads of {dim}",
        (lambda: ops.hstu_attention_backward(grad, *args)[0]) if backward else (lambda: ops.hstu_attention(*args)),
        {"per sequence": lambda: peer(head)},
        {"compiled": lambda: peer(compiled_head)},
        flops=(10 if backward else 4) * heads * dim * sum(map(scores, lengths)),
    )
