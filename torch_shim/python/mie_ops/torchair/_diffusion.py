"""GE converters for the diffusion operators.

GE launches the vendor's kernels itself, so the limits that those kernels assume without checking are checked here.
"""

from collections.abc import Callable
from typing import Any

import torch
from torchair._ge_concrete_graph import ge_apis
from torchair.ge import DataType, Tensor

from mie_ops.torchair._nodes import INT32_MAX, Call, cast, int_list, row_zeros, sizes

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


def _la(call: Call) -> Any:
    call.require_values(atten_mask=None, alibi_mask=None, drop_mask=None, keep_prob=1.0, input_layout="BNSD")
    padding = 0 if call.pre_tokens == INT32_MAX else call.pre_tokens
    call.require(0 <= padding <= 255, f"pre_tokens is {padding}, but at most 255 keys may be padding")
    _require_size(call, "query", 1, call.head_num)
    for name, tensor in call.pick(*_QKV).items():
        _require_size(call, name, 3, 128)
        call.require(tensor.symsize[2] % 256 == 0, f"the length of {name} is not a multiple of 256")
        call.require(tensor.dtype == DataType.DT_FLOAT16, f"{name} is not float16")
    attrs = call.pick(
        "scale_value", "head_num", "input_layout", "keep_prob", "pre_tokens", "next_tokens", "is_highPrecision"
    )
    _, out = call.node("LaserAttention", call.pick(*_QKV), attrs, outputs=2)
    return row_zeros(call.query, 3, DataType.DT_FLOAT), out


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
    queries, keys = (tensor.symsize[2 if call.input_layout == "BNSD" else 1] for tensor in (call.query, call.key))
    call.require(keys <= 131072, f"there are {keys} keys, more than 131072")
    # The vendor sizes the mask from the queries, and walks it by the keys.
    call.require_for_ge(queries == keys, f"there are {queries} queries but {keys} keys")
    # Rows of ten blocks or more are capped, and a cap of no blocks is read out of bounds.
    if call.row_sparse < 0.1 and keys > 9 * 128:
        listed = call.actual_seq_lengths_kv is not None
        blocks = 10 if call.causal or listed else int((keys + 127) // 128)
        call.require(blocks * call.row_sparse >= 1, f"row_sparse is {call.row_sparse}, under one block in {blocks}")
    inputs, layout = _head_major(call, "query", "key")
    attrs = {"input_layout": layout} | call.pick("stride", "sparse_size", "num_heads", "num_key_value_heads")
    attrs |= call.pick("scale_value", "threshold", "causal", "keep_sink", "keep_recent", "row_sparse")
    return call.node("SparseBlockEstimate", inputs | _lengths(call), attrs, outputs=2)


def _ada_block_sparse_attention(call: Call) -> Any:
    group = call.num_heads // call.num_key_value_heads
    call.require_for_ge(group <= 64, f"there are {group} query heads for each key head, more than 64")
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
    inputs = call.pick(*_QKV) | _explicit_lengths(call, call.actual_seq_qlen, call.actual_seq_kvlen)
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
    return out, row_zeros(call.query, 3, call.query.dtype)


def _on_950() -> bool:
    npu = getattr(torch, "npu", None)
    return npu is not None and npu.is_available() and npu.get_device_name().startswith(("Ascend950", "Ascend910_95"))


def _block_sparse_attention(call: Call) -> Any:
    call.require_values(unrounded=False)
    call.require_for_ge(call.block_sparse_mask is not None, "block_sparse_mask is None")
    inputs = call.pick(*_QKV) | {"block_sparse_mask": cast(call.block_sparse_mask, DataType.DT_INT8)}
    inputs |= {"block_shape": int_list(call.block_shape)} | _explicit_lengths(call, *call.pick(*_LENGTHS).values())
    attrs = call.pick("q_input_layout", "kv_input_layout", "num_key_value_heads", "scale_value", "softmax_lse_flag")
    attrs |= {"mask_type": 0, "block_size": 0, "pre_tokens": INT32_MAX, "next_tokens": INT32_MAX}
    fp8 = call.q_dequant_scale is not None
    attrs["inner_precise"] = 4 if fp8 or _on_950() else _inner_precise(call)
    if fp8:  # Older prototypes end before these.
        inputs |= call.pick("q_dequant_scale", "k_dequant_scale", "v_dequant_scale")
        attrs |= {"quant_mode": 1, "dst_type_max": 0.0}
    out, lse = call.node("BlockSparseAttention", inputs, attrs, outputs=2)
    if not call.softmax_lse_flag:
        axes = call.query.rank - 1
        lse = ge_apis.Unsqueeze(row_zeros(call.query, axes, DataType.DT_FLOAT), axes=[axes])
    return out, lse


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
