"""The norms. Their gradients make the means and deviations again, since the forward rounds those that it returns."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

from mie_ops._ops.parts.casts import Norm
from mie_ops._ops.parts.gradients import Terms, by_formula
from mie_ops._ops.parts.samples import Arguments, normal
from mie_ops._ops.parts.shapes import Outputs, like
from mie_ops._ops.parts.splits import Split, along
from mie_ops._ops.record import Record


def _layernorm_fake(a: SimpleNamespace) -> Outputs:
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    axes = len(a.normalized_shape)
    leading = a.input.shape[:-axes]
    shape = (0,) if any(guard_or_false(size == 0) for size in leading) else (*leading, *[1] * axes)
    return like(a.input), a.input.new_empty(shape), a.input.new_empty(shape)


def _rms_norm_fake(a: SimpleNamespace) -> Outputs:
    axes = a.gamma.dim()
    return like(a.self), a.self.new_empty(*a.self.shape[:-axes], *[1] * axes, dtype=torch.float32)


def _layernorm_splits(a: SimpleNamespace) -> list[Split]:
    axes = range(a.input.ndim - len(a.normalized_shape))
    return [Split(a.input.shape[d], {"input": d}, (d, d, d)) for d in axes if a.input.numel() > 0]


def _rms_norm_splits(a: SimpleNamespace) -> list[Split]:
    return [Split(a.self.shape[d], {"self": d}, (d, d)) for d in range(a.self.ndim - a.gamma.ndim)]


def _adaln_splits(a: SimpleNamespace, outputs: int) -> list[Split]:
    def modulation(axis: int) -> list[str]:
        """Those that have the axis: they may lack the one for tokens."""
        return [name for name in ("scale", "shift") if axis < getattr(a, name).ndim - 1]

    return [Split(a.x.shape[d], along(d, "x", *modulation(d)), (d,) * outputs) for d in range(a.x.ndim - 1)]


def _normalise(x: Tensor, axes: int, epsilon: float, centre: bool) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Gives the normalised rows, and what takes their gradient to that of `x`."""

    dims, rows = tuple(range(-axes, 0)), x.float()

    def mean(rows: Tensor) -> Tensor:
        return rows.mean(dims, keepdim=True)

    def centred(rows: Tensor) -> Tensor:
        return rows - mean(rows) if centre else rows

    if rows.numel() == 0:
        return rows, lambda grad: grad
    # Rows are first moved into [-1, 1], where no square overflows or vanishes and no large mean hides the deviation.
    low, high = rows.detach().amin(dims, keepdim=True), rows.detach().amax(dims, keepdim=True)
    size = (high / 2 - low / 2 if centre else high.maximum(-low)).clamp_min(epsilon**0.5)
    # With an epsilon of 0, a row that normalises to zeros gets a gradient of zeros.
    is_flat = size == 0
    size = size.masked_fill(is_flat, 1)
    rows = centred((rows - (high / 2 + low / 2) if centre else rows) / size)
    rstd = (mean(rows.square()) + (epsilon**0.5 / size).square() + is_flat).rsqrt()
    rows, factor = rows * rstd, (rstd / size).masked_fill(is_flat, 0)
    return rows, lambda grad: centred(grad).addcmul(rows, mean(grad * rows), value=-1) * factor


def _times(rows: Tensor, weight: Tensor | None) -> Tensor:
    return rows if weight is None else rows * weight


def _layernorm_terms(a: SimpleNamespace, grad: Tensor) -> Terms:
    rows, back = _normalise(a.input, len(a.normalized_shape), a.eps, centre=True)
    return {"input": lambda: back(_times(grad, a.weight)), "weight": lambda: grad * rows, "bias": lambda: grad}


def _rms_norm_terms(a: SimpleNamespace, grad: Tensor) -> Terms:
    rows, back = _normalise(a.self, a.gamma.ndim, a.epsilon, centre=False)
    return {"self": lambda: back(grad * a.gamma), "gamma": lambda: grad * rows}


def _adaln_terms(a: SimpleNamespace, grad: Tensor) -> Terms:
    def over_tokens(terms: Tensor, modulation: Tensor) -> Tensor:
        return terms.sum(-2) if modulation.ndim < a.x.ndim else terms

    rows, back = _normalise(a.x, 1, 1e-5 if a.epsilon is None else a.epsilon, centre=True)
    inner = grad * (1 + (a.scale.unsqueeze(-2) if a.scale.ndim < a.x.ndim else a.scale).float())
    return {
        "x": lambda: back(_times(inner, a.weight)),
        "scale": lambda: over_tokens(grad * (_times(rows, a.weight) + (0 if a.bias is None else a.bias)), a.scale),
        "shift": lambda: over_tokens(grad, a.shift),
        "weight": lambda: inner * rows,
        "bias": lambda: inner,
    }


def _adaln_sample() -> Arguments:
    return {"x": 1 + normal(2, 33, 512), "scale": normal(2, 512), "shift": normal(2, 512)}


def _layernorm_sample() -> Arguments:
    return {"input": 1 + normal(2, 33, 512), "normalized_shape": [512], "weight": normal(512), "bias": normal(512)}


_ADALN_CASTS = Norm("x", (("scale", "shift"), ("weight", "bias")))
_ADALN_GRADIENT = by_formula(_adaln_terms, "x", "scale", "shift", "weight", "bias")

RECORDS = {
    "layernorm": Record(
        _layernorm_fake,
        Norm("input", (("weight", "bias"),)),
        _layernorm_splits,
        by_formula(_layernorm_terms, "input", "weight", "bias"),
        sample=_layernorm_sample,
    ),
    "npu_rms_norm": Record(
        _rms_norm_fake,
        None,
        _rms_norm_splits,
        by_formula(_rms_norm_terms, "self", "gamma"),
        sample=lambda: {"self": normal(2, 33, 512), "gamma": normal(512)},
    ),
    "adaln": Record(
        lambda a: like(a.x), _ADALN_CASTS, lambda a: _adaln_splits(a, 1), _ADALN_GRADIENT, sample=_adaln_sample
    ),
    "adaln_v2": Record(
        lambda a: (like(a.x), a.x.new_empty(*a.x.shape[:-1], 1), a.x.new_empty(*a.x.shape[:-1], 1)),
        _ADALN_CASTS,
        lambda a: _adaln_splits(a, 3),
        _ADALN_GRADIENT,
        sample=_adaln_sample,
    ),
}
