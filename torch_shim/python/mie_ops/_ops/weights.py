"""The weight products."""

from types import SimpleNamespace

import torch
from torch import Tensor

from mie_ops._ops.parts.dtensors import flatten_leading, is_dtensor
from mie_ops._ops.parts.gradients import Gradient, Results, Tensors
from mie_ops._ops.parts.samples import Arguments, normal
from mie_ops._ops.parts.shapes import Outputs, like
from mie_ops._ops.parts.splits import Split, along
from mie_ops._ops.record import Record

_STORED = ("gate_up", "down", "gate_up_scale", "down_scale", "gate_up_bias", "down_bias")


def _values_per_element(weight: Tensor, scale: Tensor | None) -> int:
    if weight.dtype == torch.int32:
        return 8
    has_byte_scales = scale is not None and scale.element_size() == 1
    return 2 if has_byte_scales and weight.dtype != torch.float8_e4m3fn else 1


def _linear_fake(a: SimpleNamespace) -> Outputs:
    width = a.weight.shape[-1] * _values_per_element(a.weight, a.scale) if a.transposed else a.weight.shape[-2]
    return a.x.new_empty(*a.x.shape[:-1], width)


def _units(a: SimpleNamespace, axis: int) -> int:
    """The equal pieces of a weight's axis -2 or -1 that keep its blocks and its packed elements whole."""
    stored = a.weight.shape[axis]
    if a.scale is None or a.scale.numel() <= 1 or (blocks := a.scale.shape[axis]) == 1:
        return stored
    block, rest = divmod(stored, blocks)
    # With a short last block, equal shards would start inside blocks, and their shapes would imply other ones.
    return blocks if rest == 0 and block & (block - 1) == 0 else 1


def _linear_splits(a: SimpleNamespace) -> list[Split]:
    def bias_once(_: Arguments, own: range) -> Arguments:
        return {"bias": None} if own.start else {}

    kept, summed = (-1, -2) if a.transposed else (-2, -1)
    # The output has a column for each packed value, so uneven shards of it would not be those of the weight.
    gives_packed = a.transposed and _values_per_element(a.weight, a.scale) > 1
    by_output, by_term = along(kept, "weight", "scale") | {"bias": -1}, along(summed, "weight", "scale") | {"x": -1}
    splits = [
        *(Split(a.x.shape[d], {"x": d}, (d,)) for d in range(a.x.ndim - a.weight.ndim + 1)),
        Split(_units(a, kept), by_output, (-1,), is_even=gives_packed),
        Split(_units(a, summed), by_term, (None,), is_summed=True, changes=bias_once),
    ]
    if a.weight.ndim == 3:
        splits.append(Split(a.weight.shape[0], along(0, "weight", "scale", "bias") | {"x": -2}, (-2,)))
    return splits


def _experts_splits(a: SimpleNamespace, outputs: int) -> list[Split]:
    count = a.gate_up.shape[0]

    def own_ids(local: Arguments, own: range) -> Arguments:
        """A bad id stays as it is, so that every rank refuses it. For that each needs an expert."""
        ids = local["topk_ids"]
        others = ids.masked_fill((ids >= 0) & (ids < count), -1)
        return {"topk_ids": torch.where((ids >= own.start) & (ids < own.stop), ids - own.start, others)}

    return [
        Split(a.x.shape[0], along(0, "grad", "x", "topk_ids", "topk_weights"), (0,) * outputs),
        Split(count, along(0, *_STORED), (None,) * outputs, is_summed=True, is_even=True, changes=own_ids),
    ]


def _unfrozen(a: SimpleNamespace, *names: str) -> str | None:
    for name in names:
        if (tensor := getattr(a, name)) is not None and tensor.requires_grad:
            return f"{name} requires grad, but there is no gradient for it; freeze it with requires_grad_(False)"
    return None


def _expect_dtensors(a: SimpleNamespace, wanted: list[str]) -> None:
    for name in [*wanted, "x"] if "weight" in wanted else wanted:
        if not is_dtensor(getattr(a, name)):
            raise RuntimeError(f"linear: {name} is a plain tensor, but must be a DTensor for a gradient from one")


def _linear_backward(a: SimpleNamespace, _: object, grads: Tensors, wanted: list[str]) -> Results:
    def stacked(rows: Tensor) -> Tensor:
        """f32 [tokens, size], behind the axis of matrices if there is one."""
        return flatten_leading(rows, rows.ndim - a.weight.ndim + 1).movedim(0, -2).float()

    def by_weight() -> Tensor:
        rows, columns = (a.x, grads[0]) if a.transposed else (grads[0], a.x)
        with torch.autocast(a.x.device.type, enabled=False):
            return (stacked(rows).mT @ stacked(columns)).to(a.weight.dtype)

    if is_dtensor(grads[0]):
        _expect_dtensors(a, wanted)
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


RECORDS = {
    "linear": Record(
        _linear_fake,
        splits=_linear_splits,
        stationary=("weight",),
        gradient=Gradient(
            ("x", "weight", "bias"),
            _linear_backward,
            obstacle=lambda a: None if a.scale is None else _unfrozen(a, "weight", "scale"),
        ),
        sample=lambda: {"x": normal(5, 256), "weight": normal(192, 256) / 16, "bias": normal(192)},
    ),
    "experts": Record(
        lambda a: like(a.x),
        splits=lambda a: _experts_splits(a, 1),
        stationary=("gate_up", "down"),
        gradient=Gradient(("x", "topk_weights"), _experts_backward, obstacle=lambda a: _unfrozen(a, *_STORED)),
        sample=_experts_sample,
    ),
    "experts_backward": Record(
        lambda a: (like(a.x), like(a.topk_weights)),
        splits=lambda a: _experts_splits(a, 2),
        stationary=("gate_up", "down"),
        sample=lambda: {"grad": normal(5, 256)} | _experts_sample(),
    ),
}
