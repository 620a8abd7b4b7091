"""Block-sparse attention in its three forms, its gradient, and the estimate of its mask."""

from types import SimpleNamespace

import torch

from mie_ops._ops.parts.casts import Products
from mie_ops._ops.parts.chips import is_ascend_950
from mie_ops._ops.parts.gradients import (
    Gradient,
    Recorded,
    Results,
    Run,
    Tensors,
    is_on_cpu,
    quantised_obstacle,
    upstream,
)
from mie_ops._ops.parts.samples import Arguments, ints, normal, qkv
from mie_ops._ops.parts.shapes import Outputs, blocks, like, like_each
from mie_ops._ops.parts.splits import Split, along, by_heads
from mie_ops._ops.record import Record


def _estimate_fake(a: SimpleNamespace) -> Outputs:
    axis = 2 if a.input_layout.upper() == "BNSD" else 1
    rows = (a.query.shape[0], a.num_heads, blocks(a.query.shape[axis], a.sparse_size))
    width = blocks(a.key.shape[axis], 32 * a.sparse_size) * 32
    return a.query.new_empty(*rows, width, dtype=torch.int8), a.query.new_empty(rows, dtype=torch.int32)


def _block_sparse_fake(a: SimpleNamespace) -> Outputs:
    dtype = torch.bfloat16 if a.query.dtype == torch.float8_e4m3fn else a.query.dtype
    out = a.query.new_empty(a.query.shape, dtype=torch.float32 if a.unrounded else dtype)
    return out, a.query.new_empty(*a.query.shape[:-1], 1, dtype=torch.float32)


def _rain_splits(a: SimpleNamespace) -> list[Split]:
    queries, keys = ("query", "select_idx", "select_num_idx"), ("key", "value")
    splits = [by_heads(a.query.shape[1], a.head_num, along(1, *queries), along(1, *keys), (1, 1), (), ("head_num",))]
    # The tables list the query blocks of all items in turn, so they divide with the batch only if all have as many.
    if a.q_input_layout == "BNSD" and not a.actual_seq_qlen:
        splits.append(Split(a.query.shape[0], along(0, *queries, *keys), (0, 0), ("actual_seq_kvlen",)))
    return splits


def _estimate_or_ada_splits(a: SimpleNamespace) -> list[Split]:
    axis, tables = 1 if a.input_layout == "BNSD" else 2, ("sparse_mask", "sparse_count_table")
    by_head, by_item = ((axis,), (0,)) if hasattr(a, "value") else ((1, 1), (0, 0))
    queries, keys = along(axis, "query") | along(1, *tables), along(axis, "key", "value")
    lengths = ("actual_seq_lengths", "actual_seq_lengths_kv")
    return [
        by_heads(a.num_heads, a.num_key_value_heads, queries, keys, by_head, ("num_heads",), ("num_key_value_heads",)),
        Split(a.query.shape[0], along(0, *queries, *keys), by_item, lengths),
    ]


def _block_sparse_splits(a: SimpleNamespace) -> list[Split]:
    queries = along(1, "query", "block_sparse_mask", "q_dequant_scale")
    keys = along(1, "key", "value", "k_dequant_scale", "v_dequant_scale")
    splits = [by_heads(a.query.shape[1], a.key.shape[1], queries, keys, (1, 1), (), ("num_key_value_heads",))]
    if a.q_input_layout == "BNSD":
        lengths = ("actual_seq_lengths", "actual_seq_lengths_kv")
        splits.append(Split(a.query.shape[0], along(0, *queries, *keys), (0, 0), lengths))
    return splits


def _block_sparse_backward_splits(a: SimpleNamespace) -> list[Split]:
    tensors = ("d_out", "query", "key", "value", "attention_out", "softmax_lse", "block_sparse_mask", "d_lse")
    splits = [Split(a.key.shape[1], along(1, *tensors), (1, 1, 1), ("num_key_value_heads",))]
    if a.q_input_layout == "BNSD":
        lengths = ("actual_seq_lengths", "actual_seq_lengths_kv")
        splits.append(Split(a.query.shape[0], along(0, *tensors), (0, 0, 0), lengths))
    return splits


