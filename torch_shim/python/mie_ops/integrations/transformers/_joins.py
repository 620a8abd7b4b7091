"""Lets the indexers' loss into a backward pass exactly once, without changing any value that the caller sees.

It is offered at three places. Of those that a backward pass reaches, the first in this order sets its weight.
"""

from typing import Any

import torch
from torch import Tensor

from mie_ops.integrations._patching.errors import UnsupportedError

# The caller's own sum; the loss that the model returns; the last hidden states, for a loss that a trainer computes.
SUM, MODEL_LOSS, STATES = range(3)


class Offer(torch.autograd.Function):
    """Gives [3, 2]. Its gradient holds, for each place, the weight that it asks for, and 1 if it was reached."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, may_be_scaled: bool) -> Tensor:
        ctx.may_be_scaled, ctx.by_sum = may_be_scaled, None
        return loss.new_zeros(3, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        weights, reached = grad[:, 0], grad[:, 1] > 0
        if not torch.compiler.is_compiling():
            _check(ctx, reached.tolist())
        return weights[SUM].where(reached[SUM], weights[MODEL_LOSS].where(reached[MODEL_LOSS], weights[STATES])), None


class Join(torch.autograd.Function):
    """Gives `x`, whose gradient then weighs the offered loss too, `factor` times."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, offer: Tensor, place: int, factor: Tensor) -> Tensor:
        ctx.place = place
        ctx.save_for_backward(factor)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (factor,) = ctx.saved_tensors
        # The states of the tokens that have labels are those with a gradient.
        weight = factor * (grad.ne(0).any(-1).sum() if ctx.place == STATES else grad.mean())
        rows = factor.new_zeros(3, 2)
        rows[ctx.place] = torch.stack((weight.to(rows.dtype), torch.ones_like(factor)))
        return grad, rows, None, None


def _check(ctx: Any, reached: list[bool]) -> None:
    if ctx.by_sum not in (None, reached[SUM]):
        raise UnsupportedError(
            "indexer_loss: the model's loss trains the indexers too, so separate backward passes would count their "
            "loss twice; add patch.indexer_loss() to the model's loss, and call backward() once"
        )
    ctx.by_sum = reached[SUM]
    if ctx.may_be_scaled and not reached[SUM] and not reached[MODEL_LOSS]:
        raise UnsupportedError(
            "indexer_loss: under float16 autocast, a loss computed outside the model hides its gradient scale; add "
            "patch.indexer_loss() to that loss, or use bfloat16"
        )
