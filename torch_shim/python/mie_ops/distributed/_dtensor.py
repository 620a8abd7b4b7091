"""Runs the operators on DTensors. Importing this module registers the rules.

`register_sharding` would not do: it cannot give each rank its own head counts and length lists, nor take plain tensors
for lengths and tables.
"""

import functools
import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from mie_ops._ops import RECORDS
from mie_ops._ops.parts.splits import Split
from mie_ops._torch.library import OPERATORS, bind, overload, written

# The split that each dimension of the mesh follows, or None where all ranks do the same work.
Plan = list[Split | None]

_GRADIENTS = [name for name in OPERATORS if name.endswith(("_grad", "_backward", "_kl_loss"))]


def _axis_of(split: Split | None, name: str, tensor: Tensor) -> int | None:
    """The axis along which a split divides an argument, unless that broadcasts."""
    if split is None or (axis := split.inputs.get(name)) is None or not -tensor.ndim <= axis < tensor.ndim:
        return None
    return axis % tensor.ndim if tensor.shape[axis] > 1 else None


def _plan(mesh: DeviceMesh, splits: list[Split], tensors: dict[str, Tensor]) -> Plan:
    """Follows the first argument that is already sharded in a usable way."""
    plan: Plan = []

    def keeps_units_whole(split: Split) -> bool:
        ranks = math.prod(mesh.size(dim) for dim, chosen in enumerate([*plan, split]) if chosen is split)
        sizes = (x.shape[axis] for name, x in tensors.items() if (axis := _axis_of(split, name, x)) is not None)
        may_be_uneven = not split.is_even and all(size == split.units for size in sizes)
        return split.units > 1 and (split.units % ranks == 0 or may_be_uneven)

    for dim in range(mesh.ndim):
        usable = (
            split
            for name, x in tensors.items()
            if isinstance(x, DTensor) and type(placement := x.placements[dim]) is Shard
            for split in splits
            if placement.dim == _axis_of(split, name, x) and keeps_units_whole(split)
        )
        plan.append(next(usable, None))
    return plan


def _own_units(mesh: DeviceMesh, plan: Plan) -> dict[Split, range]:
    """This rank's part of each split, as `Shard` deals them."""
    own: dict[Split, range] = {}
    for dim, split in enumerate(plan):
        if split is not None:
            units, rank = own.get(split, range(split.units)), mesh.get_local_rank(dim)
            step = -(-len(units) // mesh.size(dim))
            own[split] = units[rank * step : (rank + 1) * step]
    return own


def _placements(axes: list[int | None]) -> list[Placement]:
    return [Replicate() if axis is None else Shard(axis) for axis in axes]


def _own_part(mesh: DeviceMesh, x: Tensor, placements: list[Placement]) -> Tensor:
    x = x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
    if x.element_size() > 1 or not x.is_floating_point():
        return x.redistribute(mesh, placements).to_local()
    # gloo cannot gather floats of one byte.
    raw = DTensor.from_local(x.to_local().view(torch.uint8), mesh, x.placements, shape=x.shape, stride=x.stride())
    return raw.redistribute(mesh, placements).to_local().view(x.dtype)


def _local_arguments(
    mesh: DeviceMesh, plan: Plan, own: dict[Split, range], arguments: dict[str, Any]
) -> dict[str, Any]:
    local = dict(arguments)
    # One tensor that serves as keys and values stays one.
    parts: dict[tuple[int | None, ...], Tensor] = {}
    for name, x in arguments.items():
        if isinstance(x, Tensor):
            axes = [_axis_of(split, name, x) for split in plan]
            if (source := (id(x), *axes)) not in parts:
                parts[source] = _own_part(mesh, x, _placements(axes))
            local[name] = parts[source]
    for split, units in own.items():
        for name in split.scalars:
            if isinstance(value := local[name], int):
                local[name] = value // split.units * len(units)
            elif value is not None and len(value) == split.units:
                local[name] = value[units.start : units.stop]
        local |= split.changes(local, units)
    return local


def _as_tuple(result: Tensor | tuple[Tensor, ...] | None) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else result or ()


def _expect_in_place(name: str, plan: Plan, targets: dict[str, Tensor]) -> None:
    """A written tensor cannot be redistributed: the write would go to the copy."""
    for key, x in targets.items():
        needed = _placements([_axis_of(split, key, x) for split in plan])
        given = list(x.placements) if isinstance(x, DTensor) else _placements([None] * len(plan))
        if given != needed:
            raise RuntimeError(f"{name}: {key} is placed as {given}, but is written and must be placed as {needed}")


@torch.no_grad()
def _rule(name: str, _: type, op: Any, __: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    arguments = bind(op, args, kwargs)
    tensors = {key: x for key, x in arguments.items() if isinstance(x, Tensor)}
    mesh, *meshes = (x.device_mesh for x in tensors.values() if isinstance(x, DTensor))
    if any(other != mesh for other in meshes):
        raise RuntimeError(f"{name}: the DTensor arguments are on different device meshes, but must share one")
    if name in _GRADIENTS:
        for key, x in tensors.items():
            if x.requires_grad and not isinstance(x, DTensor) and key != "mask":
                raise RuntimeError(f"{name}: {key} is a plain tensor, but must be a DTensor to get a gradient from one")

    # Checks the whole call, so that every rank refuses a bad shape alike and before any collective.
    shapes = {key: torch.empty(x.shape, dtype=x.dtype, device="meta") for key, x in tensors.items()}
    wholes = _as_tuple(op(**arguments | shapes))

    layouts = {key: value.upper() for key, value in arguments.items() if "layout" in key and value}
    targets = {key: tensors[key] for key in written(op) if key in tensors}
    deciding = targets or {key: tensors[key] for key in RECORDS[name].stationary} | tensors
    plan = _plan(mesh, RECORDS[name].splits(SimpleNamespace(**arguments | layouts)), deciding)
    _expect_in_place(name, plan, targets)
    own = _own_units(mesh, plan)
    local = _local_arguments(mesh, plan, own, arguments)
    # An uneven split can leave a rank without a head, which no operator accepts.
    parts = _as_tuple(op(**local)) if all(own.values()) else None

    outputs = []
    for index, whole in enumerate(wholes):
        axes = {split: axis % whole.ndim for split in own if (axis := split.outputs[index]) is not None}
        shape = list(whole.shape)
        for split, axis in axes.items():
            shape[axis] = shape[axis] // split.units * len(own[split])
        part = torch.zeros(shape, dtype=whole.dtype, device=mesh.device_type) if parts is None else parts[index]
        placements = _placements([None if split is None else axes.get(split) for split in plan])
        placements = [Partial() if split and split.is_summed else x for split, x in zip(plan, placements, strict=True)]
        outputs.append(DTensor.from_local(part, mesh, placements, shape=whole.shape, stride=whole.stride()))
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def _hstu_mask_rule(cls: type, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """A plain mask, which counts as replicated, gets a plain gradient."""
    gradient = _rule("hstu_mask_backward", cls, op, types, args, kwargs)
    return gradient if isinstance(bind(op, args, kwargs)["mask"], DTensor) else gradient.to_local()


for _name in RECORDS:
    _own = _hstu_mask_rule if _name == "hstu_mask_backward" else functools.partial(_rule, _name)
    torch.library.register_torch_dispatch(overload(_name), DTensor, _own)
