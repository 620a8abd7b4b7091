"""Dense attention on any device."""

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mie_ops._functions.attention import attention


def dense_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, mask: Tensor | None = None, is_causal: bool = False
) -> Tensor:
    """All [B, N, tokens, size]. Ours runs on a CPU only, and gives a mask no gradient."""
    if query.is_cpu and (mask is None or not mask.requires_grad):
        return attention(query, key, value, mask, is_causal=is_causal, scale=scale)
    is_grouped = key.shape[1] != query.shape[1]
    return scaled_dot_product_attention(
        query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=is_grouped
    )
