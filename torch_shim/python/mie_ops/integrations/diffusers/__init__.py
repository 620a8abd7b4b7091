"""The transformers of `diffusers`, on the dense and block-sparse attention operators and the adaptive norm."""

from collections.abc import Callable
from typing import Any

from torch import nn

from mie_ops.integrations._patching.changes import Change
from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations._patching.patch import Patch, find, install_all, undo
from mie_ops.integrations._patching.versions import require_unchanged, requiring

__all__ = ["apply", "undo"]


def apply(
    model: Any,
    sparsity: float = 0.0,
    *,
    threshold: float | None = None,
    protect: bool = True,
    tile_order: bool = False,
    dense_steps: int = 0,
) -> Patch:
    """Runs the model's attention on mie_ops, and in Wan and Flux the norms too. Changes it, but not its state dict.

    With `threshold` or `sparsity`, self-attention drops blocks of 128 keys, and the output is an approximation.

    Args:
        model: a transformer such as Wan, Flux, HunyuanVideo, CogVideoX or Qwen-Image; or a pipeline, PEFT model or
            compiled wrapper that holds some.
        sparsity: the share of its blocks that each block of queries drops at least, below 1.
        threshold: keeps the blocks that hold this share of the estimated attention, such as 0.9.
        protect: keeps text tokens and a video's first frame dense.
        tile_order: makes blocks of neighbours in space and time, instead of whole rows.
        dense_steps: the denoising steps at the start of each generation that drop nothing.

    Returns:
        A summary of what was replaced, with `undo()`.

    Raises:
        UnsupportedError: for a model or attention processor whose text tokens cannot be located, an older version, or a
            newer one that has changed the code which the patch restates. The model is then untouched.
    """
    with requiring("diffusers"):
        from diffusers import FluxTransformer2DModel, WanTransformer3DModel

        from mie_ops.integrations.diffusers import _calls, _families, _flux, _sparsity, _wan

        def changes_for(module: nn.Module) -> Callable[[Any, _sparsity.Sparsity], list[Change]] | None:
            if isinstance(module, WanTransformer3DModel):
                return _wan.changes
            if isinstance(module, FluxTransformer2DModel):
                return _flux.changes
            return _calls.changes if _families.known_class(module) else None

        options = _sparsity.Sparsity(sparsity, threshold, protect, tile_order, dense_steps)
        found = find(model, lambda module: changes_for(module) is not None)
        if not found:
            raise UnsupportedError(
                f"{type(model).__name__} is not supported, as its text tokens cannot be located: the model must be or "
                f"hold one of WanTransformer3DModel, FluxTransformer2DModel, {', '.join(_families.FAMILIES)}; "
                "mie_ops.accelerate() serves the dense attention of any model, and a processor of your own can call "
                "mie_ops.adaptive_attention"
            )
        require_unchanged("diffusers", found.values())
        # A pipeline's transformers take turns in one generation, so they count its steps together.
        changes = {name: (part, plan(part, options)) for name, part in found.items() if (plan := changes_for(part))}
    return install_all(model, changes)
