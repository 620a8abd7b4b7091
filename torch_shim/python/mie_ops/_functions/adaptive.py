"""Attention over the blocks that an estimate keeps. B batch, S tokens, N heads, Nk key heads, D head size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mie_ops._functions.dense import dense_attention

_BLOCK = 128
# The estimate samples one score in this many.
_STRIDE = 8
_KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def adaptive_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    threshold: float = 0.9,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    protect: Tensor | slice | Sequence[int] | None = None,
    sparsity: float = 0.0,
) -> Tensor:
    """Approximates `scaled_dot_product_attention` by dropping the blocks of 128 keys that seem to matter least.

    >>> query, key, value = torch.randn(3, 1, 2, 1000, 64)
    >>> adaptive_attention(query, key, value, protect=slice(-77, None)).shape  # the text comes last
    torch.Size([1, 2, 1000, 64])

    Args:
        query, key, value: [B, N, S, D], [B or 1, Nk, Sk, D] and [B or 1, Nk, Sk, Dv], where Nk divides N.
        threshold: the share of its estimated attention that each block of queries keeps. 1 drops nothing.
        attn_mask: as in PyTorch. Only bool padding, [B or 1, 1, 1, Sk], is sparse; with any other, nothing is dropped.
        scale: `D ** -0.5` by default.
        protect: keys that every query sees, as a slice, positions, or bool [Sk] or [B, Sk]. If S is Sk, the queries
            there also see every key. Their whole blocks are protected.
        sparsity: the share of its blocks that each block of queries drops at least, below 1.

    Returns:
        [B, N, S, Dv] in the query's dtype.
    """
    _check(query, key, value, threshold, sparsity)
    batch, keys, dtype = query.shape[0], key.shape[2], query.dtype
    protected = None if protect is None else _flags(protect, batch, keys, key.device)
    is_widened = not (dtype == key.dtype == value.dtype and dtype in _KERNEL_DTYPES)
    if is_widened:
        query, key, value = query.float(), key.float(), value.float()
        attn_mask = attn_mask.float() if attn_mask is not None and attn_mask.is_floating_point() else attn_mask
    if (threshold == 1 and sparsity == 0) or not (attn_mask is None or is_padding_mask(attn_mask)):
        out = dense_attention(query, key, value, scale, attn_mask)
    else:
        real = None if attn_mask is None else _real_keys(attn_mask, batch, keys)
        out = _sparse(query, key, value, real, protected, scale, threshold, sparsity)
    return out.to(dtype) if is_widened else out


def is_padding_mask(mask: Tensor) -> bool:
    """Whether its shape lets it hide only whole keys, from every head and query."""
    return mask.dtype == torch.bool and 1 <= mask.ndim <= 4 and all(size == 1 for size in mask.shape[-3:-1])


def _check(query: Tensor, key: Tensor, value: Tensor, threshold: Any, sparsity: float) -> None:
    """What the operators cannot, since they get these arguments in another form."""
    if threshold is None or isinstance(threshold, Tensor):
        raise TypeError("adaptive_attention: the fourth argument is threshold, a number; pass attn_mask by keyword")
    if not 0 < threshold <= 1:
        raise RuntimeError(f"adaptive_attention: threshold is {threshold}, but must be above 0 and at most 1")
    if not 0 <= sparsity < 1:
        raise RuntimeError(f"adaptive_attention: sparsity is {sparsity}, but must be at least 0 and below 1")
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.ndim != 4 or not x.is_floating_point() or x.shape[0] not in (1, query.shape[0]):
            raise RuntimeError(
                f"adaptive_attention: {name} is {x.dtype} {list(x.shape)}, but must be floating "
                "[batch, heads, tokens, head size], with the query's batch or 1"
            )
    if key.shape[3] != query.shape[3] or value.shape[1:3] != key.shape[1:3]:
        raise RuntimeError(
            f"adaptive_attention: query, key and value have shapes {[list(x.shape) for x in (query, key, value)]}, "
            "but key must have the head size of query, and the heads and tokens of value"
        )


def _flags(protect: Tensor | slice | Sequence[int], batch: int, keys: int, device: torch.device) -> Tensor:
    """Bool [B or 1, Sk]."""
    flags = torch.zeros(keys, dtype=torch.bool, device=device)
    if isinstance(protect, slice):
        flags[protect] = True
        return flags[None]
    given = torch.as_tensor(protect, device=device)
    if given.dtype == torch.bool and given.shape in ((keys,), (1, keys), (batch, keys)):
        return torch.atleast_2d(given)
    if given.ndim != 1 or given.dtype == torch.bool or (given.is_floating_point() and given.shape[0] > 0):
        raise RuntimeError(
            f"adaptive_attention: protect is {given.dtype} {list(given.shape)}, but must be a slice, a list of "
            f"positions, or bool [{keys}] or [{batch}, {keys}]"
        )
    given = given.long()
    if not torch.compiler.is_compiling() and given.shape[0] > 0:
        least, most = int(given.min()), int(given.max())
        if least < -keys or most >= keys:
            raise RuntimeError(f"adaptive_attention: protect runs from {least} to {most}, but there are {keys} keys")
        if given.shape[0] == keys > 2 and least >= 0 and most <= 1:
            raise RuntimeError("adaptive_attention: protect has a 0 or 1 for each key, but flags must be bool")
    flags[given] = True
    return flags[None]


def _real_keys(mask: Tensor, batch: int, keys: int) -> Tensor:
    """Bool [B, Sk]."""
    rows = mask[:, 0, 0] if mask.ndim == 4 else mask.flatten()[None]
    if rows.shape[0] not in (1, batch) or rows.shape[1] not in (1, keys):
        raise RuntimeError(
            f"adaptive_attention: attn_mask has shape {list(mask.shape)}, but must broadcast to [{batch}, 1, 1, {keys}]"
        )
    return rows.expand(batch, keys)


def _sparse(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    real: Tensor | None,
    protected: Tensor | None,
    scale: float | None,
    threshold: float,
    sparsity: float,
) -> Tensor:
    (batch, heads, queries, size), (_, key_heads, keys, value_size) = query.shape, value.shape
    scale = size**-0.5 if scale is None else scale
    key, value = (x.expand(batch, -1, -1, -1) for x in (key, value))
    # The operators take one head size, and zeros change no score.
    if value_size < size:
        value = pad(value, (0, size - value_size))
    elif value_size > size:
        query, key = (pad(x, (0, value_size - size)) for x in (query, key))

    shared: dict[str, Any] = {"num_key_value_heads": key_heads}
    protected_queries = protected if queries == keys else None
    if real is not None:
        # The operators know padding only as a length, so each sequence's real keys move to its front.
        order = (~real).to(torch.uint8).argsort(dim=1, stable=True)
        items = torch.arange(batch, device=order.device)[:, None]
        key, value = (x.transpose(1, 2)[items, order].transpose(1, 2) for x in (key, value))
        protected = None if protected is None else (protected & real).gather(1, order)
        real = real.gather(1, order)
        shared |= {"actual_seq_lengths": [queries] * batch, "actual_seq_lengths_kv": real.sum(1).tolist()}

    mask, counts = torch.ops.mie_ops.sparse_block_estimate(
        query, key, stride=_STRIDE, num_heads=heads, scale_value=scale / _STRIDE, threshold=threshold, causal=False,
        row_sparse=1 - sparsity, **shared,
    )  # fmt: skip
    if protected is not None:
        rows, columns = mask.shape[2:]
        kept = _blocks_with(protected, columns)[:, None]
        if protected_queries is not None:
            present = _blocks_with(torch.ones_like(protected) if real is None else real, columns)
            kept = kept | (_blocks_with(protected_queries, rows)[:, :, None] & present[:, None])
        mask = mask | kept[:, None]
        counts = mask.sum(3, dtype=torch.int32)

    # Only one of the two has a gradient, but the other runs wherever the estimate does.
    if torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value)):
        out = torch.ops.mie_ops.block_sparse_attention(query, key, value, mask, scale_value=scale, **shared)[0]
    else:
        out = torch.ops.mie_ops.ada_block_sparse_attention(
            query, key, value, mask, counts, num_heads=heads, scale_value=scale, causal=False, **shared
        )
    return out[..., :value_size].contiguous()


def _blocks_with(flags: Tensor, blocks: int) -> Tensor:
    """For bool [B, S], which of the blocks hold a set flag."""
    block_of = torch.arange(flags.shape[1], device=flags.device) // _BLOCK
    return flags.new_zeros(flags.shape[0], blocks, dtype=torch.int32).index_add(1, block_of, flags.int()) > 0
