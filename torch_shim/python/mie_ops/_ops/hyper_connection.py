"""V4's hyper-connection."""

from types import SimpleNamespace

import torch

from mie_ops._ops.parts.samples import Arguments, normal
from mie_ops._ops.parts.shapes import Outputs
from mie_ops._ops.parts.splits import Split
from mie_ops._ops.record import Record


def _fake(a: SimpleNamespace) -> Outputs:
    tokens, count, hidden = a.streams.shape
    kept = 0 if a.scale.shape[0] == 1 else count
    gates = (a.streams.new_empty(tokens, *[kept] * axes, dtype=torch.float32) for axes in (1, 2))
    return a.streams.new_empty(tokens, hidden), *gates


def _splits(a: SimpleNamespace) -> list[Split]:
    return [Split(a.streams.shape[0], {"streams": 0}, (0, 0, 0))]


def _sample() -> Arguments:
    parameters = {"weight": torch.randn(24, 256) / 16, "scale": torch.rand(3), "bias": torch.randn(24)}
    return {"streams": normal(5, 4, 64)} | parameters


RECORDS = {"hyper_connection": Record(_fake, None, _splits, sample=_sample)}
