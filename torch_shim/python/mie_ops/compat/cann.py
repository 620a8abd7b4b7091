"""CANN's operators for DeepSeek-V4. B batch, S tokens, T packed tokens, N heads, Nk key heads, D head size, K picks."""

import torch
from torch import Tensor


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
