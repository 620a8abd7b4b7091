"""Puts `attention` behind PyTorch's own on the CPU.

It replaces the kernel that `scaled_dot_product_attention` reaches last. So autocast, Inductor and PyTorch's backward
pass all still apply, provided that the results have that kernel's strides.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mie_ops import _library, _private
from mie_ops._attention import lse_for_pytorch


class Acceleration:
    """What `accelerate` returns. PyTorch gets its kernel back once every such handle is undone."""

    def undo(self) -> None:
        """Calling it again does nothing."""
        _handles.discard(self)
        if not _handles:
            # A registration lasts as long as its library object.
            _libraries.clear()

    def __enter__(self) -> "Acceleration":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


_handles: set[Acceleration] = set()
_libraries: list[torch.library.Library] = []


def accelerate() -> Acceleration:
    """Runs `torch.nn.functional.scaled_dot_product_attention` on mie_ops, for every model on this process's CPU.

    Calls that PyTorch should serve faster, or alone, still go to it.

    Returns:
        A handle with `undo()`, which is also a context manager.
    """
    if not _libraries and (dtypes := _served_dtypes()):
        op, library = _private.flash_attention(), torch.library.Library("aten", "IMPL")
        kernel = functools.partial(_kernel, dtypes, torch.library.get_kernel(op, "CPU").call_boxed)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl(op, kernel, "CPU", with_keyset=True)
        _libraries.append(library)
    _handles.add(handle := Acceleration())
    return handle


def _served_dtypes() -> set[torch.dtype]:
    """Our other instruction sets have not been timed beside PyTorch, and we have no path for AMX."""
    if not _library.cpu_isa().startswith("avx"):
        return set()
    return {torch.float32} if _private.has_amx() else {torch.float32, torch.bfloat16, torch.float16}


def _is_faster(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool) -> bool:
    """Where a gain was measured, after the 20 to 50 us of this call and the copy that lays the results out."""
    (batch, heads, queries, size), (_, key_heads, keys, _) = query.shape, key.shape
    work, is_f32 = batch * heads * queries * keys * size, query.dtype == torch.float32
    # PyTorch widens 16-bit keys slowly for one query, and reads a key again for each head of its group.
    if queries == 1 and not is_f32:
        return work >= 1 << 18
    if queries <= 16 and heads > key_heads:
        return work >= 1 << 22
    if is_causal or not is_f32:
        return work >= 1 << 23 and size <= 256 and (queries >= 64 or keys <= 128)
    is_biased = mask is not None and mask.ndim == 4 and mask.shape[1] > 1 and mask.stride(1) > 0
    return work >= (1 << 25 if size <= 64 else 1 << 28) and size <= 128 and queries >= 128 and not is_biased


def _kernel(
    dtypes: set[torch.dtype],
    stock: Callable[..., Any],
    keyset: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if (
        query.dtype in dtypes
        and query.ndim == key.ndim == 4
        and not dropout_p
        and _is_faster(query, key, attn_mask, is_causal)
    ):
        try:
            out, lse = torch.ops.mie_ops.attention.default(query, key, value, attn_mask, is_causal, scale)
        except RuntimeError:
            pass  # What we refuse, PyTorch may take, or refuse in its own words.
        else:
            lse = lse if attn_mask is None else lse_for_pytorch(lse)
            (_, heads, queries), like = lse.shape, torch.empty_like(query)
            if queries == 1 and like.is_contiguous():
                return out.as_strided(out.shape, like.stride()), lse.as_strided(lse.shape, (heads, 1, heads))
            lse = torch.empty_strided(lse.shape, (queries * heads, 1, heads), dtype=torch.float32).copy_(lse)
            return out if out.stride() == like.stride() else like.copy_(out), lse
    return stock(keyset, query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)
