"""Backward passes and the indexer's loss, beside PyTorch forms that also remake the scores from saved statistics."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workloads.common import Workload, ops, rand

LATENT, ROPE, INDEX_HEADS, INDEX_SIZE, BLOCK, WINDOW = 512, 64, 64, 128, 128, 128
SCALE = 1 / 24


def attention_gradients(q: Tensor, k: Tensor, v: Tensor, grad: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    """dq, dk and dv of f32 rows that all see the same keys."""
    p = torch.addmm(-lse[:, None], q, k.T, alpha=SCALE).exp_()
    slopes = (grad @ v.T).sub_((grad * out).sum(1, keepdim=True)).mul_(p).mul_(SCALE)
    return slopes @ k, slopes.T @ q, p.T @ grad


class Latent:
    """One sequence of V3.2's attention after its forward pass."""

    def __init__(self, queries: int, keys: int, heads: int, top: int) -> None:
        self.q, self.kv = rand(queries, heads, LATENT + ROPE), rand(keys, LATENT + ROPE)
        self.picked = torch.rand(queries, keys - queries).topk(top).indices
        query, key = self.q[None], self.kv[None, :, None]
        self.call: dict[str, Any] = {"query": query[..., :LATENT], "key": key[..., :LATENT], "scale_value": SCALE}
        self.call |= {"query_rope": query[..., LATENT:], "key_rope": key[..., LATENT:]}
        self.call["sparse_indices"] = self.picked[None, :, None].int()
        self.out, maxima, sums = ops.npu_sparse_flash_attention(
            **self.call, value=self.call["key"], return_softmax_lse=True
        )
        self.call |= {"softmax_max": maxima, "softmax_sum": sums}
        self.lse, self.shape = (
            (maxima + sums.log())[0, 0],
            f"{queries} queries, {heads} heads, top {top} of {keys} keys",
        )


def sparse_flash(queries: int, keys: int, heads: int, top: int = 2048) -> Workload:
    x, grad = Latent(queries, keys, heads, top), rand(1, queries, heads, LATENT)

    def peer() -> Tensor:
        kv, sums = x.kv.float(), torch.zeros(x.kv.shape)
        for q, own, out, lse, at in zip(x.q.float(), grad[0].float(), x.out[0].float(), x.lse, x.picked, strict=True):
            rows = F.embedding(at, kv)
            _, dk, dv = attention_gradients(q, rows, rows[:, :LATENT], own, out, lse)
            dk[:, :LATENT] += dv
            sums.index_add_(0, at, dk)
        return sums[:, :LATENT]

    return Workload(
        x.shape,
        lambda: ops.npu_sparse_flash_attention_grad(**x.call, value=None, d_out=grad, out=x.out, sparse_block_size=1)[
            1
        ],
        {"per token": peer},
        flops=2 * queries * heads * top * (5 * LATENT + 3 * ROPE),
    )


