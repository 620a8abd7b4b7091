"""The ways in which each operator's work falls into independent parts: by batch item, by head, or by row of a norm.

Only exact ones are listed, so the parts' outputs put side by side are the bits that one call gives. Each function
takes a checked call's arguments by name.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace


@dataclass(frozen=True, eq=False)
class Split:
    """An axis of `units` independent parts."""

    units: int
    # The axis of each tensor. Every rank gets the whole of the others, and of those that broadcast along it.
    inputs: dict[str, int]
    # The axis of each output, or None for one that is empty.
    outputs: tuple[int | None, ...]
    # Integer arguments that count heads, and lists with an entry per unit.
    scalars: tuple[str, ...] = ()


def _axis(axis: int, *names: str) -> dict[str, int]:
    return dict.fromkeys(names, axis)


def _heads(
    heads: int,
    key_heads: int,
    query_side: dict[str, int],
    key_side: dict[str, int],
    outputs: tuple[int | None, ...],
    query_count: tuple[str, ...] = (),
    key_count: tuple[str, ...] = (),
) -> Split:
    """A key head goes with its query heads. If there is only one, every rank reads it."""
    if key_heads == 1:
        return Split(heads, query_side, outputs, query_count)
    return Split(key_heads, query_side | key_side, outputs, query_count + key_count)


def _indexer(a: SimpleNamespace) -> list[Split]:
    def outputs(axis: int) -> tuple[int | None, ...]:
        return (axis, axis if a.return_value else None) if hasattr(a, "return_value") else (axis,)

    # A score sums over the query heads of one key head, so those stay together.
    axis = a.query.ndim - 2
    queries, keys = ("query", "weights", "query_dequant_scale"), ("key", "key_dequant_scale")
    splits = [Split(a.key.shape[-2], _axis(axis, *queries) | _axis(a.key.ndim - 2, *keys), outputs(axis))]
    if a.layout_query == "BSND":
        lengths = ("actual_seq_lengths_query", "actual_seq_lengths_key", "cmp_residual")
        stored = keys if a.block_table is None else ("block_table",)
        splits.append(Split(a.query.shape[0], _axis(0, *queries, *stored, *lengths), outputs(0)))
    return splits


def _indexer_grad(a: SimpleNamespace) -> list[Split]:
    tensors, axis = ("query", "key", "dy", "sparse_indices", "weights"), a.query.ndim - 2
    splits = [Split(a.key.shape[axis], _axis(axis, *tensors), (axis,) * 3)]
    if a.layout == "BSND":
        lengths = ("actual_seq_lengths_query", "actual_seq_lengths_key")
        splits.append(Split(a.query.shape[0], _axis(0, *tensors, *lengths), (0, 0, 0)))
    return splits


def _window(a: SimpleNamespace) -> list[Split]:
    return [Split(a.q.shape[1], {"q": 1, "sinks": 0}, (1,))]


def _sparse_flash(a: SimpleNamespace) -> list[Split]:
    def outputs(axis: int, statistics: int) -> tuple[int | None, ...]:
        return axis, *[statistics if a.return_softmax_lse else None] * 2

    queries, keys = (
        ("query", "query_rope", "sparse_indices"),
        ("key", "value", "key_rope", "key_dequant_scale", "value_dequant_scale"),
    )
    heads, key_heads = a.query.shape[-2], a.key.shape[-2]
    by_head = outputs(-2, -1 if key_heads == 1 else -3)
    splits = [_heads(heads, key_heads, _axis(-2, *queries) | {"sinks": 0}, _axis(a.key.ndim - 2, *keys), by_head)]
    if a.layout_query == "BSND":
        lengths = ("actual_seq_lengths_query", "actual_seq_lengths_kv")
        stored = keys if a.block_table is None else ("block_table",)
        splits.append(Split(a.query.shape[0], _axis(0, *queries, *stored, *lengths), outputs(0, 0)))
    return splits


def _sparse_mla(a: SimpleNamespace) -> list[Split]:
    def outputs(axis: int, lse: int) -> tuple[int | None, ...]:
        return axis, lse if a.return_softmax_lse else None

    splits = [Split(a.q.shape[-2], {"q": -2, "sinks": 0}, outputs(-2, -1))]
    if a.layout_q == "BSND":
        stored = ("kv", "scale", "rope") if a.layout_kv == "BSND" else ("block_table",)
        sides = (f"{side}_{name}" for side in ("ori", "cmp") for name in (*stored, "sparse_indices", "topk_length"))
        lengths = ("seqused_q", "seqused_ori_kv", "seqused_cmp_kv", "cmp_residual_kv")
        splits.append(Split(a.q.shape[0], _axis(0, "q", *sides, *lengths), outputs(0, 0)))
    return splits


def _cache_write(a: SimpleNamespace) -> list[Split]:
    return [Split(a.x.shape[1], {"x": 1} | _axis(a.cache.ndim - 2, "cache", "cache_scale", "cache_rope"), ())]


def _rms_norm(a: SimpleNamespace) -> list[Split]:
    return [Split(a.self.shape[d], {"self": d}, (d, d)) for d in range(a.self.ndim - a.gamma.ndim)]


def _rotary(a: SimpleNamespace) -> list[Split]:
    return [Split(a.self.shape[d], _axis(d, "self", "r1", "r2"), (d,)) for d in range(-a.self.ndim, -1)]


def _attention(a: SimpleNamespace) -> list[Split]:
    queries, keys = ("query", "attn_mask"), ("key", "value")
    return [
        _heads(a.query.shape[1], a.key.shape[1], _axis(-3, *queries), _axis(1, *keys), (1, 1)),
        Split(a.query.shape[0], _axis(-4, *queries, *keys), (0, 0)),
    ]


def _laser(a: SimpleNamespace) -> list[Split]:
    # Its bits are packed across heads and batch items.
    if a.drop_mask is not None:
        return []
    queries, keys = ("query", "atten_mask", "alibi_mask"), ("key", "value")
    return [
        _heads(a.query.shape[1], a.key.shape[1], _axis(-3, *queries), _axis(1, *keys), (1, 1), ("head_num",)),
        Split(a.query.shape[0], _axis(-4, *queries, *keys), (0, 0)),
    ]


def _laser_preprocess(a: SimpleNamespace) -> list[Split]:
    tensors = ("query", "key", "value")
    splits = [Split(a.query.shape[0], _axis(0, *tensors), (0, 0, 0))]
    heads = [getattr(a, name).shape[2] for name in tensors]
    if min(heads) > 0 and all(count % min(heads) == 0 for count in heads):
        splits.append(Split(min(heads), _axis(2, *tensors), (1, 1, 1)))
    return splits


def _rain(a: SimpleNamespace) -> list[Split]:
    queries, keys = ("query", "select_idx", "select_num_idx"), ("key", "value")
    splits = [_heads(a.query.shape[1], a.head_num, _axis(1, *queries), _axis(1, *keys), (1, 1), (), ("head_num",))]
    # The tables list the query blocks of all items in turn, so they divide with the batch only if all have as many.
    if a.q_input_layout == "BNSD" and not a.actual_seq_qlen:
        splits.append(Split(a.query.shape[0], _axis(0, *queries, *keys), (0, 0), ("actual_seq_kvlen",)))
    return splits


def _estimate_or_ada(a: SimpleNamespace) -> list[Split]:
    axis, tables = 1 if a.input_layout == "BNSD" else 2, ("sparse_mask", "sparse_count_table")
    by_head, by_item = ((axis,), (0,)) if hasattr(a, "value") else ((1, 1), (0, 0))
    queries, keys = _axis(axis, "query") | _axis(1, *tables), _axis(axis, "key", "value")
    lengths = ("actual_seq_lengths", "actual_seq_lengths_kv")
    return [
        _heads(a.num_heads, a.num_key_value_heads, queries, keys, by_head, ("num_heads",), ("num_key_value_heads",)),
        Split(a.query.shape[0], _axis(0, *queries, *keys), by_item, lengths),
    ]


def _block_sparse(a: SimpleNamespace) -> list[Split]:
    queries = _axis(1, "query", "block_sparse_mask", "q_dequant_scale")
    keys = _axis(1, "key", "value", "k_dequant_scale", "v_dequant_scale")
    splits = [_heads(a.query.shape[1], a.key.shape[1], queries, keys, (1, 1), (), ("num_key_value_heads",))]
    if a.q_input_layout == "BNSD":
        lengths = ("actual_seq_lengths", "actual_seq_lengths_kv")
        splits.append(Split(a.query.shape[0], _axis(0, *queries, *keys), (0, 0), lengths))
    return splits


def _adaln(a: SimpleNamespace, outputs: int) -> list[Split]:
    def modulation(axis: int) -> list[str]:
        """Those that have the axis: they may lack the one for tokens."""
        return [name for name in ("scale", "shift") if axis < getattr(a, name).ndim - 1]

    return [Split(a.x.shape[d], _axis(d, "x", *modulation(d)), (d,) * outputs) for d in range(a.x.ndim - 1)]


def _layernorm(a: SimpleNamespace) -> list[Split]:
    axes = range(a.input.ndim - len(a.normalized_shape))
    return [Split(a.input.shape[d], {"input": d}, (d, d, d)) for d in axes if a.input.numel() > 0]


def _hstu(a: SimpleNamespace) -> list[Split]:
    return [_heads(a.q.shape[1], a.k.shape[1], _axis(1, "q", "rab", "mask"), _axis(1, "k", "v"), (1,))]


def _hstu_backward(a: SimpleNamespace) -> list[Split]:
    # The gradient of a key head or a bias that heads share is a sum over them, which ranks would round separately.
    has_drab = a.rab is not None and a.need_drab
    if has_drab and a.rab.shape[1] == 1:
        return []
    inputs = _axis(1, "grad", "q", "k", "v", "rab", "mask")
    return [Split(a.k.shape[1], inputs, (1, 1, 1, 1 if has_drab else None))]


def _sparse_flash_grad(a: SimpleNamespace) -> list[Split]:
    def outputs(axis: int) -> tuple[int | None, ...]:
        return tuple(None if getattr(a, name) is None else axis for name in inputs)

    inputs, statistics = ("query", "key", "value", "query_rope", "key_rope"), ("softmax_max", "softmax_sum", "d_lse")
    rows = (*inputs, "sparse_indices", "d_out", "out")
    splits = [Split(a.key.shape[-2], _axis(-2, *rows) | _axis(-3, *statistics) | {"sinks": 0}, outputs(-2))]
    if a.query.ndim == 4:
        lengths = ("actual_seq_qlen", "actual_seq_kvlen")
        splits.append(Split(a.query.shape[0], _axis(0, *rows, *statistics, *lengths), outputs(0)))
    return splits


def _sparse_mla_grad(a: SimpleNamespace) -> list[Split]:
    # The sinks' gradient is a sum over the batch.
    if a.layout_q != "BSND" or a.sinks is not None:
        return []
    like = ("q", "ori_kv", "cmp_kv", "sinks", "ori_sparse_indices", "cmp_sparse_indices")
    lengths = ("seqused_q", "seqused_ori_kv", "seqused_cmp_kv", "cmp_residual_kv", "ori_topk_length", "cmp_topk_length")
    outputs = tuple(None if getattr(a, name) is None else 0 for name in like)
    return [Split(a.q.shape[0], _axis(0, *like, *lengths, "dout", "attn_out", "softmax_lse", "d_lse"), outputs)]


def _block_sparse_backward(a: SimpleNamespace) -> list[Split]:
    tensors = ("d_out", "query", "key", "value", "attention_out", "softmax_lse", "block_sparse_mask", "d_lse")
    splits = [Split(a.key.shape[1], _axis(1, *tensors), (1, 1, 1), ("num_key_value_heads",))]
    if a.q_input_layout == "BNSD":
        lengths = ("actual_seq_lengths", "actual_seq_lengths_kv")
        splits.append(Split(a.query.shape[0], _axis(0, *tensors), (0, 0, 0), lengths))
    return splits


def _attention_backward(a: SimpleNamespace) -> list[Split]:
    tensors = ("d_out", "out", "statistics", "query", "key", "value", "d_lse")
    return [
        Split(a.key.shape[1], _axis(1, *tensors) | {"attn_mask": -3}, (1, 1, 1)),
        Split(a.query.shape[0], _axis(0, *tensors) | {"attn_mask": -4}, (0, 0, 0)),
    ]


SPLITS: dict[str, Callable[[SimpleNamespace], list[Split]]] = {
    "npu_lightning_indexer": _indexer,
    "lightning_indexer": _indexer,
    "lightning_indexer_grad": _indexer_grad,
    "sliding_window_attention": _window,
    "sparse_window_attention": _window,
    "npu_sparse_flash_attention": _sparse_flash,
    "sparse_flash_mla": _sparse_mla,
    "norm_rope_cache": _cache_write,
    "npu_rms_norm": _rms_norm,
    "npu_rotary_mul": _rotary,
    # Any sequence may write any block of the state.
    "compressor": lambda _: [],
    "attention": _attention,
    "la": _laser,
    "la_preprocess": _laser_preprocess,
    "rainfusionattention": _rain,
    "sparse_block_estimate": _estimate_or_ada,
    "ada_block_sparse_attention": _estimate_or_ada,
    "block_sparse_attention": _block_sparse,
    "adaln": lambda a: _adaln(a, 1),
    "adaln_v2": lambda a: _adaln(a, 3),
    "layernorm": _layernorm,
    "hstu_attention": _hstu,
    "hstu_attention_backward": _hstu_backward,
    "npu_sparse_flash_attention_grad": _sparse_flash_grad,
    "sparse_flash_mla_grad": _sparse_mla_grad,
    "npu_block_sparse_attention_backward": _block_sparse_backward,
    # The loss is a sum over heads and the batch.
    "npu_sparse_lightning_indexer_grad_kl_loss": lambda _: [],
    "npu_dense_lightning_indexer_grad_kl_loss": lambda _: [],
    "attention_backward": _attention_backward,
}
