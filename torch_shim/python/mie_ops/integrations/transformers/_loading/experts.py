"""Runs transformers' stacks of experts on `experts`, or one by one on `linear` where that operator does not fit.

T tokens, P picks, E experts, I their width.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mie_ops._functions.weights import experts, linear
from mie_ops.integrations._patching.tracking import is_tracked
from mie_ops.integrations._stored import block_size
from mie_ops.integrations.transformers._loading.products import autocast, is_ours
from mie_ops.integrations.transformers._loading.weight import StoredWeight, operands

# What `use_experts_implementation` records of a module that follows its conventions.
_MARKS = ("has_gate", "has_bias", "is_transposed", "_apply_gate", "down_proj")
# `activation` and `limit`.
Gate = tuple[str, float | None]


def is_stack(module: nn.Module) -> bool:
    return all(hasattr(module, mark) for mark in _MARKS)


def forward_for(module: nn.Module) -> Callable[..., Tensor]:
    return partial(_forward, gate=_gate_of(module))


def _forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, gate: Gate | None) -> Tensor:
    first = "gate_up_proj" if self.has_gate else "up_proj"
    up, down = getattr(self, first), self.down_proj
    if not is_ours(hidden_states, up) and not is_ours(hidden_states, down):
        return type(self).forward(self, hidden_states, top_k_index, top_k_weights)
    biases = (getattr(self, f"{first}_bias"), self.down_proj_bias) if self.has_bias else ()
    x = autocast(hidden_states)
    # The operator needs a row for each output, and has no gradient for weights or biases.
    has_rows = not self.is_transposed or (isinstance(up, StoredWeight) and isinstance(down, StoredWeight))
    if gate is None or not has_rows or is_tracked(up, down, *biases):
        output = _one_by_one(self, x, top_k_index, top_k_weights, (up, down), biases)
    else:
        (up, up_scale), (down, down_scale) = operands(up), operands(down)
        up_bias, down_bias = biases or (None, None)
        output = experts(x, top_k_index, top_k_weights, up, down, up_scale, down_scale, up_bias, down_bias, *gate)
    return output.to(hidden_states.dtype)


def _one_by_one(
    self: Any, x: Tensor, ids: Tensor, weights: Tensor, stacks: tuple[Tensor, Tensor], biases: tuple[Tensor, ...]
) -> Tensor:
    up, down = (
        _products(stack, bias, self.is_transposed) for stack, bias in zip(stacks, biases or (None, None), strict=True)
    )
    output = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, picks = torch.where(ids == expert)
        hidden = up(expert, x[tokens])
        result = down(expert, self._apply_gate(hidden) if self.has_gate else self.act_fn(hidden))
        if getattr(self, "has_post_expert_norm", False):
            result = self._apply_post_expert_norm(result, ids[tokens, picks])
        output.index_add_(0, tokens, result.float() * weights[tokens, picks, None].float())
    return output


def _products(stack: Tensor, bias: Tensor | None, is_transposed: bool) -> Callable[[int, Tensor], Tensor]:
    """Gives the function from an expert and its rows to their product."""
    parts = stack.parts if isinstance(stack, StoredWeight) else 1
    # A backward pass would fill a whole stack for each expert that was indexed.
    matrices = operands(stack)[0].unbind()

    def product(expert: int, x: Tensor) -> Tensor:
        own_bias = None if bias is None else bias[expert]
        if not isinstance(stack, StoredWeight):
            return linear(x, matrices[expert], None, own_bias, is_transposed)
        weight, scale = (whole.unflatten(0, (parts, -1)) for whole in (matrices[expert], stack.scale[expert]))
        own_bias = None if own_bias is None else own_bias.view(parts, -1)
        return linear(x[:, None].expand(-1, parts, -1), weight, scale, own_bias).flatten(1)

    return product


@torch.no_grad()
def _gate_of(module: Any) -> Gate | None:
    """The options that make `experts` compute the module's gate. Each model spells its own, so it is tried out."""
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        return None
    # A gate with parameters of its own may come to be anything.
    if any(not name.startswith(("gate_up_proj", "down_proj")) for name, _ in module.named_parameters()):
        return None
    stack, limit = module.gate_up_proj, getattr(module, "limit", None) or getattr(module, "swiglu_limit", None)
    rows = stack.shape[2 if module.is_transposed else 1]
    noise = torch.randn(-(-4096 // rows) + 6, rows, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    probe = noise * torch.logspace(-1, 4, len(noise), dtype=torch.float32)[:, None]
    expected = module._apply_gate(probe.clone())
    for gate in ((name, bound) for name in ("silu", "swigluoai") for bound in (None, limit)):
        if _scales_fit(stack, gate[0]) and torch.allclose(_gated(probe, *gate), expected, rtol=1e-5, atol=1e-6):
            return gate
    return None


def _gated(both: Tensor, activation: str, limit: float | None) -> Tensor:
    g, u = both.chunk(2, dim=1) if activation == "silu" else (both[:, 0::2], both[:, 1::2])
    if limit is not None:
        g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    return g * g.sigmoid() * u if activation == "silu" else g * (1.702 * g).sigmoid() * (u + 1)


def _scales_fit(gate_up: Tensor, activation: str) -> bool:
    """With "silu" each half has its own grid of scales, and with "swigluoai" the whole has one."""
    if not isinstance(gate_up, StoredWeight):
        return True
    if activation != "silu" or gate_up.parts > 1:
        return gate_up.parts == (2 if activation == "silu" else 1)
    rows, blocks = gate_up.stored.shape[1], gate_up.scale.shape[1]
    return blocks == 1 or rows // 2 % block_size(rows, blocks) == 0
