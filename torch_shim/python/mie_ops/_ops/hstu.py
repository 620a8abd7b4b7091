"""HSTU attention and its gradients."""

from types import SimpleNamespace

import torch

from mie_ops._ops import hstu_mask
from mie_ops._ops.parts.casts import Products
from mie_ops._ops.parts.gradients import Gradient, Results, Tensors
from mie_ops._ops.parts.samples import Arguments, ints, normal
from mie_ops._ops.parts.shapes import Outputs, like, like_each
from mie_ops._ops.parts.splits import Split, along, by_heads
from mie_ops._ops.record import Record


def _hstu_backward_fake(a: SimpleNamespace) -> Outputs:
    drab = a.q.new_empty(0) if a.rab is None else a.rab.new_empty(a.rab.shape if a.need_drab else 0)
    return *like_each(a.q, a.k, a.v), drab


def _hstu_splits(a: SimpleNamespace) -> list[Split]:
    return [by_heads(a.q.shape[1], a.k.shape[1], along(1, "q", "rab", "mask"), along(1, "k", "v"), (1,))]


def _hstu_backward_splits(a: SimpleNamespace) -> list[Split]:
    # The gradient of a key head or a bias that heads share is a sum over them, which ranks would round separately.
    has_drab = a.rab is not None and a.need_drab
    if has_drab and a.rab.shape[1] == 1:
        return []
    inputs = along(1, "grad", "q", "k", "v", "rab", "mask")
    return [Split(a.k.shape[1], inputs, (1, 1, 1, 1 if has_drab else None))]


def _hstu_backward(a: SimpleNamespace, _: object, grads: Tensors, wanted: list[str]) -> Results:
    gradients = torch.ops.mie_ops.hstu_attention_backward(grads[0], **vars(a), need_drab="rab" in wanted)
    return *gradients, torch.ops.mie_ops_private.hstu_mask_backward(grads[0], **vars(a)) if "mask" in wanted else None


def _hstu_sample() -> Arguments:
    tensors = {name: normal(100, 4, 64) for name in "qkv"} | {"rab": normal(2, 4, 64, 64)}
    offsets = {"seq_offset_q": ints(0, 64, 100), "seq_offset_k": ints(0, 64, 100)}
    return tensors | offsets | {"max_seqlen_q": 64, "max_seqlen_k": 64, "alpha": 0.125, "causal": True}


_CASTS = Products(("grad", "q", "k", "v"), ("rab",))

RECORDS = {
    "hstu_attention": Record(
        lambda a: a.q.new_empty(*a.q.shape[:-1], a.v.shape[-1]),
        _CASTS,
        _hstu_splits,
        Gradient(("q", "k", "v", "rab", "mask"), _hstu_backward),
        sample=_hstu_sample,
    ),
    "hstu_attention_backward": Record(
        _hstu_backward_fake, _CASTS, _hstu_backward_splits, sample=lambda: _hstu_sample() | {"grad": normal(100, 4, 64)}
    ),
    "hstu_mask_backward": Record(lambda a: like(a.mask), schema=hstu_mask.schema, kernel=hstu_mask.gradient),
}
