"""Whether autograd records a call."""

import torch
from torch import Tensor


def is_tracked(*tensors: Tensor) -> bool:
    """Whether a backward pass may follow, so that only operators with a gradient will do."""
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
