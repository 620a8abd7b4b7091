"""Gives each operator what its record describes, once the shim has defined the public ones."""

import importlib
import sys
from types import SimpleNamespace
from typing import Any

import torch

from mie_ops._ops import RECORDS
from mie_ops._ops.record import Record
from mie_ops._torch import autocast, autograd, direct, fakes, overrides, private, returning, written_views
from mie_ops._torch.library import OPERATORS, bind, overload, written

# Registrations last as long as their library objects.
_PUBLIC, _PRIVATE = torch.library.Library("mie_ops", "FRAGMENT"), torch.library.Library("mie_ops_private", "FRAGMENT")


def _expect_dtensors(registry: torch.library.Library, name: str) -> None:
    """Importing DTensor is slow, so its rules wait for a call on a tensor subclass. Plain tensors never come here."""
    dispatch = torch.library.get_kernel(overload(name), "Python").call_boxed

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if "torch.distributed.tensor" in sys.modules:
            importlib.import_module("mie_ops.distributed._dtensor")
        return dispatch(keys, *args, **kwargs)

    registry.impl(name, kernel, "Python", with_keyset=True)


def _by_name(op: private.Operator, function: Any) -> Any:
    return lambda *args, **kwargs: function(SimpleNamespace(**bind(op, args, kwargs)))


def _register_public(name: str, record: Record) -> None:
    registry = _PRIVATE if record.results else _PUBLIC
    fakes.register(name, record.fake)
    _expect_dtensors(registry, name)
    if record.gives_integers:
        registry.impl(name, torch.library.fallthrough_kernel, "Autograd")
    else:
        autograd.register(registry, overload(name))
    direct.register(name)
    if written(overload(name)):
        written_views.register(name)
    if record.autocast:
        autocast.register(registry, name, record.autocast)
    if record.results:
        returning.define(_PUBLIC, name, record.results)


def _define_private(name: str, schema: str, record: Record) -> None:
    _PRIVATE.define(name + schema)
    op = overload(name)
    _PRIVATE.impl(name, _by_name(op, record.kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(op, _by_name(op, record.fake), lib=_PRIVATE)
    autograd.register(_PRIVATE, op)


def register() -> None:
    for name in OPERATORS:
        _register_public(name, RECORDS[name])
    for name, record in RECORDS.items():
        if record.schema:
            _define_private(name, record.schema(), record)
    overrides.install_attention()
