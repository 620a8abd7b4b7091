"""For gradients in PyTorch's operators, which may meet DTensors. Importing those is slow, so it waits for one."""

from typing import Any

from torch import Tensor


def is_dtensor(x: Tensor) -> bool:
    return hasattr(x, "device_mesh")


def flatten_leading(x: Any, axes: int) -> Tensor:
    """Makes one axis of the first `axes`, which may be none. Only even shards of the first survive a merge."""
    if axes > 1 and is_dtensor(x):
        from torch.distributed.tensor import Replicate

        gathered = range(1 if x.shape[0] % x.device_mesh.size() == 0 else 0, axes)
        x = x.redistribute(placements=[Replicate() if p.is_shard() and p.dim in gathered else p for p in x.placements])
    return x.flatten(0, axes - 1) if axes else x.unsqueeze(0)
