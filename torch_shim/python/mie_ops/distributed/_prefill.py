"""An indexer prefill divided by query rows. B batch, S tokens, T packed tokens, N heads, Nk key heads, K picks."""

import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def split_causal_rows(queries: int, keys: int, ranks: int) -> list[range]:
    """Each rank's consecutive query rows, such that all score about as many keys. The last query sees every key.

    Rank r attends with `query[rows.start : rows.stop]` to `key[: keys - queries + rows.stop]`.
    """
    if queries < 0 or keys < 0 or ranks < 1:
        raise ValueError(f"split_causal_rows: cannot divide {queries} queries of {keys} keys among {ranks} ranks")
    return _balance((torch.arange(queries) + (keys - queries + 1)).clamp_min(0), ranks)


def _balance(visible_keys: Tensor, ranks: int) -> list[range]:
    """A row belongs to the rank in whose share of the total work its middle lies."""
    costs = visible_keys.double() + 1
    shares = costs.sum() * torch.arange(ranks + 1, dtype=torch.float64) / ranks
    cuts = torch.searchsorted(costs.cumsum(0) - costs / 2, shares)
    return [range(start, stop) for start, stop in itertools.pairwise(cuts.tolist())]


def indexer_prefill(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    cmp_ratio: int = 1,
    cmp_residual: Tensor | None = None,
    group: Any = None,
) -> Tensor:
    """The causal `lightning_indexer`, with each rank of `group` scoring an equal share of the visible keys.

    Every rank calls it with the same arguments, which are those of `torch.ops.mie_ops.lightning_indexer`.

    Returns:
        On every rank, the int32 indices [B, S, Nk, K] or [T, Nk, K] that one call would give.
    """
    arguments: dict[str, Any] = {
        "query": query.detach(),
        "key": key.detach(),
        "weights": weights.detach(),
        "actual_seq_lengths_query": actual_seq_lengths_query,
        "actual_seq_lengths_key": actual_seq_lengths_key,
        "block_table": block_table,
        "layout_query": layout_query.upper(),
        "layout_key": layout_key.upper(),
        "sparse_count": sparse_count,
        "cmp_ratio": cmp_ratio,
        "return_value": False,
        "cmp_residual": cmp_residual,
    }
    prefill, ranks, own = _Prefill(arguments), dist.get_world_size(group), dist.get_rank(group)
    if own < 0:
        raise ValueError("indexer_prefill: this process is not a member of group")
    shares = _balance(prefill.visible_keys(), ranks)

    # Tokens lead, so that each rank's share is one stretch of memory.
    shape = prefill.shape
    gathered = query.new_empty(shape[-3], *shape[:-3], *shape[-2:], dtype=torch.int32)
    gathered[shares[-1].stop :] = -1
    indices = gathered.movedim(0, -3)
    indices.narrow(-3, shares[own].start, len(shares[own])).copy_(prefill.run(shares[own]))
    for rank, rows in enumerate(shares):
        if rows:
            dist.broadcast(gathered[rows.start : rows.stop], group=group, group_src=rank)
    return indices.contiguous()


