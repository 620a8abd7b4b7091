"""Which blocks of a diffusion transformer's self-attention run. B batch, S tokens, N heads, D head size."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import mie_ops
from mie_ops.integrations._patching.tracking import is_tracked

_BLOCK = 128
# The estimate samples one score in this many.
_STRIDE = 8
# Rows and columns of a tile. Two frames of it, or two neighbours in one frame, make a block.
_TILE = 8


@dataclass
class Sparsity:
    """The options of `apply`, and what they need to know of the step in hand. A model's processors share one."""

    sparsity: float = 0.0
    threshold: float | None = None
    protect: bool = False
    tile_order: bool = False
    dense_steps: int = 0

    # The leading tokens that stay dense, and the tokens in tile order.
    protected: int = 0
    order: Tensor | None = None
    # The steps before this one, and its timestep.
    step: int = 0
    timestep: float = -math.inf

    def __post_init__(self) -> None:
        if not 0 <= self.sparsity < 1:
            raise ValueError(f"sparsity is {self.sparsity}, but must be at least 0 and below 1")
        if self.threshold is not None and not 0 < self.threshold <= 1:
            raise ValueError(f"threshold is {self.threshold}, but must be above 0 and at most 1")
        if not isinstance(self.dense_steps, int) or self.dense_steps < 0:
            raise ValueError(f"dense_steps is {self.dense_steps!r}, but must be a whole number from 0")
        for name in ("protect", "tile_order"):
            if getattr(self, name) not in (False, True):
                raise ValueError(f"{name} is {getattr(self, name)!r}, but must be True or False")

    def __str__(self) -> str:
        names = ("sparsity", "threshold", "protect", "tile_order", "dense_steps")
        values = {name: value for name in names if (value := getattr(self, name))}
        return ", ".join(name if value is True else f"{name} {value}" for name, value in values.items())

    @property
    def drops_blocks(self) -> bool:
        return self.sparsity > 0 or (self.threshold is not None and self.threshold < 1)

    @property
    def follows_steps(self) -> bool:
        return self.drops_blocks and bool(self.protect or self.tile_order or self.dense_steps)

    @property
    def is_on(self) -> bool:
        return self.drops_blocks and self.step >= self.dense_steps

    def begin_step(self, timestep: Tensor | None, protected: int, places: Tensor, text: int = 0) -> None:
        """Takes the frame, row and column [tokens, 3] of each token after the first `text`."""
        if self.dense_steps and timestep is not None:
            self._count(timestep)
        self.protected = protected
        if self.tile_order:
            self.order = torch.cat((torch.arange(text, device=places.device), text + tile_order(places)))

    @torch.compiler.disable
    def _count(self, timestep: Tensor) -> None:
        """Timesteps fall within one generation, and guidance repeats each."""
        now = float(timestep.max())
        self.step = 0 if now > self.timestep else min(self.step + (now < self.timestep), self.dense_steps)
        self.timestep = now

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """All [B, S, N, D]."""
        order = self.order
        if order is not None:
            if order.shape[0] != query.shape[1]:
                raise ValueError(f"tile_order: attention got {query.shape[1]} tokens, but the model {order.shape[0]}")
            query, key, value = (x.index_select(1, order) for x in (query, key, value))
        layout: dict[str, Any] = dict(input_layout="BSND", num_heads=query.shape[2], num_key_value_heads=key.shape[2])
        mask, counts = mie_ops.sparse_block_estimate(
            query, key, stride=_STRIDE, scale_value=scale / _STRIDE, threshold=self.threshold or 1.0,
            row_sparse=1 - self.sparsity, **layout,
        )  # fmt: skip
        if self.protect:
            rows, columns = (_BLOCK * torch.arange(size, device=mask.device) for size in mask.shape[2:])
            mask = mask | (((rows[:, None] < self.protected) | (columns < self.protected)) & (columns < key.shape[1]))
            counts = mask.sum(3, dtype=torch.int32)
        if is_tracked(query, key, value):
            mask, options = mask[..., : -(-key.shape[1] // _BLOCK)], {"num_key_value_heads": key.shape[2]}
            query, key, value = (x.transpose(1, 2) for x in (query, key, value))
            output = torch.ops.mie_ops.block_sparse_attention(query, key, value, mask, scale_value=scale, **options)[0]
            output = output.transpose(1, 2)
        else:
            output = mie_ops.ada_block_sparse_attention(query, key, value, mask, counts, scale_value=scale, **layout)
        return output if order is None else output.index_select(1, order.argsort())


def tile_order(places: Tensor) -> Tensor:
    """The tokens tile by tile. The first frame has tiles of its own, and so stays first."""
    frame, row, column = places.long().unbind(1)
    return ((((frame + 1) // 2 << 20) + row // _TILE << 20) + column // _TILE).argsort(stable=True)
