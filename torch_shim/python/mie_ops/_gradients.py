"""The operators that have a gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Gradient:
    # The arguments that get one, in the order that `backward` gives them.
    of: tuple[str, ...]
    # Takes the arguments by name, the saved outputs, the gradients of all outputs, and the arguments that need one.
    backward: Callable[[SimpleNamespace, tuple[Tensor, ...], tuple[Tensor, ...], list[str]], tuple[Tensor | None, ...]]
    # Every tensor argument is saved, and these outputs.
    saved_outputs: tuple[int, ...] = ()
    # Floating outputs that do not require grad.
    constant_outputs: tuple[int, ...] = ()
    # Why a call has no gradient after all, if it has none.
    obstacle: Callable[[SimpleNamespace], str | None] = lambda _: None


def _indexer_obstacle(a: SimpleNamespace) -> str | None:
    if a.block_table is not None:
        return "layout_key is PA_BSND, but there is no gradient through paged keys"
    if a.key.element_size() == 1:
        return f"key has dtype {a.key.dtype}, but there is no gradient through quantised keys"
    if not a.return_value:
        return "return_value is false, so there is no gradient"
    if a.cmp_residual is not None and a.cmp_ratio > 1 and a.query.device.type == "npu":
        # The vendor's kernel counts each row's picks from the lengths alone, and would miss some.
        return "cmp_residual is given, but Ascend has no gradient that takes it"
    return None


def _attention_obstacle(a: SimpleNamespace) -> str | None:
    has_gradient = a.attn_mask is None or not a.attn_mask.requires_grad
    return None if has_gradient else "attn_mask requires grad, but there is no gradient for it; detach it"


def _hstu_backward(
    a: SimpleNamespace, _: object, grads: tuple[Tensor, ...], wanted: list[str]
) -> tuple[Tensor | None, ...]:
    gradients = torch.ops.mie_ops.hstu_attention_backward(grads[0], **vars(a), need_drab="rab" in wanted)
    return *gradients, torch.ops.mie_ops_private.hstu_mask_backward(grads[0], **vars(a)) if "mask" in wanted else None


GRADIENTS = {
    "lightning_indexer": Gradient(
        of=("query", "key", "weights"),
        backward=lambda a, saved, grads, _: torch.ops.mie_ops.lightning_indexer_grad(
            a.query, a.key, grads[1], saved[0], a.weights, a.actual_seq_lengths_query, a.actual_seq_lengths_key,
            a.layout_query, a.sparse_mode, a.pre_tokens, a.next_tokens, a.cmp_ratio,
        ),
        saved_outputs=(0,),
        obstacle=_indexer_obstacle,
    ),
    "attention": Gradient(
        of=("query", "key", "value"),
        backward=lambda a, saved, grads, _: torch.ops.mie_ops_private.attention_backward(
            grads[0], *saved, *vars(a).values()
        ),
        saved_outputs=(0, 1),
        constant_outputs=(1,),
        obstacle=_attention_obstacle,
    ),
    "hstu_attention": Gradient(of=("q", "k", "v", "rab", "mask"), backward=_hstu_backward),
}  # fmt: skip
