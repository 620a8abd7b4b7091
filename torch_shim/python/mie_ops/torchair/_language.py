"""GE converters for the lightning indexer, its gradient and sparse flash attention."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torchair._ge_concrete_graph import ge_apis
from torchair.ge import DataType, Tensor

from mie_ops.torchair._nodes import INT64_MAX, Call, cast, row_zeros


def _indexer_family(call: Call, *known: str) -> str:
    family = os.environ.get("MIE_OPS_ASCEND_INDEXER") or "stock"
    call.require_for_ge(family in known, f"no GE prototype is known for MIE_OPS_ASCEND_INDEXER={family}")
    return family


def _int32(call: Call, *names: str) -> dict[str, Tensor | None]:
    return {name: cast(tensor, DataType.DT_INT32) for name, tensor in call.pick(*names).items()}


def _expect_plain_rows(call: Call, *names: str) -> None:
    for name in names:
        value = call.get(name, "")
        is_absent = value is None or (isinstance(value, str) and not value)
        call.require_for_ge(is_absent, f"{name} is given, but no GE prototype is known for quantised rows")


def _weights(call: Call) -> Tensor:
    """Without the optional last axis of 1, which the vendor refuses."""
    if call.weights.rank < call.query.rank:
        return call.weights
    return ge_apis.Squeeze(call.weights, axis=[call.weights.rank - 1])


def _indexer(call: Call, count: int, return_values: bool) -> Any:
    ratio = call.get("cmp_ratio", 1)
    call.require_for_ge(ratio == 1, f"cmp_ratio is {ratio}, not 1")
    call.require_values(pre_tokens=INT64_MAX, next_tokens=INT64_MAX)
    _expect_plain_rows(call, "key_dequant_scale", "key_format")
    inputs = call.pick("query", "key") | {"weights": _weights(call)}
    inputs |= _int32(call, "actual_seq_lengths_query", "actual_seq_lengths_key", "block_table")
    attrs = call.pick("layout_query", "layout_key", "sparse_mode") | {"sparse_count": count}
    if _indexer_family(call, "stock", "mindie") == "mindie":
        call.require_for_ge(call.operator == "npu_lightning_indexer", "MindIE's operator has no output for the values")
        return call.node("LightningIndexer", inputs, attrs), None
    call.require_for_ge(not return_values or call.block_table is None, "values are returned for unpaged keys only")
    attrs |= {"pre_tokens": INT64_MAX, "next_tokens": INT64_MAX, "return_values": return_values}
    return call.node("LightningIndexer", inputs, attrs, outputs=2)


def _npu_lightning_indexer(call: Call) -> Any:
    return _indexer(call, call.selected_count, return_values=False)[0]


def _lightning_indexer(call: Call) -> Any:
    return _indexer(call, call.sparse_count, call.return_value)


def _lightning_indexer_grad(call: Call) -> Any:
    _indexer_family(call, "stock", "mindie")
    call.require_values(cmp_ratio=1, pre_tokens=INT64_MAX, next_tokens=INT64_MAX)
    if call.layout == "BSND":
        call.require_values(actual_seq_lengths_query=None, actual_seq_lengths_key=None)
    else:
        call.require_values(sparse_mode=3)
    # The kernel never looks for -1, so it would overrun a shorter list of indices or keys.
    count, keys = call.sparse_indices.symsize[-1], call.key.symsize[-3]
    call.require(count == 2048, f"sparse_indices has a top-k of {count}, not 2048")
    call.require(keys >= 2048, f"there are {keys} keys, fewer than 2048")
    inputs = call.pick("query", "key", "dy") | _int32(call, "sparse_indices")
    inputs["weights"] = cast(_weights(call), call.query.dtype)  # Unlike the forward, it takes no f32 weights.
    inputs |= _int32(call, "actual_seq_lengths_query", "actual_seq_lengths_key")
    attrs = {
        "headNum": 0,
        "layout": call.layout,
        "sparseMode": call.sparse_mode,
        "preTokens": INT64_MAX,
        "nextTokens": INT64_MAX,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    dq, dk, dweights = call.node("LightningIndexerGrad", inputs, attrs, outputs=3)
    if call.weights.dtype != call.query.dtype:
        dweights = ge_apis.Cast(dweights, dst_type=call.weights.dtype)
    if call.weights.rank == call.query.rank:
        dweights = ge_apis.Unsqueeze(dweights, axes=[call.weights.rank - 1])
    return dq, dk, dweights


def _npu_sparse_flash_attention(call: Call) -> Any:
    _expect_plain_rows(call, "key_dequant_scale", "value_dequant_scale", "kv_format")
    call.require(call.value.tensor == call.key.tensor, "value must be the same tensor as key")
    call.require(call.attention_mode in (0, 2), f"attention_mode is {call.attention_mode}, not 0 or 2")
    call.require(not call.return_softmax_lse or call.block_table is None, "statistics are for unpaged keys only")
    call.require_values(pre_tokens=INT64_MAX, next_tokens=INT64_MAX)
    call.require(not call.skip_holes, "skip_holes is true, but the kernel stops at the first -1")
    inputs = call.pick("query", "key", "value")
    inputs |= _int32(call, "sparse_indices", "block_table", "actual_seq_lengths_query", "actual_seq_lengths_kv")
    inputs |= call.pick("query_rope", "key_rope") | {"sinks": cast(call.sinks, DataType.DT_FLOAT)}
    if call.query_rope is None:  # The prototype calls the ropes optional, but no release runs without them.
        for name, rows in call.pick("query", "key").items():
            inputs[f"{name}_rope"] = row_zeros(rows, rows.rank - 1, rows.dtype, width=64)
    attrs = call.pick("scale_value", "sparse_block_size", "layout_query", "layout_kv", "sparse_mode")
    attrs |= call.pick("pre_tokens", "next_tokens", "return_softmax_lse") | {"attention_mode": 2}
    return call.node("SparseFlashAttention", inputs, attrs, outputs=3)


CONVERTERS: dict[str, Callable[[Call], Any]] = {
    "npu_lightning_indexer": _npu_lightning_indexer,
    "lightning_indexer": _lightning_indexer,
    "lightning_indexer_grad": _lightning_indexer_grad,
    "npu_sparse_flash_attention": _npu_sparse_flash_attention,
}
