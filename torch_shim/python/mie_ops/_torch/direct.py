"""Describes each operator to direct.cpp, which takes eager calls on plain CPU tensors past the dispatcher."""

import ctypes
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

from mie_ops._torch import library, private

_KINDS = {"Tensor": "T", "int": "i", "List[int]": "l", "bool": "b", "float": "f", "str": "s"}


class _Operator(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("kinds", ctypes.c_char_p),
        ("is_optional", ctypes.c_char_p),
        *((name, ctypes.POINTER(ctypes.py_object)) for name in ("names", "defaults")),
        *((name, ctypes.c_size_t) for name in ("arguments", "positional", "outputs")),
        *((name, ctypes.py_object) for name in ("dispatch", "is_thread_plain", "is_negated", "requires_grad")),
        ("count_write", ctypes.py_object),
        ("plain_types", ctypes.py_object * 2),
        ("kernel", ctypes.c_void_p),
    )


def _direct(name: str, dispatch: Callable[..., Any]) -> Callable[..., Any]:
    op = library.overload(name)
    arguments, written = private.schema(op).arguments, library.written(op)
    types = [str(argument.type) for argument in arguments]
    kinds = (_KINDS[spelt[len("Optional[") : -1] if spelt.startswith("Optional") else spelt] for spelt in types)
    objects: Any = ctypes.py_object * len(arguments)
    described = _Operator(
        name=name.encode(),
        kinds="".join("W" if x.name in written else kind for x, kind in zip(arguments, kinds, strict=True)).encode(),
        is_optional=bytes(spelt.startswith("Optional") for spelt in types),
        names=objects(*(sys.intern(argument.name) for argument in arguments)),
        defaults=objects(*(argument.default_value if argument.has_default_value() else ... for argument in arguments)),
        arguments=len(arguments),
        positional=sum(not argument.kwarg_only for argument in arguments),
        outputs=len(private.schema(op).returns),
        dispatch=dispatch,
        is_thread_plain=private.plain_thread_test(),
        is_negated=torch.Tensor.is_neg,
        requires_grad=operator.attrgetter("requires_grad"),
        count_write=torch.autograd.graph.increment_version,
        plain_types=(torch.Tensor, torch.nn.Parameter),
    )
    # Unlike the shim's function, a partial takes attributes.
    function = functools.partial(library.direct_function(described))
    vars(function)["described"] = described
    return function


def register(name: str) -> None:
    private.replace_call(library.overload(name), functools.partial(_direct, name))
