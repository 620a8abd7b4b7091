"""The weight products."""

from types import SimpleNamespace

import torch
from torch import Tensor

from mie_ops._ops.parts.gradients import Gradient, Results, Tensors
from mie_ops._ops.parts.samples import Arguments, normal
from mie_ops._ops.parts.shapes import Outputs, like
from mie_ops._ops.record import Record


def _values_per_element(weight: Tensor, scale: Tensor | None) -> int:
    if weight.dtype == torch.int32:
        return 8
    has_byte_scales = scale is not None and scale.element_size() == 1
    return 2 if has_byte_scales and weight.dtype != torch.float8_e4m3fn else 1


def _linear_fake(a: SimpleNamespace) -> Outputs:
    width = a.weight.shape[-1] * _values_per_element(a.weight, a.scale) if a.transposed else a.weight.shape[-2]
    return a.x.new_empty(*a.x.shape[:-1], width)


def _unfrozen(a: SimpleNamespace, *names: str) -> str | None:
    for name in names:
        if (tensor := getattr(a, name)) is not None and tensor.requires_grad:
            return f"{name} requires grad, but there is no gradient for it; freeze it with requires_grad_(False)"
    return None


def _linear_backward(a: SimpleNamespace, _: object, grads: Tensors, wanted: list[str]) -> Results:
    def stacked(rows: Tensor) -> Tensor:
        """f32 [tokens, size], behind the axis of matrices if there is one."""
        return rows.unsqueeze(0).flatten(0, -a.weight.ndim).movedim(0, -2).float()

    def by_weight() -> Tensor:
        rows, columns = (a.x, grads[0]) if a.transposed else (grads[0], a.x)
        with torch.autocast(a.x.device.type, enabled=False):
            return (stacked(rows).mT @ stacked(columns)).to(a.weight.dtype)

    return (
        torch.ops.mie_ops.linear(grads[0], a.weight, a.scale, None, not a.transposed) if "x" in wanted else None,
        by_weight() if "weight" in wanted else None,
        stacked(grads[0]).sum(-2).to(a.bias.dtype) if "bias" in wanted else None,
    )


def _experts_backward(a: SimpleNamespace, _: object, grads: Tensors, __: object) -> Results:
    return torch.ops.mie_ops.experts_backward(grads[0], **vars(a))


def _experts_sample() -> Arguments:
    call = {"x": normal(5, 256), "topk_ids": torch.rand(5, 4).argsort()[:, :2].int(), "topk_weights": normal(5, 2)}
    return call | {"gate_up": normal(4, 256, 256) / 16, "down": normal(4, 256, 128) / 16}


_STORED = ("gate_up", "down", "gate_up_scale", "down_scale", "gate_up_bias", "down_bias")

RECORDS = {
    "linear": Record(
        _linear_fake,
        gradient=Gradient(
            ("x", "weight", "bias"),
            _linear_backward,
            obstacle=lambda a: None if a.scale is None else _unfrozen(a, "weight", "scale"),
        ),
        sample=lambda: {"x": normal(5, 256), "weight": normal(192, 256) / 16, "bias": normal(192)},
    ),
    "experts": Record(
        lambda a: like(a.x),
        gradient=Gradient(("x", "topk_weights"), _experts_backward, obstacle=lambda a: _unfrozen(a, *_STORED)),
        sample=_experts_sample,
    ),
    "experts_backward": Record(
        lambda a: (like(a.x), like(a.topk_weights)), sample=lambda: {"grad": normal(5, 256)} | _experts_sample()
    ),
}
