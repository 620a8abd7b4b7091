"""DeepSeek-V4's attention: one softmax over a sliding window, a sink and compressed rows.

B batch, S new tokens, L cached rows (the new ones included), W window, N heads, D head size, K picks.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

import mie_ops
from mie_ops.integrations._patching.errors import NEEDS_APPLY, UnsupportedError
from mie_ops.integrations._patching.tracking import is_tracked
from mie_ops.integrations.transformers._losses import Lesson
from mie_ops.integrations.transformers._tokens import Packing, known, one_page_each

# The dense loss lists every compressed row for this many tokens at a time.
_TOKENS_AT_ONCE = 1024


@dataclass
class Compressed:
    """A layer's compressed cache."""

    rows: Tensor  # [B, C, D]
    ratio: int
    picks: Tensor | None  # [B, S, K]; None is every complete row

    def lists(self, seen: Tensor) -> Tensor:
        """The picks, or else every row, for queries [B, S] that have `seen` so many tokens."""
        if self.picks is not None:
            return self.picks
        every = torch.arange(self.rows.shape[1], device=seen.device, dtype=torch.int32)
        return torch.where(every < (seen // self.ratio)[..., None], every, -1)

    def options(self, queries: Packing, totals: Tensor) -> dict[str, Any]:
        """Those of `sparse_flash_mla` that say which rows a query sees, for sequences of `totals` tokens."""
        return dict(
            cmp_sparse_indices=None if self.picks is None else queries.pack(self.picks).unsqueeze(1), cmp_mask_mode=3,
            cmp_ratio=self.ratio, seqused_cmp_kv=totals // self.ratio, cmp_residual_kv=totals % self.ratio,
        )  # fmt: skip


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

    @property
    def dtype(self) -> NoReturn:
        """The first thing that a stock layer asks of its mask."""
        raise UnsupportedError(NEEDS_APPLY)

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
        if local_size is None:
            raise UnsupportedError(NEEDS_APPLY)
        if use_vmap:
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

    def attend(
        self,
        query: Tensor,
        rows: Tensor,
        sinks: Tensor,
        scale: float,
        compressed: Compressed | None,
        lesson: Lesson | None = None,
    ) -> Tensor:
        """Query [B, S, N, D] and cached rows [B, L, D] give [B, S, N, D], with zeros for padding."""
        if compressed is not None:
            compressed = replace(compressed, rows=compressed.rows.to(query.dtype))
        inputs = query, rows, sinks, scale, compressed
        if self.lists is not None:
            output, *statistics = self._attend_to_lists(self.lists, *inputs)
        elif lesson or (query.is_cpu and is_tracked(query, rows, sinks, compressed.rows if compressed else rows)):
            output, *statistics = self._attend_unpaged(*inputs)
        else:
            return self._attend_to_pages(*inputs)
        if lesson is not None and compressed is not None:
            # The target is normalised over the compressed rows, which an NPU does only if given the sinks.
            attention = {"query": query, "key": compressed.rows.unsqueeze(2), "scale_value": scale, "sinks": sinks}
            step = _TOKENS_AT_ONCE if compressed.picks is None else query.shape[1]
            for own in (slice(first, first + step) for first in range(0, query.shape[1], step)):
                lesson.over_lists(own, compressed.lists(self.seen[:, own]), attention, tuple(statistics))
            lesson.finish()
        return output

    def _attend_unpaged(
        self, query: Tensor, rows: Tensor, sinks: Tensor, scale: float, compressed: Compressed | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The form that has a gradient. Gives maxima and sums too, [B, 1, S, N]."""
        real = self.slots < rows.shape[1]
        queries, keys, totals = Packing(self.seen > 0), Packing(real), pad(self.totals, (0, 1))
        other_side: dict[str, Any] = {}
        if compressed is not None:
            batch, capacity, _ = compressed.rows.shape
            other_side = compressed.options(queries, totals) | {
                "cmp_kv": compressed.rows.flatten(0, 1).unsqueeze(1),
                "cu_seqlens_cmp_kv": torch.arange(batch + 2, device=rows.device).clamp_max(batch) * capacity,
            }
        output, lse = mie_ops.sparse_flash_mla(
            queries.pack(query), ori_kv=keys.pack(rows).unsqueeze(1), cu_seqlens_ori_kv=keys.offsets,
            seqused_ori_kv=pad(real.sum(1), (0, 1)), layout_kv="TND", return_softmax_lse=True,
            **self._options(queries, sinks, scale), **other_side,
        )  # fmt: skip
        lse = queries.unpack(lse[0]).unsqueeze(1)
        return queries.unpack(output), lse, torch.ones_like(lse)

    def _attend_to_pages(
        self, query: Tensor, rows: Tensor, sinks: Tensor, scale: float, compressed: Compressed | None
    ) -> Tensor:
        # The cache holds only the last L tokens, while the operators number tokens from the start of the sequence.
        # So every page of a sequence is the same ring.
        batch, length, size = rows.shape
        ring = rows.new_zeros(batch, length + 1, size).scatter(1, self.slots[..., None].expand_as(rows), rows)
        table = one_page_each(rows).expand(-1, int(self.totals.max()) // length + 1)
        packing, totals, ring = Packing(self.seen > 0), pad(self.totals, (0, 1)), ring[:, :length, None]
        query = packing.pack(query)
        if compressed is None:
            window = query, table, ring, totals, sinks, self.size
            return packing.unpack(mie_ops.sliding_window_attention(*window, None, packing.offsets))
        output, _ = mie_ops.sparse_flash_mla(
            query, ori_kv=ring, ori_block_table=table, seqused_ori_kv=totals, layout_kv="PA_BSND",
            cmp_kv=compressed.rows.unsqueeze(2), cmp_block_table=one_page_each(rows),
            **self._options(packing, sinks, scale), **compressed.options(packing, totals),
        )  # fmt: skip
        return packing.unpack(output)

    def _options(self, queries: Packing, sinks: Tensor, scale: float) -> dict[str, Any]:
        """Those of `sparse_flash_mla` for the queries and the window."""
        return dict(
            cu_seqlens_q=queries.offsets, layout_q="TND", sinks=sinks, softmax_scale=scale,
            ori_mask_mode=4, ori_win_left=self.size - 1, ori_win_right=0,
        )  # fmt: skip

    def _attend_to_lists(
        self, lists: Tensor, query: Tensor, rows: Tensor, sinks: Tensor, scale: float, compressed: Compressed | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if compressed is not None:
            picks = compressed.lists(self.seen)
            lists = torch.cat((lists, torch.where(picks < 0, -1, picks + rows.shape[1])), dim=2)
            rows = torch.cat((rows, compressed.rows), dim=1)
        lists, rows = lists.unsqueeze(2), rows.unsqueeze(2)
        options: dict[str, Any] = {"sparse_mode": 0, "sinks": sinks, "return_softmax_lse": True}
        return mie_ops.npu_sparse_flash_attention(query, rows, rows, lists, scale, **options)
