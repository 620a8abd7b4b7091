"""All that the operators get from Python, once the shim has defined them."""

import importlib
import sys
from typing import Any

import torch

from mie_ops import _accelerate, _autocast, _autograd, _fakes, _hstu_mask, _written_views, torchair
from mie_ops._library import OPERATORS, overload, written

_INTEGER_OUTPUTS = ("npu_lightning_indexer", "sparse_block_estimate")

# Registrations last as long as their library objects.
_PUBLIC, _PRIVATE = torch.library.Library("mie_ops", "FRAGMENT"), torch.library.Library("mie_ops_private", "FRAGMENT")


def _expect_dtensors(name: str) -> None:
    """Importing DTensor is slow, so its rules wait for a call on a tensor subclass. Plain tensors never come here."""
    dispatch = torch.library.get_kernel(overload(name), "Python").call_boxed

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if "torch.distributed.tensor" in sys.modules:
            importlib.import_module("mie_ops.distributed._dtensor")
        return dispatch(keys, *args, **kwargs)

    _PUBLIC.impl(name, kernel, "Python", with_keyset=True)


def register() -> None:
    _autograd.define_refusals(_PRIVATE)
    _autograd.register(_PRIVATE, _hstu_mask.define(_PRIVATE))
    for name in OPERATORS:
        _fakes.register(name, _fakes.FAKES[name])
        _expect_dtensors(name)
        if name in _INTEGER_OUTPUTS:
            _PUBLIC.impl(name, torch.library.fallthrough_kernel, "Autograd")
        else:
            _autograd.register(_PUBLIC, overload(name))
        if written(overload(name)):
            _written_views.register(name)
        if rule := _autocast.RULES[name]:
            _autocast.register(_PUBLIC, name, rule)
    _accelerate.register()
    torchair.register_converters()
