"""MindSpeed's indexer. B batch, S tokens, T packed tokens, N heads, Nk key heads, D head size, K picks."""

import torch
from torch import Tensor

from mie_ops._functions.batch import MAX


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

    For paged keys, call `mie_ops.lightning_indexer`.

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
