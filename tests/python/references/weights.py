"""The weight products, on weights that are dequantised whole."""

import math
from types import SimpleNamespace

import torch

from references.expected import F32_ERROR, Near
from references.layouts import cdiv

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def _spread(scale, rows, columns):
    """One scale for each weight."""
    if scale.element_size() == 1:
        byte = scale.view(torch.uint8).double()
        scale = (2 ** (byte - 127)).masked_fill(byte == 255, math.nan)
    scale = scale.double().view(1, 1) if scale.numel() == 1 else scale.double()
    for axis, length in ((-2, rows), (-1, columns)):
        block = next(2**shift for shift in range(32) if cdiv(length, 2**shift) <= scale.shape[axis])
        scale = scale.index_select(axis, torch.arange(length) // block)
    return scale


def dequantise(weight, scale):
    if scale is None:
        return weight.double()
    if weight.dtype == torch.int32:
        values = (weight[..., None] >> torch.arange(0, 32, 4) & 15).flatten(-2) - 8.0
    elif weight.dtype == torch.float8_e4m3fn or scale.element_size() > 1:
        values = weight.double()
    else:
        byte = weight.view(torch.uint8).long()
        values = torch.cat([E2M1, -E2M1])[torch.stack([byte % 16, byte // 16], -1).flatten(-2)]
    return values * _spread(scale, *values.shape[-2:])


def _affine(x, matrix, bias=None, slack=0):
    """`x @ matrix + bias` and its slack, given that of x."""
    bias = torch.zeros((), dtype=torch.float64) if bias is None else bias.double()
    value, spread = (
        torch.einsum("...k,...kn->...n", rows, columns)
        for rows, columns in ((x, matrix), (F32_ERROR * x.abs() + slack, matrix.abs()))
    )
    return value + bias, spread + F32_ERROR * bias.abs()


def linear(a):
    matrix = dequantise(a.weight, a.scale)
    return [Near(*_affine(a.x.double(), matrix if a.transposed else matrix.mT, a.bias), a.x.dtype)]


def _gating(a, both, slack):
    """`h` and the gradients of its sum by g and u, each with its slack. `both` has g and u on its first axis."""
    slope, offset = (1, 0) if a.activation.lower() == "silu" else (1.702, 1)
    limit = math.inf if a.limit is None else a.limit
    with torch.enable_grad():
        both = both.detach().requires_grad_()
        g, u = both[0].clamp(max=limit), both[1].clamp(-limit, limit) + offset
        gate = g * (slope * g).sigmoid()
        [slopes] = torch.autograd.grad((gate * u).sum(), both)
    both, g, u, gate = (x.detach() for x in (both, g, u, gate))
    # The gate's first and second derivatives are below 1.1.
    gate_slack = 1.1 * slack[0] + F32_ERROR * gate.abs() * (1 + slope * g.abs())
    h, h_slack = gate * u, gate_slack * u.abs() + gate.abs() * (slack[1] + F32_ERROR * offset)
    # Near a tie, h may round either way. Near a limit, a gradient may pass or not.
    low, rounded, high = (x.to(a.x.dtype).double() for x in (h - h_slack, h, h + h_slack))
    at_limit = (torch.stack([both[0], both[1].abs()]) - limit).abs() <= slack
    slopes_slack = torch.stack([1.1 * (slack[1] + (slack[0] + F32_ERROR) * u.abs()), gate_slack])
    slopes_slack += at_limit * torch.stack([1.1 * u.abs(), gate.abs()])
    return rounded, torch.maximum(high - rounded, rounded - low), slopes, slopes_slack


def _picks(a):
    """For each expert that has tokens: its picks, its matrices with g's rows above u's, and the gating."""
    for expert in sorted(set(a.topk_ids.flatten().tolist()) - {-1}):
        scale, down_scale = (x if x is None or x.numel() == 1 else x[expert] for x in (a.gate_up_scale, a.down_scale))
        bias, down_bias = (x if x is None else x[expert] for x in (a.gate_up_bias, a.down_bias))
        order = torch.arange(a.gate_up.shape[1])
        if a.activation.lower() == "silu":
            scales = scale.chunk(2) if scale is not None and scale.ndim == 2 and len(scale) > 1 else (scale, scale)
            gate_up = torch.cat(list(map(dequantise, a.gate_up[expert].tensor_split(2), scales)))
        else:
            order = order.view(-1, 2).T.flatten()
            gate_up = dequantise(a.gate_up[expert], scale)[order]
        at = (a.topk_ids == expert).nonzero(as_tuple=True)
        both = _affine(a.x[at[0]].double(), gate_up.T, bias if bias is None else bias[order])
        gating = _gating(a, *(torch.stack(x.tensor_split(2, -1)) for x in both))
        stored = SimpleNamespace(gate_up=gate_up, down=dequantise(a.down[expert], down_scale), down_bias=down_bias)
        yield at, a.topk_weights[at].double()[:, None], stored, gating


def _add(total, tokens, value, slack):
    total.value.index_add_(0, tokens, value)
    total.slack.index_add_(0, tokens, slack)


def experts(a):
    out = Near.filled(a.x.shape, a.x.dtype)
    for (tokens, _), weights, stored, (h, h_slack, _, _) in _picks(a):
        value, slack = _affine(h, stored.down.T, stored.down_bias, h_slack)
        _add(out, tokens, weights * value, weights.abs() * slack)
    return [out]


def experts_backward(a):
    dx, dweights = (Near.filled(x.shape, x.dtype) for x in (a.x, a.topk_weights))
    for at, weights, stored, (h, h_slack, slopes, slopes_slack) in _picks(a):
        grad = a.grad[at[0]].double()
        value, slack = _affine(h, stored.down.T, stored.down_bias, h_slack)
        dweights[at] = (grad * value).sum(-1), (grad.abs() * slack).sum(-1)
        dh, dh_slack = _affine(weights * grad, stored.down)
        both, slack = (torch.cat(list(x), -1) for x in (dh * slopes, dh_slack * slopes.abs() + dh.abs() * slopes_slack))
        _add(dx, at[0], *_affine(both, stored.gate_up, slack=slack))
    return [dx, dweights]
