"""Serves a model at its calls of `scaled_dot_product_attention`, and leaves the rest of its code to run as it is."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from mie_ops.integrations._patching.changes import Change, ForwardChange
from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations._patching.stock import is_stock
from mie_ops.integrations.diffusers._dit import refuse_context_parallelism, step_changes
from mie_ops.integrations.diffusers._families import FAMILIES, Family, known_class
from mie_ops.integrations.diffusers._sparsity import Sparsity

# The lists of blocks that see the picture. A text refiner's blocks lie elsewhere, and stay as they are.
_STACKS = ("blocks", "vace_blocks", "transformer_blocks", "single_transformer_blocks")


def changes(model: nn.Module, sparsity: Sparsity) -> list[Change]:
    kind = known_class(model)
    assert kind is not None
    family, dense = FAMILIES[kind.__name__], Sparsity()
    found = step_changes(model, kind, family.read, sparsity)
    for name, module in model.named_modules():
        if name.partition(".")[0] in _STACKS and hasattr(module, "processor"):
            own = dense if family.text == "apart" and not name.endswith(".attn1") else sparsity
            if own.drops_blocks:
                _require_known(module.processor, family)
                if not is_stock(type(module.processor).__call__):
                    raise _unknown(module.processor, family)
            found.append(ForwardChange(module, partial(_forward, type(module).forward, own, family), own.operators))
    return found


def _require_known(processor: Any, family: Family) -> None:
    kind = type(processor)
    if kind.__name__ not in family.processors or not kind.__module__.startswith("diffusers."):
        raise _unknown(processor, family)
    refuse_context_parallelism(processor)


def _unknown(processor: Any, family: Family) -> UnsupportedError:
    return UnsupportedError(
        f"the attention processor {type(processor).__name__} is not supported, as its text tokens cannot be located: "
        f"it must be diffusers' own {' or '.join(family.processors)}"
    )


def _forward(
    stock: Callable[..., Any], sparsity: Sparsity, family: Family, self: Any, *args: Any, **kwargs: Any
) -> Any:
    """`stock` is the forward of its class, which torch.compile cannot look up on that of diffusers."""
    if sparsity.is_on:
        # Processors can be exchanged at any time.
        _require_known(self.processor, family)
    text = args[1] if len(args) > 1 else kwargs.get("encoder_hidden_states")
    calls = _Calls(sparsity, family, None if text is None else text.shape[1])
    with calls:
        output = stock(self, *args, **kwargs)
    if sparsity.is_on and not calls.is_served:
        raise UnsupportedError(
            f"{type(self.processor).__name__} did not call scaled_dot_product_attention, so nothing was sparse; "
            'use the attention backend "native"'
        )
    return output


class _Calls(TorchFunctionMode):
    """Lasts for one attention module's forward, and holds for its thread alone."""

    def __init__(self, sparsity: Sparsity, family: Family, text: int | None) -> None:
        super().__init__()
        self.sparsity, self.family, self.text = sparsity, family, text
        self.is_located = self.is_served = False

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is torch.cat and self.sparsity.is_on:
            self._see_join(*args, **kwargs or {})
        return (self._attend if function is scaled_dot_product_attention else function)(*args, **kwargs or {})

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if dropout_p or is_causal or query.ndim != 4:
            return scaled_dot_product_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        self.is_served = True
        if self.sparsity.is_on:
            if self.sparsity.protect or self.sparsity.tile_order:
                self._require_located(query.shape[2], key.shape[2])
            if self.family.masks_queries and attn_mask is not None:
                # The first query is the picture's, and so is no padding.
                attn_mask = attn_mask[:, :, :1]
        return self.sparsity.attend(query, key, value, attn_mask, scale, self.family.text == "last")

    def _see_join(self, tensors: Sequence[Tensor], dim: int = 0, **_: Any) -> None:
        """Confirms the text's side, which another release of the processor could change."""
        lengths = [x.shape[dim] for x in tensors][:: -1 if self.family.text == "last" else 1]
        if lengths == [self.text, self.sparsity.tokens]:
            self.is_located = True

    def _require_located(self, queries: int, keys: int) -> None:
        """A single-stream block is not given its text apart, so there it is whatever the picture leaves."""
        picture, text = self.sparsity.tokens, 0 if self.family.text == "apart" else self.text
        if queries != keys or picture == 0 or (text is not None and keys != picture + text):
            raise UnsupportedError(
                f"attention got {queries} queries and {keys} keys, but the model's last call had a picture of "
                f"{picture} tokens, with {text or 0} of text, so the text cannot be located; call the model itself, "
                "rather than its forward or a block"
            )
        if text and not self.is_located:
            raise UnsupportedError(
                f"the attention processor did not put the text {self.family.text}, as it does in the releases of "
                "diffusers that were tested, so the text cannot be located"
            )
