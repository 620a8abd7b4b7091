"""The indexer and its loss. B batch, S tokens, T packed tokens, N heads, Nk key heads, D head size, K picks."""

from typing import Any

import torch
from torch import Tensor

from mie_ops._functions.attention import sparse_attention
from mie_ops._functions.batch import Batch, default_scale, mask_mode


def lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    top_k: int = 2048,
    *,
    causal: bool = True,
    ratio: int = 1,
    residual: Tensor | None = None,
    query_lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
    query_offsets: Tensor | None = None,
    key_offsets: Tensor | None = None,
    block_table: Tensor | None = None,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    cache_format: str = "",
    return_scores: bool = False,
) -> Any:
    """Picks each query's best keys by the score `sum over heads of weights * relu(query . key)`.

    >>> query, key, weights = torch.randn(1, 5, 4, 32), torch.randn(1, 100, 1, 32), torch.rand(1, 5, 4)
    >>> lightning_indexer(query, key, weights, top_k=16).shape
    torch.Size([1, 5, 1, 16])

    Args:
        query: [B, S, N, D], or packed [T, N, D].
        key: [B, Sk, Nk, D], packed [Tk, Nk, D], or paged [blocks, block size, Nk, D].
        weights: [B, S, N] or [T, N]. Any scale of the scores belongs here.
        causal: hides the keys after a query, with the last query at the last key.
        ratio: tokens for each key, if the keys are compressed. Their lengths and offsets still count keys.
        residual: [B] tokens after the last compressed key. A whole prompt and a lone query need none.
        query_lengths, key_lengths: [B] real tokens of padded or paged sequences.
        query_offsets, key_offsets: [B + 1] starts of packed sequences, from 0.
        block_table: [B, blocks per sequence]. With it, the keys are paged.
        query_scale, key_scale: for int8 or e4m3 rows, and like them without the last axis.
        cache_format: "index_fp8", if key is a cache of bytes that holds values and scales.

    Returns:
        int32 positions [B, S, Nk, top_k] or [T, Nk, top_k], best first and padded with -1. With `return_scores`, also
        their scores, which are differentiable and padded with -inf.
    """
    batch = Batch("lightning_indexer", query, query_lengths, key_lengths, query_offsets, key_offsets, block_table)
    layouts = batch.layouts()
    indices, scores = torch.ops.mie_ops.lightning_indexer(
        query, key, weights, *batch.counts(), block_table, *layouts, top_k, mask_mode(causal), cmp_ratio=ratio,
        return_value=return_scores, cmp_residual=residual, query_dequant_scale=query_scale,
        key_dequant_scale=key_scale, key_format=cache_format,
    )  # fmt: skip
    return (indices, scores) if return_scores else indices


def indexer_loss(
    query: Tensor,
    key: Tensor,
    index_query: Tensor,
    index_key: Tensor,
    weights: Tensor,
    indices: Tensor | None = None,
    *,
    causal: bool = True,
    scale: float | None = None,
    lse: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    query_lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
    query_offsets: Tensor | None = None,
    key_offsets: Tensor | None = None,
) -> Tensor:
    """The KL divergence of the indexer's softmax from the attention's weights over all heads, summed over the queries.

    >>> query, key = torch.randn(1, 20, 8, 64), torch.randn(1, 20, 1, 64)
    >>> indexer = torch.randn(1, 20, 4, 32), torch.randn(1, 20, 1, 32), torch.rand(1, 20, 4, requires_grad=True)
    >>> indexer_loss(query, key, *indexer, lightning_indexer(*indexer, top_k=8)).backward()
    >>> indexer[2].grad.shape
    torch.Size([1, 20, 4])

    Args:
        query, key, query_rope, key_rope, causal, scale: the attention's, as in `sparse_attention`, but never paged.
        index_query, index_key, weights: the indexer's, as in `lightning_indexer`, with one key head.
        indices: [B, S, 1, K] or [T, 1, K] picks to compare the two on. None means every visible key.
        lse: the attention's log-sum-exp [B, S, N] or [T, N], which saves making it again. Pass it if the softmax also
            covered sinks or a window.
        query_lengths, key_lengths: [B] real tokens of padded sequences.
        query_offsets, key_offsets: [B + 1] starts of packed sequences, from 0.

    Returns:
        An f32 scalar, which is differentiable in the indexer's three inputs alone.
    """
    batch = Batch("indexer_loss", query, query_lengths, key_lengths, query_offsets, key_offsets)
    layout, scale = batch.layouts()[0], default_scale(query, query_rope) if scale is None else scale
    if lse is None and indices is not None:
        with torch.no_grad():
            _, lse = sparse_attention(
                query, key, key, indices, causal=causal, scale=scale, query_rope=query_rope, key_rope=key_rope,
                query_lengths=query_lengths, key_lengths=key_lengths, query_offsets=query_offsets,
                key_offsets=key_offsets, return_lse=True,
            )  # fmt: skip
    if lse is not None and lse.shape != query.shape[:-1]:
        raise RuntimeError(f"indexer_loss: lse has shape {list(lse.shape)}, but must have {list(query.shape[:-1])}")
    maxima = None if lse is None else lse.detach().float().unflatten(-1, (key.shape[-2], -1)).transpose(-3, -2)
    inputs = query, key, index_query, index_key, weights
    statistics = maxima, None if maxima is None else torch.ones_like(maxima)
    queries, keys = (None if counts is None else counts.tolist() for counts in batch.counts())
    rest = {
        "query_rope": query_rope, "key_rope": key_rope, "actual_seq_qlen": queries, "actual_seq_klen": keys,
        "layout": layout, "sparse_mode": mask_mode(causal),
    }  # fmt: skip
    ops = torch.ops.mie_ops
    if indices is None:
        return ops.npu_dense_lightning_indexer_grad_kl_loss(*inputs, *statistics, None, None, scale, **rest)[3][0]
    return ops.npu_sparse_lightning_indexer_grad_kl_loss(*inputs, indices, *statistics, scale, **rest)[3][0]
