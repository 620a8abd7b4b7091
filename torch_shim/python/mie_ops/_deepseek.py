"""DeepSeek sparse attention. B batch, S tokens, T packed tokens, N heads, Nk key heads, D head size, K picks."""

import torch
from torch import Tensor

MAX = 2**63 - 1


def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    layout: str = "BSND",
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = MAX,
    next_tokens: int = MAX,
    cmp_ratio: int = 1,
    cmp_residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Picks each query's top keys by `sum_h weights[h] * relu(query[h] . key)`.

    For paged keys, call `torch.ops.mie_ops.lightning_indexer` or `torch.ops.mie_ops.npu_lightning_indexer`.

    Args:
        query: [B, S, N, D], or [T, N, D] for layout "TND".
        key: [B, Sk, Nk, D] or [Tk, Nk, D].
        weights: [B, S, N] or [T, N], with or without a last axis of 1.
        cu_seq_lens_q, cu_seq_lens_k: [B] running totals without a leading 0, for TND alone.
        sparse_count: K.
        sparse_mode: 3 is causal, with the last query at the last key; 0 has no mask.
        cmp_ratio: tokens per stored key.
        cmp_residual: [B] tokens not yet compressed. A whole prompt and a lone query need none.

    Returns:
        int32 indices [B, S, Nk, K] or [T, Nk, K], best first and padded with -1, and their scores, padded with -inf.
        The scores are differentiable in query, key and weights.
    """
    if layout.upper() == "BSND" and (cu_seq_lens_q is not None or cu_seq_lens_k is not None):
        raise RuntimeError(
            "npu_lightning_indexer: cu_seq_lens_q or cu_seq_lens_k is given, but running totals need layout TND; for "
            "padded sequences, pass their lengths as actual_seq_lengths_query and _key to "
            "torch.ops.mie_ops.lightning_indexer"
        )
    return torch.ops.mie_ops.lightning_indexer(
        query, key, weights, cu_seq_lens_q, cu_seq_lens_k, None, layout, layout,
        sparse_count, sparse_mode, pre_tokens, next_tokens, cmp_ratio, cmp_residual=cmp_residual,
    )  # fmt: skip


def sliding_window_attention(
    q: Tensor,
    ori_block_table: Tensor,
    ori_kv: Tensor,
    seqused_kv: Tensor,
    sinks: Tensor,
    win_size: int,
    mask: Tensor | None,
    cu_seqlens_q: Tensor,
) -> Tensor:
    """Attends to the last `win_size` tokens and a sink, with scale D^-0.5 and probabilities rounded to q's dtype.

    Args:
        q: [T, N, D].
        ori_block_table: [B, blocks per sequence].
        ori_kv: [blocks, block size, 1, D], both keys and values.
        seqused_kv: [B] cached tokens, the new ones included.
        sinks: [N] logits that have no value.
        mask: None, or the table of `compat.get_mask`, which `win_size` implies.
        cu_seqlens_q: [B + 1] offsets from 0.

    Returns:
        [T, N, D].
    """
    return torch.ops.mie_ops.sliding_window_attention(
        q, ori_block_table, ori_kv, seqused_kv, sinks, win_size, mask, cu_seqlens_q
    )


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


def sparse_flash_mla(
    q: Tensor,
    *,
    ori_kv: Tensor | None = None,
    cmp_kv: Tensor | None = None,
    ori_sparse_indices: Tensor | None = None,
    cmp_sparse_indices: Tensor | None = None,
    ori_block_table: Tensor | None = None,
    cmp_block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_ori_kv: Tensor | None = None,
    cu_seqlens_cmp_kv: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_ori_kv: Tensor | None = None,
    seqused_cmp_kv: Tensor | None = None,
    cmp_residual_kv: Tensor | None = None,
    ori_topk_length: Tensor | None = None,
    cmp_topk_length: Tensor | None = None,
    sinks: Tensor | None = None,
    metadata: Tensor | None = None,
    softmax_scale: float = 1.0,
    cmp_ratio: int = 1,
    ori_mask_mode: int = 0,
    cmp_mask_mode: int = 0,
    ori_win_left: int = -1,
    ori_win_right: int = -1,
    layout_q: str = "BSND",
    layout_kv: str = "BSND",
    topk_value_mode: int = 1,
    return_softmax_lse: bool = False,
    ori_scale: Tensor | None = None,
    ori_rope: Tensor | None = None,
    cmp_scale: Tensor | None = None,
    cmp_rope: Tensor | None = None,
    kv_format: str = "",
    skip_holes: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """One softmax over a sink and the rows of an original and a compressed cache. A row is both key and value.

    Args:
        q: [B, S, N, D] or [T, N, D].
        ori_kv, cmp_kv: [B, Sk, 1, D], [Tk, 1, D], or [blocks, block size, 1, D] for "PA_BBND". The first is required.
        ori_sparse_indices, cmp_sparse_indices: [B, S, 1, K] or [T, 1, K]; they narrow a side to the rows listed.
        cu_seqlens_q, cu_seqlens_ori_kv, cu_seqlens_cmp_kv: [B + 1] offsets from 0, for "TND".
        seqused_q, seqused_ori_kv, seqused_cmp_kv: [B] lengths, which paged caches need.
        cmp_residual_kv: [B] tokens not yet compressed. Without it, the original cache's length counts the tokens.
        ori_topk_length, cmp_topk_length: [B, S, 1] or [T, 1]: the entries of each list that count.
        metadata: not read.
        ori_mask_mode, cmp_mask_mode: 0 has no mask and 3 is causal. The first may be 4: the query's own key and
            `ori_win_left` before it, with `ori_win_right=0`.
        ori_scale, cmp_scale: for int8 or e4m3 rows, and like them with a last axis of tiles.
        ori_rope, cmp_rope: each row's last channels, if they are kept apart.
        kv_format: "v4_fp8", "npu_v4" or "v41_fp8", for two packed caches.
        skip_holes: as in `npu_sparse_flash_attention`.

    Returns:
        The output, like q, and the log-sum-exp with the sink: f32 [B, 1, S, N] or [1, T, N], or empty unless asked for.
    """
    return torch.ops.mie_ops.sparse_flash_mla(
        q, ori_kv=ori_kv, cmp_kv=cmp_kv, ori_sparse_indices=ori_sparse_indices, cmp_sparse_indices=cmp_sparse_indices,
        ori_block_table=ori_block_table, cmp_block_table=cmp_block_table, cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_ori_kv=cu_seqlens_ori_kv, cu_seqlens_cmp_kv=cu_seqlens_cmp_kv, seqused_q=seqused_q,
        seqused_ori_kv=seqused_ori_kv, seqused_cmp_kv=seqused_cmp_kv, cmp_residual_kv=cmp_residual_kv,
        ori_topk_length=ori_topk_length, cmp_topk_length=cmp_topk_length, sinks=sinks, metadata=metadata,
        softmax_scale=softmax_scale, cmp_ratio=cmp_ratio, ori_mask_mode=ori_mask_mode, cmp_mask_mode=cmp_mask_mode,
        ori_win_left=ori_win_left, ori_win_right=ori_win_right, layout_q=layout_q, layout_kv=layout_kv,
        topk_value_mode=topk_value_mode, return_softmax_lse=return_softmax_lse, ori_scale=ori_scale, ori_rope=ori_rope,
        cmp_scale=cmp_scale, cmp_rope=cmp_rope, kv_format=kv_format, skip_holes=skip_holes,
    )  # fmt: skip
