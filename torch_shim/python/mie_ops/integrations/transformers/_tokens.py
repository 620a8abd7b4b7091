"""From the padded batches of `transformers` to the packed queries and paged keys that the operators take.

B batch, S new tokens, N heads, D head size, K picks. A token's rank counts the real tokens before it.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad


def known(condition: Tensor) -> bool:
    """Whether a shortcut applies everywhere. A compiled graph cannot branch on data, and takes the general path."""
    return not torch.compiler.is_compiling() and bool(condition.all())


class Packing:
    """Moves a batch's real tokens to the front of one axis of B * S rows.

    The padding after them is one more sequence, without keys. Left over, it could look like lengths given for totals.
    """

    def __init__(self, real: Tensor) -> None:
        """`real` is bool [B, S]."""
        self.shape = real.shape
        self.offsets = pad(torch.cat((real.sum(1), (~real).sum()[None])).cumsum(0), (1, 0))
        self.order = None if known(real) else real.flatten().argsort(descending=True, stable=True)

    def pack(self, x: Tensor) -> Tensor:
        x = x.flatten(0, 1)
        return x if self.order is None else x.index_select(0, self.order)

    def unpack(self, x: Tensor) -> Tensor:
        x = x if self.order is None else x.index_select(0, self.order.argsort())
        return x.unflatten(0, self.shape)


def one_page_each(rows: Tensor) -> Tensor:
    """The block table under which [B, tokens, ..] is a paged cache, with an unused entry for the padding's sequence."""
    return torch.arange(rows.shape[0] + 1, device=rows.device)[:, None]


def select(query: Tensor, key: Tensor, weights: Tensor, counts: Tensor, top_k: int, ratio: int = 1) -> Tensor:
    """Each real token's best visible keys.

    Args:
        query, weights: [B, S, N, D] and [B, S, N].
        key: [B, rows, D] without padding, with a row for every `ratio` tokens.
        counts: [B, at least S + 1] running counts of real tokens, ending with the last new one.

    Returns:
        int32 [B, S, K] rows of `key`, padded with -1.
    """
    packing, totals = Packing(counts[:, -query.shape[1] - 1 :].diff() > 0), pad(counts[:, -1], (0, 1))
    picks, _ = torch.ops.mie_ops.lightning_indexer(
        packing.pack(query),
        key.to(query.dtype).unsqueeze(2),
        packing.pack(weights),
        actual_seq_lengths_query=packing.offsets[1:],
        actual_seq_lengths_key=totals // ratio,
        block_table=one_page_each(key),
        layout_query="TND",
        layout_key="PA_BSND",
        sparse_count=top_k,
        cmp_ratio=ratio,
        return_value=False,
        cmp_residual=totals % ratio,
    )
    return packing.unpack(picks.squeeze(1))
