"""Runs a loaded model's linear layers and routers on `linear`. Modules keep their classes, and get another forward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from mie_ops._functions.weights import linear
from mie_ops.integrations._patching.weak import WeakMethod
from mie_ops.integrations._stored import has_amx, split_heads
from mie_ops.integrations.transformers._loading.weight import StoredWeight, operands

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# With AMX, PyTorch multiplies 16-bit floats faster than we do.
_OUR_FLOATS = _FLOATS[:1] if has_amx() else _FLOATS


def forward_for(module: nn.Module) -> Callable[..., Any] | None:
    kind = type(module)
    if kind.forward is nn.Linear.forward:
        return linear_forward
    if kind.forward is Conv1D.forward:
        return _transposed_forward
    if kind.__name__ == "DeepseekV4GroupedLinear":
        return _grouped_forward
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    return None if weight is None or weight.ndim != 2 or isinstance(module, nn.Embedding) else _redirected_forward


def replace_forward(module: nn.Module, function: Callable[..., Any]) -> None:
    module.forward = WeakMethod(function, module).forward


def is_ours(x: Tensor, weight: Tensor) -> bool:
    """Whether this product should run on our operators."""
    if isinstance(weight, StoredWeight):
        return True
    is_plain = type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and weight.dtype in _FLOATS
    return is_plain and x.dtype in _FLOATS and (_autocast() or weight.dtype) in _OUR_FLOATS


def autocast(x: Tensor) -> Tensor:
    """As PyTorch's own products would take it."""
    return x if (dtype := _autocast()) is None else x.to(dtype)


def product(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In place of `torch.nn.functional.linear`."""
    if weight.ndim == 2 and is_ours(input, weight):
        return linear(autocast(input), *operands(weight), bias)
    return nn.functional.linear(input, weight, bias)


def linear_forward(self: Any, input: Tensor) -> Tensor:
    return product(input, self.weight, self.bias)


def _transposed_forward(self: Any, x: Tensor) -> Tensor:
    if not is_ours(x, self.weight):
        return type(self).forward(self, x)
    return linear(autocast(x), *operands(self.weight), self.bias, transposed=True)


def _grouped_forward(self: Any, x: Tensor) -> Tensor:
    """x is [..., groups, inputs], and each group has its own rows of the weight."""
    if not is_ours(x, self.weight):
        return type(self).forward(self, x)
    stack, _ = split_heads(*operands(self.weight), self.n_groups, self.out_features // self.n_groups)
    return linear(autocast(x), *stack)


def _redirected_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """A router, or a linear layer's subclass, does more than its product. It keeps all the rest."""
    with _Redirecting():
        return type(self).forward(self, *args, **kwargs)


class _Redirecting(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (product if function is nn.functional.linear else function)(*args, **kwargs or {})


def _autocast() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
