"""pypto's window attention. B batch, T packed tokens, N heads, D head size."""

import torch
from torch import Tensor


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


def get_mask(s_q: int, n_q: int, device: torch.device | str, block_size: int) -> Tensor:
    """The window package's look-up table, bool [s_q * n_q, 4 * block_size]. Our operator only checks it."""
    first = block_size + torch.arange(s_q, device=device).repeat_interleave(n_q)[:, None]
    columns = torch.arange(4 * block_size, device=device)
    return (first <= columns) & (columns < first + block_size)
