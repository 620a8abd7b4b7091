"""What the diffusion transformers share. B batch, S tokens, N heads, D head size, H width."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from diffusers.models.normalization import FP32LayerNorm
from torch import Tensor, nn

import mie_ops
from mie_ops.integrations._patching.changes import Change, ForwardChange, HookChange
from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations._patching.stock import is_stock, runs_only
from mie_ops.integrations.diffusers._pictures import Reader
from mie_ops.integrations.diffusers._sparsity import Sparsity


class Processor:
    """The part of an attention processor that follows the projections."""

    # diffusers sets this for context parallelism, on the processors that have it.
    _parallel_config: Any = None

    def __init__(self, sparsity: Sparsity) -> None:
        self.sparsity = sparsity

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        """Three [B, S, N, D] give [B, S, N * D]. The mask means what it does to PyTorch's attention."""
        refuse_context_parallelism(self)
        if mask is not None and mask.shape == key.shape[:2]:
            mask = mask[:, None, None]
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        return self.sparsity.attend(query, key, value, mask).transpose(1, 2).flatten(2)


class ProcessorChange(Change):
    """Replaces the processor of an attention module, which must be the `stock` one or one of ours."""

    def __init__(self, module: Any, stock: type, processor: Processor) -> None:
        current = module.get_processor()
        if type(current) not in (stock, type(processor)) or not is_stock(stock.__call__):
            raise UnsupportedError(
                f"the attention processor {type(current).__name__} is not supported: only {stock.__name__} can be "
                "replaced without changing what the model computes"
            )
        refuse_context_parallelism(current)
        super().__init__(module, "processor", processor, processor.sparsity.operators)

    def make(self) -> None:
        self.old = self.target.get_processor()
        self.target.set_processor(self.new)

    def revert(self) -> None:
        # A processor that was set since, such as an IP adapter's, may hold weights.
        if self.target.get_processor() is self.new:
            self.target.set_processor(self.old)


def refuse_context_parallelism(processor: Any) -> None:
    if getattr(getattr(processor, "_parallel_config", None), "context_parallel_config", None) is not None:
        raise UnsupportedError("context parallelism is not supported by the mie_ops attention processors")


def step_changes(model: nn.Module, kind: type[nn.Module], read: Reader, sparsity: Sparsity) -> list[Change]:
    """Tells `sparsity` of each call of the model, whose arguments are those of `kind`."""
    names = tuple(inspect.signature(kind.forward).parameters)[1:]
    return [HookChange(model, partial(_begin_step, sparsity, read, names))] * sparsity.follows_steps


def _begin_step(
    sparsity: Sparsity, read: Reader, names: tuple[str, ...], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    inputs = dict(zip(names, args, strict=False)) | kwargs
    sparsity.begin_step(inputs.get("timestep"), read(model.config, inputs))


def modulate(norm: Any, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`norm(x) * (1 + scale) + shift` for x [B, S, H], in one pass unless the norm has hooks or another forward."""
    if scale.dtype != x.dtype:
        scale, shift = scale.float(), shift.float()
    if runs_only(norm, nn.LayerNorm, FP32LayerNorm):
        return mie_ops.adaln(x, scale, shift, norm.weight, norm.bias, norm.eps)
    if scale.ndim == 2:
        scale, shift = scale[:, None], shift[:, None]
    return (norm(x.to(scale.dtype)) * (1 + scale) + shift).to(x.dtype)


def forward_changes(module: nn.Module, function: Callable[..., Any], operators: str) -> list[Change]:
    """None for a class with a forward of its own. Its attention is patched all the same."""
    return [ForwardChange(module, function, operators)] if is_stock(type(module).forward) else []
