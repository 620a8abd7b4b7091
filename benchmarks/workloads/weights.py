"""Weight products on weights that are in no cache, beside PyTorch and, if it is installed, ggml."""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import mie_ops
from workloads import ggml
from workloads.common import Workload, compiled, ops, rand

COLD_BYTES = 640 << 20
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
NIBBLES = {"mxfp4": torch.cat([E2M1, -E2M1]), "int4": torch.arange(16.0) - 8}
E4M3_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
# ggml has no FP8, and its Q8_0 is the nearest in size.
GGML_FORMS = {"bf16": ["bf16"], "fp8": ["q8_0"], "int8": ["q8_0"], "mxfp4": ["mxfp4", "mxfp4+"]} if ggml.PACKAGE else {}
Stored = tuple[Tensor, Tensor | None]


def stored(form: str, n: int, k: int) -> Stored:
    """A random weight and its scale, as a checkpoint holds them."""
    if form == "bf16":
        return rand(n, k) * k**-0.5, None
    if form == "fp8":
        return (torch.randn(n, k) * 64).to(torch.float8_e4m3fn), (torch.rand(n // 128, k // 128) + 0.5) * k**-0.5 / 64
    if form == "int8":
        return torch.randint(-128, 128, (n, k), dtype=torch.int8), ((torch.rand(n, 1) + 0.5) / 4096).bfloat16()
    packed = torch.randint(0, 256, (n, k // 2), dtype=torch.uint8)
    if form == "mxfp4":
        return packed, torch.randint(118, 121, (n, k // 32), dtype=torch.uint8)
    return packed.view(torch.int32), ((torch.rand(n, k // 32) + 0.5) / 512).bfloat16()


def decoded(form: str, weight: Tensor, scale: Tensor | None) -> Tensor:
    if scale is None or form == "int8":
        return weight.float() if scale is None else weight * scale.float()
    codes = weight.view(torch.uint8).int()
    if form == "fp8":
        values = E4M3_VALUES.index_select(0, codes.flatten()).view(len(scale), 128, -1, 128)
        return values.mul_(scale[:, None, :, None]).view(weight.shape)
    pairs = torch.cartesian_prod(NIBBLES[form], NIBBLES[form]).flip(1)
    factor = (scale - 127.0).exp2() if form == "mxfp4" else scale.float()
    return F.embedding(codes, pairs).view(*scale.shape, 32).mul_(factor[..., None]).flatten(1)


def in_pieces(form: str, x: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor:
    """Decodes 256 rows at a time, so that they stay in the cache."""
    scales = itertools.repeat(None) if scale is None else scale.split(2 if form == "fp8" else 256)
    pieces = zip(weight.split(256), scales, strict=False)
    return torch.cat([F.linear(x.float(), decoded(form, *piece)) for piece in pieces], 1)


def size(*parts: Tensor | None) -> int:
    return sum(part.nbytes for part in parts if part is not None)


def cold(weight: Tensor, scale: Tensor | None) -> Callable[[], Stored]:
    """Equal copies that take turns."""
    count = COLD_BYTES // weight.nbytes + 1
    return itertools.cycle([(weight.clone(), None if scale is None else scale.clone()) for _ in range(count)]).__next__


def in_precision(precision: str, call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    def within() -> Tensor:
        with mie_ops.set_precision(precision):
            return call()

    return call if precision == mie_ops.get_precision() else within


def linear(form: str, rows: int, precision: str = "exact", n: int = 2048, k: int = 7168) -> Workload:
    x, turn = rand(rows, k), cold(*stored(form, n, k))
    peers = {"in pieces": lambda: in_pieces(form, x, *turn())}
    if form == "bf16" and rows <= 16:
        peers["F.linear"] = lambda: F.linear(x, turn()[0])
    for other in GGML_FORMS.get(form, []):
        peers[f"ggml {other}"] = ggml.linear(other, x, decoded(form, *turn()), COLD_BYTES // size(*turn()) + 1)
    ours = in_precision(precision, lambda: ops.linear(x, *turn()))
    return Workload(f"{rows} by {form} {n} x {k}, {precision}", ours, peers, flops=2 * rows * n * k, read=size(*turn()))


def absorb(rows: int, heads: int = 128) -> Workload:
    """V3.2's queries times the key half of each head of kv_b_proj."""
    x, turn = rand(rows, heads, 128), cold(*stored("fp8", heads * 256, 512))
    copy = cold(decoded("fp8", *turn()).view(heads, 256, 512)[:, :128].contiguous(), None)

    def ours() -> Tensor:
        weight, scale = turn()
        assert scale is not None
        return ops.linear(x, weight.view(heads, 256, 512)[:, :128], scale.view(heads, 2, 4)[:, :1], transposed=True)

    return Workload(
        f"{rows} by {heads} heads of fp8 128 x 512, transposed",
        ours,
        {"f32 copy": lambda: torch.bmm(x.transpose(0, 1).float(), copy()[0]).transpose(0, 1)},
        flops=2 * rows * heads * 128 * 512,
        read=heads * 128 * 512,
    )


def hyper_connection(tokens: int, count: int = 4, hidden: int = 4096) -> Workload:
    """V4-Flash's, before a sublayer."""
    sizes, rows, columns = [count, count, count * count], count * (count + 2), count * hidden
    streams, scale, bias = rand(tokens, count, hidden), torch.rand(3), torch.randn(rows)
    turn = cold(torch.randn(rows, columns) * columns**-0.5, None)

    def peer(weight: Tensor) -> tuple[Tensor, ...]:
        flat = streams.flatten(1).float()
        mixes = F.linear(flat, weight) * (flat.square().mean(1, keepdim=True) + 1e-6).rsqrt()
        pre, post, comb = map(torch.addcmul, bias.split(sizes), mixes.split(sizes, 1), scale)
        comb = comb.unflatten(1, (count, count)).softmax(2) + 1e-6
        for axis in [1] + [2, 1] * 19:
            comb = comb / (comb.sum(axis, keepdim=True) + 1e-6)
        return ((pre.sigmoid() + 1e-6)[..., None] * streams).sum(1).bfloat16(), 2 * post.sigmoid(), comb

    fused = compiled(peer)
    return Workload(
        f"{tokens} by {count} streams of {hidden}",
        lambda: ops.hyper_connection(streams, turn()[0], scale, bias)[0],
        {"eager": lambda: peer(turn()[0])[0]},
        {"compiled": lambda: fused(turn()[0])[0]},
        flops=2 * tokens * rows * columns,
        read=size(*turn()),
    )


class Mixture:
    """The experts are equal, so the ids can move on at each call and the result stay the same."""

    def __init__(self, form: str, tokens: int, count: int, picks: int, hidden: int, width: int = 2048) -> None:
        self.form, self.x, self.weights = form, rand(tokens, hidden), torch.rand(tokens, picks)
        self.one = stored(form, 2 * width, hidden), stored(form, hidden, width)
        parts = itertools.chain(*zip(*self.one, strict=True))
        self.stacks = [None if part is None else part.repeat(count, 1, 1) for part in parts]
        first = torch.rand(tokens, count).topk(picks).indices
        self.ids = [(first + shift) % count for shift in range(0, count, picks)]
        self.turn = itertools.cycle(self.ids).__next__
        self.shape = f"{tokens} by {picks} of {count} {form} experts, {hidden} x {width}"
        self.flops, self.read = 6 * tokens * picks * hidden * width, len(first.unique()) * size(*sum(self.one, ()))

    def by_expert(self, terms: Callable[[Tensor, Tensor, Stored, Stored], Tensor]) -> Tensor:
        out, ids = torch.zeros(self.x.shape), self.turn()
        for expert in ids.unique().tolist():
            token, slot = (ids == expert).nonzero(as_tuple=True)
            gate_up, down, first, second = (None if part is None else part[expert] for part in self.stacks)
            assert gate_up is not None and down is not None
            out.index_add_(0, token, terms(token, self.weights[token, slot, None], (gate_up, first), (down, second)))
        return out


def experts(form: str, tokens: int, count: int, picks: int, hidden: int, precision: str = "exact") -> Workload:
    m = Mixture(form, tokens, count, picks, hidden)

    def terms(token: Tensor, weights: Tensor, gate_up: Stored, down: Stored) -> Tensor:
        gate, up = in_pieces(form, m.x[token], *gate_up).chunk(2, 1)
        return in_pieces(form, F.silu(gate) * up, *down) * weights

    peers = {"in pieces": lambda: m.by_expert(terms)}
    for other in GGML_FORMS.get(form, []):
        peers[f"ggml {other}"] = ggml.experts(other, m.x, m.ids, m.weights, [decoded(form, *w) for w in m.one], count)
    ours = in_precision(precision, lambda: ops.experts(m.x, m.turn(), m.weights, *m.stacks))
    return Workload(f"{m.shape}, {precision}", ours, peers, flops=m.flops, read=m.read)


def experts_backward(form: str, tokens: int, count: int, picks: int, hidden: int) -> Workload:
    m, grad = Mixture(form, tokens, count, picks, hidden), rand(tokens, hidden)

    def terms(token: Tensor, weights: Tensor, gate_up: Stored, down: Stored) -> Tensor:
        first = decoded(form, *gate_up)
        gate, up = F.linear(m.x[token].float(), first).chunk(2, 1)
        pull = grad[token].float() @ decoded(form, *down) * weights
        return torch.cat([torch.ops.aten.silu_backward(pull * up, gate), pull * F.silu(gate)], 1) @ first

    return Workload(
        m.shape,
        lambda: ops.experts_backward(grad, m.x, m.turn(), m.weights, *m.stacks)[0],
        {"decoded": lambda: m.by_expert(terms)},
        flops=m.flops * 5 / 3,
        read=m.read,
    )
