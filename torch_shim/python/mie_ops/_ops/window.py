"""Attention over a window and compressed rows, and its gradient."""

from types import SimpleNamespace

import torch

from mie_ops._ops.parts.casts import Products
from mie_ops._ops.parts.gradients import Gradient, Results, Tensors, stored_obstacle, upstream, with_statistics
from mie_ops._ops.parts.samples import Arguments, ints, normal, pages, picks
from mie_ops._ops.parts.shapes import Outputs, like, like_each
from mie_ops._ops.parts.splits import Split, along
from mie_ops._ops.record import Record


def _sparse_mla_fake(a: SimpleNamespace) -> Outputs:
    *batch, tokens, heads, _ = a.q.shape
    return like(a.q), a.q.new_empty((*batch, 1, tokens, heads) if a.return_softmax_lse else 0, dtype=torch.float32)


def _sparse_mla_grad_fake(a: SimpleNamespace) -> Outputs:
    lists = a.ori_sparse_indices, a.cmp_sparse_indices
    dsinks = a.q.new_empty(0, dtype=torch.float32) if a.sinks is None else like(a.sinks)
    weights = (a.q.new_empty(0 if x is None else x.shape, dtype=torch.float32) for x in lists)
    return *like_each(a.q, a.ori_kv, a.cmp_kv), dsinks, *weights


def _window_splits(a: SimpleNamespace) -> list[Split]:
    return [Split(a.q.shape[1], {"q": 1, "sinks": 0}, (1,))]


def _sparse_mla_splits(a: SimpleNamespace) -> list[Split]:
    def outputs(axis: int, lse: int) -> tuple[int | None, ...]:
        return axis, lse if a.return_softmax_lse else None

    splits = [Split(a.q.shape[-2], {"q": -2, "sinks": 0}, outputs(-2, -1))]
    if a.layout_q == "BSND":
        stored = ("kv", "scale", "rope") if a.layout_kv == "BSND" else ("block_table",)
        sides = (f"{side}_{name}" for side in ("ori", "cmp") for name in (*stored, "sparse_indices", "topk_length"))
        lengths = ("seqused_q", "seqused_ori_kv", "seqused_cmp_kv", "cmp_residual_kv")
        splits.append(Split(a.q.shape[0], along(0, "q", *sides, *lengths), outputs(0, 0)))
    return splits


def _sparse_mla_grad_splits(a: SimpleNamespace) -> list[Split]:
    # The sinks' gradient is a sum over the batch.
    if a.layout_q != "BSND" or a.sinks is not None:
        return []
    like = ("q", "ori_kv", "cmp_kv", "sinks", "ori_sparse_indices", "cmp_sparse_indices")
    lengths = ("seqused_q", "seqused_ori_kv", "seqused_cmp_kv", "cmp_residual_kv", "ori_topk_length", "cmp_topk_length")
    outputs = tuple(None if getattr(a, name) is None else 0 for name in like)
    return [Split(a.q.shape[0], along(0, *like, *lengths, "dout", "attn_out", "softmax_lse", "d_lse"), outputs)]


def _mla_obstacle(a: SimpleNamespace) -> str | None:
    if obstacle := stored_obstacle(a.ori_block_table, f"layout_kv is {a.layout_kv}", ori_kv=a.ori_kv, cmp_kv=a.cmp_kv):
        return obstacle
    if a.ori_rope is not None or a.cmp_rope is not None:
        return "ori_rope or cmp_rope is given, but there is no gradient through rows in parts; join them"
    return None


