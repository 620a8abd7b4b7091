"""What a workload is, and the helpers that build one."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import mie_ops  # noqa: F401 (registers the operators)

ops = torch.ops.mie_ops


def close(ours: Tensor, peer: Tensor) -> bool:
    """Loose, since some PyTorch forms round every step to bf16. The tests hold the operators to float64."""
    ours, peer = ours.float().flatten(), peer.float().flatten()
    return bool((ours - peer).norm() <= 0.02 * peer.norm())


@dataclass
class Workload:
    shape: str
    ours: Callable[[], Tensor]
    peers: dict[str, Callable[[], Tensor]]
    compiled_peers: dict[str, Callable[[], Tensor]] = field(default_factory=dict)
    flops: float = 0  # masked and padded positions do not count
    read: int = 0  # bytes of cold weights: reading them once is the limit if it takes longer than the flops
    copied: Tensor | None = None  # for memory-bound work: the limit is one copy of this tensor
    agree: Callable[[Tensor, Tensor], bool] = close


def compiled(function: Callable[..., Any], dynamic: bool = False) -> Callable[..., Any]:
    """`torch.compile`, put off until the first call so that building a workload does not load the compiler."""
    build = functools.cache(lambda: torch.compile(function, dynamic=dynamic))
    return lambda *args, **kwargs: build()(*args, **kwargs)


def rand(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape).to(dtype)


def ints(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)
