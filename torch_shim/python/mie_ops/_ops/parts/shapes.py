"""Helpers for fake kernels."""

from torch import Tensor

Outputs = Tensor | tuple[Tensor, ...] | None


def like(x: Tensor) -> Tensor:
    """Contiguous, unlike `empty_like`."""
    return x.new_empty(x.shape)


def blocks(tokens: int, size: int) -> int:
    return (tokens + size - 1) // size


def like_each(first: Tensor, *others: Tensor | None) -> tuple[Tensor, ...]:
    return tuple(first.new_empty(0) if x is None else like(x) for x in (first, *others))
