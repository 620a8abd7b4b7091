"""Dense attention under PyTorch's conventions, and its gradient. B batch, N heads, S queries, Sk keys, D head size."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mie_ops import _private


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """`scaled_dot_product_attention` without dropout, on the CPU: [B, N, S, Dv]. A query that sees no key gets zeros.

    Args:
        query, key, value: [B, N, S, D], [B or 1, Nk, Sk, D] and [B or 1, Nk, Sk, Dv], where Nk divides N.
        attn_mask: broadcasts to [B, N, S, Sk]. True keeps a key, and a floating mask is added.
        is_causal: query i sees the keys j <= i, as far as the mask lets it.
        scale: `D ** -0.5` by default.
    """
    return torch.ops.mie_ops.attention(query, key, value, attn_mask, is_causal, scale)[0]


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Four axes, of which those that are broadcast stay so."""
    mask = mask[(None,) * (4 - mask.ndim)]
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
    if mask.dtype == torch.bool:
        mask = mask.new_zeros(mask.shape, dtype=dtype).masked_fill_(~mask, -torch.inf)
    return (mask if mask.dtype == dtype else mask.float()).contiguous()


def _backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, ...]:
    """PyTorch's kernel takes one batch size and one head size, which zeros make up."""
    inputs = query, key, value
    if not (query.numel() and key.numel()):
        return tuple(x.new_zeros(x.shape) for x in inputs)
    size = max(query.shape[3], value.shape[3])

    def fitted(x: Tensor) -> Tensor:
        x = x if x.shape[3] == size else pad(x, (0, size - x.shape[3]))
        return x.expand(len(query), -1, -1, -1).contiguous()

    gradients = _private.flash_attention_backward()(
        *map(fitted, (grad, query, key, value, out)),
        # Its kernels keep 0 for a row without keys.
        lse.nan_to_num(torch.nan, torch.inf, 0.0).mT.contiguous().mT,
        0.0,
        is_causal,
        attn_mask=None if attn_mask is None else _additive(attn_mask, query.dtype),
        scale=query.shape[3] ** -0.5 if scale is None else scale,
    )
    return tuple(d[..., : x.shape[3]].sum_to_size(x.shape).contiguous() for d, x in zip(gradients, inputs, strict=True))


def define_backward(private: torch.library.Library) -> _private.Operator:
    """A private operator, so that a graph holds none of its branches on sizes and strides."""
    private.define(
        "attention_backward(Tensor grad, Tensor out, Tensor lse, Tensor query, Tensor key, Tensor value, "
        "Tensor? attn_mask, bool is_causal, float? scale) -> (Tensor, Tensor, Tensor)"
    )
    op = torch.ops.mie_ops_private.attention_backward.default
    private.impl("attention_backward", _backward, "CompositeExplicitAutograd")
    torch.library.register_fake(op, lambda *args: tuple(x.new_empty(x.shape) for x in args[3:6]), lib=private)
    return op
