"""The sparse self-attention of a diffusion transformer. B batch, S tokens, N heads, D head size."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mie_ops._functions.adaptive import adaptive_attention, is_padding_mask
from mie_ops._functions.dense import dense_attention
from mie_ops.integrations._patching.errors import UnsupportedError
from mie_ops.integrations.diffusers._pictures import Picture

# Rows and columns of a tile. Two frames of it, or two neighbours in one frame, make a block.
_TILE = 8


@dataclass
class Sparsity:
    """The options of `apply`, and what they need to know of the step in hand. A model's layers share one."""

    sparsity: float = 0.0
    threshold: float | None = None
    protect: bool = False
    tile_order: bool = False
    dense_steps: int = 0

    # The picture's tokens, how many at its start stay dense, and their tile order.
    tokens: int = 0
    first_frame: int = 0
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
    def operators(self) -> str:
        return f"sparse_block_estimate, ada_block_sparse_attention ({self})" if self.drops_blocks else "attention"

    @property
    def drops_blocks(self) -> bool:
        return self.sparsity > 0 or (self.threshold is not None and self.threshold < 1)

    @property
    def follows_steps(self) -> bool:
        return self.drops_blocks and bool(self.protect or self.tile_order or self.dense_steps)

    @property
    def is_on(self) -> bool:
        return self.drops_blocks and self.step >= self.dense_steps

    def begin_step(self, timestep: Tensor | None, picture: Picture) -> None:
        if self.dense_steps and timestep is not None:
            self._count(timestep)
        self.tokens, self.first_frame = picture.places.shape[0], picture.first_frame
        if self.tile_order:
            self.order = tile_order(picture.places)

    @torch.compiler.disable
    def _count(self, timestep: Tensor) -> None:
        """Timesteps fall within one generation, and guidance repeats each."""
        now = float(timestep.max())
        self.step = 0 if now > self.timestep else min(self.step + (now < self.timestep), self.dense_steps)
        self.timestep = now

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        scale: float | None = None,
        is_text_last: bool = False,
    ) -> Tensor:
        """All [B, N, S, D]. Whatever the sequence holds beyond the step's picture is text."""
        # Under autocast the norms may have widened the queries and keys.
        query, key = query.to(value.dtype), key.to(value.dtype)
        if not self.is_on or not (mask is None or is_padding_mask(mask)):
            return dense_attention(query, key, value, scale, mask)
        protect, order = self._arrange(torch.arange(key.shape[2], device=key.device), is_text_last)
        if order is not None:
            query, key, value = (x.index_select(2, order) for x in (query, key, value))
            mask = None if mask is None else mask.expand(*mask.shape[:-1], order.shape[0]).index_select(-1, order)
        output = adaptive_attention(
            query, key, value, self.threshold or 1.0, attn_mask=mask, scale=scale, protect=protect,
            sparsity=self.sparsity,
        )  # fmt: skip
        return output if order is None else output.index_select(2, order.argsort())

    def _arrange(self, positions: Tensor, is_text_last: bool) -> tuple[Tensor | None, Tensor | None]:
        """The protected positions, and the tokens in tile order, which leaves the same positions protected."""
        if not (self.protect or self.tile_order):
            return None, None
        text = positions.shape[0] - self.tokens
        if text < 0:
            raise UnsupportedError(
                f"attention got {positions.shape[0]} tokens, but the model's last input had {self.tokens} without its "
                "text, so the text cannot be located"
            )
        start = 0 if is_text_last else text
        end = start + self.tokens
        protect = (positions < start + self.first_frame) | (positions >= end) if self.protect else None
        if self.order is None:
            return protect, None
        return protect, torch.cat((positions[:start], start + self.order.to(positions.device), positions[end:]))


def tile_order(places: Tensor) -> Tensor:
    """The tokens tile by tile. The first frame has tiles of its own, and so stays first."""
    frame, row, column = places.long().unbind(1)
    return ((((frame + 1) // 2 << 20) + row // _TILE << 20) + column // _TILE).argsort(stable=True)
