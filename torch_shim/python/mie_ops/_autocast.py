"""Under `torch.autocast`, brings together the dtypes that autocast left mixed. A call that is valid stays as it is."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mie_ops._library import bind, overload

_FLOATS = {torch.bfloat16, torch.float16, torch.float32}
_KEYS = {"cpu": "AutocastCPU", "npu": "AutocastPrivateUse1"}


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


_QKV = Products(("query", "key", "value"))
_INDEXER = Products(("query", "key"), ("weights", "dy"), paged=("key",))
_WINDOW = Products(("q", "ori_kv", "cmp_kv"), paged=("ori_kv", "cmp_kv"), table="ori_block_table")
_HSTU = Products(("grad", "q", "k", "v"), ("rab",))
_WITH_ROPES = ("query", "key", "value", "query_rope", "key_rope")
_KL_LOSS = Several((Products(_WITH_ROPES), Products(("query_index", "key_index"), ("weights",))))
_ADALN = Norm("x", (("scale", "shift"), ("weight", "bias")))

# Those without a rule take any mixture.
RULES: dict[str, Products | Norm | Several | None] = {
    "npu_lightning_indexer": _INDEXER,
    "lightning_indexer": _INDEXER,
    "lightning_indexer_grad": _INDEXER,
    "sliding_window_attention": _WINDOW,
    "sparse_window_attention": _WINDOW,
    "npu_sparse_flash_attention": Products(
        _WITH_ROPES, paged=("key", "value", "key_rope"), queries=("query", "query_rope")
    ),
    "sparse_flash_mla": _WINDOW,
    "norm_rope_cache": None,
    "npu_rms_norm": None,
    "npu_rotary_mul": None,
    "compressor": Products(("x", "wkv", "wgate")),
    "attention": _QKV,
    "la": _QKV,
    "la_preprocess": None,
    "rainfusionattention": _QKV,
    "sparse_block_estimate": _QKV,
    "ada_block_sparse_attention": _QKV,
    "block_sparse_attention": _QKV,
    "adaln": _ADALN,
    "adaln_v2": _ADALN,
    "layernorm": Norm("input", (("weight", "bias"),)),
    "hstu_attention": _HSTU,
    "hstu_attention_backward": _HSTU,
    "npu_sparse_flash_attention_grad": Products(_WITH_ROPES, ("d_out", "out")),
    "sparse_flash_mla_grad": Products(("q", "ori_kv", "cmp_kv"), ("dout", "attn_out")),
    "npu_block_sparse_attention_backward": Products(("query", "key", "value"), ("d_out", "attention_out")),
    "npu_sparse_lightning_indexer_grad_kl_loss": _KL_LOSS,
    "npu_dense_lightning_indexer_grad_kl_loss": _KL_LOSS,
    "attention_backward": Products(("query", "key", "value"), ("d_out", "out")),
}


def register(library: torch.library.Library, name: str, rule: Products | Norm | Several) -> None:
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
        library.impl(name, functools.partial(kernel, device), key)