def _block_sparse_forward(a: SimpleNamespace, run: Run) -> Recorded:
    """Whatever the keys have in common would multiply the error of a rounded `out`."""
    if not is_on_cpu(a.query) and is_ascend_950() and any(size % 64 for size in a.block_shape):
        raise RuntimeError(
            f"block_sparse_attention: block_shape is {a.block_shape}, but the gradient on Ascend 950 needs multiples "
            "of 64; for inference, use torch.no_grad()"
        )
    out, lse = saved = run(softmax_lse_flag=1, unrounded=a.unrounded or is_on_cpu(a.query))
    return Recorded((out if a.unrounded else out.to(a.query.dtype), lse), saved)


def _block_sparse_backward(a: SimpleNamespace, saved: Tensors, grads: Results, _: object) -> Results:
    d_out, d_lse = upstream(grads[0], grads[1], saved[0])
    return torch.ops.mie_ops.npu_block_sparse_attention_backward(
        d_out, a.query, a.key, a.value, *saved, a.block_sparse_mask, a.block_shape, a.actual_seq_lengths,
        a.actual_seq_lengths_kv, a.q_input_layout, a.kv_input_layout, a.num_key_value_heads, a.scale_value, d_lse,
    )  # fmt: skip


def _rain_sample() -> Arguments:
    lists = ints([[0, 1], [1, -1]], [[0, -1], [0, 1]], dtype=torch.int64)
    tables = {"select_idx": lists, "select_num_idx": (lists >= 0).sum(-1), "blockshape": [128, 128]}
    lengths = {"actual_seq_qlen": [250], "actual_seq_kvlen": [250]}
    return qkv(250, 2, 128) | tables | lengths | {"head_num": 2, "scale": 128**-0.5}


def _estimate_sample() -> Arguments:
    """The key blocks differ widely in weight, so that rounding decides no block."""
    key = torch.randn(1, 1, 2048, 128) / 8 + (torch.randperm(16) / 16).repeat_interleave(128)[:, None]
    tensors = {"query": 1 + normal(1, 1, 2048, 128) / 8, "key": key.bfloat16()}
    return tensors | {"scale_value": 128**-0.5 / 8, "threshold": 0.85, "causal": False}


def _block_mask() -> torch.Tensor:
    return ints([[[1, 0], [1, 1]], [[1, 1], [0, 1]]], dtype=torch.int8)


def _ada_sample() -> Arguments:
    tables = {"sparse_mask": _block_mask(), "sparse_count_table": _block_mask().sum(-1).int()}
    heads = {"num_heads": 2, "num_key_value_heads": 2}
    return qkv(1, 2, 256, 128) | tables | heads | {"scale_value": 128**-0.5, "causal": False}


def _block_sparse_sample() -> Arguments:
    rest = {"num_key_value_heads": 2, "scale_value": 128**-0.5, "softmax_lse_flag": 1}
    return qkv(1, 2, 256, 128) | {"block_sparse_mask": _block_mask()} | rest


def _block_sparse_backward_sample() -> Arguments:
    call = _block_sparse_sample()
    out, lse = torch.ops.mie_ops.block_sparse_attention(**call)
    del call["softmax_lse_flag"]
    call |= dict.fromkeys(("block_shape", "actual_seq_lengths", "actual_seq_lengths_kv"))
    call |= dict.fromkeys(("q_input_layout", "kv_input_layout"), "BNSD")
    return call | {"d_out": torch.randn_like(out), "attention_out": out, "softmax_lse": lse}


_QKV = ("query", "key", "value")

RECORDS = {
    "rainfusionattention": Record(
        lambda a: (like(a.query), a.query.new_empty(a.query.shape[:3])),
        Products(_QKV),
        _rain_splits,
        sample=_rain_sample,
        nan_filled=(1,),
    ),
    "sparse_block_estimate": Record(
        _estimate_fake, Products(_QKV), _estimate_or_ada_splits, gives_integers=True, sample=_estimate_sample
    ),
    "ada_block_sparse_attention": Record(
        lambda a: like(a.query), Products(_QKV), _estimate_or_ada_splits, sample=_ada_sample
    ),
    "block_sparse_attention": Record(
        _block_sparse_fake,
        Products(_QKV),
        _block_sparse_splits,
        Gradient(_QKV, _block_sparse_backward, _block_sparse_forward, lambda a: quantised_obstacle(key=a.key)),
        sample=_block_sparse_sample,
    ),
    "npu_block_sparse_attention_backward": Record(
        lambda a: like_each(a.query, a.key, a.value),
        Products(_QKV, ("d_out", "attention_out")),
        _block_sparse_backward_splits,
        sample=_block_sparse_backward_sample,
    ),
}
