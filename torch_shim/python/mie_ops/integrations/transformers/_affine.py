"""A projection as matrices, which can apply to queries and outputs in place of every cached token. R latent size."""

import sys
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from mie_ops.integrations._patching.stock import runs_instead, runs_only
from mie_ops.integrations.transformers._loading.products import linear_forward
from mie_ops.integrations.transformers._loading.weight import operands


@dataclass
class Term:
    """`scale * (x @ down.T @ up.T)`, where `down` is [rank, R], or None for a rank of R. `up` may be quantised."""

    up: Tensor
    down: Tensor | None = None
    scale: float = 1.0
    up_scale: Tensor | None = None


@dataclass
class Affine:
    """The sum of its terms and a bias."""

    terms: list[Term]
    bias: Tensor | None = None

    def plus(self, other: "Affine") -> "Affine":
        bias = self.bias if other.bias is None else other.bias if self.bias is None else self.bias + other.bias
        return Affine(self.terms + other.terms, bias)

    def times(self, factor: float) -> "Affine":
        terms = [replace(term, scale=term.scale * factor) for term in self.terms]
        return Affine(terms, None if self.bias is None else self.bias * factor)

    def then(self, other: "Affine") -> "Affine | None":
        """`other` applied to this one's result, if each is one matrix."""
        (first, *more), (second, *others) = self.terms, other.terms
        if more or others or self.bias is not None or first.down is not None or second.down is not None:
            return None
        both = Term(second.up, first.up, first.scale * second.scale, second.up_scale)
        return Affine([both], other.bias) if first.up_scale is None else None


def of_weights(weight: Any, scale: Tensor | None, bias: Any) -> Affine | None:
    """None for other libraries' quantised and sharded tensors, whose classes define a product of their own."""
    is_plain = all(x is None or type(x) in (Tensor, nn.Parameter) for x in (weight, bias))
    is_matrix = weight.ndim == 2 and (scale is not None or weight.is_floating_point())
    return Affine([Term(weight, up_scale=scale)], bias) if is_plain and is_matrix else None


def of_module(module: Any) -> Affine | None:
    """That of a linear layer, or of PEFT's LoRA on one, where nothing else runs and all tokens are treated alike."""
    if runs_only(module, nn.Linear) or runs_instead(module, linear_forward):
        return of_weights(*operands(module.weight), module.bias)
    lora = sys.modules.get("peft.tuners.lora.layer")
    # A call undoes the merge of a disabled adapter.
    if lora is None or not runs_only(module, lora.Linear) or (module.disable_adapters and module.merged):
        return None
    total = of_module(module.base_layer)
    for name in () if module.disable_adapters or module.merged else module.active_adapters:
        if total is not None and name in module.lora_A:
            adapter = _of_adapter(module, name)
            total = None if adapter is None else total.plus(adapter)
    return total


def _of_adapter(module: Any, name: str) -> Affine | None:
    dropout = module.lora_dropout[name]
    keeps_all = runs_only(dropout, nn.Identity) or (runs_only(dropout, nn.Dropout) and not dropout.training)
    if name in module.lora_variant or not keeps_all:
        return None
    down, up = of_module(module.lora_A[name]), of_module(module.lora_B[name])
    both = None if down is None or up is None else down.then(up)
    return None if both is None else both.times(module.scaling[name])
