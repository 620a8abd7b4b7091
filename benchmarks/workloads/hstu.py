"""HSTU attention over jagged histories."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from workloads.common import Workload, compiled, ints, ops, rand

ALPHA = 0.125


def short_attention(histories: int, longest: int, heads: int, dim: int) -> Workload:
    """Causal. PyTorch pads histories of like length to one batch."""
    lengths = torch.randint(1, longest + 1, (histories,))
    q, k, v = (rand(int(lengths.sum()), heads, dim) for _ in range(3))
    offsets = F.pad(lengths.cumsum(0), (1, 0)).int()
    batches = []
    for members in lengths.argsort().split(16):
        positions = torch.arange(int(lengths[members].max()))
        batches.append(((offsets[members, None] + positions).clamp(max=len(q) - 1), positions < lengths[members, None]))

    def padded(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2).float().contiguous() for x in (q, k, v))
        return (F.silu(q @ k.mT * ALPHA).tril() @ v / longest).transpose(1, 2).bfloat16()

    def peer(step: Callable[..., Tensor]) -> Tensor:
        out = torch.empty_like(q)
        for rows, real in batches:
            out[rows[real]] = step(q[rows], k[rows], v[rows])[real]
        return out

    compiled_padded = compiled(padded, dynamic=True)
    return Workload(
        f"{histories} causal histories of 1 to {longest}, {heads} heads of {dim}",
        lambda: ops.hstu_attention(q, k, v, offsets, offsets, longest, longest, None, None, ALPHA, 0.0, True),
        {"padded": lambda: peer(padded)},
        {"compiled": lambda: peer(compiled_padded)},
        flops=2 * heads * dim * int((lengths * (lengths + 1)).sum()),
    )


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
