"""Turns the plain functions' description of a batch into the operators'."""

from typing import NamedTuple

import torch
from torch import Tensor

MAX = 2**63 - 1


def mask_mode(causal: bool) -> int:
    return 3 if causal else 0


def default_scale(query: Tensor, rope: Tensor | None = None) -> float:
    return max(query.shape[-1] + (0 if rope is None else rope.shape[-1]), 1) ** -0.5


class Batch(NamedTuple):
    """The operators check the tensors. This checks only that the right ones were given."""

    function: str
    query: Tensor
    query_lengths: Tensor | None
    key_lengths: Tensor | None
    query_offsets: Tensor | None
    key_offsets: Tensor | None
    block_table: Tensor | None = None

    def layouts(self) -> tuple[str, str]:
        """Of the queries and the keys."""
        if self.query.ndim not in (3, 4):
            shape = list(self.query.shape)
            raise RuntimeError(f"{self.function}: query has shape {shape}, but must be [B, S, N, D] or [T, N, D]")
        query = "TND" if self.query.ndim == 3 else "BSND"
        key = query if self.block_table is None else "PA_BSND"
        self._expect("query", query, self.query_lengths, self.query_offsets)
        self._expect("key", key, self.key_lengths, self.key_offsets)
        return query, key

    def _expect(self, side: str, layout: str, lengths: Tensor | None, offsets: Tensor | None) -> None:
        if layout == "TND" and (offsets is None or lengths is not None):
            rule = f"is packed, as query has 3 dimensions, so it needs {side}_offsets and takes no {side}_lengths"
        elif layout != "TND" and offsets is not None:
            rule = f"is not packed, so it takes {side}_lengths and no {side}_offsets"
        elif layout == "PA_BSND" and lengths is None:
            rule = "is paged, as block_table is given, so it needs key_lengths"
        else:
            return
        raise RuntimeError(f"{self.function}: {side} {rule}")

    def counts(self) -> tuple[Tensor | None, Tensor | None]:
        """The `actual_seq_lengths` of the queries and the keys: lengths, or running totals without a leading 0."""
        return (
            self.query_lengths if self.query_offsets is None else self._totals("query_offsets", self.query_offsets),
            self.key_lengths if self.key_offsets is None else self._totals("key_offsets", self.key_offsets),
        )

    def _totals(self, name: str, offsets: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or type(offsets) is not Tensor or not offsets.is_cpu:
            # The contents are out of reach here, so the operator gets totals that it refuses.
            return offsets[1:].masked_fill(offsets[:1] != 0, -1)
        if offsets.ndim != 1 or offsets[:1].tolist() != [0]:
            raise RuntimeError(f"{self.function}: {name} is {offsets.tolist()}, but must be [B + 1] offsets from 0")
        return offsets[1:]
