"""mindiesd's wrappers. B batch, S tokens, T packed tokens, N heads, Nk key heads, D head size, H width.

Length lists have one entry per sequence, never running totals. Scales default to 1, not to D^-0.5.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def laser_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    atten_mask: Tensor | None = None,
    alibi_mask: Tensor | None = None,
    drop_mask: Tensor | None = None,
    scale_value: float | Tensor = 1.0,
    head_num: int = 2,
    input_layout: str = "BNSD",
    keep_prob: float = 1.0,
    pre_tokens: int = 2147483647,
    next_tokens: int = 1,
    is_high_precision: bool = True,
) -> tuple[Tensor, Tensor]:
    """Dense attention.

    Args:
        query: [B, N, Sq, D]; `head_num` must be N.
        key, value: [B, Nk, Sk, D].
        atten_mask: broadcasts to [B, N, Sq, Sk]. Floats are added to the scores; true or non-zero removes a position.
        alibi_mask: broadcasts likewise, and is added.
        drop_mask: flat uint8 with a bit per score, least significant first. 1 keeps, scaled by `1 / keep_prob`.
        pre_tokens: padding keys at the end, which are not read. The default means none.

    Returns:
        The log-sum-exp [B, N, Sq], and then the output [B, N, Sq, D]. Both are f32.
    """
    scale = scale_value.item() if isinstance(scale_value, Tensor) else scale_value
    return torch.ops.mie_ops.la(
        query, key, value, atten_mask, alibi_mask, drop_mask,
        scale, head_num, input_layout, keep_prob, pre_tokens, next_tokens, is_high_precision,
    )  # fmt: skip


def laser_attention_preprocess(
    query: Tensor, key: Tensor, value: Tensor, align_len: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Turns each [B, S, N, D] input into f16 [B, N, S, D], with S padded by zeros to a multiple of `align_len`."""
    return torch.ops.mie_ops.la_preprocess(query, key, value, align_len)


def rain_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    select_idx: Tensor,
    select_num_idx: Tensor,
    blockshape: Sequence[int],
    attn_mask: Tensor | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    block_table: Tensor | None = None,
    q_input_layout: str = "TND",
    kv_input_layout: str = "TND",
    head_num: int = 1,
    mask_type: int = 0,
    scale: float = 1.0,
    inner_precise: int = 1,
    block_size: int = 0,
) -> tuple[Tensor, Tensor]:
    """Block-sparse attention driven by lists of key blocks.

    Args:
        query: [T, N, D], which needs both length lists, or [B, N, Sq, D].
        key, value: [Tk, Nk, D] or [B, Nk, Sk, D]; `head_num` must be Nk.
        select_idx: [query blocks of all sequences, N, W] key blocks, numbered within their sequence.
        select_num_idx: [query blocks of all sequences, N] how many entries count.
        blockshape: query and key block sizes.

    Returns:
        The output, like query, and the log-sum-exp with the query's dtype and first three sizes.
    """
    return torch.ops.mie_ops.rainfusionattention(
        query, key, value, select_idx, select_num_idx, blockshape, attn_mask, actual_seq_qlen, actual_seq_kvlen,
        block_table, q_input_layout, kv_input_layout, head_num, mask_type, scale, inner_precise, block_size,
    )  # fmt: skip