def _mla_backward(a: SimpleNamespace, saved: Tensors, grads: Results, _: object) -> Results:
    d_out, d_lse = upstream(grads[0], grads[1], saved[0], lambda x: x.squeeze(-3)[..., None])
    return torch.ops.mie_ops.sparse_flash_mla_grad(
        a.q, d_out, *saved, a.ori_kv, a.cmp_kv, a.ori_sparse_indices, a.cmp_sparse_indices, a.cu_seqlens_q,
        a.cu_seqlens_ori_kv, a.cu_seqlens_cmp_kv, a.seqused_q, a.seqused_ori_kv, a.seqused_cmp_kv, a.cmp_residual_kv,
        a.ori_topk_length, a.cmp_topk_length, a.sinks, None, a.softmax_scale, a.cmp_ratio, a.ori_mask_mode,
        a.cmp_mask_mode, a.ori_win_left, a.ori_win_right, a.layout_q, a.layout_kv, a.skip_holes, d_lse,
    )[:4]  # fmt: skip


def _window_sample() -> Arguments:
    tensors = {"q": normal(3, 64, 512), "ori_kv": normal(10, 128, 1, 512), "sinks": torch.randn(64)}
    paging = {"ori_block_table": pages(2, 5), "seqused_kv": ints(603, 90), "cu_seqlens_q": ints(0, 2, 3)}
    return tensors | paging | {"win_size": 128}


def _sparse_window_sample() -> Arguments:
    compressed = {"cmp_block_table": pages(2, 2), "cmp_kv": normal(4, 128, 1, 512), "cmp_ratio": 4}
    # As the indexer does, each query lists all the rows that it sees before the first -1.
    lists = [torch.nn.functional.pad(picks(1, rows, rows), (0, 512 - rows), value=-1) for rows in (150, 150, 22)]
    return _window_sample() | compressed | {"cmp_sparse_indices": torch.cat(lists)}


def _sparse_mla_sample() -> Arguments:
    call = _sparse_window_sample()
    lengths, window = call.pop("seqused_kv"), {"ori_win_left": call.pop("win_size") - 1, "ori_win_right": 0}
    call |= {"seqused_ori_kv": lengths, "seqused_cmp_kv": lengths // 4, "cmp_residual_kv": lengths % 4}
    masks = {"ori_mask_mode": 4, "cmp_mask_mode": 3}
    return call | window | masks | {"softmax_scale": 1 / 24, "layout_q": "TND", "layout_kv": "PA_BBND"}


def _sparse_mla_grad_sample() -> Arguments:
    call = {"q": normal(1, 3, 64, 512), "ori_kv": normal(1, 200, 1, 512), "cmp_kv": normal(1, 50, 1, 512)}
    rest = {"sinks": torch.randn(64), "cmp_sparse_indices": picks(3, 48, 16)[None], "softmax_scale": 1 / 24}
    masks = {"cmp_ratio": 4, "ori_mask_mode": 4, "cmp_mask_mode": 3, "ori_win_left": 127, "ori_win_right": 0}
    out, lse = torch.ops.mie_ops.sparse_flash_mla(**call, **rest, **masks, return_softmax_lse=True)
    return call | rest | masks | {"dout": torch.randn_like(out), "attn_out": out, "softmax_lse": lse}


_CASTS = Products(("q", "ori_kv", "cmp_kv"), paged=("ori_kv", "cmp_kv"), table="ori_block_table")

RECORDS = {
    "sliding_window_attention": Record(
        lambda a: like(a.q), _CASTS, _window_splits, sample=lambda: _window_sample() | {"mask": None}
    ),
    "sparse_window_attention": Record(lambda a: like(a.q), _CASTS, _window_splits, sample=_sparse_window_sample),
    "sparse_flash_mla": Record(
        _sparse_mla_fake,
        _CASTS,
        _sparse_mla_splits,
        Gradient(("q", "ori_kv", "cmp_kv", "sinks"), _mla_backward, with_statistics(constant=False), _mla_obstacle),
        sample=_sparse_mla_sample,
    ),
    "sparse_flash_mla_grad": Record(
        _sparse_mla_grad_fake,
        Products(("q", "ori_kv", "cmp_kv"), ("dout", "attn_out")),
        _sparse_mla_grad_splits,
        sample=_sparse_mla_grad_sample,
    ),
}
