"""mindiesd's norms and rotary embedding. B batch, S tokens, N heads, D head size, H width."""

import torch
from torch import Tensor, nn

from mie_ops._functions.norm import rms_norm, rope
from mie_ops.compat.mindiesd import wrappers
from mie_ops.compat.mindiesd.attention import require_choice

_PAIRINGS = {"rotated_half": "half", "rotated_interleaved": "interleave"}


def rotary_position_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    rotated_mode: str = "rotated_half",
    head_first: bool = False,
    fused: bool = True,
) -> Tensor:
    """Rotates pairs of channels, and gives a tensor like x.

    Args:
        x: [B, S, N, D], or with `head_first` [B, N, S, D].
        cos, sin: [S, D], or four axes that broadcast to x in any layout. They hold each angle twice.
        rotated_mode: "rotated_half" pairs channel k with k + D / 2, and "rotated_interleaved" 2k with 2k + 1.
        fused: has no effect.
    """
    require_choice("rotary_position_embedding", "rotated_mode", rotated_mode, tuple(_PAIRINGS))
    if x.ndim != 4 or cos.ndim not in (2, 4) or sin.ndim != cos.ndim:
        raise RuntimeError(
            f"rotary_position_embedding: x, cos and sin have shapes {[list(each.shape) for each in (x, cos, sin)]}, "
            "but x must have 4 axes, and the tables both 2 or both 4"
        )
    if cos.ndim == 2:
        cos, sin = (table[None, None] if head_first else table[None, :, None] for table in (cos, sin))
    if cos.dtype == torch.float64:
        cos, sin = cos.float(), sin.float()
    # Ascend's kernel takes one dtype.
    return rope(x if x.is_cpu else x.to(cos.dtype), cos, sin, mode=_PAIRINGS[rotated_mode]).to(x.dtype)


class RMSNorm(nn.Module):
    """`x * weight / sqrt(mean(x ** 2) + eps)` over the last axis."""

    def __init__(self, hidden_size: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden_size))
        self.variance_epsilon = eps

    def forward(self, hidden_states: Tensor, if_fused: bool = True) -> Tensor:
        """The result has the input's dtype, or without `if_fused` that of its product with the weight."""
        if not if_fused:
            hidden_states = hidden_states.to(torch.promote_types(hidden_states.dtype, self.weight.dtype))
        return rms_norm(hidden_states, self.weight, self.variance_epsilon)


def layernorm_scale_shift(
    layernorm: nn.LayerNorm, x: Tensor, scale: Tensor, shift: Tensor, fused: bool = True
) -> Tensor:
    """`layernorm(x) * (1 + scale) + shift`.

    Args:
        x: [B, S, H].
        scale, shift: each [B, H], [B, 1, H] or [B, S, H].
        fused: if false, the module is called, and PyTorch does the rest.
    """
    _require_layer_norm("layernorm_scale_shift", layernorm)
    if x.ndim != 3 or tuple(layernorm.normalized_shape) != x.shape[2:]:
        raise RuntimeError(
            f"layernorm_scale_shift: x has shape {list(x.shape)}, but must have 3 axes, of which the last is the "
            f"norm's {list(layernorm.normalized_shape)}"
        )
    scale, shift = (part[:, None] if part.ndim == 2 else part for part in (scale, shift))
    if not fused:
        return layernorm(x) * (1 + scale) + shift
    if not scale.dtype == shift.dtype == x.dtype:
        scale, shift = scale.float(), shift.float()
    return wrappers.adaln(x, scale, shift, *_parameters(layernorm, x), layernorm.eps)


def fast_layernorm(norm: nn.LayerNorm, x: Tensor, impl_mode: int = 0, fused: bool = True) -> Tensor:
    """`norm(x)`, on `layernorm` with that `impl_mode`. If `fused` is false, the module is called."""
    _require_layer_norm("fast_layernorm", norm)
    if not fused:
        return norm(x)
    return wrappers.layernorm(x, norm.normalized_shape, *_parameters(norm, x), norm.eps, impl_mode)[0]


def _require_layer_norm(layer: str, norm: object) -> None:
    if not isinstance(norm, nn.LayerNorm):
        raise TypeError(f"{layer}: the norm is a {type(norm).__name__}, but must be a torch.nn.LayerNorm")


def _parameters(norm: nn.LayerNorm, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """In the dtype of x, or else in f32."""
    weight, bias = (
        part if part is None or part.dtype == x.dtype else part.float() for part in (norm.weight, norm.bias)
    )
    return weight, bias
