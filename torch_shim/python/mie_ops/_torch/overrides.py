"""Replaces the CPU kernels of PyTorch's that `accelerate` serves.

Attention's and `mm`'s are replaced in C++. The stable ABI can neither take a `Scalar` nor reach most of PyTorch's
kernels, so the others are replaced from Python. That costs each call a few microseconds, so all but attention's are in
place only while they are needed.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mie_ops._torch import private, served_layer

# It takes the dispatch keys and the operator's arguments, and gives None to leave the call to PyTorch.
Attempt = Callable[..., Any]

# Registrations last as long as their library objects.
_installed: dict[tuple[str, str], torch.library.Library] = {}


@contextlib.contextmanager
def _knowingly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield


def install_attention() -> None:
    """The shim's kernels pass every call on to PyTorch's until `accelerate` is called."""
    with _knowingly():
        torch.ops.mie_ops_private.install_attention()


def install(products: bool) -> None:
    with _knowingly():
        for key in ("CPU", "NestedTensorCPU"):
            _replace("_native_multi_head_attention.default", key, served_layer.self_attention)
        if products:
            _replace_mm()
            for name, attempt in _products().items():
                _replace(name, "CPU", attempt)


def withdraw() -> None:
    """Another thread may be inside a kernel, and takes no lock. Then they all stay, and pass their calls on."""
    if threading.active_count() == 1:
        torch.ops.mie_ops_private.replace_mm(False)
        _installed.clear()


def _products() -> dict[str, Attempt]:
    ours = torch.ops.mie_ops_private
    mm, addmm = (torch.library.get_kernel(op.default, "CPU").call_boxed for op in (ours.mm, ours.addmm))

    def in_place(keys: Any, addend: Tensor, *factors: Tensor, **scalars: float) -> Any:
        return addmm(keys, addend, *factors, **scalars, out=addend)

    def activated(keys: Any, *tensors: Tensor, use_gelu: bool = False, **scalars: float) -> Any:
        if (sums := addmm(keys, *tensors, **scalars)) is None:
            return None
        return torch.ops.aten.gelu_(sums) if use_gelu else sums.relu_()

    plain: dict[str, Attempt] = {"mm.out": mm, "addmm.default": addmm, "addmm.out": addmm}
    return plain | {"addmm_.default": in_place, "_addmm_activation.default": activated}


def _replace_mm() -> None:
    if ("mm.default", "CPU") in _installed:
        return
    stock = torch.library.get_kernel(torch.ops.aten.mm.default, "CPU").call_boxed

    def result_or_refusal(*args: Any) -> Any:
        try:
            return stock(*args)
        except RuntimeError as error:
            return torch.frombuffer(bytearray(str(error), "utf-8"), dtype=torch.uint8)

    private.hide_from_dynamo(result_or_refusal)
    _installed["mm.default", "CPU"] = registry = torch.library.Library("mie_ops_private", "IMPL")
    registry.impl("stock_mm", result_or_refusal, "CPU", with_keyset=True, allow_override=True)
    torch.ops.mie_ops_private.replace_mm(True)


def _replace(name: str, key: str, attempt: Attempt) -> None:
    if (name, key) in _installed:
        return
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload)
    stock = torch.library.get_kernel(op, key).call_boxed

    def kernel(*args: Any, **kwargs: Any) -> Any:
        result = None if kwargs and complex in map(type, kwargs.values()) else attempt(*args, **kwargs)
        return stock(*args, **kwargs) if result is None else result

    private.hide_from_dynamo(kernel)
    _installed[name, key] = registry = torch.library.Library("aten", "IMPL")
    registry.impl(op, kernel, key, with_keyset=True, allow_override=True)
