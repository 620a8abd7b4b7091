"""DeepSeek-V4's attention: one softmax over a sliding window, a sink and compressed rows.

B batch, S new tokens, L cached rows (the new ones included), W window, N heads, D head size, K picks.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import mie_ops
from mie_ops.integrations._patch import UnsupportedError
from mie_ops.integrations._tokens import Packing, known, one_page_each


@dataclass
class Compressed:
    """A layer's compressed cache."""

    rows: Tensor  # [B, C, D]
    ratio: int
    picks: Tensor | None  # [B, S, K]; None is every complete row


@dataclass
class Window:
    """Stands in for the [B, 1, S, L] mask, and is linear in the length."""

    size: int
    seen: Tensor  # [B, S] real tokens up to and including each query; 0 for padding
    totals: Tensor  # [B] real tokens so far
    slots: Tensor  # [B, L] where each cached row goes in a ring of L rows; L for padding
    # [B, S, W] each query's cached rows, or -1. Only for windows other than the last W real tokens: the model's window
    # also counts the padding inside a sequence, and stops where a packed sequence starts.
    lists: Tensor | None

    @staticmethod
    def build(
        batch_size: int,
        q_length: int,
        kv_length: int,
        q_offset: int | Tensor,
        kv_offset: int,
        mask_function: Callable[..., Tensor],
        attention_mask: Tensor | None,
        device: torch.device,
        local_size: int | None = None,
        use_vmap: bool = False,
        **_: Any,
    ) -> "Window":
        """Takes the arguments of an `AttentionMaskInterface` function."""
        if local_size is None or use_vmap:
            raise UnsupportedError("mie_ops attention supports no mask other than a causal sliding window")

        def count_to(end: int) -> Tensor:
            return torch.arange(end, device=device)

        queries, end = count_to(q_length) + q_offset, kv_offset + kv_length
        real = (count_to(end) <= queries[-1]).expand(batch_size, -1)
        if attention_mask is not None:
            real = real & pad(attention_mask, (0, end - attention_mask.shape[1]))
        counts = real.cumsum(1)
        seen = (counts * real)[:, queries]
        slots = torch.where(real, (counts - 1) % kv_length, kv_length)[:, kv_offset:]

        band = queries[:, None] + count_to(local_size) - (local_size - 1)
        stored = band.clamp_min(kv_offset)
        allowed = mask_function(count_to(batch_size)[:, None, None], count_to(1), queries[:, None], stored)
        visible = allowed & (band >= kv_offset) & real[:, stored] & (seen > 0)[..., None]
        is_plain = known(visible.sum(2) == seen.clamp_max(local_size))
        lists = None if is_plain else torch.where(visible, band - kv_offset, -1).int()
        return Window(local_size, seen, counts[:, -1], slots, lists)

    def attend(self, query: Tensor, rows: Tensor, sinks: Tensor, scale: float, compressed: Compressed | None) -> Tensor:
        """Query [B, S, N, D] and cached rows [B, L, D] give [B, S, N, D], with zeros for padding."""
        if compressed is not None:
            compressed = replace(compressed, rows=compressed.rows.to(query.dtype))
        if self.lists is not None:
            return self._attend_to_lists(self.lists, query, rows, sinks, scale, compressed)

        # The cache holds only the last L tokens, while the operators number tokens from the start of the sequence.
        # So every page of a sequence is the same ring.
        batch, length, size = rows.shape
        ring = rows.new_zeros(batch, length + 1, size).scatter(1, self.slots[..., None].expand_as(rows), rows)
        table = one_page_each(rows).expand(-1, int(self.totals.max()) // length + 1)
        packing = Packing(self.seen > 0)
        window = (packing.pack(query), table, ring[:, :length, None], pad(self.totals, (0, 1)), sinks, self.size)
        if compressed is None:
            return packing.unpack(mie_ops.sliding_window_attention(*window, None, packing.offsets))
        picks = None if compressed.picks is None else packing.pack(compressed.picks).unsqueeze(1)
        cache = (one_page_each(rows), compressed.rows.unsqueeze(2), compressed.ratio)
        return packing.unpack(mie_ops.sparse_window_attention(*window, packing.offsets, *cache, picks, scale))

    def _attend_to_lists(
        self, lists: Tensor, query: Tensor, rows: Tensor, sinks: Tensor, scale: float, compressed: Compressed | None
    ) -> Tensor:
        if compressed is not None:
            picks = compressed.picks
            if picks is None:
                every = torch.arange(compressed.rows.shape[1], device=rows.device, dtype=torch.int32)
                picks = torch.where(every < (self.seen // compressed.ratio)[..., None], every, -1)
            lists = torch.cat((lists, torch.where(picks < 0, -1, picks + rows.shape[1])), dim=2)
            rows = torch.cat((rows, compressed.rows), dim=1)
        # A list is read up to its first -1.
        lists, rows = lists.sort(descending=True).values.unsqueeze(2), rows.unsqueeze(2)
        return mie_ops.npu_sparse_flash_attention(query, rows, rows, lists, scale, sparse_mode=0, sinks=sinks)[0]