def sparse_mla(queries: int, keys: int, heads: int, top: int = 512) -> Workload:
    q, grad = rand(1, queries, heads, LATENT), rand(1, queries, heads, LATENT)
    recent, pooled = rand(1, keys, 1, LATENT), rand(1, keys // 4, 1, LATENT)
    picked = torch.rand(queries, (keys - queries) // 4).topk(top).indices
    call: dict[str, Any] = dict(
        ori_kv=recent, cmp_kv=pooled, cmp_sparse_indices=picked[None, :, None].int(), sinks=torch.randn(heads),
        softmax_scale=SCALE, cmp_ratio=4, ori_mask_mode=4, cmp_mask_mode=3, ori_win_left=WINDOW - 1, ori_win_right=0,
    )  # fmt: skip
    out, lse = ops.sparse_flash_mla(q, **call, return_softmax_lse=True)
    windows = torch.arange(keys - queries, keys)[:, None] - torch.arange(WINDOW)

    def peer() -> Tensor:
        kv = torch.cat((recent, pooled), 1).float().view(-1, LATENT)
        sums, lists = torch.zeros_like(kv), torch.cat((windows, keys + picked), 1)
        for row, *saved, at in zip(q[0].float(), grad[0].float(), out[0].float(), lse[0, 0], lists, strict=True):
            rows = F.embedding(at, kv)
            _, dk, dv = attention_gradients(row, rows, rows, *saved)
            sums.index_add_(0, at, dk.add_(dv))
        return sums[keys:]

    return Workload(
        f"{queries} queries, {heads} heads, window {WINDOW} and top {top}",
        lambda: ops.sparse_flash_mla_grad(q, grad, out, lse, **call)[2],
        {"per token": peer},
        flops=10 * queries * heads * (WINDOW + top) * LATENT,
    )


def block_sparse(heads: int, blocks: int, kept: int) -> Workload:
    q, k, v, grad = (rand(1, heads, blocks * BLOCK, 128) for _ in range(4))
    picked = torch.rand(heads, blocks, blocks).argsort()[..., :kept]
    mask = torch.zeros(1, heads, blocks, blocks, dtype=torch.int8).scatter_(-1, picked[None], 1)
    slots = (picked + torch.arange(heads).view(-1, 1, 1) * blocks).flatten(0, 1)
    out, lse = ops.block_sparse_attention(q, k, v, mask, num_key_value_heads=heads, scale_value=SCALE)

    def peer() -> Tensor:
        queries, keys, values, grads, outs, sums = (
            x.float().view(len(slots), BLOCK, -1) for x in (q, k, v, grad, out, lse)
        )
        totals = torch.zeros(2, *keys.shape)
        for rows, *saved, at in zip(queries, grads, outs, sums[..., 0], slots, strict=True):
            own = [x.index_select(0, at).flatten(0, 1) for x in (keys, values)]
            for total, terms in zip(totals, attention_gradients(rows, own[0], own[1], *saved)[1:], strict=True):
                total.index_add_(0, at, terms.view(kept, BLOCK, -1))
        return totals[0]

    options = None, None, None, "BNSD", "BNSD", heads, SCALE
    return Workload(
        f"{heads} heads, {kept} of {blocks} blocks",
        lambda: ops.npu_block_sparse_attention_backward(grad, q, k, v, out, lse, mask, *options)[1],
        {"per block": peer},
        flops=10 * heads * blocks * kept * BLOCK**2 * 128,
    )


def dense(heads: int, tokens: int, size: int = 128) -> Workload:
    q, k, v, grad = (rand(1, heads, tokens, size) for _ in range(4))
    out, statistics = ops.attention(q, k, v, is_causal=True, unrounded=True)
    lse = statistics[..., 0] + statistics[..., 1].log()

    def peer(dtype: torch.dtype) -> Tensor:
        tensors = (x.to(dtype) for x in (grad, q, k, v, out))
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, lse, 0.0, True)
        return gradients[1]

    return Workload(
        f"{heads} heads, {tokens} tokens, causal",
        lambda: ops.attention_backward(grad, out, statistics, q, k, v, is_causal=True)[1],
        {"sdpa": lambda: peer(torch.bfloat16), "sdpa f32": lambda: peer(torch.float32)},
        flops=5 * heads * tokens**2 * size,
    )


def indexer(queries: int, keys: int) -> dict[str, Tensor]:
    query, key = rand(1, queries, INDEX_HEADS, INDEX_SIZE), rand(1, keys, 1, INDEX_SIZE)
    return {"query_index": query, "key_index": key, "weights": rand(1, queries, INDEX_HEADS) / 64}


def index_key_gradient(query: Tensor, keys: Tensor, weights: Tensor, target: Tensor) -> Tensor:
    """Of one token, whose other two gradients are made and dropped."""
    dots = (query @ keys.T).relu_()
    dy = (weights @ dots).softmax(0) - target
    _dweights = dots @ dy
    gated = dots.sign_().mul_(dy).mul_(weights[:, None])
    _dq = gated @ keys
    return gated.T @ query


def sparse_loss(queries: int, keys: int, heads: int, top: int = 2048) -> Workload:
    x, own = Latent(queries, keys, heads, top), indexer(queries, keys)

    def peer() -> Tensor:
        (query, key, weights), kv = (t[0].float().squeeze(1) for t in own.values()), x.kv.float()
        sums = torch.zeros_like(key)
        for q, lse, at, index_query, weight in zip(x.q.float(), x.lse, x.picked, query, weights, strict=True):
            target = torch.addmm(-lse[:, None], q, F.embedding(at, kv).T, alpha=SCALE).exp_().mean(0)
            sums.index_add_(0, at, index_key_gradient(index_query, F.embedding(at, key), weight, target))
        return sums

    return Workload(
        x.shape,
        lambda: ops.npu_sparse_lightning_indexer_grad_kl_loss(**x.call, **own)[1],
        {"per token": peer},
        flops=2 * queries * top * (heads * (LATENT + ROPE) + 3 * INDEX_HEADS * INDEX_SIZE),
    )


def dense_loss(tokens: int, heads: int, size: int = 192) -> Workload:
    q, k, own = rand(1, tokens, heads, size), rand(1, tokens, heads, size), indexer(tokens, tokens)

    def peer() -> Tensor:
        query, key, weights = (t[0].float().squeeze(1) for t in own.values())
        sums, (queries, keys) = torch.zeros_like(key), (t[0].transpose(0, 1).float().contiguous() for t in (q, k))
        for first in range(0, tokens, 32):
            scores = queries[:, first : first + 32] @ keys[:, : first + 32].mT
            scores.mul_(SCALE).add_(torch.full(scores.shape[1:], -torch.inf).triu(first + 1))
            for token, target in enumerate(scores.softmax(-1).mean(0), first):
                seen = slice(token + 1)
                sums[seen] += index_key_gradient(query[token], key[seen], weights[token], target[seen])
        return sums

    statistics = dict.fromkeys(("softmax_max", "softmax_sum", "softmax_max_index", "softmax_sum_index"))
    return Workload(
        f"{tokens} tokens, {heads} heads of {size}",
        lambda: ops.npu_dense_lightning_indexer_grad_kl_loss(q, k, **own, **statistics, scale_value=SCALE)[1],
        {"32 tokens at a time": peer},
        flops=tokens * (tokens + 1) * (heads * size + 3 * INDEX_HEADS * INDEX_SIZE),
    )
