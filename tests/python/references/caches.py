"""Quantised rows, and the operators that write caches."""

import math
from types import SimpleNamespace

import torch

from references.expected import F32_ERROR, Exactly, Near
from references.layouts import cdiv, offset_spans

E4M3, E8M0, BF16, F32 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.bfloat16, torch.float32
ROW_BYTES = {"index_fp8": 132, "mla_fp8": 656, "npu_mla": 656, "v4_fp8": 584, "npu_v4": 608, "v41_fp8": 528}


def views(cache, name, activations=BF16):
    """The values, scales and rope in a packed cache."""
    raw, name = cache.view(torch.uint8), name.lower()

    def part(rows, start, count, dtype):
        return rows[..., start : start + count * dtype.itemsize].view(dtype) if start < rows.shape[-1] else None

    if name in ("index_fp8", "v4_fp8"):
        size, width = raw.shape[1], 128 if name == "index_fp8" else 576
        regions = raw.flatten(1).split([size * width, size * (raw.shape[-1] - width)], 1)
        rows, scales = (region.unflatten(1, (size, 1, -1)) for region in regions)
    return {
        "index_fp8": lambda: (part(rows, 0, 128, E4M3), part(scales, 0, 1, F32), None),
        "v4_fp8": lambda: (part(rows, 0, 448, E4M3), part(scales, 0, 7, E8M0), part(rows, 448, 64, BF16)),
        "mla_fp8": lambda: (part(raw, 0, 512, E4M3), part(raw, 512, 4, F32), part(raw, 528, 64, BF16)),
        "npu_mla": lambda: (part(raw, 0, 512, cache.dtype), part(raw, 640, 4, F32), part(raw, 512, 64, activations)),
        "npu_v4": lambda: (part(raw, 128, 448, E4M3), part(raw, 576, 7, BF16), part(raw, 0, 64, BF16)),
        "v41_fp8": lambda: (part(raw, 0, 512, E4M3), part(raw, 512, 16, E8M0), None),
    }[name]()


def by_tile(scale, values):
    scale = scale.view(E8M0) if scale.dtype == torch.uint8 else scale
    return scale if scale.dim() == values.dim() else scale[..., None]


