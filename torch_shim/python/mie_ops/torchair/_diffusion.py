"""GE converters for the diffusion operators.

GE launches the vendor's kernels itself, so the limits that those kernels assume without checking are checked here.
"""

import math
from collections.abc import Callable
from typing import Any

from torchair._ge_concrete_graph import ge_apis
from torchair.ge import Const, DataType, Tensor

from mie_ops._ops.parts.chips import is_ascend_950
from mie_ops._ops.parts.shapes import blocks
from mie_ops.torchair._nodes import (
    INT32_MAX,
    Call,
    cast,
    filled_rows,
    int_list,
    joined,
    listed,
    positions,
    sizes,
    where,
)

_QKV = ("query", "key", "value")
_LENGTHS = ("actual_seq_lengths", "actual_seq_lengths_kv")


def _require_size(call: Call, name: str, axis: int, size: Any) -> None:
    actual = getattr(call, name).symsize[axis]
    call.require(actual == size, f"axis {axis} of {name} has size {actual}, not {size}")


def _lengths(call: Call) -> dict[str, Tensor | None]:
    return {name: int_list(values) for name, values in call.pick(*_LENGTHS).items()}


def _explicit_lengths(call: Call, *lists: Any) -> dict[str, Tensor | None]:
    """Older releases need both lists even when they are the BNSD tensors' own lengths."""

    def whole(tensor: Tensor) -> Tensor | None:
        batch, _, tokens, _ = tensor.symsize
        if isinstance(batch, int) and isinstance(tokens, int):
            return int_list([tokens] * batch)
        return ge_apis.Fill(sizes(tensor, [0]), ge_apis.Squeeze(sizes(tensor, [2]), axis=[0]))

    sides = zip(_LENGTHS, map(int_list, lists), (call.query, call.key), strict=True)
    return {name: whole(tensor) if given is None else given for name, given, tensor in sides}


def _common_lengths(call: Call, layout: str, *lists: Any) -> list[Any]:
    """The queries' and the keys' length, which every sequence must have: the kernels do not write padding."""
    common = []
    for given, tensor in zip(lists, (call.query, call.key), strict=True):
        lengths = listed(given)
        common.append(lengths[0] if layout == "TND" else tensor.symsize[2 if layout == "BNSD" else 1])
        call.require_for_ge(
            all(length == common[-1] for length in lengths), f"the lengths {lengths} leave padding or differ"
        )
    return common


def _rows_with_keys(call: Call, by_block: Tensor, lengths: Tensor | None, height: int) -> Tensor:
    """Spreads `[B, query blocks, N]` flags over the rows of the output. The kernels skip the others."""
    block = ge_apis.FloorDiv(positions(ge_apis.ReduceMax(lengths, [0])), Const(height, dtype=DataType.DT_INT64))
    by_token = ge_apis.GatherV2(by_block, block, [1])
    if call.q_input_layout == "TND":
        return ge_apis.Reshape(by_token, joined(sizes(call.query, [0, 1]), [1]))
    return ge_apis.Unsqueeze(ge_apis.Transpose(by_token, int_list([0, 2, 1])), axes=[3])


def _is_set(flags: Tensor) -> Tensor:
    return ge_apis.Cast(flags, dst_type=DataType.DT_BOOL)


def _la(call: Call) -> Any:
    call.require_values(atten_mask=None, alibi_mask=None, drop_mask=None, keep_prob=1.0, input_layout="BNSD")
    padding = 0 if call.pre_tokens == INT32_MAX else call.pre_tokens
    call.require(0 <= padding <= 255, f"pre_tokens is {padding}, but at most 255 keys may be padding")
    band = call.next_tokens
    call.require(band == 1 or band >= call.key.symsize[2] - 1, f"next_tokens is {band}, but there is no band mask")
    _require_size(call, "query", 1, call.head_num)
    for name, tensor in call.pick(*_QKV).items():
        _require_size(call, name, 3, 128)
        call.require(tensor.symsize[2] % 256 == 0, f"the length of {name} is not a multiple of 256")
        call.require(tensor.dtype == DataType.DT_FLOAT16, f"{name} is not float16")
    attrs = call.pick(
        "scale_value", "head_num", "input_layout", "keep_prob", "pre_tokens", "next_tokens", "is_highPrecision"
    )
    _, out = call.node("LaserAttention", call.pick(*_QKV), attrs, outputs=2)
    return filled_rows(call.query, 3, math.nan, DataType.DT_FLOAT), out


