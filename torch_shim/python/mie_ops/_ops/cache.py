"""The operators that write caches, and RoPE, which is one of their stages."""

from types import SimpleNamespace

import torch
from torch import Tensor

from mie_ops._ops.parts.casts import Products
from mie_ops._ops.parts.gradients import Terms, by_formula
from mie_ops._ops.parts.samples import Arguments, ints, normal, pages
from mie_ops._ops.parts.shapes import Outputs, blocks, like
from mie_ops._ops.parts.splits import Split, along
from mie_ops._ops.record import Record


def _compressor_fake(a: SimpleNamespace) -> Outputs:
    tokens, size = a.x.shape[-2], a.ape.shape[1] // a.coff
    if a.cu_seqlens is None:
        return a.x.new_empty(a.x.shape[0], blocks(tokens, a.cmp_ratio), size)
    return a.x.new_empty(torch.sym_min(tokens, tokens // a.cmp_ratio + a.cu_seqlens.shape[0] - 1), size)


def _cache_write_splits(a: SimpleNamespace) -> list[Split]:
    return [Split(a.x.shape[1], {"x": 1} | along(a.cache.ndim - 2, "cache", "cache_scale", "cache_rope"), ())]


def _rotary_splits(a: SimpleNamespace) -> list[Split]:
    return [Split(a.self.shape[d], along(d, "self", "r1", "r2"), (d,)) for d in range(-a.self.ndim, -1)]


def _rotary_terms(a: SimpleNamespace, grad: Tensor) -> Terms:
    mode, half = a.rotary_mode.lower(), grad.shape[-1] // 2

    def turned(x: Tensor) -> Tensor:
        """A quarter turn of each pair of channels, whose transpose is its negative."""
        axis, pairs = (-1, (half, 2)) if mode == "interleave" else (-2, (2, half))
        first, second = x.unflatten(-1, pairs).unbind(axis)
        return torch.stack((-second, first), axis).flatten(-2)

    def reordered(x: Tensor, pairs: tuple[int, int]) -> Tensor:
        return x.unflatten(-1, pairs).transpose(-1, -2).flatten(-2) if mode == "interleave-half" else x

    return {
        "self": lambda: reordered(grad * a.r1 - turned(grad * a.r2), (2, half)),
        "r1": lambda: grad * reordered(a.self, (half, 2)),
        "r2": lambda: grad * turned(reordered(a.self, (half, 2))),
    }


def _angles(*shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    angles = (torch.rand(*shape, 32) * 6).tile(2)
    return angles.cos().bfloat16(), angles.sin().bfloat16()


def _cache_write_sample() -> Arguments:
    caches = {"cache": normal(3, 16, 1, 512), "cache_rope": normal(3, 16, 1, 64), "slot_mapping": ints(40, -1, 7)}
    tables = dict(zip(("cos", "sin"), _angles(3), strict=True))
    return {"x": normal(3, 1, 576), "gamma": normal(512), "rotary_mode": "interleave-half"} | caches | tables


def _rotary_sample() -> Arguments:
    return dict(zip(("self", "r1", "r2"), (normal(2, 5, 4, 64), *_angles(1, 5, 1)), strict=True))


def _compressor_sample() -> Arguments:
    weights = {"wkv": normal(256, 1024) / 32, "wgate": normal(256, 1024) / 32, "ape": torch.randn(4, 256)}
    state = {"state_cache": torch.randn(7, 8, 512), "state_block_table": 1 + pages(2, 3), "start_pos": ints(0, 11)}
    return {"x": normal(2, 9, 1024), "cmp_ratio": 4, "coff": 2} | weights | state


RECORDS = {
    "norm_rope_cache": Record(lambda _: None, None, _cache_write_splits, sample=_cache_write_sample),
    "npu_rotary_mul": Record(
        lambda a: like(a.self),
        None,
        _rotary_splits,
        by_formula(_rotary_terms, "self", "r1", "r2"),
        sample=_rotary_sample,
    ),
    # Any sequence may write any block of the state, so it has no split.
    "compressor": Record(_compressor_fake, Products(("x", "wkv", "wgate")), sample=_compressor_sample),
}
