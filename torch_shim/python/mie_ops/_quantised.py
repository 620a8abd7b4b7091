"""torch_npu's two functions for quantised caches, over the operators that read any cache."""

import torch
from torch import Tensor

from mie_ops._deepseek import MAX, npu_sparse_flash_attention

_LATENT, _ROPE = 512, 64


def _expect(function: str, **pairs: tuple[object, object]) -> None:
    for name, (value, only) in pairs.items():
        if isinstance(value, Tensor) or value != only:
            raise RuntimeError(
                f"{function}: {name} is {'given' if isinstance(value, Tensor) else value}, but must be {only}"
            )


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