def _la_preprocess(call: Call) -> Any:
    for name in _QKV:
        _require_size(call, name, 2, call.query.symsize[2])
        _require_size(call, name, 3, 128)
    return call.node("LaPreprocess", call.pick(*_QKV), call.pick("align_len"), outputs=3)


def _swap_heads_and_tokens(tensor: Tensor) -> Tensor:
    return ge_apis.Transpose(tensor, int_list([0, 2, 1, 3]))


def _head_major(call: Call, *names: str) -> tuple[dict[str, Tensor], str]:
    """The named tensors and their layout. With several heads, MindIE-SD's kernels are right for BNSD alone."""
    call.require_values(sparse_size=128)
    if call.input_layout == "BNSD" or call.num_heads == 1:
        return call.pick(*names), call.input_layout
    call.require_for_ge(call.input_layout == "BSND", f"input_layout is {call.input_layout!r} with several heads")
    return {name: _swap_heads_and_tokens(tensor) for name, tensor in call.pick(*names).items()}, "BNSD"


def _sparse_block_estimate(call: Call) -> Any:
    call.require_values(stride=8)
    queries, keys = _common_lengths(call, call.input_layout, *call.pick(*_LENGTHS).values())
    call.require(keys <= 131072, f"there are {keys} keys, more than 131072")
    # The vendor sizes the mask from the queries, and walks it by the keys.
    call.require_for_ge(queries == keys, f"there are {queries} queries but {keys} keys")
    # Rows of ten blocks or more are capped, and a cap of no blocks is read out of bounds.
    if call.row_sparse < 0.1 and keys > 9 * 128:
        row = 10 if call.causal else int(blocks(keys, 128))
        call.require(row * call.row_sparse >= 1, f"row_sparse is {call.row_sparse}, under one block in {row}")
    inputs, layout = _head_major(call, "query", "key")
    attrs = {"input_layout": layout} | call.pick("stride", "sparse_size", "num_heads", "num_key_value_heads")
    attrs |= call.pick("scale_value", "threshold", "causal", "keep_sink", "keep_recent", "row_sparse")
    return call.node("SparseBlockEstimate", inputs | _lengths(call), attrs, outputs=2)


def _ada_block_sparse_attention(call: Call) -> Any:
    group = call.num_heads // call.num_key_value_heads
    call.require_for_ge(group <= 64, f"there are {group} query heads for each key head, more than 64")
    queries, keys = _common_lengths(call, call.input_layout, *call.pick(*_LENGTHS).values())
    before, after = call.pre_tokens, call.next_tokens
    is_dense = before >= queries - 1 and (after == 0 or after >= (0 if call.causal else keys - 1))
    call.require(is_dense, f"pre_tokens is {before} and next_tokens is {after}, but there is no band mask")
    _require_size(call, "sparse_mask", 2, blocks(queries, 128))
    tensors, layout = _head_major(call, *_QKV)
    inputs = tensors | _lengths(call)
    inputs["sparse_mask"] = cast(call.sparse_mask, DataType.DT_INT8)
    inputs["sparse_count_table"] = cast(call.sparse_count_table, DataType.DT_INT32)
    attrs = call.pick("num_heads", "scale_value", "pre_tokens", "next_tokens", "num_key_value_heads")
    attrs |= call.pick("sparse_size", "causal") | {"input_layout": layout, "sparse_mode": 0, "inner_precise": 1}
    out = call.node("AdaBlockSparseAttention", inputs, attrs)
    return out if layout == call.input_layout else _swap_heads_and_tokens(out)


def _inner_precise(call: Call) -> int:
    """On A2 and A3 the f16 softmax (1) exists for f16 alone, and the f32 one (0) for both dtypes."""
    return int(call.inner_precise == 1 and call.query.dtype == DataType.DT_FLOAT16)


