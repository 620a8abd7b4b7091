"""GE converters for the lightning indexer and sparse flash attention."""

import math
import os
from collections.abc import Callable
from typing import Any

from torchair._ge_concrete_graph import ge_apis
from torchair.ge import DataType, Tensor

from mie_ops.torchair._nodes import INT64_MAX, Call, cast, filled_rows, positions, sizes, where


def _indexer_family(call: Call) -> str:
    family = os.environ.get("MIE_OPS_ASCEND_INDEXER") or "stock"
    call.require_for_ge(family in ("stock", "mindie"), f"no GE prototype is known for MIE_OPS_ASCEND_INDEXER={family}")
    return family


def _int32(call: Call, *names: str) -> dict[str, Tensor | None]:
    return {name: cast(tensor, DataType.DT_INT32) for name, tensor in call.pick(*names).items()}


def _expect_plain_rows(call: Call, *names: str) -> None:
    for name in names:
        value = call.get(name, "")
        is_absent = value is None or (isinstance(value, str) and not value)
        call.require_for_ge(is_absent, f"{name} is given, but calls on quantised rows are not converted")


def _weights(call: Call) -> Tensor:
    """Without the optional last axis of 1, which the vendor refuses."""
    if call.weights.rank < call.query.rank:
        return call.weights
    return ge_apis.Squeeze(call.weights, axis=[call.weights.rank - 1])


def _in_sequences(call: Call, axes: list[int]) -> Tensor:
    """Which packed query rows come before the padding, with new axes of 1."""
    rows = positions(ge_apis.Squeeze(sizes(call.query, [0]), axis=[0]))
    end = ge_apis.ReduceMax(cast(call.actual_seq_lengths_query, DataType.DT_INT32), [0])
    return ge_apis.Unsqueeze(ge_apis.Less(ge_apis.Cast(rows, dst_type=DataType.DT_INT32), end), axes=axes)


def _indexer(call: Call, count: int, return_values: bool) -> Any:
    ratio = call.get("cmp_ratio", 1)
    call.require_for_ge(ratio == 1, f"cmp_ratio is {ratio}, not 1")
    call.require_values(pre_tokens=INT64_MAX, next_tokens=INT64_MAX)
    _expect_plain_rows(call, "key_dequant_scale", "key_format")
    inputs = call.pick("query", "key") | {"weights": _weights(call)}
    inputs |= _int32(call, "actual_seq_lengths_query", "actual_seq_lengths_key", "block_table")
    attrs = call.pick("layout_query", "layout_key", "sparse_mode") | {"sparse_count": count}
    if _indexer_family(call) == "mindie":
        call.require_for_ge(call.operator == "npu_lightning_indexer", "MindIE's operator has no output for the values")
        indices, values = call.node("LightningIndexer", inputs, attrs), None
    else:
        call.require_for_ge(not return_values or call.block_table is None, "values are returned for unpaged keys only")
        attrs |= {"pre_tokens": INT64_MAX, "next_tokens": INT64_MAX, "return_values": return_values}
        indices, values = call.node("LightningIndexer", inputs, attrs, outputs=2)
    if call.layout_query == "TND":
        is_written = _in_sequences(call, [1, 2])
        indices = where(is_written, indices, -1, DataType.DT_INT32)
        values = where(is_written, values, -math.inf, call.query.dtype) if return_values else values
    return indices, values


def _npu_lightning_indexer(call: Call) -> Any:
    return _indexer(call, call.selected_count, return_values=False)[0]


def _lightning_indexer(call: Call) -> Any:
    return _indexer(call, call.sparse_count, call.return_value)


def _npu_sparse_flash_attention(call: Call) -> Any:
    _expect_plain_rows(call, "key_dequant_scale", "value_dequant_scale", "kv_format")
    call.require(call.value.tensor == call.key.tensor, "value must be the same tensor as key")
    call.require(call.attention_mode in (0, 2), f"attention_mode is {call.attention_mode}, not 0 or 2")
    call.require(not call.return_softmax_lse or call.block_table is None, "statistics are for unpaged keys only")
    call.require_values(pre_tokens=INT64_MAX, next_tokens=INT64_MAX)
    call.require_for_ge(call.skip_holes is False, "skip_holes=False must promise that the lists are like the indexer's")
    inputs = call.pick("query", "key", "value")
    inputs |= _int32(call, "sparse_indices", "block_table", "actual_seq_lengths_query", "actual_seq_lengths_kv")
    inputs |= call.pick("query_rope", "key_rope") | {"sinks": cast(call.sinks, DataType.DT_FLOAT)}
    if call.query_rope is None:  # The prototype calls the ropes optional, but no release runs without them.
        for name, rows in call.pick("query", "key").items():
            inputs[f"{name}_rope"] = filled_rows(rows, rows.rank - 1, 0, rows.dtype, width=64)
    attrs = call.pick("scale_value", "sparse_block_size", "layout_query", "layout_kv", "sparse_mode")
    attrs |= call.pick("pre_tokens", "next_tokens", "return_softmax_lse") | {"attention_mode": 2}
    out, *statistics = call.node("SparseFlashAttention", inputs, attrs, outputs=3)
    if call.layout_query == "TND":
        out = where(_in_sequences(call, [1, 2]), out, 0, call.query.dtype)
        if call.return_softmax_lse:
            statistics = [where(_in_sequences(call, [1]), each, 0, DataType.DT_FLOAT) for each in statistics]
    return out, *statistics


CONVERTERS: dict[str, Callable[[Call], Any]] = {
    "npu_lightning_indexer": _npu_lightning_indexer,
    "lightning_indexer": _lightning_indexer,
    "npu_sparse_flash_attention": _npu_sparse_flash_attention,
}
