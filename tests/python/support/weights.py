"""Calls of the weight products. A sequence's queries are its tokens, and `size` is the last size of x."""

import math

import torch

from references.caches import E4M3
from references.layouts import cdiv
from support.call import Call
from support.packing import LENGTHS, generator, packings, randn

E8M0, E2M1X2 = torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
# A block's side that is its whole axis.
WHOLE = 2**20

# The dtype of a weight, the values in an element, their typical size, and the dtypes of its scales.
FORMATS = {
    "e4m3": (E4M3, 1, 64, [*FLOATS, E8M0, torch.uint8]),
    "int8": (torch.int8, 1, 64, FLOATS),
    "int4": (torch.int32, 8, 4, FLOATS),
    "mxfp4": (torch.uint8, 2, 2, [E8M0, torch.uint8]),
    "mxfp4-int8": (torch.int8, 2, 2, [E8M0, torch.uint8]),
    "mxfp4-e2m1": (E2M1X2, 2, 2, [E8M0, torch.uint8]),
}


def stored(shape, name, block=(1, 32), scale_dtype=None):
    """A weight of `shape` values and its scales. `name` is a float dtype, or one of FORMATS with random codes."""
    *leading, rows, columns = shape
    gain = max(columns, 1) ** -0.5
    if name not in FORMATS:
        return (randn(*shape) * gain).to(name), None
    dtype, packed, typical, scale_dtypes = FORMATS[name]
    codes = torch.randint(256, (*shape[:-1], columns * dtype.itemsize // packed), generator=generator(shape))
    if dtype == E4M3:
        codes[codes % 128 == 127] = 0  # NaN
    grid = (*leading, cdiv(rows, block[0]), cdiv(columns, block[1]))
    scale, scale_dtype = randn(*grid).clamp(-2, 2).exp2() * gain / typical, scale_dtype or scale_dtypes[0]
    scale = (scale.log2() + 127).byte().view(scale_dtype) if scale_dtype.itemsize == 1 else scale.to(scale_dtype)
    return codes.byte().view(dtype), scale


def linear(
    lengths=LENGTHS, dtype=torch.bfloat16, heads=4, size=24, width=40, name=None, block=(1, 32), scale_dtype=None,
    batched=False, transposed=False, **rest,
):  # fmt: skip
    """`width` is the last size of the result. If `batched`, each head has its own matrix."""
    tokens, leading = packings(lengths, "TND")[0], (heads,) if batched else ()
    shape = (*leading, size, width) if transposed else (*leading, width, size)
    weight, scale = stored(shape, name or dtype, block, scale_dtype)
    arguments = {"x": tokens.random("x", heads, size, dtype=dtype), "weight": weight, "scale": scale}
    arguments |= {"bias": randn(*leading, width, dtype=dtype), "transposed": transposed}
    return Call("linear", tokens.take_each, **arguments | rest)


def experts(
    lengths=LENGTHS, dtype=torch.bfloat16, heads=4, size=24, width=40, name=None, block=(1, 32), scale_dtype=None,
    activation="silu", backward=False, **rest,
):  # fmt: skip
    """`heads` experts. Of a token's three picks some repeat, and some are -1 with a weight of NaN."""
    tokens, form = packings(lengths, "TND")[0], (name or dtype, block, scale_dtype)
    sources = zip(tokens.lengths, tokens.generators("ids"), strict=True)
    ids = tokens.pack([torch.randint(-1, heads, (n, 3), generator=source) for n, source in sources], [3], torch.int32)
    halves = (2, width) if activation == "silu" else (1, 2 * width)
    gate_up, gate_up_scale = (x if x is None else x.flatten(1, 2) for x in stored((heads, *halves, size), *form))
    down, down_scale = stored((heads, size, width), *form)
    arguments = {"grad": tokens.random("grad", size, dtype=dtype)} if backward else {}
    arguments |= {
        "x": tokens.random("x", size, dtype=dtype),
        "topk_ids": ids,
        "topk_weights": tokens.random("weights", 3, dtype=dtype).masked_fill(ids < 0, math.nan),
        "gate_up": gate_up,
        "down": down,
        "gate_up_scale": gate_up_scale,
        "down_scale": down_scale,
        "gate_up_bias": randn(heads, 2 * width, dtype=dtype),
        "down_bias": randn(heads, size, dtype=dtype),
        "activation": activation,
        "limit": 1.5,
    }
    return Call("experts_backward" if backward else "experts", tokens.take_each, **arguments | rest)


def hyper_connection(lengths=LENGTHS, dtype=torch.bfloat16, heads=4, size=24, count=None, is_head=False, **rest):
    """Without a `count`, there is a stream for each head, up to the limit."""
    tokens, count = packings(lengths, "TND")[0], count or min(heads, 16)
    rows = count if is_head else count * (count + 2)
    arguments = {"streams": tokens.random("streams", count, size, dtype=dtype), "bias": randn(rows)}
    arguments |= {"weight": stored((rows, count * size), torch.float32)[0], "scale": randn(1 if is_head else 3)}
    return Call("hyper_connection", tokens.take_each, **arguments | rest)
