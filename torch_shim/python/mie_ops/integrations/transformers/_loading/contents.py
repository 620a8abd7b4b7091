"""Reads the placed parameters from the files, and gives them back in the files' own names and shapes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.utils import logging

from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations.transformers._loading.placing import Placement, Plan
from mie_ops.integrations.transformers._loading.weight import StoredWeight, operands


def read_into(model: Any, plan: Plan) -> dict[str, Tensor]:
    """Sets the model's placed parameters, and gives the tensors that belong to them but are not used."""
    unused: dict[str, Tensor] = {}
    with _reader(plan) as read:
        for name, placement in logging.tqdm(plan.placements.items(), desc="Reading stored weights"):
            path, _, leaf = name.rpartition(".")
            owner = model.get_submodule(path)
            weight = _read_weight(placement, getattr(owner, leaf).dtype, read)
            setattr(owner, leaf, nn.Parameter(weight, requires_grad=placement.grid is None))
            unused |= {key: read(key) for source in placement.sources for key in source.unused}
    return unused


def as_in_files(name: str, weight: Tensor | None, plan: Plan) -> Iterator[tuple[str, Tensor]]:
    """The tensors that a placed parameter was read from, without a copy."""
    placement = plan.placements[name]
    if weight is None or isinstance(weight, StoredWeight) != (placement.grid is not None):
        raise UnsupportedError(
            f"save_pretrained: {name} has been replaced or wrapped since it was loaded, so the files' format cannot "
            "hold it; to keep an adapter, save the PEFT model"
        )
    weights, scales = zip(*((source.weight, source.scale) for source in placement.sources), strict=True)
    for keys, whole in zip((weights, scales), operands(weight), strict=True):
        if whole is None:
            continue
        for key, piece in zip(keys, whole.reshape(len(keys), -1), strict=True):
            # transformers would copy tensors that share a storage, and so every expert at once.
            apart = torch.from_dlpack(piece.view(torch.uint8))
            yield key, apart.view(piece.dtype).view(plan.headers[key].shape)


@contextlib.contextmanager
def _reader(plan: Plan) -> Iterator[Callable[[str], Tensor]]:
    """The pages of a mapped file would stay in this process beside the stacks that they were copied to."""
    with contextlib.ExitStack() as stack:
        names = {header.file for header in plan.headers.values()}
        files = {name: stack.enter_context(safe_open(name, "pt", backend="pread")) for name in names}
        yield lambda key: files[plan.headers[key].file].get_tensor(key)


def _read_weight(placement: Placement, dtype: torch.dtype, read: Callable[[str], Tensor]) -> Tensor:
    weights = [source.weight for source in placement.sources]
    if placement.grid is None:
        return _joined(weights, read, dtype).view(placement.shape)
    stored = _joined(weights, read).view(*placement.shape[:-1], -1)
    scales = _joined([str(source.scale) for source in placement.sources], read)
    scales = scales.view(*placement.shape[:-2], -1, placement.grid[1])
    return StoredWeight(stored, scales, dtype, placement.parts, placement.is_transposed)


def _joined(keys: list[str], read: Callable[[str], Tensor], dtype: torch.dtype | None = None) -> Tensor:
    """Only one of them is in memory twice at a time."""
    first = read(keys[0])
    if len(keys) == 1:
        return first.to(dtype or first.dtype)
    whole = first.new_empty(len(keys), *first.shape, dtype=dtype)
    for index, key in enumerate(keys):
        whole[index] = read(key) if index else first
    return whole
