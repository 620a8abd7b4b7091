"""HSTU jagged attention. B sequences, T packed tokens, N heads, Nk key heads."""

import torch
from torch import Tensor


def hstu_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offset_q: Tensor,
    seq_offset_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    rab: Tensor | None = None,
    mask: Tensor | None = None,
    alpha: float = 1.0,
    scale: float = 0.0,
    causal: bool = False,
    num_context: Tensor | None = None,
    num_target: Tensor | None = None,
    target_group_size: int = 1,
    max_attn_len: int = 0,
    min_full_attn_seq_len: int = 0,
    contextual_seq_len: int = 0,
) -> Tensor:
    """Sums values with weights `scale * silu(alpha * (q . k + rab)) * mask`. Differentiable in all five tensors.

    Args:
        q: [Tq, N, D].
        k: [Tk, Nk, D].
        v: [Tk, Nk, Dv].
        seq_offset_q, seq_offset_k: [B + 1] offsets from 0.
        rab, mask: [B or 1, N or 1, max_seqlen_q, max_seqlen_k]. The mask is bool or floating.
        scale: 0 means `1 / max_seqlen_q`.
        causal: hides later keys, with the last query at the last key.
        num_context: [B] leading queries that see the whole history. Needs `causal`.
        num_target: [B] trailing keys that see the history and their own group of `target_group_size`. Needs `causal`.
        max_attn_len: above 0, how many ranks back a query sees. Context tokens share the first rank, and targets the
            last. This and the next two need `causal`, and exclude `num_context` and groups.
        min_full_attn_seq_len: above 0, the targets and this many ranks before them see past `max_attn_len`.
        contextual_seq_len: leading tokens, cached or not, that see the whole history.

    Returns:
        [Tq, N, Dv].
    """
    return torch.ops.mie_ops.hstu_attention(
        q, k, v, seq_offset_q, seq_offset_k, max_seqlen_q, max_seqlen_k,
        rab, mask, alpha, scale, causal, num_context, num_target, target_group_size,
        max_attn_len, min_full_attn_seq_len, contextual_seq_len,
    )  # fmt: skip


def hstu_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seq_offset_q: Tensor,
    seq_offset_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    rab: Tensor | None = None,
    mask: Tensor | None = None,
    alpha: float = 1.0,
    scale: float = 0.0,
    causal: bool = False,
    num_context: Tensor | None = None,
    num_target: Tensor | None = None,
    target_group_size: int = 1,
    max_attn_len: int = 0,
    min_full_attn_seq_len: int = 0,
    contextual_seq_len: int = 0,
    need_drab: bool = True,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Gives (dq, dk, dv, drab) of `hstu_attention` for `grad` [Tq, N, Dv], each shaped like its input.

    drab is None without `rab` or `need_drab`.
    """
    dq, dk, dv, drab = torch.ops.mie_ops.hstu_attention_backward(
        grad, q, k, v, seq_offset_q, seq_offset_k, max_seqlen_q, max_seqlen_k,
        rab, mask, alpha, scale, causal, num_context, num_target, target_group_size,
        max_attn_len, min_full_attn_seq_len, contextual_seq_len, need_drab,
    )  # fmt: skip
    return dq, dk, dv, drab if need_drab and rab is not None else None
