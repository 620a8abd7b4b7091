"""Sees which blocks sparse attention keeps."""

import contextlib
from unittest import mock

import torch


@contextlib.contextmanager
def block_masks():
    """Gives a list, which gains the bool mask of each call that wants no gradient."""
    masks, operator = [], torch.ops.mie_ops.ada_block_sparse_attention

    def record(*args, **kwargs):
        masks.append(args[3].bool())
        return operator(*args, **kwargs)

    with mock.patch.object(torch.ops.mie_ops, "ada_block_sparse_attention", record):
        yield masks


def seen_tokens(mask, queries, real):
    """Bool [B, N, S, Sk]. Blocks of keys count only the `real` ones, [B, Sk]."""
    columns = ((real.cumsum(1) - 1).clamp(min=0) // 128)[:, None, None]
    rows = mask[:, :, torch.arange(queries) // 128]
    return rows.gather(3, columns.expand(*rows.shape[:3], -1)) & real[:, None, None]
