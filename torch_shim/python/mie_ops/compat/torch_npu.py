"""torch_npu's functions for serving.

B batch, S tokens, T packed tokens, N heads, Nk key heads, D head size, K picks.
"""

import torch
from torch import Tensor

from mie_ops._functions.batch import MAX

_LATENT, _ROPE = 512, 64


def _expect(function: str, **pairs: tuple[object, object]) -> None:
    for name, (value, only) in pairs.items():
        if isinstance(value, Tensor) or value != only:
            raise RuntimeError(
                f"{function}: {name} is {'given' if isinstance(value, Tensor) else value}, but must be {only}"
            )


def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = MAX,
    next_tokens: int = MAX,
    attention_mode: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    skip_holes: bool | None = None,
    key_dequant_scale: Tensor | None = None,
    value_dequant_scale: Tensor | None = None,
    kv_format: str = "",
) -> tuple[Tensor, Tensor, Tensor]:
    """Attends to the keys that the indexer picked.

    Args:
        query: [B, S, N, D] or [T, N, D].
        key: [B, Sk, Nk, D], [Tk, Nk, D], or [blocks, block size, Nk, D] for "PA_BSND".
        value: like key, with head size Dv. Passing the key, or its first Dv columns, halves the memory traffic.
            None is the key, with the key's scale.
        sparse_indices: [B, S, Nk or 1, K] or [T, Nk or 1, K].
        actual_seq_lengths_query, actual_seq_lengths_kv: [B]. Running totals for TND, otherwise lengths.
        query_rope, key_rope: like query and key, with a head size of their own; their product joins the score.
        sparse_block_size: keys per index.
        sinks: [N] logits that have no value.
        skip_holes: unless False, a -1 in a list is an empty slot. False ends the list at the first.
        key_dequant_scale, value_dequant_scale: for int8 or e4m3 rows, and like them with a last axis of tiles.
        kv_format: "mla_fp8" or "npu_mla". The key is then a packed cache, which holds the values and the rope too,
            and `value` must be the key or None.

    Returns:
        The output [B, S, N, Dv] or [T, N, Dv], and the softmax's maximum and sum, f32 [B, Nk, S, N / Nk] or
        [Nk, T, N / Nk]. Those two are empty without `return_softmax_lse`.
    """
    if value is None:
        value, value_dequant_scale = key, key_dequant_scale if value_dequant_scale is None else value_dequant_scale
    return torch.ops.mie_ops.npu_sparse_flash_attention(
        query, key, value, sparse_indices, scale_value, block_table=block_table,
        actual_seq_lengths_query=actual_seq_lengths_query, actual_seq_lengths_kv=actual_seq_lengths_kv,
        query_rope=query_rope, key_rope=key_rope, sparse_block_size=sparse_block_size, layout_query=layout_query,
        layout_kv=layout_kv, sparse_mode=sparse_mode, pre_tokens=pre_tokens, next_tokens=next_tokens,
        attention_mode=attention_mode, return_softmax_lse=return_softmax_lse, sinks=sinks, skip_holes=skip_holes,
        key_dequant_scale=key_dequant_scale, value_dequant_scale=value_dequant_scale, kv_format=kv_format,
    )  # fmt: skip


def npu_quant_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    query_quant_mode: int,
    key_quant_mode: int,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = MAX,
    next_tokens: int = MAX,
    query_dtype: int | None = None,
    key_dtype: int | None = None,
) -> Tensor:
    """The indices of `torch.ops.mie_ops.lightning_indexer` on int8 or e4m3 queries and keys.

    Args:
        query_dequant_scale, key_dequant_scale: like query and key without the last axis.
        query_quant_mode, key_quant_mode: must be 0, a scale for each token and head.
        query_dtype, key_dtype: must be None.
    """
    _expect(
        "npu_quant_lightning_indexer", query_quant_mode=(query_quant_mode, 0), key_quant_mode=(key_quant_mode, 0),
        query_dtype=(query_dtype, None), key_dtype=(key_dtype, None),
    )  # fmt: skip
    return torch.ops.mie_ops.lightning_indexer(
        query, key, weights, actual_seq_lengths_query, actual_seq_lengths_key, block_table, layout_query, layout_key,
        sparse_count, sparse_mode, pre_tokens, next_tokens, return_value=False,
        query_dequant_scale=query_dequant_scale, key_dequant_scale=key_dequant_scale,
    )[0]  # fmt: skip


def npu_kv_quant_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    key_quant_mode: int,
    value_quant_mode: int,
    *,
    key_dequant_scale: Tensor | None = None,
    value_dequant_scale: Tensor | None = None,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = MAX,
    next_tokens: int = MAX,
    attention_mode: int = 0,
    quant_scale_repo_mode: int = 1,
    tile_size: int = 128,
    rope_head_dim: int = _ROPE,
    key_dtype: int | None = None,
    value_dtype: int | None = None,
    sinks: Tensor | None = None,
    skip_holes: bool | None = None,
) -> Tensor:
    """The output of `npu_sparse_flash_attention` on a cache in the format "npu_mla".

    Args:
        query: [B, S, N, 576] or [T, N, 576], with the rope part last.
        key: int8 or e4m3 rows of 656 bytes, which are the values too.
        value: must be the key.
        key_quant_mode, value_quant_mode: must be 2, a scale for each tile.
        key_dequant_scale, value_dequant_scale, quant_scale_repo_mode, tile_size, rope_head_dim, key_dtype, value_dtype:
            must keep their defaults.
    """
    _expect(
        "npu_kv_quant_sparse_flash_attention",
        key_quant_mode=(key_quant_mode, 2), value_quant_mode=(value_quant_mode, 2),
        key_dequant_scale=(key_dequant_scale, None), value_dequant_scale=(value_dequant_scale, None),
        quant_scale_repo_mode=(quant_scale_repo_mode, 1), tile_size=(tile_size, 128),
        rope_head_dim=(rope_head_dim, _ROPE), key_dtype=(key_dtype, None), value_dtype=(value_dtype, None),
        **{"the head size of query": (query.shape[-1], _LATENT + _ROPE)},
    )  # fmt: skip
    return npu_sparse_flash_attention(
        query[..., :_LATENT], key, value, sparse_indices, scale_value, block_table=block_table,
        actual_seq_lengths_query=actual_seq_lengths_query, actual_seq_lengths_kv=actual_seq_lengths_kv,
        query_rope=query[..., _LATENT:], sparse_block_size=sparse_block_size, layout_query=layout_query,
        layout_kv=layout_kv, sparse_mode=sparse_mode, pre_tokens=pre_tokens, next_tokens=next_tokens,
        attention_mode=attention_mode, sinks=sinks, skip_holes=skip_holes, kv_format="npu_mla",
    )[0]  # fmt: skip


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """`input * gamma * rstd` and f32 `rstd = (mean(input^2) + epsilon)^-0.5`, over gamma's axes, the last."""
    return torch.ops.mie_ops.npu_rms_norm(input, gamma, epsilon)


def npu_rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """Rotary position embedding along the last axis.

    Args:
        r1, r2: cosines and sines, with each angle twice. They broadcast to input.
        rotary_mode: "half" pairs channel k with k + D / 2, and "interleave" 2k with 2k + 1. "interleave-half" moves
            the even channels before the odd ones, and then is "half".
        rotate: must be None.
    """
    return torch.ops.mie_ops.npu_rotary_mul(input, r1, r2, rotary_mode, rotate)
