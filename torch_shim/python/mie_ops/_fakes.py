"""Output shapes as functions of symbolic sizes, so that one compiled graph serves every length.

Each takes the operator's arguments by name. The library checks them when the graph runs.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from mie_ops import _private, _written_views
from mie_ops._library import bind, overload, written

Outputs = Tensor | tuple[Tensor, ...] | None


def _like(x: Tensor) -> Tensor:
    """Contiguous, unlike `empty_like`."""
    return x.new_empty(x.shape)


def _blocks(tokens: int, size: int) -> int:
    return (tokens + size - 1) // size


def _picks(a: SimpleNamespace, count: int) -> Tensor:
    return a.query.new_empty(*a.query.shape[:-2], a.key.shape[-2], count, dtype=torch.int32)


def _lightning_indexer(a: SimpleNamespace) -> Outputs:
    indices = _picks(a, a.sparse_count)
    dtype = torch.float32 if a.key.element_size() == 1 else a.query.dtype
    return indices, a.query.new_empty(indices.shape if a.return_value else 0, dtype=dtype)


def _sparse_flash(a: SimpleNamespace) -> Outputs:
    *batch, tokens, heads, _ = a.query.shape
    key_heads = a.key.shape[-2]
    shape = (*batch, key_heads, tokens, heads // key_heads) if a.return_softmax_lse else (0,)
    statistics = (a.query.new_empty(shape, dtype=torch.float32) for _ in range(2))
    return a.query.new_empty(*a.query.shape[:-1], (a.query if a.kv_format else a.value).shape[-1]), *statistics


def _sparse_mla(a: SimpleNamespace) -> Outputs:
    *batch, tokens, heads, _ = a.q.shape
    return _like(a.q), a.q.new_empty((*batch, 1, tokens, heads) if a.return_softmax_lse else 0, dtype=torch.float32)


def _rms_norm(a: SimpleNamespace) -> Outputs:
    axes = a.gamma.dim()
    return _like(a.self), a.self.new_empty(*a.self.shape[:-axes], *[1] * axes, dtype=torch.float32)


def _compressor(a: SimpleNamespace) -> Outputs:
    tokens, size = a.x.shape[-2], a.ape.shape[1] // a.coff
    if a.cu_seqlens is None:
        return a.x.new_empty(a.x.shape[0], _blocks(tokens, a.cmp_ratio), size)
    return a.x.new_empty(torch.sym_min(tokens, tokens // a.cmp_ratio + a.cu_seqlens.shape[0] - 1), size)


def _attention(a: SimpleNamespace) -> Outputs:
    rows = a.query.shape[:3]
    out = a.query.new_empty(*rows, a.value.shape[3], dtype=torch.float32 if a.unrounded else None)
    return out, a.query.new_empty((*rows, 2) if a.unrounded else rows, dtype=torch.float32)


def _laser(a: SimpleNamespace) -> Outputs:
    return tuple(a.query.new_empty(a.query.shape[:rank], dtype=torch.float32) for rank in (3, 4))


def _laser_preprocess(a: SimpleNamespace) -> Outputs:
    def padded(x: Tensor) -> Tensor:
        batch, tokens, heads, size = x.shape
        return x.new_empty(batch, heads, _blocks(tokens, a.align_len) * a.align_len, size, dtype=torch.float16)

    return padded(a.query), padded(a.key), padded(a.value)


def _estimate(a: SimpleNamespace) -> Outputs:
    axis = 2 if a.input_layout.upper() == "BNSD" else 1
    rows = (a.query.shape[0], a.num_heads, _blocks(a.query.shape[axis], a.sparse_size))
    width = _blocks(a.key.shape[axis], 32 * a.sparse_size) * 32
    return a.query.new_empty(*rows, width, dtype=torch.int8), a.query.new_empty(rows, dtype=torch.int32)


def _block_sparse(a: SimpleNamespace) -> Outputs:
    dtype = torch.bfloat16 if a.query.dtype == torch.float8_e4m3fn else a.query.dtype
    out = a.query.new_empty(a.query.shape, dtype=torch.float32 if a.unrounded else dtype)
    return out, a.query.new_empty(*a.query.shape[:-1], 1, dtype=torch.float32)


def _layernorm(a: SimpleNamespace) -> Outputs:
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    axes = len(a.normalized_shape)
    leading = a.input.shape[:-axes]
    shape = (0,) if any(guard_or_false(size == 0) for size in leading) else (*leading, *[1] * axes)
    return _like(a.input), a.input.new_empty(shape), a.input.new_empty(shape)


def _gradients(first: Tensor, *others: Tensor | None) -> tuple[Tensor, ...]:
    return tuple(first.new_empty(0) if x is None else _like(x) for x in (first, *others))


def _sparse_mla_grad(a: SimpleNamespace) -> Outputs:
    lists = a.ori_sparse_indices, a.cmp_sparse_indices
    dsinks = a.q.new_empty(0, dtype=torch.float32) if a.sinks is None else _like(a.sinks)
    weights = (a.q.new_empty(0 if x is None else x.shape, dtype=torch.float32) for x in lists)
    return *_gradients(a.q, a.ori_kv, a.cmp_kv), dsinks, *weights


def _kl_loss(a: SimpleNamespace) -> Outputs:
    dtype = torch.float32 if a.unrounded else None
    gradients = (x.new_empty(x.shape, dtype=dtype) for x in (a.query_index, a.key_index, a.weights))
    return *gradients, a.query.new_empty(1, dtype=torch.float32)


FAKES: dict[str, Callable[[SimpleNamespace], Outputs]] = {
    "npu_lightning_indexer": lambda a: _picks(a, a.selected_count),
    "lightning_indexer": _lightning_indexer,
    "lightning_indexer_grad": lambda a: (_like(a.query), _like(a.key), _like(a.weights)),
    "sliding_window_attention": lambda a: _like(a.q),
    "sparse_window_attention": lambda a: _like(a.q),
    "npu_sparse_flash_attention": _sparse_flash,
    "sparse_flash_mla": _sparse_mla,
    "norm_rope_cache": lambda _: None,
    "npu_rms_norm": _rms_norm,
    "npu_rotary_mul": lambda a: _like(a.self),
    "compressor": _compressor,
    "attention": _attention,
    "la": _laser,
    "la_preprocess": _laser_preprocess,
    "rainfusionattention": lambda a: (_like(a.query), a.query.new_empty(a.query.shape[:3])),
    "sparse_block_estimate": _estimate,
    "ada_block_sparse_attention": lambda a: _like(a.query),
    "block_sparse_attention": _block_sparse,
    "adaln": lambda a: _like(a.x),
    "adaln_v2": lambda a: (_like(a.x), a.x.new_empty(*a.x.shape[:-1], 1), a.x.new_empty(*a.x.shape[:-1], 1)),
    "layernorm": _layernorm,
    "hstu_attention": lambda a: a.q.new_empty(*a.q.shape[:-1], a.v.shape[-1]),
    "hstu_attention_backward": lambda a: (
        *map(_like, (a.q, a.k, a.v)),
        a.q.new_empty(0) if a.rab is None else a.rab.new_empty(a.rab.shape if a.need_drab else 0),
    ),
    "npu_sparse_flash_attention_grad": lambda a: _gradients(a.query, a.key, a.value, a.query_rope, a.key_rope),
    "sparse_flash_mla_grad": _sparse_mla_grad,
    "npu_block_sparse_attention_backward": lambda a: _gradients(a.query, a.key, a.value),
    "npu_sparse_lightning_indexer_grad_kl_loss": _kl_loss,
    "npu_dense_lightning_indexer_grad_kl_loss": _kl_loss,
    "attention_backward": lambda a: tuple(
        x.new_empty(a.query.shape[0], *x.shape[1:]) for x in (a.query, a.key, a.value)
    ),
}


def _concrete(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty([int(size) for size in value.shape], dtype=value.dtype, device="meta")
    if isinstance(value, list):
        return [_concrete(entry) for entry in value]
    return int(value) if isinstance(value, torch.SymInt) else value


def register(name: str, fake: Callable[[SimpleNamespace], Outputs]) -> None:
    op = overload(name)
    native = torch.library.get_kernel(op, "Meta")

    def checked(*args: Any, **kwargs: Any) -> Outputs:
        return native.call_boxed(torch.DispatchKeySet(torch.DispatchKey.Meta), *args, **kwargs)

    def kernel(*args: Any, **kwargs: Any) -> Outputs:
        # Plain meta tensors have concrete sizes, so they get the library's checks.
        if type(args[0]) in (Tensor, torch.nn.Parameter):
            return checked(*args, **kwargs)
        if written(op):
            _written_views.tag_compiled_graphs()
        try:
            return fake(SimpleNamespace(**bind(op, args, kwargs)))
        except (ArithmeticError, IndexError, RuntimeError, ValueError):
            # An argument too wrong to give a shape: the library can say which, and why.
            with _private.outside_fake_mode():
                checked(*map(_concrete, args), **{key: _concrete(value) for key, value in kwargs.items()})
            raise

    torch.library.register_fake(op, kernel, allow_override=True)
