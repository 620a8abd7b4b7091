"""Which dtypes autocast brings together, when it has left them mixed."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

_FLOATS = {torch.bfloat16, torch.float16, torch.float32}


@dataclass(frozen=True)
class Products:
    """The arguments of an operator that multiplies them."""

    # These share a dtype.
    data: tuple[str, ...]
    # These have that dtype, or f32.
    factors: tuple[str, ...] = ()
    # Those of `data` that are a cache if `table` is given. A cache is never cast.
    paged: tuple[str, ...] = ()
    table: str = "block_table"
    # Those of `data` that still share a dtype beside quantised keys.
    queries: tuple[str, ...] = ()

    def casts(self, dtypes: Mapping[str, torch.dtype], device: str) -> dict[str, torch.dtype]:
        if any(dtypes[name].itemsize == 1 for name in self.paged if name in dtypes):
            return Products(self.queries).casts(dtypes, device)
        data = {name: dtypes[name] for name in self.data if name in dtypes}
        narrow = {name: dtypes[name] for name in self.factors if dtypes.get(name, torch.float32) != torch.float32}
        given = {*data.values(), *narrow.values()}
        if len(given) == 1 or not given <= _FLOATS:
            return {}
        paged = self.paged if self.table in dtypes else ()
        target = dtypes[paged[0]] if paged and paged[0] in dtypes else torch.get_autocast_dtype(device)
        return {name: target for name in data | narrow if name not in paged}


@dataclass(frozen=True)
class Norm:
    """Each pair of parameters shares the dtype of `x` or f32, to which they widen without loss."""

    x: str
    pairs: tuple[tuple[str, str], ...]

    def casts(self, dtypes: Mapping[str, torch.dtype], _: str) -> dict[str, torch.dtype]:
        found: dict[str, torch.dtype] = {}
        for pair in self.pairs:
            given = {name: dtypes[name] for name in pair if name in dtypes and dtypes[name].is_floating_point}
            if set(given.values()) != {dtypes[self.x]}:
                found |= dict.fromkeys(given, torch.float32)
        return found


@dataclass(frozen=True)
class Several:
    """Sets of arguments that never meet in a product."""

    parts: tuple[Products, ...]

    def casts(self, dtypes: Mapping[str, torch.dtype], device: str) -> dict[str, torch.dtype]:
        return {name: dtype for part in self.parts for name, dtype in part.casts(dtypes, device).items()}
