"""torch_npu's backward passes and losses. Autograd calls the first two itself; they are here for a schedule of your
own. B batch, S tokens, T packed tokens, N heads, Nk key heads, D head size, K picks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mie_ops._functions.batch import MAX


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
