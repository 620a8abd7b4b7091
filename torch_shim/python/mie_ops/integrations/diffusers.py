"""Wan and Flux of `diffusers`, on the dense and block-sparse attention operators and the adaptive norm."""

from torch import nn

from mie_ops.integrations._patch import Patch, UnsupportedError, install, undo
from mie_ops.integrations._versions import require

__all__ = ["apply", "undo"]


def apply(model: nn.Module, sparsity: float = 0.0) -> Patch:
    """Runs the model's attention and adaptive norms on mie_ops, for inference. Changes it in place, not its state dict.

    Args:
        model: a `WanTransformer3DModel` or `FluxTransformer2DModel`, such as `pipeline.transformer`.
        sparsity: the share of 128-token key blocks that self-attention drops, from 0 up to but not including 1. Above
            0 the output is an approximation. Call again to change it.

    Returns:
        A summary of what was replaced, with `undo()`.

    Raises:
        UnsupportedError: for another model or attention processor, or an older version. The model is untouched.
    """
    require("diffusers")
    if not 0 <= sparsity < 1:
        raise ValueError(f"sparsity is {sparsity}, but must be at least 0 and below 1")
    from diffusers import FluxTransformer2DModel, WanTransformer3DModel

    from mie_ops.integrations import _flux, _wan

    if isinstance(model, WanTransformer3DModel):
        return install(model, _wan.changes(model, sparsity))
    if isinstance(model, FluxTransformer2DModel):
        return install(model, _flux.changes(model, sparsity))
    raise UnsupportedError(
        f"{type(model).__name__} is not supported: the model must be a WanTransformer3DModel or a "
        "FluxTransformer2DModel (of a pipeline, pass its transformer)"
    )
