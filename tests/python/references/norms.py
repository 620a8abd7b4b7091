"""Layer normalisation, plain and modulated."""

import math

import torch

from references.expected import F32_ERROR, Near


def normalise(x, axes, weight, bias, epsilon):
    """The slack follows the row's spread and not its mean, so a large mean excuses nothing."""
    dtype, x, axes = x.dtype, x.double(), tuple(range(-axes, 0))
    width = math.prod(x.shape[axis] for axis in axes)
    mean = x.sum(axes, keepdim=True) / max(width, 1)
    deviation = ((x - mean).square().sum(axes, keepdim=True) / width).sqrt()
    rstd = (deviation.square() + epsilon).rsqrt()
    y = (x - mean) * rstd
    slack = F32_ERROR * (y.abs() + deviation * rstd)
    if weight is not None:
        y, slack = y * weight, slack * weight.abs()
    if bias is not None:
        y, slack = y + bias, slack + F32_ERROR * bias.double().abs()
    mean_slack = F32_ERROR * (mean.abs() + deviation.nan_to_num())
    return Near(y, slack, dtype), Near(mean, mean_slack, dtype), Near(rstd, F32_ERROR * rstd, dtype)


def adaln_v2(a):
    y, mean, rstd = normalise(a.x, 1, a.weight, a.bias, 1e-5 if a.epsilon is None else a.epsilon)
    scale, shift = (x.double().unsqueeze(-2) if x.dim() < a.x.dim() else x.double() for x in (a.scale, a.shift))
    slack = y.slack * (1 + scale.abs()) + F32_ERROR * shift.abs()
    return Near(y.value * (1 + scale) + shift, slack, y.dtype), mean, rstd


def adaln(a):
    return adaln_v2(a)[:1]


def layernorm(a):
    axes = len(a.normalized_shape)
    y, mean, rstd = normalise(a.input, axes, a.weight, a.bias, a.eps)
    if math.prod(a.input.shape[:-axes]) == 0:
        mean = rstd = Near(torch.zeros(0, dtype=torch.float64), 0, y.dtype)
    return y, mean, rstd
