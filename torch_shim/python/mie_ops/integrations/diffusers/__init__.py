"""Wan and Flux of `diffusers`, on the dense and block-sparse attention operators and the adaptive norm."""

from typing import Any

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
    """Runs the model's attention and adaptive norms on mie_ops. Changes it in place, but not its state dict.

    With `threshold` or `sparsity`, self-attention drops blocks of 128 keys, and the output is an approximation.

    Args:
        model: a `WanTransformer3DModel` or `FluxTransformer2DModel`; or a pipeline, PEFT model or compiled wrapper that
            holds some.
        sparsity: the share of its blocks that each block of queries drops at least, below 1.
        threshold: keeps the blocks that hold this share of the estimated attention, such as 0.9.
        protect: keeps text tokens and a video's first frame dense.
        tile_order: makes blocks of neighbours in space and time, instead of whole rows.
        dense_steps: the denoising steps at the start of each generation that drop nothing.

    Returns:
        A summary of what was replaced, with `undo()`.

    Raises:
        UnsupportedError: for another model or attention processor, an older version, or a newer one that has
            changed the code which the patch restates. The model is then untouched.
    """
    with requiring("diffusers"):
        from diffusers import FluxTransformer2DModel, WanTransformer3DModel

        from mie_ops.integrations.diffusers import _flux, _sparsity, _wan

        options = _sparsity.Sparsity(sparsity, threshold, protect, tile_order, dense_steps)
        found = find(model, lambda module: isinstance(module, WanTransformer3DModel | FluxTransformer2DModel))
        if not found:
            raise UnsupportedError(
                f"{type(model).__name__} is not supported: the model must be or hold a WanTransformer3DModel or a "
                "FluxTransformer2DModel; mie_ops.accelerate() serves the dense attention of any model"
            )
        require_unchanged("diffusers", found.values())
        # A pipeline's transformers take turns in one generation, so they count its steps together.
        families = {name: _wan if isinstance(part, WanTransformer3DModel) else _flux for name, part in found.items()}
        changes = {name: (part, families[name].changes(part, options)) for name, part in found.items()}
    return install_all(model, changes)
