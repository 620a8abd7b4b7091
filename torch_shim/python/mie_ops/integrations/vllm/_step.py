"""What both kinds of attention layer do in a step, apart from their caches. T tokens, N heads."""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context


def attend(layer_name: str, positions: Tensor, x: Tensor) -> Tensor:
    """Has a layer store its new rows, pick and attend: [T, its `attended_size`].

    vLLM compiles a model as one graph, in a warm-up that has no caches, so there all this must be one operator. Each
    layer's result keeps the layers in order.
    """
    result: Tensor = (_operator if torch.compiler.is_compiling() else _attend)(layer_name, positions, x)
    return result


def _attend(layer_name: str, positions: Tensor, x: Tensor) -> Tensor:
    step = get_forward_context()
    if not step.attn_metadata:
        return _zeros(layer_name, positions, x)
    result: Tensor = step.no_compile_layers[layer_name].attend(positions, x, step.attn_metadata)
    return result


def _zeros(layer_name: str, positions: Tensor, x: Tensor) -> Tensor:
    return x.new_zeros(x.shape[0], get_forward_context().no_compile_layers[layer_name].attended_size)


_operator = torch.library.custom_op("mie_ops_private::vllm_attend", _attend, mutates_args=())
_operator.register_fake(_zeros)


def angles(rotary: Any, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The cosines and sines, [T, size] each. A step looks them up once for all its layers."""
    known = vars(get_forward_context()).setdefault("mie_ops_angles", {})
    if (key := (id(rotary), positions.data_ptr())) not in known:
        once = rotary.cos_sin_cache.index_select(0, positions).view(len(positions), 2, -1)
        known[key] = torch.stack((once, once), 2 if rotary.is_neox_style else 3).flatten(2).unbind(1)
    cos, sin = known[key]
    return cos, sin


def turned(heads: Tensor, cos: Tensor, sin: Tensor, **stages: Any) -> Tensor:
    """`heads` [T, N, size] through the rotation, and any other stages, of `norm_rope_cache`."""
    out = torch.empty_like(heads)
    torch.ops.mie_ops.norm_rope_cache.default(heads, out, cos=cos, sin=sin, **stages)
    return out