def _rainfusionattention(call: Call) -> Any:
    call.require_values(attn_mask=None, block_table=None, mask_type=0, block_size=0)
    lists, height = (call.actual_seq_qlen, call.actual_seq_kvlen), int(listed(call.blockshape)[0])
    queries, _ = _common_lengths(call, call.q_input_layout, *lists)
    batch = call.query.symsize[0] // (queries if call.q_input_layout == "TND" else 1)
    for name in ("select_idx", "select_num_idx"):
        _require_size(call, name, 0, batch * blocks(queries, height))
    inputs = call.pick(*_QKV) | _explicit_lengths(call, *lists)
    inputs |= {
        "selectIdx": cast(call.select_idx, DataType.DT_INT64),
        "selectNumIdx": cast(call.select_num_idx, DataType.DT_INT64),
        "blockShape": int_list(call.blockshape),
    }
    attrs = {
        "qInputLayout": call.q_input_layout,
        "kvInputLayout": call.kv_input_layout,
        "numKeyValueHeads": call.head_num,
        "maskType": 0,
        "scaleValue": call.scale,
        "innerPrecise": _inner_precise(call),
        "blockSize": 0,
    }
    out, _ = call.node("RainFusionAttention", inputs, attrs, outputs=2)
    lengths, dtype = inputs["actual_seq_lengths"], call.query.dtype
    shape = joined(ge_apis.Shape(lengths, dtype=DataType.DT_INT64), [-1], sizes(call.query, [1]))
    is_written = _rows_with_keys(call, ge_apis.Reshape(_is_set(call.select_num_idx), shape), lengths, height)
    return where(is_written, out, 0, dtype), filled_rows(call.query, 3, math.nan, dtype)


def _block_sparse_attention(call: Call) -> Any:
    call.require_values(unrounded=False)
    call.require_for_ge(call.block_sparse_mask is not None, "block_sparse_mask is None")
    lengths = _common_lengths(call, call.q_input_layout, *call.pick(*_LENGTHS).values())
    block = [int(size) for size in listed(call.block_shape)]
    rows, columns = map(blocks, lengths, block)
    _require_size(call, "block_sparse_mask", 2, rows)
    width = call.block_sparse_mask.symsize[3]
    call.require_for_ge(width == columns or width != blocks(columns, 32) * 32, "block_sparse_mask has padded rows")
    _require_size(call, "block_sparse_mask", 3, columns)
    inputs = call.pick(*_QKV) | {"block_sparse_mask": cast(call.block_sparse_mask, DataType.DT_INT8)}
    inputs |= {"block_shape": int_list(call.block_shape)} | _explicit_lengths(call, *call.pick(*_LENGTHS).values())
    attrs = call.pick("q_input_layout", "kv_input_layout", "num_key_value_heads", "scale_value")
    attrs |= {"softmax_lse_flag": 1, "mask_type": 0, "block_size": 0, "pre_tokens": INT32_MAX, "next_tokens": INT32_MAX}
    fp8 = call.q_dequant_scale is not None
    attrs["inner_precise"] = 4 if fp8 or is_ascend_950() else _inner_precise(call)
    if fp8:  # Older prototypes end before these.
        inputs |= call.pick("q_dequant_scale", "k_dequant_scale", "v_dequant_scale")
        attrs |= {"quant_mode": 1, "dst_type_max": 0.0}
    out, lse = call.node("BlockSparseAttention", inputs, attrs, outputs=2)
    by_block = ge_apis.Transpose(ge_apis.ReduceAny(_is_set(call.block_sparse_mask), [3]), int_list([0, 2, 1]))
    is_written = _rows_with_keys(call, by_block, inputs["actual_seq_lengths"], block[0])
    dtype = DataType.DT_BF16 if fp8 else call.query.dtype
    return where(is_written, out, 0, dtype), where(is_written, lse, -math.inf, DataType.DT_FLOAT)


def _ada_layer_norm(call: Call, ge_type: str, outputs: int) -> Any:
    *leading, _, width = call.x.symsize
    for name, tensor in call.pick("scale", "shift").items():
        call.require(tensor.dtype == call.x.dtype, f"{name} does not have the dtype of x")
        one_row = tensor.symsize == ([*leading, 1, width] if tensor.rank == call.x.rank else [*leading, width])
        call.require_for_ge(one_row, f"{name} has shape {tensor.symsize}, not one row for each batch item")
    attrs = {"epsilon": 1e-5 if call.epsilon is None else call.epsilon}
    return call.node(ge_type, call.pick("x", "scale", "shift", "weight", "bias"), attrs, outputs)


CONVERTERS: dict[str, Callable[[Call], Any]] = {
    "la": _la,
    "la_preprocess": _la_preprocess,
    "sparse_block_estimate": _sparse_block_estimate,
    "ada_block_sparse_attention": _ada_block_sparse_attention,
    "rainfusionattention": _rainfusionattention,
    "block_sparse_attention": _block_sparse_attention,
    "adaln": lambda call: _ada_layer_norm(call, "AdaLayerNorm", outputs=1),
    "adaln_v2": lambda call: _ada_layer_norm(call, "AdaLayerNormV2", outputs=3),
}
