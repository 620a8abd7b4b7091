"""Softmax attention. B batch, S tokens, T packed tokens, N heads, Nk key heads, D head size, K picks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mie_ops._functions.batch import Batch, default_scale, mask_mode


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    *,
    dropout_p: float = 0.0,
    enable_gqa: bool = True,
) -> Tensor:
    """`scaled_dot_product_attention` without dropout, on the CPU: [B, N, S, Dv]. A query that sees no key gets zeros.

    Args:
        query, key, value: [B, N, S, D], [B or 1, Nk, Sk, D] and [B or 1, Nk, Sk, Dv], where Nk divides N.
        attn_mask: broadcasts to [B, N, S, Sk]. True keeps a key, and a floating mask is added.
        is_causal: query i sees the keys j <= i, as far as the mask lets it.
        scale: `D ** -0.5` by default.
        dropout_p: must be 0.
        enable_gqa: grouped heads are served either way.
    """
    if isinstance(is_causal, float) or isinstance(scale, bool):
        raise TypeError(
            f"attention: is_causal is {is_causal} and scale is {scale}, but they must be a bool and a number; "
            "unlike PyTorch's function, this one has no dropout_p before them, so pass them by keyword"
        )
    if dropout_p != 0:
        raise RuntimeError(f"attention: dropout_p is {dropout_p}, but must be 0, as there is no dropout")
    return torch.ops.mie_ops.attention(query, key, value, attn_mask, is_causal, scale)[0]


def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    indices: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    sinks: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    keys_per_index: int = 1,
    query_lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
    query_offsets: Tensor | None = None,
    key_offsets: Tensor | None = None,
    block_table: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    cache_format: str = "",
    return_lse: bool = False,
) -> Any:
    """Attends to the keys that `indices` lists for each query.

    >>> query, key = torch.randn(1, 5, 8, 64), torch.randn(1, 100, 1, 64)
    >>> indices = torch.randint(90, (1, 5, 1, 16))
    >>> sparse_attention(query, key, key, indices).shape
    torch.Size([1, 5, 8, 64])

    Args:
        query: [B, S, N, D], or packed [T, N, D].
        key: [B, Sk, Nk, D], packed [Tk, Nk, D], or paged [blocks, block size, Nk, D].
        value: like key, with a head size Dv of its own. None means the key.
        indices: [B, S, Nk or 1, K] or [T, Nk or 1, K] positions in the sequence. A -1 is an empty slot.
        causal: hides the keys after a query, with the last query at the last key.
        scale: `D ** -0.5` by default, where D includes the rope's channels.
        sinks: [N] logits that take weight but have no value.
        query_rope, key_rope: further channels of query and key, if they are kept apart.
        keys_per_index: index `e` stands for this many keys, from `e * keys_per_index` on.
        query_lengths, key_lengths: [B] real tokens of padded or paged sequences.
        query_offsets, key_offsets: [B + 1] starts of packed sequences, from 0.
        block_table: [B, blocks per sequence]. With it, the keys are paged.
        key_scale, value_scale: for int8 or e4m3 rows, and like them with a last axis of tiles.
        cache_format: "mla_fp8" or "npu_mla", if key is a cache of bytes that holds values, scales and rope.

    Returns:
        The output, like query with head size Dv. With `return_lse`, also the f32 log-sum-exp [B, S, N] or [T, N].
    """
    batch = Batch("sparse_attention", query, query_lengths, key_lengths, query_offsets, key_offsets, block_table)
    (query_layout, key_layout), (queries, keys) = batch.layouts(), batch.counts()
    if value is None:
        value, value_scale = key, key_scale if value_scale is None else value_scale
    out, maxima, sums = torch.ops.mie_ops.npu_sparse_flash_attention(
        query, key, value, indices, default_scale(query, query_rope) if scale is None else scale,
        block_table=block_table, actual_seq_lengths_query=queries, actual_seq_lengths_kv=keys, query_rope=query_rope,
        key_rope=key_rope, sparse_block_size=keys_per_index, layout_query=query_layout, layout_kv=key_layout,
        sparse_mode=mask_mode(causal), return_softmax_lse=return_lse, sinks=sinks, key_dequant_scale=key_scale,
        value_dequant_scale=value_scale, kv_format=cache_format,
    )  # fmt: skip
    return (out, (maxima + sums.log()).transpose(-3, -2).flatten(-2)) if return_lse else out


def window_attention(
    query: Tensor,
    key: Tensor,
    window: int | None,
    *,
    causal: bool = True,
    scale: float | None = None,
    sinks: Tensor | None = None,
    compressed: Tensor | None = None,
    ratio: int | None = None,
    indices: Tensor | None = None,
    query_lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
    query_offsets: Tensor | None = None,
    key_offsets: Tensor | None = None,
    block_table: Tensor | None = None,
    compressed_table: Tensor | None = None,
    cache_format: str = "",
    return_lse: bool = False,
) -> Any:
    """One softmax over each query's last `window` keys and over compressed rows. A key is also its own value.

    >>> query, key, compressed = torch.randn(1, 5, 8, 64), torch.randn(1, 100, 1, 64), torch.randn(1, 25, 1, 64)
    >>> window_attention(query, key, 32, compressed=compressed, ratio=4).shape
    torch.Size([1, 5, 8, 64])

    Args:
        query: [B, S, N, D], or packed [T, N, D].
        key: [B, Sk, 1, D], packed [Tk, 1, D], or paged [blocks, block size, 1, D].
        window: the keys that a query sees, its own included. None sets no limit.
        causal: hides the keys and rows after a query, with the last query at the last key. A window needs it.
        scale: `D ** -0.5` by default.
        sinks: [N] logits that take weight but have no value.
        compressed, ratio: laid out like key, with a row for every whole `ratio` keys of a sequence.
        indices: [B, S, 1, K] or [T, 1, K] compressed rows to attend to, instead of all. A -1 is an empty slot.
        query_lengths, key_lengths: [B] real tokens of padded or paged sequences.
        query_offsets, key_offsets: [B + 1] starts of packed sequences, from 0.
        block_table, compressed_table: [B, blocks per sequence]. With them, key and compressed are paged.
        cache_format: "v4_fp8", "npu_v4" or "v41_fp8", if both are caches of bytes.

    Returns:
        The output, like query. With `return_lse`, also the f32 log-sum-exp [B, S, N] or [T, N].
    """
    batch = Batch("window_attention", query, query_lengths, key_lengths, query_offsets, key_offsets, block_table)
    query_layout, key_layout = batch.layouts()
    if window is not None and (window < 1 or not causal):
        raise RuntimeError(f"window_attention: window is {window}, but must be None, or at least 1 and causal")
    if (compressed is None) != (ratio is None) or (ratio is not None and ratio < 1):
        raise RuntimeError(f"window_attention: ratio is {ratio}, but must be at least 1 with compressed, else None")
    rows: dict[str, Tensor] = {}
    if ratio is not None:
        tokens = key_lengths if key_offsets is None else key_offsets.diff()
        tokens = torch.full(key.shape[:1], key.shape[1], device=key.device) if tokens is None else tokens
        rows = {"seqused_cmp_kv": tokens // ratio, "cmp_residual_kv": tokens % ratio}
        if key_offsets is not None:
            rows["cu_seqlens_cmp_kv"] = pad(rows.pop("seqused_cmp_kv").cumsum(0), (1, 0))
    mode = mask_mode(causal)
    out, lse = torch.ops.mie_ops.sparse_flash_mla(
        query, ori_kv=key, cmp_kv=compressed, cmp_sparse_indices=indices, ori_block_table=block_table,
        cmp_block_table=compressed_table, cu_seqlens_q=query_offsets, cu_seqlens_ori_kv=key_offsets,
        seqused_q=query_lengths, seqused_ori_kv=key_lengths, sinks=sinks,
        softmax_scale=default_scale(query) if scale is None else scale, cmp_ratio=1 if ratio is None else ratio,
        ori_mask_mode=mode if window is None else 4, cmp_mask_mode=0 if compressed is None else mode,
        ori_win_left=-1 if window is None else window - 1, ori_win_right=-1 if window is None else 0,
        layout_q=query_layout, layout_kv=key_layout, return_softmax_lse=return_lse, kv_format=cache_format, **rows,
    )  # fmt: skip
    return (out, lse.squeeze(-3)) if return_lse else out


def sparse_window_attention(
    q: Tensor,
    ori_block_table: Tensor,
    ori_kv: Tensor,
    seqused_kv: Tensor,
    sinks: Tensor,
    win_size: int,
    cu_seqlens_q: Tensor,
    cmp_block_table: Tensor,
    cmp_kv: Tensor,
    cmp_ratio: int,
    cmp_sparse_indices: Tensor | None = None,
    scale: float | None = None,
    skip_holes: bool | None = None,
) -> Tensor:
    """One softmax over a window and sink, as in `sliding_window_attention`, and rows of a compressed cache.

    Args:
        cmp_block_table: [B, blocks per sequence].
        cmp_kv: [blocks, block size, 1, D], with `seqused_kv // cmp_ratio` rows per sequence.
        cmp_sparse_indices: [T, 1, K]. None means every visible row.
        scale: D^-0.5 by default.
        skip_holes: as in `npu_sparse_flash_attention`.

    Returns:
        [T, N, D].
    """
    return torch.ops.mie_ops.sparse_window_attention(
        q, ori_block_table, ori_kv, seqused_kv, sinks, win_size, cu_seqlens_q,
        cmp_block_table, cmp_kv, cmp_ratio, cmp_sparse_indices, scale, skip_holes,
    )  # fmt: skip
