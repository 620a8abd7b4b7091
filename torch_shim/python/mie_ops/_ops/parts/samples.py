"""Helpers for the self-test's calls."""

from typing import Any

import torch

Arguments = dict[str, Any]


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape).to(dtype)


def ints(*values: Any, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype)


def pages(batch: int, pages: int) -> torch.Tensor:
    return torch.randperm(batch * pages, dtype=torch.int32).view(batch, pages)


def picks(tokens: int, keys: int, count: int) -> torch.Tensor:
    return torch.rand(tokens, 1, keys).argsort(-1)[..., :count].int()


def qkv(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Arguments:
    return {name: normal(*shape, dtype=dtype) for name in ("query", "key", "value")}


def indexer_inputs(queries: tuple[int, ...], keys: tuple[int, ...]) -> Arguments:
    """Small integers make the scores exact, so that rounding decides no selection."""
    shapes = {"query": (*queries, 64, 128), "key": (*keys, 1, 128), "weights": (*queries, 64)}
    return {name: torch.randint(-2, 3, shape).bfloat16() for name, shape in shapes.items()}


def attended() -> tuple[Arguments, torch.Tensor]:
    """A sparse flash call with its statistics, and its output."""
    call = {"query": normal(1, 2, 32, 512), "key": normal(1, 1030, 1, 512), "scale_value": 1 / 24}
    call |= {"query_rope": normal(1, 2, 32, 64), "key_rope": normal(1, 1030, 1, 64)}
    call |= {"sparse_indices": picks(2, 1029, 1024)[None]}
    out, maxima, sums = torch.ops.mie_ops.npu_sparse_flash_attention(**call, value=call["key"], return_softmax_lse=True)
    return call | {"softmax_max": maxima, "softmax_sum": sums}, out
