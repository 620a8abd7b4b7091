"""mindiesd's dense attention layers. B batch, S tokens, T packed tokens, N heads, D head size."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from mie_ops._functions.dense import dense_attention

# These choose among Ascend's kernels, which all compute the same.
_HINTS = {
    "opt_mode": ("runtime", "static", "manual"),
    "op_type": ("fused_attn_score", "prompt_flash_attn", "ascend_laser_attention"),
    "layout": ("BNSD", "BSND", "BSH"),
}


def attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    fused: bool = True,
    head_first: bool = False,
    **kwargs: Any,
) -> Tensor:
    """Dense attention, laid out like query.

    Args:
        query, key, value: [B, S, N, D], or with `head_first` [B, N, S, D].
        attn_mask: broadcasts to [B, N, S, Sk]. In every dtype, non-zero keeps a key.
        scale: `D ** -0.5` by default.
        fused, kwargs: `fused`, `opt_mode`, `op_type` and `layout` have no effect.
    """
    for name, hint in kwargs.items():
        if name not in _HINTS:
            raise TypeError(f"attention_forward: {name} is not supported; the further keywords are {', '.join(_HINTS)}")
        if kwargs.get("opt_mode") == "manual" or name == "opt_mode":
            require_choice("attention_forward", name, hint, _HINTS[name])
    if attn_mask is not None and attn_mask.dtype != torch.bool:
        if not torch.compiler.is_compiling() and (attn_mask < 0).any():
            raise RuntimeError(
                "attention_forward: attn_mask has negative entries, but is not added: non-zero keeps a key; "
                "for an additive mask of zeros and -inf, pass attn_mask == 0"
            )
        attn_mask = attn_mask != 0
    query, key, value = by_head("attention_forward", head_first, query, key, value)
    return by_caller(dense_attention(query, key, value, scale, attn_mask), head_first)


def attention_forward_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | Sequence[int | Tensor],
    cu_seqlens_k: Tensor | Sequence[int | Tensor],
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool | None = None,
    return_attn_probs: bool | None = None,
    block_table: Tensor | None = None,
) -> Tensor:
    """Dense attention within each of the packed sequences, [T, N, D].

    Args:
        q, k, v: [T, N, D], and twice [Tk, Nk, D].
        cu_seqlens_q, cu_seqlens_k: [B + 1] offsets, from 0 to T or Tk.
        softmax_scale: `D ** -0.5` by default.
        causal: hides the keys after a query, with the last query at the last key.
        max_seqlen_q, max_seqlen_k, deterministic: have no effect. The other arguments must keep their defaults.
    """
    unsupported = {"dropout_p": dropout_p or None, "window_size": window_size, "softcap": softcap or None}
    others = {"alibi_slopes": alibi_slopes, "return_attn_probs": return_attn_probs or None, "block_table": block_table}
    for name, given in (unsupported | others).items():
        if given is not None:
            raise RuntimeError(f"attention_forward_varlen: {name} is not supported, and must keep its default")
    if not q.ndim == k.ndim == v.ndim == 3 or len(k) != len(v):
        raise RuntimeError(
            f"attention_forward_varlen: q, k and v have shapes {[list(x.shape) for x in (q, k, v)]}, but must be "
            "[tokens, heads, head size], with as many values as keys"
        )
    queries, keys = _lengths("cu_seqlens_q", cu_seqlens_q, len(q)), _lengths("cu_seqlens_k", cu_seqlens_k, len(k))
    if len(queries) != len(keys):
        raise RuntimeError(
            f"attention_forward_varlen: cu_seqlens_k has {len(keys)} sequences, but cu_seqlens_q has {len(queries)}"
        )
    sequences = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
    return torch.cat([_attend_one(*sequence, softmax_scale, causal) for sequence in sequences])


def _lengths(name: str, offsets: Tensor | Sequence[int | Tensor], tokens: int) -> list[int]:
    listed = [int(offset) for offset in (offsets.tolist() if isinstance(offsets, Tensor) else offsets)]
    lengths = [end - start for start, end in pairwise(listed)]
    if not lengths or listed[0] != 0 or listed[-1] != tokens or min(lengths) < 0:
        raise RuntimeError(f"attention_forward_varlen: {name} is {listed}, but must rise from 0 to the {tokens} tokens")
    return lengths


def _attend_one(q: Tensor, k: Tensor, v: Tensor, scale: float | None, causal: bool) -> Tensor:
    # `is_causal` puts the first query at the first key, which is the same only for equal lengths.
    mask = q.new_ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q)) if causal and len(q) != len(k) else None
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return dense_attention(q, k, v, scale, mask, causal and mask is None)[0].transpose(0, 1)


def by_head(layer: str, head_first: bool, *tensors: Tensor) -> list[Tensor]:
    """Each as [B, N, S, D]."""
    if any(x.ndim != 4 for x in tensors):
        raise RuntimeError(f"{layer}: the inputs have shapes {[list(x.shape) for x in tensors]}, but must have 4 axes")
    return [x if head_first else x.transpose(1, 2) for x in tensors]


def by_caller(out: Tensor, head_first: bool) -> Tensor:
    return (out if head_first else out.transpose(1, 2)).contiguous()


def require_choice(layer: str, name: str, given: object, choices: tuple[object, ...]) -> None:
    if given not in choices:
        raise RuntimeError(f"{layer}: {name} is {given!r}, but must be one of {', '.join(map(repr, choices))}")
