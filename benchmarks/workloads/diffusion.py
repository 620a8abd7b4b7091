"""Dense and block-sparse attention, the block estimate and the row passes of diffusion models."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from workloads.common import Workload, compiled, ops, rand

BLOCK, HEAD_SIZE, STRIDE = 128, 128, 8
SCALE = HEAD_SIZE**-0.5


def laser(heads: int, tokens: int, dim: int = HEAD_SIZE, dtype: torch.dtype = torch.bfloat16) -> Workload:
    q, k, v = (rand(1, heads, tokens, dim, dtype=dtype) for _ in range(3))
    return Workload(
        f"{heads} heads, {tokens} tokens",
        lambda: ops.la(q, k, v, scale_value=dim**-0.5, head_num=heads)[1],
        {
            "sdpa": lambda: F.scaled_dot_product_attention(q, k, v),
            "sdpa f32": lambda: F.scaled_dot_product_attention(q.float(), k.float(), v.float()),
        },
        flops=4 * heads * tokens**2 * dim,
    )


def attention(batch: int, heads: int, key_heads: int, tokens: int, dim: int, mask: str) -> Workload:
    """`mask` is "causal", "padding", for sequences of a quarter to all of the tokens, or "bias"."""
    q, (k, v) = rand(batch, tokens, heads, dim).transpose(1, 2), rand(2, batch, key_heads, tokens, dim)
    real = torch.arange(tokens) < torch.linspace(tokens / 4, tokens, batch).view(batch, 1, 1, 1)
    given = real if mask == "padding" else rand(1, heads, tokens, tokens) if mask == "bias" else None

    def peer(dtype: torch.dtype) -> Tensor:
        added = given.to(dtype) if given is not None and mask == "bias" else given
        inputs = q.to(dtype), k.to(dtype), v.to(dtype)
        return F.scaled_dot_product_attention(*inputs, added, is_causal=given is None, enable_gqa=True)

    visible = {"causal": 0.5, "padding": real.float().mean().item(), "bias": 1}[mask]
    return Workload(
        f"batch {batch}, {heads} on {key_heads} heads of {dim}, {tokens} tokens, {mask}",
        lambda: ops.attention(q, k, v, given, given is None)[0],
        {"sdpa": lambda: peer(torch.bfloat16), "sdpa f32": lambda: peer(torch.float32)},
        flops=4 * batch * heads * tokens**2 * dim * visible,
    )


def short_laser(
    batch: int, heads: int, queries: int, keys: int, dim: int, key_heads: int, dtype: torch.dtype = torch.bfloat16
) -> Workload:
    """Few queries for each key: decoding, or attention along time."""
    q = rand(batch, heads, queries, dim, dtype=dtype)
    k, v = rand(2, batch, key_heads, keys, dim, dtype=dtype)
    stacked = q.view(batch, key_heads, -1, dim)  # faster than enable_gqa

    def products() -> Tensor:
        return (stacked.float() @ k.float().mT * dim**-0.5).softmax(-1) @ v.float()

    return Workload(
        f"batch {batch}, {heads} on {key_heads} heads of {dim}, {queries} by {keys} tokens",
        lambda: ops.la(q, k, v, scale_value=dim**-0.5, head_num=heads)[1],
        {
            "sdpa": lambda: F.scaled_dot_product_attention(stacked, k, v),
            "sdpa f32": lambda: F.scaled_dot_product_attention(stacked.float(), k.float(), v.float()),
            "matmul": products,
        },
        flops=4 * batch * heads * queries * keys * dim,
    )


def laser_preprocess(heads: int, tokens: int, align: int = 256) -> Workload:
    qkv = rand(3, 1, tokens, heads, HEAD_SIZE)
    q, k, v = qkv

    def one_copy(x: Tensor) -> Tensor:
        out = torch.empty(1, heads, tokens + -tokens % align, HEAD_SIZE, dtype=torch.float16)
        out[:, :, :tokens], out[:, :, tokens:] = x.transpose(1, 2), 0
        return out

    def padded() -> list[Tensor]:
        return [F.pad(x.transpose(1, 2).half(), (0, 0, 0, -tokens % align)).contiguous() for x in (q, k, v)]

    compiled_padded = compiled(padded)
    return Workload(
        f"{heads} heads, {tokens} tokens",
        lambda: ops.la_preprocess(q, k, v, align)[2],
        {"eager": lambda: (one_copy(q), one_copy(k), one_copy(v))[2]},
        {"compiled": lambda: compiled_padded()[2]},
        copied=qkv,
        agree=torch.equal,
    )


class SparseProblem:
    """Attention to `kept` random blocks in each row, which three operators describe in their own ways."""

    def __init__(self, heads: int, blocks: int, kept: int) -> None:
        self.heads, self.blocks, self.kept = heads, blocks, kept
        self.qkv = [rand(1, heads, blocks * BLOCK, HEAD_SIZE) for _ in range(3)]
        self.order = torch.rand(1, heads, blocks, blocks).argsort()
        self.picked = self.order[..., :kept]
        self.mask = torch.zeros(self.order.shape, dtype=torch.int8).scatter_(-1, self.picked, 1)
        self.counts = torch.full((1, heads, blocks), kept, dtype=torch.int32)

    def gather(self) -> Tensor:
        q, k, v = self.qkv
        head = torch.arange(self.heads)[:, None]
        pages = [t.view(self.heads, self.blocks, BLOCK, HEAD_SIZE) for t in (k, v)]
        outs = []
        for row, queries in enumerate(q.split(BLOCK, 2)):
            keys, values = (p[head, self.picked[0, :, row]].view(1, self.heads, -1, HEAD_SIZE) for p in pages)
            outs.append(F.scaled_dot_product_attention(queries, keys, values))
        return torch.cat(outs, 2)

    def workload(self, ours: Callable[[], Tensor]) -> Workload:
        order, flex = self.order.int(), compiled(flex_attention)
        # Two index tensors, since inductor's code does not compile if they are one.
        flex_mask = BlockMask.from_kv_blocks(self.counts * 0, order, self.counts, order.clone(), BLOCK)
        return Workload(
            f"{self.heads} heads, {self.blocks * BLOCK} tokens, {self.kept} of {self.blocks} blocks",
            ours,
            {"gather + sdpa": self.gather},
            {"flex": lambda: flex(*self.qkv, block_mask=flex_mask)},
            flops=4 * self.heads * self.blocks * self.kept * BLOCK**2 * HEAD_SIZE,
        )


def block_sparse(heads: int, blocks: int, kept: int) -> Workload:
    p = SparseProblem(heads, blocks, kept)
    return p.workload(
        lambda: ops.block_sparse_attention(*p.qkv, p.mask, num_key_value_heads=heads, scale_value=SCALE)[0]
    )


def ada_block_sparse(heads: int, blocks: int, kept: int) -> Workload:
    p = SparseProblem(heads, blocks, kept)
    return p.workload(
        lambda: ops.ada_block_sparse_attention(
            *p.qkv, p.mask, p.counts, num_heads=heads, num_key_value_heads=heads, scale_value=SCALE, causal=False
        )
    )


def rain(heads: int, blocks: int, kept: int) -> Workload:
    p = SparseProblem(heads, blocks, kept)
    lists, counts = p.picked[0].sort().values.transpose(0, 1), p.counts[0].T.long()
    return p.workload(
        lambda: ops.rainfusionattention(
            *p.qkv, lists, counts, [BLOCK, BLOCK],
            q_input_layout="BNSD", kv_input_layout="BNSD", head_num=heads, scale=SCALE,
        )[0]
    )  # fmt: skip


def estimate(heads: int, blocks: int, threshold: float = 0.85) -> Workload:
    q, k = (rand(1, heads, blocks * BLOCK, HEAD_SIZE) * 3 for _ in range(2))
    scale, per_block, width = SCALE / STRIDE, BLOCK // STRIDE, STRIDE * HEAD_SIZE

    def peer() -> Tensor:
        strided = q.view(heads, -1, STRIDE, HEAD_SIZE).flip(2).flatten(2).float() @ k.view(heads, -1, width).float().mT
        w = (strided * scale).softmax(-1).view(heads, blocks, per_block, blocks, per_block).sum((2, 4))
        w[..., 0] = w[..., -1] = 0
        s = w.sort(descending=True).values
        last = (s.cumsum(-1) < threshold * s.sum(-1, keepdim=True)).sum(-1, keepdim=True)
        return (w > s.gather(-1, last) - 1e-5).sum(-1) + 2

    return Workload(
        f"{heads} heads, {blocks * BLOCK} tokens",
        lambda: ops.sparse_block_estimate(
            q, k, num_heads=heads, num_key_value_heads=heads, scale_value=scale, threshold=threshold, causal=False
        )[1],
        {"eager": peer},
        {"compiled": compiled(peer)},
        flops=2 * heads * (blocks * per_block) ** 2 * width,
    )


def adaln(batch: int, tokens: int, width: int, dtype: torch.dtype = torch.bfloat16) -> Workload:
    x = rand(batch, tokens, width, dtype=dtype)
    scale, shift = (rand(batch, 1, width, dtype=dtype) for _ in range(2))

    def peer() -> Tensor:
        return F.layer_norm(x, (width,)) * (1 + scale) + shift

    return Workload(
        f"{batch * tokens} tokens of {width}",
        lambda: ops.adaln(x, scale, shift),
        {"eager": peer},
        {"compiled": compiled(peer)},
        copied=x,
    )


def adaln_v2(tokens: int, width: int) -> Workload:
    x, scale, shift = rand(1, tokens, width), rand(1, width), rand(1, width)

    def peer() -> tuple[Tensor, Tensor, Tensor]:
        normalised, mean, rstd = torch.native_layer_norm(x, (width,), None, None, 1e-5)
        return normalised * (1 + scale) + shift, mean, rstd

    compiled_peer = compiled(peer)
    return Workload(
        f"{tokens} tokens of {width}",
        lambda: ops.adaln_v2(x, scale, shift)[0],
        {"eager": lambda: peer()[0]},
        {"compiled": lambda: compiled_peer()[0]},
        copied=x,
    )


def layernorm(tokens: int, width: int) -> Workload:
    x, weight, bias = rand(tokens, width), rand(width), rand(width)

    def peer() -> Tensor:
        return F.layer_norm(x, (width,), weight, bias)

    return Workload(
        f"{tokens} token{'s' * (tokens > 1)} of {width}",
        lambda: ops.layernorm(x, [width], weight, bias)[0],
        {"eager": peer},
        {"compiled": compiled(peer)},
        copied=x,
    )
