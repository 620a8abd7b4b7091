"""The operators of MindIE-LLM's server, at DeepSeek-V3.2's sizes."""

from collections.abc import Callable

import torch
from torch import Tensor

from workloads.common import Workload, compiled, ops, rand

HIDDEN, RANK, HEADS, LATENT, ROPE, HEAD_SIZE, VOCABULARY = 7168, 1536, 128, 512, 64, 128, 129280


def norm(y: Tensor, gamma: Tensor) -> Tensor:
    return y * (y.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gamma


class Projection:
    """A calibrated int8 layer behind a norm, with its weight in each form that PyTorch can multiply."""

    def __init__(self, rows: int, columns: int) -> None:
        self.gamma, self.beta = 1 + rand(columns) / 8, rand(columns) / 8
        self.weight = torch.randint(-128, 128, (rows, columns), dtype=torch.int8)
        self.in_nz = self.weight.unflatten(1, (-1, 32)).transpose(0, 1).contiguous()[None]
        self.descale, self.bias = (torch.rand(rows) + 1) / 2**18, torch.randint(-5000, 5000, (rows,)).int()
        self.scale, self.offset = torch.tensor([1 / 32]).bfloat16(), torch.tensor([3], dtype=torch.int8)
        copy, ones = self.weight.float(), torch.ones(rows).bfloat16()
        self.products: dict[str, Callable[[Tensor], Tensor]] = {
            "f32 copy": lambda codes: codes @ copy.T,
            "_int_mm": lambda codes: torch._int_mm(codes.to(torch.int8), self.weight.T),
            # Its sums are rounded to bf16.
            "int8pack_mm": lambda codes: torch._weight_int8pack_mm(codes.bfloat16(), self.weight, ones).float(),
        }

    def __call__(self, y: Tensor, form: str) -> Tensor:
        codes = ((norm(y, self.gamma) + self.beta) / self.scale + self.offset).half().clamp(-128, 127).round().float()
        return ((self.products[form](codes) + self.bias) * self.descale).bfloat16().float()


def mla_process(tokens: int) -> Workload:
    """As the server calls it. The weights are twice the size of a large cache."""
    down, up = Projection(LATENT + ROPE + RANK, HIDDEN), Projection(HEADS * (HEAD_SIZE + ROPE), RANK)
    x, gamma, wuk = rand(tokens, HIDDEN), rand(LATENT), rand(HEADS, HEAD_SIZE, LATENT)
    cos, sin, slots, wide = rand(tokens, ROPE), rand(tokens, ROPE), torch.randperm(512)[:tokens].int(), wuk.float()
    latents, ropes = rand(4, 128, 1, LATENT), rand(4, 128, 1, ROPE)

    def rope(y: Tensor) -> Tensor:
        return (y * cos[:, None] + torch.cat([-y[..., 32:], y[..., :32]], -1) * sin[:, None]).bfloat16()

    def peer(form: str) -> Callable[[], Tensor]:
        def run() -> Tensor:
            latent, key, low = down(x.float(), form).split([LATENT, ROPE, RANK], 1)
            heads = up(low, form).unflatten(1, (HEADS, -1))
            latents.view(-1, LATENT)[slots] = norm(latent, gamma).bfloat16()
            ropes.view(-1, 1, ROPE)[slots] = rope(key[:, None])
            q_nope = torch.bmm(heads[..., :HEAD_SIZE].transpose(0, 1), wide).transpose(0, 1).bfloat16()
            return (q_nope, rope(heads[..., HEAD_SIZE:]))[0]

        return run

    first, second = ((p.gamma, p.beta, p.in_nz, p.descale) for p in (down, up))
    arguments = x, *first, *second, gamma, cos, sin, wuk, latents, ropes, slots
    calibration = {"quant_scale0": down.scale, "quant_offset0": down.offset, "bias0": down.bias}
    calibration |= {"quant_scale1": up.scale, "quant_offset1": up.offset, "bias1": up.bias}
    weights = down.weight, up.weight, wuk
    return Workload(
        f"{tokens} by {HEADS} heads, hidden size {HIDDEN}, NZ order",
        lambda: ops.npu_mla_process(*arguments, **calibration, quant_mode_opt="per_tensor_quant_asymm")[0],
        {form: peer(form) for form in down.products},
        flops=2 * tokens * sum(weight.numel() for weight in weights),
        read=sum(weight.nbytes for weight in weights),
    )


def same_survivors(ours: Tensor, peer: Tensor) -> bool:
    """A running sum in f32 may move the edge by a few entries."""
    return bool((ours != peer).sum() <= 1e-3 * peer.isfinite().sum())


def top_k_top_p(rows: int, top_k: int | None) -> Workload:
    logits, p = 3 * torch.randn(rows, VOCABULARY), torch.full((rows,), 0.9)
    k, out = None if top_k is None else torch.full((rows,), top_k, dtype=torch.int32), torch.empty_like(logits)

    def nucleus(ascending: Tensor, order: Tensor) -> Tensor:
        dropped = ascending.softmax(1).cumsum(1) <= 1 - p[:, None]
        dropped[:, -1] = False
        return torch.full_like(logits, -torch.inf).scatter_(1, order, ascending.masked_fill(dropped, -torch.inf))

    def peer() -> Tensor:
        """With top-k it needs no full sort either, since it gives up ties and a k for each row."""
        return nucleus(*(logits.sort() if top_k is None else (x.flip(1) for x in logits.topk(top_k))))

    return Workload(
        f"{rows} rows of {VOCABULARY}, f32, p 0.9" + (f", k {top_k}" if top_k else ""),
        lambda: ops.apply_top_k_top_p_custom(logits, p, k, out),
        {"topk" if top_k else "sort": peer},
        {"compiled": compiled(peer)},
        copied=logits,
        agree=same_survivors,
    )
