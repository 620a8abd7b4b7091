"""The indexer and the attention operators of DeepSeek-V3.2 and V4, over paged caches."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from workloads.common import Workload, compiled, ints, ops, rand

PAGE, WINDOW, RATIO = 128, 128, 4
INDEX_SIZE, HEAD_SIZE, ROPE_SIZE = 128, 512, 64


def paged(batch: int, tokens: int, dim: int) -> tuple[Tensor, Tensor]:
    """A cache with its pages in random order, and its block table."""
    pages = batch * -(-tokens // PAGE)
    return rand(pages, PAGE, 1, dim), torch.randperm(pages).view(batch, -1).int()


def rows(cache: Tensor, table: Tensor, positions: Tensor) -> Tensor:
    return cache[table.gather(1, positions // PAGE), positions % PAGE, 0].float()


def phase(batch: int, queries: int) -> str:
    return f"decode, batch {batch}" if queries == 1 else f"prefill of {batch * queries}"


def same_keys(ours: Tensor, theirs: Tensor) -> bool:
    """Near ties at the cut-off may go either way."""
    top = ours.shape[-1]
    return all(torch.isin(a, b).sum() >= top - 2 for a, b in zip(ours.view(-1, top), theirs.view(-1, top), strict=True))


def index_scores(q: Tensor, w: Tensor, keys: Tensor, chunk: int) -> Tensor:
    """[B, S, keys], from chunks of keys whose per-head scores stay in cache."""
    batch, queries, heads, _ = q.shape
    qf, wf = q.float().flatten(1, 2), w.float().view(-1, 1, heads)
    parts = [wf @ (qf @ k.float().mT).relu_().view(batch * queries, heads, -1) for k in keys.split(chunk, 1)]
    return torch.cat(parts, -1).view(batch, queries, -1)


def indexer(batch: int, queries: int, keys: int, heads: int = 64, top: int = 2048) -> Workload:
    # Positive weights, or many keys of a few heads would tie at a score of 0 near the cut-off.
    q, w = rand(batch, queries, heads, INDEX_SIZE), rand(batch, queries, heads).abs()
    cache, table = paged(batch, keys, INDEX_SIZE)
    lengths = ints([keys] * batch)

    def peer(chunk: int) -> Tensor:
        scores = index_scores(q, w, cache[table].view(batch, -1, INDEX_SIZE)[:, :keys], chunk)
        if queries > 1:
            scores.masked_fill_(torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1), -torch.inf)
        return scores.topk(top).indices

    compiled_peer = compiled(peer)
    return Workload(
        f"{phase(batch, queries)}, {heads} heads, top {top} of {keys} keys",
        lambda: ops.npu_lightning_indexer(
            q, cache, w, actual_seq_lengths_key=lengths, block_table=table, selected_count=top
        ),
        {"chunked": lambda: peer(2048 if queries == 1 else 128)},
        {"compiled": lambda: compiled_peer(keys)},
        flops=2 * heads * INDEX_SIZE * batch * queries * (keys - (queries - 1) / 2),
        agree=same_keys,
    )


def compressed_indexer(queries: int, keys: int, heads: int = 64, top: int = 512) -> Workload:
    q, k, w = rand(1, queries, heads, INDEX_SIZE), rand(1, keys, 1, INDEX_SIZE), rand(1, queries, heads)
    visible = (keys * RATIO - queries + 1 + torch.arange(queries)) // RATIO
    hidden = torch.arange(keys) >= visible[:, None]

    def peer(chunk: int) -> Tensor:
        return index_scores(q, w, k[:, :, 0], chunk).masked_fill_(hidden, -torch.inf).topk(top).indices

    compiled_peer = compiled(peer)
    return Workload(
        f"{phase(1, queries)}, top {top} of {keys} compressed keys",
        lambda: ops.lightning_indexer(q, k, w, sparse_count=top, cmp_ratio=RATIO)[0],
        {"chunked": lambda: peer(128)},
        {"compiled": lambda: compiled_peer(keys)},
        flops=2 * heads * INDEX_SIZE * int(visible.sum()),
        agree=same_keys,
    )


def indexer_grad(queries: int, keys: int, heads: int = 64, top: int = 2048) -> Workload:
    q, k, w = rand(1, queries, heads, INDEX_SIZE), rand(1, keys, 1, INDEX_SIZE), rand(1, queries, heads)
    dy = rand(1, queries, 1, top)
    picked = torch.rand(1, queries, 1, keys - queries).topk(top).indices
    picked32 = picked.int()

    def peer() -> Tensor:
        kf, dk = k.float().view(keys, INDEX_SIZE), torch.zeros(keys, INDEX_SIZE)
        for qc, wc, dc, ic in zip(*(t[0].split(2) for t in (q.float(), w.float(), dy.float(), picked)), strict=True):
            kc = F.embedding(ic[:, 0], kf)
            z = (qc @ kc.mT).relu_()
            _dw = z @ dc.mT
            g = z.sign_().mul_(dc).mul_(wc[..., None])
            _dq = g @ kc
            dk.index_add_(0, ic.flatten(), (g.mT @ qc).flatten(0, 1))
        return dk

    return Workload(
        f"{queries} queries, top {top} of {keys} keys",
        lambda: ops.lightning_indexer_grad(q, k, dy, picked32, w)[1],
        {"chunked": peer},
        flops=6 * heads * INDEX_SIZE * queries * top,
    )


def softmax_with_sinks(scores: Tensor, sinks: Tensor) -> Tensor:
    """Scores are [.., heads, keys]."""
    return torch.cat([scores, sinks[:, None].expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]


def window(batch: int, queries: int, keys: int, heads: int = 64) -> Workload:
    q, sinks = rand(batch, queries, heads, HEAD_SIZE), torch.randn(heads)
    cache, table = paged(batch, keys, HEAD_SIZE)
    lengths, offsets = ints([keys] * batch), torch.arange(batch + 1).int() * queries

    def tile(qt: Tensor, kv: Tensor) -> Tensor:
        n = qt.shape[1]
        s = (qt.float().flatten(1, 2) @ kv.mT).view(batch, n, heads, -1) * HEAD_SIZE**-0.5
        gap = torch.arange(n + WINDOW - 1) - torch.arange(n)[:, None]
        p = softmax_with_sinks(s.masked_fill(((gap < 0) | (gap >= WINDOW))[:, None], -torch.inf), sinks)
        return (p.flatten(1, 2) @ kv).view(qt.shape).bfloat16()

    def peer(step: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        kv = rows(cache, table, torch.arange(keys - queries - WINDOW + 1, keys).expand(batch, -1))
        return torch.cat([step(q[:, i : i + 16], kv[:, i : i + 15 + WINDOW]) for i in range(0, queries, 16)], 1)

    compiled_tile = compiled(tile)
    return Workload(
        f"{phase(batch, queries)}, {heads} heads, window {WINDOW}",
        lambda: ops.sliding_window_attention(q.flatten(0, 1), table, cache, lengths, sinks, WINDOW, None, offsets),
        {"chunked": lambda: peer(tile)},
        {"compiled": lambda: peer(compiled_tile)},
        flops=4 * heads * HEAD_SIZE * WINDOW * batch * queries,
    )


def sparse_window(batch: int, queries: int, keys: int, heads: int = 64, top: int = 512) -> Workload:
    tokens = batch * queries
    q, sinks = rand(tokens, heads, HEAD_SIZE), torch.randn(heads)
    cache, table = paged(batch, keys, HEAD_SIZE)
    cmp_cache, cmp_table = paged(batch, keys // RATIO, HEAD_SIZE)
    lengths, offsets = ints([keys] * batch), torch.arange(batch + 1).int() * queries
    picked = torch.rand(tokens, (keys - queries) // RATIO).topk(top).indices
    picked32 = picked[:, None].int()
    recent = (torch.arange(keys - queries, keys)[:, None] + torch.arange(1 - WINDOW, 1)).repeat(batch, 1)

    def slots(table: Tensor, positions: Tensor) -> Tensor:
        return table.repeat_interleave(queries, 0).gather(1, positions // PAGE) * PAGE + positions % PAGE

    def tile(qt: Tensor, near: Tensor, far: Tensor) -> Tensor:
        parts = [F.embedding(near, cache.view(-1, HEAD_SIZE)), F.embedding(far, cmp_cache.view(-1, HEAD_SIZE))]
        kv = torch.cat(parts, 1).float()
        return (softmax_with_sinks(qt.float() @ kv.mT * HEAD_SIZE**-0.5, sinks) @ kv).bfloat16()

    def peer(step: Callable[[Tensor, Tensor, Tensor], Tensor], chunk: int) -> Tensor:
        chunks = (t.split(chunk) for t in (q, slots(table, recent), slots(cmp_table, picked)))
        return torch.cat([step(*part) for part in zip(*chunks, strict=True)])

    compiled_tile = compiled(tile)
    return Workload(
        f"{phase(batch, queries)}, window {WINDOW} and {top} picks",
        lambda: ops.sparse_window_attention(
            q, table, cache, lengths, sinks, WINDOW, offsets, cmp_table, cmp_cache, RATIO, picked32
        ),
        {"chunked by 2": lambda: peer(tile, 2), "chunked by 8": lambda: peer(tile, 8)},
        {"compiled": lambda: peer(compiled_tile, 8)},
        flops=4 * heads * HEAD_SIZE * (WINDOW + top) * tokens,
    )


def sparse_flash(batch: int, keys: int, heads: int = 128, top: int = 2048, holes: int = 0) -> Workload:
    """Each pick is followed by `holes` entries of -1."""
    q, q_rope = rand(batch, 1, heads, HEAD_SIZE), rand(batch, 1, heads, ROPE_SIZE)
    cache, table = paged(batch, keys, HEAD_SIZE)
    rope, lengths = rand(len(cache), PAGE, 1, ROPE_SIZE), ints([keys] * batch)
    picked = torch.rand(batch, keys).topk(top).indices
    picked32 = F.pad(picked[..., None], (0, holes), value=-1).view(batch, 1, 1, -1).int()

    def peer() -> Tensor:
        kv = rows(cache, table, picked)
        s = q[:, 0].float() @ kv.mT + q_rope[:, 0].float() @ rows(rope, table, picked).mT
        return ((s / 24).softmax(-1) @ kv).bfloat16()

    return Workload(
        f"{phase(batch, 1)}, {heads} heads, {top} of {keys} keys",
        lambda: ops.npu_sparse_flash_attention(
            q, cache, cache, picked32, 1 / 24, block_table=table, actual_seq_lengths_kv=lengths,
            query_rope=q_rope, key_rope=rope, layout_kv="PA_BSND", attention_mode=2, skip_holes=holes > 0,
        )[0],
        {"eager": peer},
        {"compiled": compiled(peer)},
        flops=2 * batch * heads * top * (2 * HEAD_SIZE + ROPE_SIZE),
    )  # fmt: skip
