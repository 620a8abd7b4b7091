"""The fused operator that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` run at inference, on `attention`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# PyTorch's `mask_type`.
_BY_QUERY, _BY_SEQUENCE, _WHOLE = 0, 1, 2


def self_attention(
    _: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, None] | None:
    """None for a call that stays with PyTorch. The query is [B, T, width], or nested if a padded batch was packed."""
    if query.dim() != 3 or heads <= 0 or not (count := query.size(0)) or width <= 0:
        return None
    tokens = query.numel() // (count * width)  # the mean, if nested
    masks = {_BY_QUERY: (tokens, tokens), _BY_SEQUENCE: (count, tokens), _WHOLE: (count, heads, tokens, tokens)}
    fits = (
        not need_weights
        and query is key is value
        and query.size(2) == width
        and width % heads == 0
        and (qkv_weight.shape, qkv_bias.shape) == ((3 * width, width), (3 * width,))
        and query.dtype == qkv_weight.dtype == qkv_bias.dtype
        and (mask is None or (not query.is_nested and mask_type is not None and mask.shape == masks.get(mask_type)))
    )
    if not torch.ops.mie_ops_private.serves_layer(qkv_weight, count * heads, tokens, width // heads, fits):
        return None
    if not query.is_nested:
        mask = mask[:, None, None] if mask is not None and mask_type == _BY_SEQUENCE else mask
        return F.linear(_attend(F.linear(query, qkv_weight, qkv_bias), heads, mask), out_weight, out_bias), None
    sequences = query.unbind()
    lengths = [len(sequence) for sequence in sequences]
    projected = F.linear(torch.cat(sequences), qkv_weight, qkv_bias).split(lengths)
    out = F.linear(torch.cat([_attend(qkv[None], heads, None)[0] for qkv in projected]), out_weight, out_bias)
    return torch.nested.as_nested_tensor(out.split(lengths)), None


def _attend(qkv: Tensor, heads: int, mask: Tensor | None) -> Tensor:
    """[B, T, 3 * width] to [B, T, width]. As in PyTorch, any entry but 0 hides a key, and a row without keys is NaN."""
    query, key, value = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    out, lse = torch.ops.mie_ops.attention(query, key, value, None if mask is None else mask.logical_not())
    if mask is not None and (is_empty := lse.isneginf()).any():
        out.masked_fill_(is_empty[..., None], torch.nan)
    joined: Tensor = out.transpose(1, 2).flatten(2)
    return joined