def sparse_block_estimate(
    query: Tensor,
    key: Tensor,
    actual_seq_lengths: Sequence[int] | None = None,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    input_layout: str = "BNSD",
    stride: int = 8,
    sparse_size: int = 128,
    num_heads: int = 1,
    num_key_value_heads: int = 1,
    scale_value: float = 1.0,
    threshold: float = 1.0,
    causal: bool = False,
    keep_sink: bool = True,
    keep_recent: bool = True,
    row_sparse: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Predicts which key blocks matter, for `ada_block_sparse_attention`.

    Args:
        query, key: [B, N, S, D], [B, S, N, D] or [B, S, N * D], for layout "BNSD", "BSND" or "BSH".
        sparse_size: tokens per block, a multiple of `stride`.
        scale_value: usually `D ** -0.5 / stride`.
        threshold: the share of the estimated weight to keep.
        row_sparse: the largest share of a row's blocks to keep, besides the first and last.

    Returns:
        An int8 mask [B, N, query blocks, key blocks rounded up to 32], and its int32 row sums.
    """
    return torch.ops.mie_ops.sparse_block_estimate(
        query, key, actual_seq_lengths, actual_seq_lengths_kv, input_layout, stride, sparse_size,
        num_heads, num_key_value_heads, scale_value, threshold, causal, keep_sink, keep_recent, row_sparse,
    )  # fmt: skip


def ada_block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_mask: Tensor,
    sparse_count_table: Tensor,
    input_layout: str = "BNSD",
    sparse_size: int = 128,
    num_heads: int = 1,
    num_key_value_heads: int = 1,
    scale_value: float = 1.0,
    causal: bool = False,
    inner_precise: int = 1,
    pre_tokens: int = 214748647,
    next_tokens: int = 214748647,
    actual_seq_lengths: Sequence[int] | None = None,
    actual_seq_lengths_kv: Sequence[int] | None = None,
) -> Tensor:
    """Attends to the blocks that `sparse_block_estimate` kept.

    Args:
        query, key, value: [B, N, S, D], [B, S, N, D] or [B, S, N * D].
        sparse_mask: [B, N, query blocks, at least the key blocks].
        sparse_count_table: [B, N, query blocks] how many of a row's set columns count.
        causal: hides key j from query i if j > i.

    Returns:
        The output, like query.
    """
    if next_tokens == 0 and not causal:
        raise RuntimeError(
            "ada_block_sparse_attention: next_tokens is 0, but must hide no key, as there is no band mask; set causal"
        )
    return torch.ops.mie_ops.ada_block_sparse_attention(
        query, key, value, sparse_mask, sparse_count_table, input_layout, sparse_size, num_heads, num_key_value_heads,
        scale_value, causal, inner_precise, pre_tokens, next_tokens, actual_seq_lengths, actual_seq_lengths_kv,
    )  # fmt: skip


def block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    block_sparse_mask: Tensor | None = None,
    block_shape: Sequence[int] | None = None,
    q_input_layout: str = "BNSD",
    kv_input_layout: str = "BNSD",
    num_key_value_heads: int = 1,
    scale_value: float = 1.0,
    inner_precise: int = 4,
    actual_seq_lengths: Sequence[int] | None = None,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    softmax_lse_flag: int = 0,
    q_dequant_scale: Tensor | None = None,
    k_dequant_scale: Tensor | None = None,
    v_dequant_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention driven by a dense block mask.

    Args:
        query: [B, N, Sq, D], or [T, N, D], which needs both length lists.
        key, value: [B, Nk, Sk, D] or [Tk, Nk, D].
        block_sparse_mask: [B, N, query blocks, key blocks]; non-zero attends. None means dense.
        block_shape: query and key block sizes, 128 and 128 by default.
        q_dequant_scale, k_dequant_scale, v_dequant_scale: for float8_e4m3fn inputs, f32 [B, N or Nk, blocks, 1].

    Returns:
        The output, like query (bf16 for FP8), and the f32 log-sum-exp [B, N, Sq, 1] or [T, N, 1].
    """
    return torch.ops.mie_ops.block_sparse_attention(
        query, key, value, block_sparse_mask, [128, 128] if block_shape is None else block_shape,
        q_input_layout, kv_input_layout, num_key_value_heads, scale_value, inner_precise,
        actual_seq_lengths, actual_seq_lengths_kv, softmax_lse_flag, q_dequant_scale, k_dequant_scale, v_dequant_scale,
    )  # fmt: skip


def adaln(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float | None = 1e-5,
) -> Tensor:
    """`layer_norm(x, weight, bias) * (1 + scale) + shift`, rounded once.

    Args:
        x: [..., S, H].
        scale, shift: [..., H], [..., 1, H] or [..., S, H], in x's dtype or f32. Leading sizes of 1 broadcast.
        weight, bias: [H], in x's dtype or f32.
    """
    return torch.ops.mie_ops.adaln(x, scale, shift, weight, bias, epsilon)


def adaln_v2(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float | None = 1e-5,
) -> tuple[Tensor, Tensor, Tensor]:
    """`adaln` for x [B, S, H], followed by each row's mean and reciprocal deviation, [B, S, 1] in x's dtype."""
    return torch.ops.mie_ops.adaln_v2(x, scale, shift, weight, bias, epsilon)


def layernorm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    impl_mode: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Normalises over the trailing `normalized_shape`, which weight and bias share.

    Returns:
        The output, and the mean and reciprocal deviation in x's dtype, with a 1 for each normalised axis.
    """
    return torch.ops.mie_ops.layernorm(x, normalized_shape, weight, bias, eps, impl_mode)
