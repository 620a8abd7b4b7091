"""Registers fake kernels. The library checks the arguments when the graph runs."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mie_ops._ops.parts.shapes import Outputs
from mie_ops._torch import private, written_views
from mie_ops._torch.library import bind, overload, written


def _concrete(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty([int(size) for size in value.shape], dtype=value.dtype, device="meta")
    if isinstance(value, list):
        return [_concrete(entry) for entry in value]
    return int(value) if isinstance(value, torch.SymInt) else value


def register(name: str, fake: Callable[[SimpleNamespace], Outputs]) -> None:
    op = overload(name)
    native = torch.library.get_kernel(op, "Meta")

    def checked(*args: Any, **kwargs: Any) -> Outputs:
        return native.call_boxed(torch.DispatchKeySet(torch.DispatchKey.Meta), *args, **kwargs)

    def kernel(*args: Any, **kwargs: Any) -> Outputs:
        # Plain meta tensors have concrete sizes, so they get the library's checks.
        if type(args[0]) in (Tensor, torch.nn.Parameter):
            return checked(*args, **kwargs)
        if written(op):
            written_views.tag_compiled_graphs()
        try:
            return fake(SimpleNamespace(**bind(op, args, kwargs)))
        except (ArithmeticError, IndexError, RuntimeError, ValueError):
            # An argument too wrong to give a shape: the library can say which, and why.
            with private.outside_fake_mode():
                checked(*map(_concrete, args), **{key: _concrete(value) for key, value in kwargs.items()})
            raise

    torch.library.register_fake(op, kernel, allow_override=True)