def decoded(values, scale=None, rope=None):
    rows = values.double()
    if scale is not None:
        scale = by_tile(scale, values).double()
        rows = rows * scale.repeat_interleave(rows.shape[-1] // scale.shape[-1], -1)
    return rows if rope is None else torch.cat([rows, rope.double()], -1)


def quantised(rows, dtype, tiles, round_scale=False, min_amax=0.0, scale_dtype=F32):
    """In f32, as the engines do it: values and f32 scales."""
    top, rows = 127.0 if dtype == torch.int8 else 448.0, rows.float().unflatten(-1, (tiles, rows.shape[-1] // tiles))
    largest = rows.abs().amax(-1, keepdim=True)
    scale = largest.clamp(min=min_amax) * torch.tensor(1 / top)
    scale = scale.masked_fill(scale < 2.0**-126, 0)
    if round_scale:
        scale = torch.where(scale > 0, scale.double().log2().ceil().exp2().float(), 0)
    if scale_dtype == torch.float16:
        scale = torch.where(scale < 2.0**-14, (scale * 2**24).ceil() / 2**24, scale)
        scale = scale.masked_fill(scale > 65504, math.nan)
    scale = scale.masked_fill(~largest.isfinite(), math.nan)
    values = torch.where(scale > 0, (rows / scale).clamp(-top, top), 0)
    return (values.round() if dtype == torch.int8 else values).to(dtype).flatten(-2), scale[..., 0]


def npu_rms_norm(a):
    x = a.self.double()
    rstd = (x.square().mean(tuple(range(-a.gamma.dim(), 0)), keepdim=True) + a.epsilon).rsqrt()
    y = x * rstd * a.gamma.double()
    return Near(y, F32_ERROR * y.abs(), a.self.dtype), Near(rstd, F32_ERROR * rstd, F32)


def npu_rotary_mul(a):
    x, mode = a.self.double(), a.rotary_mode.lower()
    if mode == "interleave":
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        first, second = x.tensor_split(2, -1) if mode == "half" else (x[..., ::2], x[..., 1::2])
        x, turned = torch.cat([first, second], -1), torch.cat([-second, first], -1)
    terms = x * a.r1.double(), turned * a.r2.double()
    return (Near(sum(terms), F32_ERROR * sum(term.abs() for term in terms), a.self.dtype),)


def hadamard(x):
    order = torch.arange(x.shape[-1])
    parity = sum((order[:, None] & order) >> bit & 1 for bit in range(x.shape[-1].bit_length()))
    matrix = (1 - 2 * (parity % 2)).double() * x.shape[-1] ** -0.5
    return Near(x.double() @ matrix, F32_ERROR * (x.double().abs() @ matrix.abs()), x.dtype)


def store(rows, a):
    """Splits, quantises and stores finished rows into the caches of `a`, which are `norm_rope_cache`'s arguments."""
    cache, scale, rope = (
        views(a.cache, a.cache_format, rows.dtype) if a.cache_format else (a.cache, a.cache_scale, a.cache_rope)
    )
    values, rest = rows.tensor_split([cache.shape[-1]], -1)
    writes = [] if rope is None else [(rope, torch.nn.functional.pad(rest, (0, rope.shape[-1] - rest.shape[-1])))]
    if scale is not None:
        scale = by_tile(scale, cache)
        values, scales = quantised(values, cache.dtype, scale.shape[-1], a.round_scale, a.min_amax, scale.dtype)
        writes.append((scale, scales))
    slots = range(len(rows)) if a.slot_mapping is None else a.slot_mapping.tolist()
    for target, source in [*writes, (cache, values)]:
        for row, slot in zip(source[: len(slots)].to(target.dtype), slots, strict=True):
            if slot >= 0:
                target[slot if a.slot_mapping is None else divmod(slot, cache.shape[1])] = row


def compressor(a):
    """The output, and the state afterwards."""
    ratio, page, width, packed = a.cmp_ratio, a.state_cache.shape[1], a.ape.shape[1], a.cu_seqlens is not None
    fresh, errors = a.x.double(), torch.zeros(a.x.shape)
    if a.wkv is not None:
        weights = torch.cat([a.wkv, a.wgate]).double().T
        fresh, errors = fresh @ weights, F32_ERROR * (fresh.abs() @ weights.abs())
    spans, size = offset_spans(a.x, a.cu_seqlens, a.seqused), width // a.coff
    rows = (min(len(a.x), len(a.x) // ratio + len(spans)),) if packed else (len(a.x), cdiv(a.x.shape[1], ratio))
    out, done = Near.filled((*rows, size), a.x.dtype), 0
    state = Near(a.state_cache.double(), torch.zeros(a.state_cache.shape, dtype=torch.float64), F32)
    for item, span in enumerate(spans):
        start = 0 if a.start_pos is None else int(a.start_pos[item])
        new = fresh[span] + torch.nn.functional.pad(a.ape, (width, 0))[(start + torch.arange(len(fresh[span]))) % ratio]
        new_errors, end = errors[span] + F32_ERROR * new.abs(), start + len(new)

        def member(position, part, item=item, start=start, new=new, new_errors=new_errors):
            if position >= start:
                row = torch.stack([new[position - start], new_errors[position - start]])
            else:
                row = a.state_cache[a.state_block_table[item, position // page], position % page].double()
                row = torch.stack([row, torch.zeros_like(row)])
            return row.view(2, 2, a.coff, size)[:, :, part]

        for row in range(start // ratio, end // ratio):
            members = [member(position, -1) for position in range(row * ratio, (row + 1) * ratio)]
            if a.coff == 2 and row > 0:
                members += [member(position, 0) for position in range((row - 1) * ratio, row * ratio)]
            (kv, gate), (kv_error, gate_error) = torch.stack(members, 2)
            shares = gate.softmax(0)
            doubt = 2 * (gate_error + F32_ERROR * (1 + gate.abs())).masked_fill(shares == 0, 0).amax(0)
            slack = (shares * (kv_error + kv.abs() * doubt)).sum(0)
            out[done if packed else (item, row - start // ratio)], done = ((shares * kv).sum(0), slack), done + 1
        for position in range(start, end):
            if block := a.state_block_table[item, position // page]:
                state[block, position % page] = new[position - start], new_errors[position - start]
    return out, state


def norm_rope_cache(a):
    """Each written tensor afterwards. The stages before the store are the library's, each checked on its input."""
    ops, rows = torch.ops.mie_ops, a.x.clone()
    if a.gamma is not None:
        part = rows[..., : len(a.gamma)]
        result = ops.npu_rms_norm(part, a.gamma, a.epsilon)[0]
        npu_rms_norm(SimpleNamespace(self=part, gamma=a.gamma, epsilon=a.epsilon))[0].check(result)
        part.copy_(result)
    if a.cos is not None:
        size = a.cos.shape[1]
        part = rows.narrow(-1, 0 if a.rope_first else rows.shape[-1] - size, size)
        call = {"self": part, "r1": a.cos[:, None], "r2": a.sin[:, None], "rotary_mode": a.rotary_mode}
        npu_rotary_mul(SimpleNamespace(**call))[0].check(result := ops.npu_rotary_mul(**call))
        part.copy_(result)
    if a.hadamard:
        ops.norm_rope_cache(rows, result := torch.empty(rows.shape, dtype=rows.dtype), hadamard=True)
        hadamard(rows).check(rows := result)
    written = {
        name: x.clone() for name in ("cache", "cache_scale", "cache_rope") if (x := getattr(a, name)) is not None
    }
    store(rows, SimpleNamespace(**vars(a) | written))
    return [Exactly(x.view(torch.uint8) if x.element_size() == 1 else x) for x in written.values()]
