"""The two stages of a cache write that queries need too."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`x * weight / sqrt(mean(x ** 2) + eps)`, like x.

    >>> rms_norm(torch.tensor([[3.0, -3.0]]), torch.tensor([1.0, 2.0]))
    tensor([[ 1.0000, -2.0000]])

    Args:
        x: [..., D].
        weight: [D], or several trailing sizes of x, which the mean then spans. None means ones [D].
    """
    return torch.ops.mie_ops.npu_rms_norm(x, x.new_ones(x.shape[-1:]) if weight is None else weight, eps)[0]


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, mode: str = "half") -> Tensor:
    """Rotary position embedding of the last axis, like x.

    >>> rope(torch.tensor([[1.0, 2.0]]), cos=torch.zeros(2), sin=torch.ones(2))  # a quarter turn
    tensor([[-2.,  1.]])

    Args:
        x: [..., D], with D even.
        cos, sin: [..., D], with each angle twice. They broadcast to x.
        mode: "half" pairs channel k with k + D / 2, and "interleave" 2k with 2k + 1. "interleave-half" moves the even
            channels before the odd ones, and then is "half".
    """
    return torch.ops.mie_ops.npu_rotary_mul(x, cos, sin, mode)
