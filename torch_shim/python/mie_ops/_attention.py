"""Dense attention under PyTorch's conventions. B batch, N heads, S queries, Sk keys, D head size."""

import torch
from torch import Tensor


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    *,
    dropout_p: float = 0.0,
    enable_gqa: bool = True,
) -> Tensor:
    """`scaled_dot_product_attention` without dropout, on the CPU: [B, N, S, Dv]. A query that sees no key gets zeros.

    Args:
        query, key, value: [B, N, S, D], [B or 1, Nk, Sk, D] and [B or 1, Nk, Sk, Dv], where Nk divides N.
        attn_mask: broadcasts to [B, N, S, Sk]. True keeps a key, and a floating mask is added.
        is_causal: query i sees the keys j <= i, as far as the mask lets it.
        scale: `D ** -0.5` by default.
        dropout_p: must be 0.
        enable_gqa: grouped heads are served either way.
    """
    if isinstance(is_causal, float) or isinstance(scale, bool):
        raise TypeError(
            f"attention: is_causal is {is_causal} and scale is {scale}, but they must be a bool and a number; "
            "unlike PyTorch's function, this one has no dropout_p before them, so pass them by keyword"
        )
    if dropout_p != 0:
        raise RuntimeError(f"attention: dropout_p is {dropout_p}, but must be 0, as there is no dropout")
    return torch.ops.mie_ops.attention(query, key, value, attn_mask, is_causal, scale)[0]
