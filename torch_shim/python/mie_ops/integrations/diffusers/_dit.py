"""What the diffusion transformers share. B batch, S tokens, N heads, D head size, H width."""

from collections.abc import Callable
from typing import Any

from diffusers.models.normalization import FP32LayerNorm
from torch import Tensor, nn

import mie_ops
from mie_ops.integrations._patching.changes import Change, ForwardChange
from mie_ops.integrations._patching.dense import dense_attention
from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations._patching.stock import is_stock, runs_only
from mie_ops.integrations.diffusers._sparsity import Sparsity


class Processor:
    """The part of an attention processor that follows the projections."""

    # diffusers sets this for context parallelism, on the processors that have it.
    _parallel_config: Any = None

    def __init__(self, sparsity: Sparsity) -> None:
        self.sparsity = sparsity

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        """Three [B, S, N, D] give [B, S, N * D]. The mask means what it does to PyTorch's attention."""
        _refuse_context_parallelism(self)
        # Under autocast the norms may have widened the queries and keys.
        query, key = query.to(value.dtype), key.to(value.dtype)
        scale = query.shape[3] ** -0.5
        if mask is None and self.sparsity.is_on:
            return self.sparsity.attend(query, key, value, scale).flatten(2)
        if mask is not None and mask.shape == key.shape[:2]:
            mask = mask[:, None, None]
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        return dense_attention(query, key, value, scale, mask).transpose(1, 2).flatten(2)


class ProcessorChange(Change):
    """Replaces the processor of an attention module, which must be the `stock` one or one of ours."""

    def __init__(self, module: Any, stock: type, processor: Processor) -> None:
        current = module.get_processor()
        if type(current) not in (stock, type(processor)) or not is_stock(stock.__call__):
            raise UnsupportedError(
                f"the attention processor {type(current).__name__} is not supported: only {stock.__name__} can be "
                "replaced without changing what the model computes"
            )
        _refuse_context_parallelism(current)
        sparse = f"sparse_block_estimate, ada_block_sparse_attention ({processor.sparsity})"
        super().__init__(module, "processor", processor, sparse if processor.sparsity.drops_blocks else "attention")

    def make(self) -> None:
        self.old = self.target.get_processor()
        self.target.set_processor(self.new)

    def revert(self) -> None:
        # A processor that was set since, such as an IP adapter's, may hold weights.
        if self.target.get_processor() is self.new:
            self.target.set_processor(self.old)


def _refuse_context_parallelism(processor: Any) -> None:
    if getattr(processor._parallel_config, "context_parallel_config", None) is not None:
        raise UnsupportedError("context parallelism is not supported by the mie_ops attention processors")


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
