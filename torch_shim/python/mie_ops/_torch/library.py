"""Finds and loads the native libraries, and finds their operators."""

import ctypes
import functools
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from mie_ops._torch import private

_FILE = "lib/libmie_ops.so.1"
# An editable install keeps the sources and the built files in different folders of the package's path.
_ROOT = next((Path(folder) for folder in __import__("mie_ops").__path__ if Path(folder, _FILE).exists()), None)
if _ROOT is None:
    raise ImportError("mie_ops was imported from a source tree without its native library; install it with pip")
if torch.__version__ < "2.10.0a0":
    raise ImportError(f"mie_ops needs PyTorch 2.10 or later, but this is {torch.__version__}")

cmake_prefix_path: str = str(_ROOT)
"""Where `find_package(mie_ops)` finds the library and headers inside this package."""

_SHIM = (_ROOT / "lib/libmie_ops_torch.so").resolve()

c_api = ctypes.CDLL(str(_ROOT / _FILE))
for _function in (c_api.mie_version, c_api.mie_cpu_isa, c_api.mie_operator_name, c_api.mie_last_error):
    _function.restype = ctypes.c_char_p
c_api.mie_operator_name.argtypes = [ctypes.c_size_t]

OPERATORS: tuple[str, ...] = tuple(
    name.decode() for name in itertools.takewhile(bool, map(c_api.mie_operator_name, itertools.count()))
)


def version() -> str:
    return str(c_api.mie_version().decode())


def cpu_isa() -> str:
    """The instruction set that CPU kernels use, such as "avx2". `MIE_OPS_MAX_ISA` caps it."""
    return str(c_api.mie_cpu_isa().decode())


def is_defined(namespace: str, name: str) -> bool:
    return hasattr(getattr(torch.ops, namespace), name)


@functools.cache
def overload(name: str) -> private.Operator:
    """The operator that has the kernels. A public one that returns what it writes only decomposes into this."""
    return getattr(
        torch.ops.mie_ops_private if is_defined("mie_ops_private", name) else torch.ops.mie_ops, name
    ).default


@functools.cache
def _defaults(op: private.Operator) -> Mapping[str, Any]:
    return {argument.name: argument.default_value for argument in private.schema(op).arguments}


def bind(op: private.Operator, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All arguments by name, in the schema's order. The dispatcher drops those that equal their defaults."""
    defaults = _defaults(op)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def written(op: private.Operator) -> list[str]:
    """The names of the arguments that it writes."""
    return [a.name for a in private.schema(op).arguments if a.alias_info and a.alias_info.is_write]


@functools.cache
def _shim() -> ctypes.CDLL:
    return ctypes.CDLL(str(_SHIM))


def set_precision(precision: int) -> None:
    """Sets the shim's `MIE_PRECISION_` value."""
    _shim().mie_torch_set_precision(precision)


def direct_function(operator: ctypes.Structure) -> Any:
    """The shim's function for an operator that direct.py has described."""
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p)(("mie_torch_direct", _shim()))
    return make(ctypes.addressof(operator))


def register_operators() -> bool:
    """Loads the shim, and says whether that was still to do."""
    if str(_SHIM) in torch.ops.loaded_libraries:
        return False
    # Defining a name twice throws inside a static initialiser, which would abort the process.
    for name in OPERATORS:
        if is_defined("mie_ops", name):
            raise ImportError(
                f"another package has already defined mie_ops::{name}; it cannot share a process with this mie_ops"
            )
    torch.ops.load_library(str(_SHIM))
    return True
