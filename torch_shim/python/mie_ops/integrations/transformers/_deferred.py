"""Calls a projection of unknown kind, and puts off its products until something reads them.

Hooks and subclasses may do anything, so they run once, on the real latents, and see the values that they would without
a patch. If they only multiply by matrices, add and scale, nothing the size of the expanded cache is ever computed.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mie_ops._torch import private
from mie_ops.integrations.transformers._affine import Affine, Term, of_weights

# The names of PyTorch's functions, without their underscores.
_OUTLINE = {"shape", "size", "ndim", "dim", "len", "numel", "dtype", "device", "is_floating_point", "requires_grad"}
_CASTS = {"to", "float", "type_as", "contiguous", "detach"}
_WRITES = {"setitem", "iadd", "isub", "imul", "idiv", "itruediv", "untyped_storage", "data_ptr", "numpy", "array"}


def project(projection: nn.Module, latents: Tensor) -> Affine | Tensor:
    """What it applies to `latents`, or else its result. Records no gradient."""
    with _Deferring(latents) as mode:
        result = projection(latents)
    outcome = result.step.affine if isinstance(result, _Deferred) else None
    outcome = _values(result) if outcome is None else outcome
    del result
    # A hook has kept any that are still alive, and the weights may change before it reads them.
    mode.compute_all()
    return outcome


class _Step:
    """One call that was put off. Until it is made, its result is `affine` of the latents, or without one a cast."""

    def __init__(self, function: Any, args: Any, kwargs: Any, affine: Affine | None) -> None:
        self.device = _outlines(args[0]).device.type
        self.autocast = _autocast(self.device)
        self.call = function, *_replaced((args, kwargs), lambda x: x.step if isinstance(x, _Deferred) else x)
        self.affine, self.result = affine, None

    def compute(self) -> Any:
        if self.result is None:
            function, args, kwargs = self.call
            with torch.autocast(self.device, self.autocast, enabled=self.autocast is not None):
                self.result, self.affine = function(*_values(args), **_values(kwargs)), None
        return self.result


class _Deferred(Tensor):
    step: _Step
    # One element, with the result's shape and dtype.
    outline: Tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*_values(args), **_values(kwargs or {}))

    __torch_dispatch__: Any = __torch_function__


class _Deferring(TorchFunctionMode):
    def __init__(self, latents: Tensor) -> None:
        super().__init__()
        self.latents = latents
        self.made: list[weakref.ref[_Deferred]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
        is_in_place, name = name.endswith("_") and not name.endswith("__"), name.strip("_")
        first = args[0] if args else None
        if first is self.latents or (isinstance(first, _Deferred) and first.step.result is None):
            if name in _OUTLINE:
                return function(*_outlines(args), **kwargs)
            if (deferred := self._defer(name, is_in_place, function, args, kwargs)) is not None:
                return deferred
        if is_in_place or name in _WRITES or kwargs.get("inplace") or kwargs.get("out") is not None:
            self.compute_all()
        return function(*_values(args), **_values(kwargs))

    def compute_all(self) -> None:
        for reference in self.made:
            _values(reference())

    def _defer(self, name: str, is_in_place: bool, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        x, affine = args[0], _affine(args[0])
        if name == "dropout" and kwargs.get("training") is False:
            return x
        if name in _CASTS and not is_in_place:
            return self._cast(function, args, kwargs)
        if function is nn.functional.linear and len(args) > 1:
            return self._linear(x, args[1], None, args[2] if len(args) > 2 else kwargs.get("bias"), function)
        if function is torch.ops.mie_ops.linear and len(args) == 5 and not args[4]:
            return self._linear(x, args[1], args[2], args[3], function)
        if affine is None or len(args) != 2 or kwargs:
            return None
        other, outline = args[1], x.outline
        if name in ("mul", "rmul") and isinstance(other, int | float):
            step = _Step(torch.mul, args, {}, affine.times(other))
        elif name == "add" and (addend := _affine(other) or _as_bias(other, outline)) is not None:
            if _outlines(other).shape not in (outline.shape, outline.shape[-1:]):
                return None
            step = _Step(torch.add, args, {}, affine.plus(addend))
        else:
            return None
        dtype = torch.result_type(outline, _outlines(other))
        if not is_in_place:
            return self._make(step, outline.shape[-1], dtype)
        if dtype != outline.dtype:
            return None
        x.step = step
        return x

    def _linear(
        self, x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, function: Any
    ) -> Tensor | None:
        """PyTorch's, or ours, which takes a scale and is not autocast."""
        earlier, outline, is_ours = _affine(x), _outlines(x), function is not nn.functional.linear
        if of_weights(weight, scale, bias) is None or (scale is None and weight.shape[1] != outline.shape[-1]):
            return None
        # A module that offloads its parameters swaps their data after its forward.
        weight, bias = weight.detach(), None if bias is None else bias.detach()
        own = Affine([Term(weight, up_scale=scale)], bias)
        affine = own if earlier is None else earlier.then(own)
        step = _Step(function, (x, weight, scale, bias) if is_ours else (x, weight, bias), {}, affine)
        dtype = outline.dtype if is_ours else step.autocast or outline.dtype
        return None if affine is None else self._make(step, len(weight), dtype)

    def _cast(self, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        """Only one that loses nothing beyond the model's own rounding."""
        outline = _outlines(args[0])
        sample = outline.new_empty(0)
        cast = function(sample, *_outlines(args[1:]), **kwargs)
        harmless = self.latents.dtype, torch.float32, _autocast(outline.device.type)
        if cast.device != outline.device or cast.dtype not in harmless:
            return None
        if cast.dtype == outline.dtype:
            return None if kwargs.get("copy") or any(x is True for x in args) else args[0]
        return self._make(_Step(function, args, kwargs, _affine(args[0])), outline.shape[-1], cast.dtype)

    def _make(self, step: _Step, width: int, dtype: torch.dtype) -> Tensor:
        outline = self.latents.new_empty((), dtype=dtype).expand(*self.latents.shape[:-1], width)
        deferred = private.without_storage(_Deferred, outline)
        deferred.step, deferred.outline = step, outline
        self.made.append(weakref.ref(deferred))
        return deferred


def _autocast(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def _affine(x: Any) -> Affine | None:
    return x.step.affine if isinstance(x, _Deferred) else None


def _as_bias(x: Any, outline: Tensor) -> Affine | None:
    return Affine([], x.detach()) if type(x) in (Tensor, nn.Parameter) and x.shape == outline.shape[-1:] else None


def _replaced(tree: Any, leaf: Callable[[Any], Any]) -> Any:
    if type(tree) in (tuple, list):
        return type(tree)(_replaced(x, leaf) for x in tree)
    return {key: _replaced(x, leaf) for key, x in tree.items()} if type(tree) is dict else leaf(tree)


def _outlines(tree: Any) -> Any:
    return _replaced(tree, lambda x: x.outline if isinstance(x, _Deferred) else x)


def _values(tree: Any) -> Any:
    steps = _replaced(tree, lambda x: x.step if isinstance(x, _Deferred) else x)
    return _replaced(steps, lambda x: x.compute() if isinstance(x, _Step) else x)
