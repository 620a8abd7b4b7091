"""A quantised weight that passes for the float parameter which it replaces. N rows, K columns, E experts.

Models and PEFT read a weight's dtype, shape and values. They would take raw FP8 or int8 for the values without a word,
so here every read is of the true ones, and every write is refused.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from mie_ops._torch import private
from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations._stored import Scaled, block_size

aten = torch.ops.aten
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class StoredWeight(Tensor):
    """`stored` is [N, K] or [E, N, K], perhaps packed. Its rows are `parts` matrices, each with its own grid of scales.

    The parameter has the model's dtype, and with `is_transposed` its last two axes change places.
    """

    stored: Tensor
    scale: Tensor
    parts: int
    is_transposed: bool

    @staticmethod
    def __new__(
        cls: type["StoredWeight"], stored: Tensor, scale: Tensor, dtype: torch.dtype, parts: int, is_transposed: bool
    ) -> "StoredWeight":
        sizes = stored.shape[-2], stored.shape[-1] * _values_per_element(stored, scale)
        outline = stored.new_empty((), dtype=dtype).expand(
            *stored.shape[:-2], *(sizes[::-1] if is_transposed else sizes)
        )
        weight: StoredWeight = private.without_storage(cls, outline)
        weight.stored, weight.scale, weight.parts, weight.is_transposed = stored, scale, parts, is_transposed
        return weight

    def dequantize(self) -> Tensor:
        """A plain copy of the values."""
        rows = self.stored.shape[-2] // self.parts
        matrices = self.stored.reshape(-1, rows, self.stored.shape[-1])
        scales = self.scale.reshape(len(matrices), -1, self.scale.shape[-1])
        values = torch.stack([_decoded(*pair).to(self.dtype) for pair in zip(matrices, scales, strict=True)])
        values = values.view(*self.stored.shape[:-1], -1)
        return values.mT.contiguous() if self.is_transposed else values

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, StoredWeight) or value.stored is not self.stored:
            _refuse_writing()
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    def __setitem__(self, *_: Any) -> None:
        _refuse_writing()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"StoredWeight({list(self.shape)}, dtype={self.dtype}, stored as {self.stored.dtype})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["stored", "scale"], (self.dtype, self.parts, self.is_transposed)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], layout: tuple[Any, ...], *_: Any) -> "StoredWeight":
        return StoredWeight(inner["stored"], inner["scale"], *layout)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if function.overloadpacket is aten.to:  # Only inference mode hands it over whole.
            return function.decompose(*args, **kwargs)
        if function in (aten.detach.default, aten.alias.default):
            with torch.inference_mode(first.is_inference()):
                return first._with(first.stored, first.scale, first.dtype)
        if function is aten.clone.default:
            return first._with(first.stored.clone(), first.scale.clone(), first.dtype)
        if function is aten._to_copy.default and (dtype := kwargs.get("dtype") or first.dtype).is_floating_point:
            if (device := kwargs.get("device") or first.device) != first.device:
                raise UnsupportedError(f"a quantised weight cannot move to {device}: load serves only the CPU")
            return first._with(first.stored, first.scale, dtype)
        if function is aten.copy_.default and _are_alike(first, args[1]):
            first.stored.copy_(args[1].stored)
            first.scale.copy_(args[1].scale)
            return first
        arguments = private.schema(function).arguments
        given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
        for argument in arguments:
            if argument.alias_info is not None and argument.alias_info.is_write:
                _each(given.get(argument.name), lambda _: _refuse_writing())
        read = StoredWeight.dequantize
        return function(*_each(args, read), **{name: _each(value, read) for name, value in kwargs.items()})

    def _with(self, stored: Tensor, scale: Tensor, dtype: torch.dtype) -> "StoredWeight":
        return StoredWeight(stored, scale, dtype, self.parts, self.is_transposed)


def operands(weight: Tensor) -> Scaled:
    return (weight.stored, weight.scale) if isinstance(weight, StoredWeight) else (weight, None)


def _values_per_element(stored: Tensor, scale: Tensor) -> int:
    if stored.dtype == torch.int32:
        return 8
    return 2 if scale.element_size() == 1 and stored.dtype != torch.float8_e4m3fn else 1


def _decoded(stored: Tensor, scale: Tensor) -> Tensor:
    """f32 [N, K]"""
    if _values_per_element(stored, scale) == 1:
        values = stored.float()
    else:
        pairs = stored.view(torch.uint8)
        codes = torch.stack((pairs & 15, pairs >> 4), dim=2).flatten(1).int()
        values = codes - 8.0 if stored.dtype == torch.int32 else torch.tensor([*_E2M1, *(-x for x in _E2M1)])[codes]
    scales = (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()
    for axis, size in enumerate(values.shape):
        scales = scales.repeat_interleave(block_size(size, scale.shape[axis]), axis).narrow(axis, 0, size)
    return values.float() * scales


def _are_alike(a: Tensor, b: Tensor) -> bool:
    if not isinstance(a, StoredWeight) or not isinstance(b, StoredWeight):
        return False
    own, other = ((x.stored.shape, x.stored.dtype, x.scale.shape, x.scale.dtype, x.parts, x.shape) for x in (a, b))
    return own == other


def _each(value: Any, function: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_each(item, function) for item in value)
    return function(value) if isinstance(value, StoredWeight) else value


def _refuse_writing() -> NoReturn:
    raise UnsupportedError(
        "a quantised weight stays as it is stored, and cannot be changed or have an adapter merged into it; "
        "keep the adapter beside it"
    )
