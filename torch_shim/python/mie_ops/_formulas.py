"""Gradients in PyTorch's own operators, which run on every device: of the norms, of RoPE and of attention's sinks.

All is in f32 and rounded once. Means and deviations are made again, since the forward rounds those that it returns.
"""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

# By argument, each worked out only if it is wanted, and before it is summed over the axes that broadcast.
Terms = dict[str, Callable[[], Tensor]]


def finish(a: SimpleNamespace, terms: Terms, wanted: list[str]) -> tuple[Tensor | None, ...]:
    def gradient(name: str) -> Tensor:
        x = getattr(a, name)
        return terms[name]().sum_to_size(x.shape).to(x.dtype)

    return tuple(gradient(name) if name in wanted else None for name in terms)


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


def layernorm(a: SimpleNamespace, grad: Tensor) -> Terms:
    rows, back = _normalise(a.input, len(a.normalized_shape), a.eps, centre=True)
    return {"input": lambda: back(_times(grad, a.weight)), "weight": lambda: grad * rows, "bias": lambda: grad}


def rms_norm(a: SimpleNamespace, grad: Tensor) -> Terms:
    rows, back = _normalise(a.self, a.gamma.ndim, a.epsilon, centre=False)
    return {"self": lambda: back(grad * a.gamma), "gamma": lambda: grad * rows}


def adaln(a: SimpleNamespace, grad: Tensor) -> Terms:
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


def rotary(a: SimpleNamespace, grad: Tensor) -> Terms:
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


def sinks(logits: Tensor, grad: Tensor, out: Tensor, maxima: Tensor, sums: Tensor, d_lse: Tensor | None) -> Tensor:
    """The last three are like sparse flash's statistics. A sum of 0 marks a row with neither key nor sink."""

    def by_head(statistic: Tensor) -> Tensor:
        return statistic.transpose(-3, -2).flatten(-2)

    maxima, sums = by_head(maxima), by_head(sums)
    weights = (logits.float() - maxima).masked_fill(logits == maxima, 0).exp() / sums  # which a sink of +inf needs
    terms = weights * ((0 if d_lse is None else by_head(d_lse)) - (grad.float() * out).sum(-1))
    return terms.masked_fill(sums == 0, 0).sum_to_size(logits.shape).to(logits.dtype)
