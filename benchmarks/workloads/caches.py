"""Quantised caches: the operators that read them, and those that write them."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from workloads.common import Workload, compiled, ints, ops, rand
from workloads.deepseek import (
    HEAD_SIZE,
    INDEX_SIZE,
    PAGE,
    RATIO,
    ROPE_SIZE,
    WINDOW,
    index_scores,
    phase,
    same_keys,
    softmax_with_sinks,
)

E4M3 = torch.float8_e4m3fn
ROW_BYTES = {"index_fp8": 132, "mla_fp8": 656, "v4_fp8": 584}


def filled(cache_format: str, batch: int, tokens: int, size: int) -> tuple[Tensor, Tensor]:
    """A cache of random rows with its pages in random order, and its block table."""
    pages = batch * -(-tokens // PAGE)
    cache = torch.zeros(pages, PAGE, 1, ROW_BYTES[cache_format], dtype=torch.uint8)
    for slots in torch.arange(pages * PAGE).split(8192):
        ops.norm_rope_cache(rand(len(slots), 1, size), cache, slots, cache_format=cache_format, round_scale=True)
    return cache, torch.randperm(pages).view(batch, -1).int()


def slots_of(table: Tensor, positions: Tensor) -> Tensor:
    return table.gather(1, positions // PAGE).long() * PAGE + positions % PAGE


def scaled(values: Tensor, scales: Tensor) -> Tensor:
    return (values.view(E4M3).float().unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)


def indexer(batch: int, keys: int, dtype: torch.dtype, heads: int = 64, top: int = 2048) -> Workload:
    def quantised(*shape: int) -> tuple[Tensor, Tensor]:
        return (32 * torch.randn(*shape, INDEX_SIZE)).clamp(-127, 127).to(dtype), torch.rand(shape) + 0.5

    (q, q_scale), (cache, k_scale) = quantised(batch, 1, heads), quantised(batch * keys // PAGE, PAGE, 1)
    w, table, lengths = (
        torch.rand(batch, 1, heads),
        torch.randperm(len(cache)).view(batch, -1).int(),
        ints([keys] * batch),
    )

    def peer(chunk: int) -> Tensor:
        k = cache.view(torch.uint8)[table].view(dtype).view(batch, keys, INDEX_SIZE)
        return (index_scores(q, w * q_scale, k, chunk) * k_scale[table].view(batch, 1, keys)).topk(top).indices

    compiled_peer = compiled(peer)
    return Workload(
        f"{phase(batch, 1)}, {heads} heads, top {top} of {keys} {'int8' if dtype == torch.int8 else 'FP8'} keys",
        lambda: ops.lightning_indexer(
            q, cache, w, None, lengths, table, layout_key="PA_BSND", sparse_count=top, return_value=False,
            query_dequant_scale=q_scale, key_dequant_scale=k_scale,
        )[0],
        {"chunked": lambda: peer(2048)},
        {"compiled": lambda: compiled_peer(keys)},
        flops=2 * heads * INDEX_SIZE * batch * keys,
        agree=same_keys,
    )  # fmt: skip


def sparse_flash(batch: int, keys: int, heads: int, lists: int = 1, is_fp8: bool = True, top: int = 2048) -> Workload:
    """With many `lists` of picks, each call takes the next, and finds its rows in no cache of the CPU."""
    q, q_rope, lengths = rand(batch, 1, heads, HEAD_SIZE), rand(batch, 1, heads, ROPE_SIZE), ints([keys] * batch)
    cache, table = filled("mla_fp8", batch, keys, HEAD_SIZE + ROPE_SIZE)
    if not is_fp8:
        cache = rand(PAGE, 1, HEAD_SIZE + ROPE_SIZE).repeat(len(cache), 1, 1, 1)
    latent, rope = (cache, None) if is_fp8 else cache.split(HEAD_SIZE, -1)
    picks = [torch.rand(batch, 1, 1, keys).topk(top).indices.int() for _ in range(lists)]
    # The forms are compared on their first calls, so each starts at the first list.
    turns = {name: itertools.cycle(picks) for name in ("ours", "eager", "compiled")}

    def peer(picked: Tensor) -> Tensor:
        kv = F.embedding(slots_of(table, picked[:, 0, 0].long()), cache.flatten(0, 2))
        if is_fp8:
            values, scales, turned = kv.split((HEAD_SIZE, 16, 2 * ROPE_SIZE), -1)
            kv = torch.cat((scaled(values, scales.view(torch.float32)), turned.view(torch.bfloat16)), -1)
        kv = kv.float()
        scores = torch.cat((q, q_rope), -1)[:, 0].float() @ kv.mT
        return ((scores / 24).softmax(-1) @ kv[..., :HEAD_SIZE]).bfloat16()

    compiled_peer = compiled(peer)
    return Workload(
        f"{phase(batch, 1)}, {heads} heads, {top} of {keys} {'cold ' * (lists > 1)}{'FP8' if is_fp8 else 'bf16'} keys",
        lambda: ops.npu_sparse_flash_attention(
            q, latent, latent, next(turns["ours"]), 1 / 24, block_table=table, actual_seq_lengths_kv=lengths,
            query_rope=q_rope, key_rope=rope, layout_kv="PA_BSND", kv_format="mla_fp8" * is_fp8,
        )[0],
        {"eager": lambda: peer(next(turns["eager"]))},
        {"compiled": lambda: compiled_peer(next(turns["compiled"]))},
        flops=2 * batch * heads * top * (2 * HEAD_SIZE + ROPE_SIZE),
    )  # fmt: skip


def sparse_mla(batch: int, keys: int, heads: int = 64, top: int = 512) -> Workload:
    q, sinks, lengths = rand(batch, 1, heads, HEAD_SIZE), torch.randn(heads), ints([keys] * batch)
    near, near_table = filled("v4_fp8", batch, keys, HEAD_SIZE)
    far, far_table = filled("v4_fp8", batch, keys // RATIO, HEAD_SIZE)
    picked, recent = (
        torch.rand(batch, keys // RATIO).topk(top).indices,
        torch.arange(keys - WINDOW, keys).expand(batch, -1),
    )
    picked32, far_lengths = picked[:, None, None].int(), lengths // RATIO

    def rows(cache: Tensor, slots: Tensor) -> Tensor:
        parts = (part.unflatten(1, (PAGE, -1)) for part in cache.flatten(1).split(PAGE * 576, 1))
        data, exponents = (part[slots // PAGE, slots % PAGE] for part in parts)
        values = scaled(data[..., :448], (exponents[..., :7] - 127.0).exp2())
        return torch.cat((values, data[..., 448:].view(torch.bfloat16)), -1)

    def peer() -> Tensor:
        kv = torch.cat((rows(near, slots_of(near_table, recent)), rows(far, slots_of(far_table, picked))), 1)
        return (softmax_with_sinks(q[:, 0].float() @ kv.mT * HEAD_SIZE**-0.5, sinks) @ kv).bfloat16()

    return Workload(
        f"{phase(batch, 1)}, FP8, window {WINDOW} and {top} picks",
        lambda: ops.sparse_flash_mla(
            q, ori_kv=near, cmp_kv=far, cmp_sparse_indices=picked32, ori_block_table=near_table,
            cmp_block_table=far_table, seqused_ori_kv=lengths, seqused_cmp_kv=far_lengths, sinks=sinks,
            softmax_scale=HEAD_SIZE**-0.5, cmp_ratio=RATIO, ori_mask_mode=4, cmp_mask_mode=3, ori_win_left=WINDOW - 1,
            ori_win_right=0, layout_kv="PA_BSND", kv_format="v4_fp8",
        )[0],
        {"eager": peer},
        {"compiled": compiled(peer)},
        flops=4 * heads * HEAD_SIZE * (WINDOW + top) * batch,
    )  # fmt: skip


def normalised(x: Tensor, gamma: Tensor) -> Tensor:
    return F.rms_norm(x, gamma.shape, gamma, 1e-6)


def turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def write(tokens: int) -> Workload:
    x, gamma, (cos, sin) = rand(tokens, 1, HEAD_SIZE + ROPE_SIZE), rand(HEAD_SIZE), rand(2, tokens, ROPE_SIZE)
    pages = 4 * -(-tokens // PAGE)
    slots = torch.randperm(pages * PAGE)[:tokens]
    cache, other = torch.zeros(2, pages, PAGE, 1, ROW_BYTES["mla_fp8"], dtype=torch.uint8)

    def ours() -> Tensor:
        ops.norm_rope_cache(x, cache, slots, cache_format="mla_fp8", gamma=gamma, cos=cos, sin=sin)
        return cache

    def peer() -> Tensor:
        tiles = normalised(x[:, 0, :HEAD_SIZE], gamma).float().view(tokens, 4, -1)
        scales = tiles.abs().amax(-1) / 448
        parts = (tiles / scales[..., None]).to(E4M3).flatten(1), scales, turned(x[:, 0, HEAD_SIZE:], cos, sin)
        other.view(pages * PAGE, -1)[slots] = torch.cat([part.view(torch.uint8) for part in parts], 1)
        return other

    def agree(*caches: Tensor) -> bool:
        """A last bit of bf16 can move a value by one step of e4m3."""
        rows = [cache.flatten(0, 2)[slots] for cache in caches]
        a, b = (scaled(row[:, :HEAD_SIZE], row[:, HEAD_SIZE : HEAD_SIZE + 16].view(torch.float32)) for row in rows)
        return bool((a - b).norm() <= 0.03 * b.norm())

    return Workload(
        f"{tokens} V3.2 rows to FP8", ours, {"eager": peer}, {"compiled": compiled(peer)}, copied=x, agree=agree
    )


def rms_norm(rows: int, width: int) -> Workload:
    x, gamma, compiled_peer = rand(rows, width), rand(width), compiled(normalised)
    peers = {"eager": lambda: normalised(x, gamma)}, {"compiled": lambda: compiled_peer(x, gamma)}
    return Workload(f"{rows} x {width}", lambda: ops.npu_rms_norm(x, gamma)[0], *peers, copied=x)


def rotary(tokens: int, heads: int) -> Workload:
    x, (cos, sin), compiled_peer = rand(tokens, heads, ROPE_SIZE), rand(2, tokens, 1, ROPE_SIZE), compiled(turned)
    peers = {"eager": lambda: turned(x, cos, sin)}, {"compiled": lambda: compiled_peer(x, cos, sin)}
    shape = f"{tokens} tokens, {heads} heads of {ROPE_SIZE}"
    return Workload(shape, lambda: ops.npu_rotary_mul(x, cos, sin, "interleave"), *peers, copied=x)


def compressor(tokens: int, hidden: int = 4096) -> Workload:
    """A prompt through V4's overlapping compressor."""
    x, weights, ape = (
        rand(1, tokens, hidden),
        rand(2, 2 * HEAD_SIZE, hidden) / hidden**0.5,
        torch.randn(RATIO, 2 * HEAD_SIZE),
    )
    state, table = torch.zeros(1 + tokens // PAGE, PAGE, 4 * HEAD_SIZE), 1 + torch.arange(tokens // PAGE)[None].int()

    def members(rows: Tensor, before_the_first: float) -> Tensor:
        earlier = F.pad(rows[:-1, :, :HEAD_SIZE], (0, 0, 0, 0, 1, 0), value=before_the_first)
        return torch.cat((earlier, rows[..., HEAD_SIZE:]), 1)

    def peer() -> Tensor:
        kv, gate = F.linear(x.float(), weights.flatten(0, 1).float()).view(-1, RATIO, 2, 2 * HEAD_SIZE).unbind(2)
        state[1:] = torch.cat((kv, gate + ape), -1).view(-1, PAGE, 4 * HEAD_SIZE)
        return (members(gate + ape, -torch.inf).softmax(1) * members(kv, 0)).sum(1).bfloat16()

    return Workload(
        f"prefill of {tokens}, hidden size {hidden}",
        lambda: ops.compressor(x, weights[0], weights[1], state, ape, RATIO, state_block_table=table, coff=2),
        {"eager": peer},
        {"compiled": compiled(peer)},
        flops=8 * tokens * hidden * HEAD_SIZE,
    )
