"""Dense attention, under PyTorch's conventions and under mindiesd's."""

from types import SimpleNamespace

import torch
from torch import Tensor

from mie_ops._ops.parts.casts import Products
from mie_ops._ops.parts.gradients import Gradient, Recorded, Results, Run, Tensors, through_sums, upstream
from mie_ops._ops.parts.samples import Arguments, normal, qkv
from mie_ops._ops.parts.shapes import Outputs, blocks
from mie_ops._ops.parts.splits import Split, along, by_heads
from mie_ops._ops.record import Record


def _attention_fake(a: SimpleNamespace) -> Outputs:
    rows = a.query.shape[:3]
    out = a.query.new_empty(*rows, a.value.shape[3], dtype=torch.float32 if a.unrounded else None)
    return out, a.query.new_empty((*rows, 2) if a.unrounded else rows, dtype=torch.float32)


def _laser_fake(a: SimpleNamespace) -> Outputs:
    return tuple(a.query.new_empty(a.query.shape[:rank], dtype=torch.float32) for rank in (3, 4))


def _laser_preprocess_fake(a: SimpleNamespace) -> Outputs:
    def padded(x: Tensor) -> Tensor:
        batch, tokens, heads, size = x.shape
        return x.new_empty(batch, heads, blocks(tokens, a.align_len) * a.align_len, size, dtype=torch.float16)

    return padded(a.query), padded(a.key), padded(a.value)


def _attention_splits(a: SimpleNamespace) -> list[Split]:
    queries, keys = ("query", "attn_mask"), ("key", "value")
    return [
        by_heads(a.query.shape[1], a.key.shape[1], along(-3, *queries), along(1, *keys), (1, 1)),
        Split(a.query.shape[0], along(-4, *queries, *keys), (0, 0)),
    ]


def _attention_backward_splits(a: SimpleNamespace) -> list[Split]:
    tensors = ("d_out", "out", "statistics", "query", "key", "value", "d_lse")
    return [
        Split(a.key.shape[1], along(1, *tensors) | {"attn_mask": -3}, (1, 1, 1)),
        Split(a.query.shape[0], along(0, *tensors) | {"attn_mask": -4}, (0, 0, 0)),
    ]


def _laser_splits(a: SimpleNamespace) -> list[Split]:
    # Its bits are packed across heads and batch items.
    if a.drop_mask is not None:
        return []
    queries, keys = ("query", "atten_mask", "alibi_mask"), ("key", "value")
    return [
        by_heads(a.query.shape[1], a.key.shape[1], along(-3, *queries), along(1, *keys), (1, 1), ("head_num",)),
        Split(a.query.shape[0], along(-4, *queries, *keys), (0, 0)),
    ]


def _laser_preprocess_splits(a: SimpleNamespace) -> list[Split]:
    tensors = ("query", "key", "value")
    splits = [Split(a.query.shape[0], along(0, *tensors), (0, 0, 0))]
    heads = [getattr(a, name).shape[2] for name in tensors]
    if min(heads) > 0 and all(count % min(heads) == 0 for count in heads):
        splits.append(Split(min(heads), along(2, *tensors), (1, 1, 1)))
    return splits


def _attention_obstacle(a: SimpleNamespace) -> str | None:
    has_gradient = a.attn_mask is None or not a.attn_mask.requires_grad
    return None if has_gradient else "attn_mask requires grad, but there is no gradient for it; detach it"


def _attention_forward(a: SimpleNamespace, run: Run) -> Recorded:
    out, terms = saved = run(unrounded=True)
    return Recorded(saved if a.unrounded else (out.to(a.query.dtype), terms[..., 0] + terms[..., 1].log()), saved)


def _attention_backward(a: SimpleNamespace, saved: Tensors, grads: Results, _: object) -> Results:
    d_out, d_lse = upstream(grads[0], grads[1], saved[0])
    if a.unrounded and d_lse is not None:
        d_lse = through_sums(d_lse[..., 1], saved[1][..., 1])
    inputs = a.query, a.key, a.value
    gradients = torch.ops.mie_ops.attention_backward(d_out, *saved, *inputs, a.attn_mask, a.is_causal, a.scale, d_lse)
    return tuple(gradient.sum_to_size(x.shape) for gradient, x in zip(gradients, inputs, strict=True))


def _attention_backward_sample() -> Arguments:
    call = qkv(1, 2, 300, 64) | {"is_causal": True}
    out, statistics = torch.ops.mie_ops.attention(**call, unrounded=True)
    return call | {"d_out": normal(*out.shape), "out": out, "statistics": statistics}


def _laser_sample() -> Arguments:
    return qkv(1, 1, 1024, 128, dtype=torch.float16) | {"scale_value": 128**-0.5, "head_num": 1, "pre_tokens": 40}


_QKV = ("query", "key", "value")

RECORDS = {
    "attention": Record(
        _attention_fake,
        Products(_QKV),
        _attention_splits,
        Gradient(_QKV, _attention_backward, _attention_forward, _attention_obstacle),
        sample=lambda: qkv(1, 2, 300, 64) | {"is_causal": True},
    ),
    "attention_backward": Record(
        lambda a: tuple(x.new_empty(a.query.shape[0], *x.shape[1:]) for x in (a.query, a.key, a.value)),
        Products(_QKV, ("d_out", "out")),
        _attention_backward_splits,
        sample=_attention_backward_sample,
    ),
    "la": Record(_laser_fake, Products(_QKV), _laser_splits, sample=_laser_sample, nan_filled=(0,)),
    "la_preprocess": Record(_laser_preprocess_fake, None, _laser_preprocess_splits, sample=lambda: qkv(1, 300, 2, 128)),
}
