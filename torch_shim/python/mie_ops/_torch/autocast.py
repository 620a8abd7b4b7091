"""Under `torch.autocast`, brings together the dtypes that autocast left mixed. A call that is valid stays as it is."""

import functools
from typing import Any

import torch
from torch import Tensor

from mie_ops._ops.parts.casts import Norm, Products, Several
from mie_ops._torch.library import bind, overload

_KEYS = {"cpu": "AutocastCPU", "npu": "AutocastPrivateUse1"}


def register(registry: torch.library.Library, name: str, rule: Products | Norm | Several) -> None:
    op = overload(name)

    def kernel(device: str, *args: Any, **kwargs: Any) -> Any:
        arguments = bind(op, args, kwargs)
        dtypes = {key: x.dtype for key, x in arguments.items() if isinstance(x, Tensor)}
        # One tensor that serves as keys and values stays one, and is read once.
        copies: dict[tuple[int, torch.dtype], Tensor] = {}
        for key, dtype in rule.casts(dtypes, device).items():
            if (source := (id(x := arguments[key]), dtype)) not in copies:
                copies[source] = x.to(dtype)
            arguments[key] = copies[source]
        # `torch.autocast(enabled=False)` would cost as much as a small call.
        torch.set_autocast_enabled(device, False)
        try:
            return op(**arguments) if copies else op(*args, **kwargs)
        finally:
            torch.set_autocast_enabled(device, True)

    for device, key in _KEYS.items():
        registry.impl(name, functools.partial(kernel, device), key)