class _Prefill:
    """One indexer call, of which any consecutive rows can be run alone."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments, self.ratio = arguments, arguments["cmp_ratio"]
        self.is_packed = arguments["layout_query"] == "TND"
        self.token_axis = 0 if self.is_packed else 1
        self.shape = self._check()

        def per_item(name: str, default: int) -> Tensor:
            given = arguments[name]
            return torch.full(self.shape[:1], default) if given is None else given.long().cpu()

        def differences(totals: Tensor) -> Tensor:
            return totals.diff(prepend=totals.new_zeros(1))

        # Each sequence's first and last query row, its first key row, and its tokens before compression.
        self.ends = per_item("actual_seq_lengths_query", self.shape[-3])
        self.starts = self.ends - differences(self.ends) if self.is_packed else torch.zeros_like(self.ends)
        if bool(((self.ends < self.starts) | (self.ends > self.shape[-3])).any()):
            rule = "running totals" if self.is_packed else "lengths"
            raise RuntimeError(
                f"indexer_prefill: actual_seq_lengths_query is {self.ends.tolist()}, "
                f"but must be {rule} from 0 to the {self.shape[-3]} tokens of query"
            )
        if self.is_packed:
            self._refuse_lengths_for_totals()
        if arguments["block_table"] is not None:
            self._check_pages()
        stored = per_item("actual_seq_lengths_key", arguments["key"].shape[1])
        rows = differences(stored) if arguments["layout_key"] == "TND" else stored
        self.key_starts = stored - rows
        is_given = arguments["cmp_residual"] is not None
        self.tokens = rows * self.ratio + (per_item("cmp_residual", 0) if is_given else self._implied_residuals(rows))

    def _implied_residuals(self, rows: Tensor) -> Tensor:
        """As the operator has it: only a whole prompt's can be known, and a lone query needs none."""
        queries = self.ends - self.starts
        residuals = queries % self.ratio * (queries > 1)
        if bool(((residuals > 0) & (rows != queries // self.ratio)).any()):
            raise RuntimeError(
                f"indexer_prefill: cmp_residual is missing, but sequences of {queries.tolist()} queries and "
                f"{rows.tolist()} keys need it, as cmp_ratio is {self.ratio}; pass tokens % cmp_ratio"
            )
        return residuals

    def _refuse_lengths_for_totals(self) -> None:
        """No rank's share shows that mistake. Attention over empty lists checks the whole batch, and does no work."""
        a, lengths = self.arguments, self.arguments["actual_seq_lengths_key"].cpu()
        query, key = (torch.zeros(()).expand(*x.shape[:-2], 1, 1) for x in (a["query"], a["key"]))
        torch.ops.mie_ops.npu_sparse_flash_attention(
            query, key, key, torch.zeros(len(query), 1, 0, dtype=torch.int32), 1.0, layout_query="TND",
            layout_kv=a["layout_key"], actual_seq_lengths_query=self.ends, actual_seq_lengths_kv=lengths,
            block_table=None if a["block_table"] is None else a["block_table"].cpu(),
        )  # fmt: skip

    def _check_pages(self) -> None:
        """A share reaches only some of the table. One query for each sequence that has any checks all of it."""
        a, totals = self.arguments, (self.ends > self.starts).cumsum(0)
        query, key = torch.zeros(int(totals[-1:].sum()), 1, 1), torch.zeros(()).expand(*a["key"].shape[:2], 1, 1)
        torch.ops.mie_ops.lightning_indexer(
            query, key, query, totals, a["actual_seq_lengths_key"].cpu(), a["block_table"].cpu(), "TND", "PA_BSND", 1,
            cmp_ratio=self.ratio,
        )  # fmt: skip

    def _check(self) -> torch.Size:
        """Has the operator check shapes and key lengths, on all ranks alike, and gives the output's shape."""
        a = self.arguments
        shapes = {name: x.to("meta") for name, x in a.items() if isinstance(x, Tensor)}
        shape = torch.ops.mie_ops.lightning_indexer(**a | shapes)[0].shape
        lengths = a["actual_seq_lengths_query"]
        self._call(range(0), actual_seq_lengths_query=None if lengths is None else torch.zeros_like(lengths))
        return shape

    def _call(self, rows: range, **changed: Any) -> Tensor:
        for name in ("query", "weights"):
            changed[name] = self.arguments[name].narrow(self.token_axis, rows.start, len(rows))
        return torch.ops.mie_ops.lightning_indexer(**self.arguments | changed)[0]

    def visible_keys(self) -> Tensor:
        """For each row of the token axis, summed over the batch. Padding could make a share's totals ambiguous."""
        visible = torch.zeros(max(self.ends.tolist(), default=0), dtype=torch.int64)
        for start, end, tokens in torch.stack((self.starts, self.ends, self.tokens), dim=1).tolist():
            visible[start:end] += (torch.arange(start - end, 0) + tokens + 1).clamp_min(0) // self.ratio
        return visible

    def run(self, rows: range) -> Tensor:
        """The mask puts the last query at the last key, so each sequence is cut off after its last query in `rows`."""
        ends = self.ends.clamp(rows.start, rows.stop) - rows.start
        tokens = (self.tokens - (self.ends - rows.stop).clamp_min(0)).clamp_min(0)
        stored = tokens // self.ratio
        lengths = {
            "actual_seq_lengths_query": ends,
            "actual_seq_lengths_key": stored,
            "cmp_residual": tokens % self.ratio,
        }
        changed: dict[str, Any] = {}
        if self.arguments["layout_key"] == "TND":
            # Running totals cannot skip the keys that were cut off, but pages of one row can.
            longest = max(stored.tolist(), default=0)
            lengths["block_table"] = self.key_starts[:, None] + torch.arange(longest)
            changed = {"key": self.arguments["key"].unsqueeze(1), "layout_key": "PA_BSND"}
        device = self.arguments["query"].device
        return self._call(rows, **changed, **{name: x.to(device, torch.int32) for name, x in lengths.items()})
