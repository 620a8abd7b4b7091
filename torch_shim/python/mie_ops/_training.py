"""Backward passes and the indexer's loss. Autograd calls the first three itself; they are here for a schedule of your
own. B batch, S tokens, T packed tokens, N heads, Nk key heads, D head size, K picks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mie_ops._deepseek import MAX


def npu_sparse_flash_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    sparse_indices: Tensor,
    d_out: Tensor,
    out: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    scale_value: float,
    sparse_block_size: int,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    actual_seq_qlen: Tensor | None = None,
    actual_seq_kvlen: Tensor | None = None,
    layout: str | None = "BSND",
    sparse_mode: int | None = 3,
    pre_tokens: int | None = MAX,
    next_tokens: int | None = MAX,
    attention_mode: int | None = 0,
    skip_holes: bool | None = None,
    d_lse: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of `npu_sparse_flash_attention`'s query, key, value, query_rope and key_rope, empty if absent.

    Args:
        value: None if the key is the value too. The key's gradient is then the sum of both.
        out, softmax_max, softmax_sum: the forward's results. `d_out` is the gradient of the first.
        d_lse: the gradient of `softmax_max + log(softmax_sum)`.
    """
    return torch.ops.mie_ops.npu_sparse_flash_attention_grad(
        query, key, value, sparse_indices, d_out, out, softmax_max, softmax_sum, scale_value, sparse_block_size,
        query_rope, key_rope, actual_seq_qlen, actual_seq_kvlen, layout, sparse_mode, pre_tokens, next_tokens,
        attention_mode, skip_holes, d_lse, sinks,
    )  # fmt: skip


def sparse_flash_mla_grad(
    q: Tensor,
    dout: Tensor,
    attn_out: Tensor,
    softmax_lse: Tensor,
    ori_kv: Tensor | None = None,
    cmp_kv: Tensor | None = None,
    ori_sparse_indices: Tensor | None = None,
    cmp_sparse_indices: Tensor | None = None,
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
    softmax_scale: float | None = None,
    cmp_ratio: int | None = None,
    ori_mask_mode: int = 0,
    cmp_mask_mode: int = 0,
    ori_win_left: int = -1,
    ori_win_right: int = -1,
    layout_q: str = "BSND",
    layout_kv: str = "BSND",
    skip_holes: bool | None = None,
    d_lse: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The backward pass of `sparse_flash_mla`. `softmax_scale` is required, and is the forward's.

    Returns:
        The gradients of q, ori_kv, cmp_kv and sinks. Then, in f32 and like each side's lists, every slot's weight as a
        mean over the heads. Each is empty without its input.
    """
    return torch.ops.mie_ops.sparse_flash_mla_grad(
        q, dout, attn_out, softmax_lse, ori_kv, cmp_kv, ori_sparse_indices, cmp_sparse_indices, cu_seqlens_q,
        cu_seqlens_ori_kv, cu_seqlens_cmp_kv, seqused_q, seqused_ori_kv, seqused_cmp_kv, cmp_residual_kv,
        ori_topk_length, cmp_topk_length, sinks, metadata, softmax_scale, cmp_ratio, ori_mask_mode, cmp_mask_mode,
        ori_win_left, ori_win_right, layout_q, layout_kv, skip_holes, d_lse,
    )  # fmt: skip


def npu_block_sparse_attention_backward(
    d_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_out: Tensor,
    softmax_lse: Tensor,
    block_sparse_mask: Tensor | None,
    block_shape: Sequence[int] | None,
    actual_seq_lengths: Sequence[int] | None,
    actual_seq_lengths_kv: Sequence[int] | None,
    q_input_layout: str,
    kv_input_layout: str,
    num_key_value_heads: int,
    scale_value: float,
    d_lse: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `block_sparse_attention`'s query, key and value. No mask is dense; no shape is 128 by 128."""
    return torch.ops.mie_ops.npu_block_sparse_attention_backward(
        d_out, query, key, value, attention_out, softmax_lse, block_sparse_mask, block_shape, actual_seq_lengths,
        actual_seq_lengths_kv, q_input_layout, kv_input_layout, num_key_value_heads, scale_value, d_lse,
    )  # fmt: skip


def npu_sparse_lightning_indexer_grad_kl_loss(
    query: Tensor,
    key: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    sparse_indices: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    scale_value: float,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_klen: Sequence[int] | None = None,
    layout: str | None = "BSND",
    sparse_mode: int | None = 3,
    pre_tokens: int | None = MAX,
    next_tokens: int | None = MAX,
    sinks: Tensor | None = None,
    skip_holes: bool | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The KL divergence of the indexer's softmax over each list from the attention's mean weights there.

    Args:
        query, key, sparse_indices, query_rope, key_rope: as `npu_sparse_flash_attention` took them.
        query_index, key_index, weights: the indexer's, with one key head.
        softmax_max, softmax_sum: what the attention returned.
        actual_seq_qlen, actual_seq_klen: lengths for "BSND", running totals for "TND".
        sinks: the attention's, which only Ascend needs.

    Returns:
        The gradients of query_index, key_index and weights, and the loss: f32 [1], a sum over tokens, and
        differentiable in those three.
    """
    return torch.ops.mie_ops.npu_sparse_lightning_indexer_grad_kl_loss(
        query, key, query_index, key_index, weights, sparse_indices, softmax_max, softmax_sum, scale_value,
        query_rope=query_rope, key_rope=key_rope, actual_seq_qlen=actual_seq_qlen, actual_seq_klen=actual_seq_klen,
        layout=layout, sparse_mode=sparse_mode, pre_tokens=pre_tokens, next_tokens=next_tokens, sinks=sinks,
        skip_holes=skip_holes,
    )  # fmt: skip


def npu_dense_lightning_indexer_grad_kl_loss(
    query: Tensor,
    key: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    softmax_max: Tensor | None,
    softmax_sum: Tensor | None,
    softmax_max_index: Tensor | None,
    softmax_sum_index: Tensor | None,
    scale_value: float,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_klen: Sequence[int] | None = None,
    layout: str | None = "BSND",
    sparse_mode: int | None = 3,
    pre_tokens: int | None = MAX,
    next_tokens: int | None = MAX,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`npu_sparse_lightning_indexer_grad_kl_loss` over every visible key. A pair of statistics may be None."""
    return torch.ops.mie_ops.npu_dense_lightning_indexer_grad_kl_loss(
        query, key, query_index, key_index, weights, softmax_max, softmax_sum, softmax_max_index, softmax_sum_index,
        scale_value, query_rope=query_rope, key_rope=key_rope, actual_seq_qlen=actual_seq_qlen,
        actual_seq_klen=actual_seq_klen, layout=layout, sparse_mode=sparse_mode, pre_tokens=pre_tokens,
        next_tokens=next_tokens,
    )  # fmt: skip
