"""Valid calls on quantised caches, and of the operators that write them."""

import math

import torch

from references.caches import E4M3, E8M0, ROW_BYTES, quantised, views
from references.layouts import cdiv
from support.call import Call, ints
from support.deepseek import index_lists, indexer, sparse_flash
from support.packing import JUNK, LENGTHS, Packing, generator, packings, randn

# Of a whole row.
FORMAT_SIZES = {"index_fp8": 128, "mla_fp8": 576, "npu_mla": 576, "v4_fp8": 512, "npu_v4": 512, "v41_fp8": 512}


def encoded(rows, dtype, tiles=1, scale_dtype=torch.float32):
    """Values and scales. The rows where no sequence is get NaN scales."""
    values, scale = quantised(rows, dtype, tiles, round_scale=scale_dtype in (E8M0, torch.uint8))
    return values, scale.to(E8M0).view(torch.uint8) if scale_dtype == torch.uint8 else scale.to(scale_dtype)


def empty_cache(name, *leading, dtype=torch.uint8, padding=0):
    """Every byte is 0xFF, which is NaN in every float dtype. `padding` bytes follow each page."""
    page = math.prod(leading[1:]) * ROW_BYTES[name]
    raw = torch.full((leading[0], page + padding), 0xFF, dtype=torch.uint8)[:, :page]
    return raw.unflatten(1, (*leading[1:], 1, ROW_BYTES[name])).view(dtype)


def packed(name, rows, dtype=torch.uint8, padding=0):
    cache = empty_cache(name, *rows.shape[:-2], dtype=dtype, padding=padding)
    values, scale, rope = views(cache, name, rows.dtype)
    parts = encoded(rows[..., : values.shape[-1]], values.dtype, scale.shape[-1], scale.dtype)
    for target, source in zip((values, scale, rope), (*parts, rows[..., values.shape[-1] :]), strict=True):
        if target is not None:
            target.copy_(source)
    return cache


def quantised_indexer(*args, stored=E4M3, quantised_query=True, scale_dtype=torch.float32, **rest):
    call = indexer(*args, **rest)
    key, scale = encoded(call.key, stored, 1, scale_dtype)
    call = call.but(key=key, key_dequant_scale=scale[..., 0], weights=call.weights.float())
    if not quantised_query:
        return call
    query, scale = encoded(call.query, stored)
    return call.but(query=query, query_dequant_scale=scale[..., 0])


def quantised_flash(*args, stored=E4M3, tiles=1, scale_dtype=torch.float32, shared_value=True, **rest):
    call = sparse_flash(*args, **rest)
    key = encoded(call.key, stored, tiles, scale_dtype)
    value = key if shared_value else encoded(call.value, stored, 1, scale_dtype)
    rope = None if call.key_rope is None else call.key_rope.float()
    return call.but(key=key[0], key_dequant_scale=key[1], value=value[0], value_dequant_scale=value[1], key_rope=rope)


def sparse_mla(
    lengths=LENGTHS, dtype=torch.bfloat16, heads=4, size=24, layouts=("TND", "PA_BSND"), page=16, spare=2, cmp_ratio=4,
    lists=("cmp",), top_k=None, stored=None, **rest,
):  # fmt: skip
    """With `stored`, the caches are quantised, and keep their last channels apart."""
    queries, keys = packings(lengths, *layouts, spare, page)
    compressed = Packing(layouts[1], [length // cmp_ratio for length in keys.lengths], lengths, spare, page=5)
    arguments = {
        "q": queries.random("query", heads, size, dtype=dtype),
        "sinks": randn(heads),
        "softmax_scale": size**-0.5,
        "cmp_ratio": cmp_ratio,
        "ori_mask_mode": 4,
        "cmp_mask_mode": 3,
        "ori_win_left": 36,
        "ori_win_right": 0,
        "layout_q": layouts[0],
        "layout_kv": layouts[1],
        "return_softmax_lse": True,
    }
    for name, side in (("q", queries), ("ori_kv", keys), ("cmp_kv", compressed)):
        is_packed = side.layout == "TND"
        arguments[f"cu_seqlens_{name}" if is_packed else f"seqused_{name}"] = (
            side.offset_tensor() if is_packed else side.length_tensor()
        )
    for name, side in (("ori", keys), ("cmp", compressed)):
        rows = side.random(name, 1, size, dtype=dtype)
        arguments |= {f"{name}_kv": rows, f"{name}_block_table": side.table}
        if name in lists:
            arguments[f"{name}_sparse_indices"] = index_lists(queries, side.lengths, 1, top_k, rest.get("skip_holes"))
        if stored:
            values, scale = encoded(rows[..., : size - size // 4], stored)
            arguments |= {
                f"{name}_kv": values,
                f"{name}_scale": scale,
                f"{name}_rope": rows[..., size - size // 4 :].float(),
            }

    def sequence(outputs, item):
        return queries.take_each([outputs[0], outputs[1].select(-3, 0)], item)

    return Call("sparse_flash_mla", sequence, **arguments | rest)


def _rows(lengths, dtype, *row):
    queries = Packing("BSND", [lengths[-1][0]] * len(lengths) if lengths else [], lengths)
    return queries, queries.random("rows", *row, dtype=dtype)


def rms_norm(lengths=LENGTHS, dtype=torch.bfloat16, heads=4, size=24, **rest):
    queries, x = _rows(lengths, dtype, heads, size)
    return Call("npu_rms_norm", queries.take_each, **{"self": x, "gamma": randn(size)} | rest)


def rotary(lengths=LENGTHS, dtype=torch.bfloat16, heads=4, size=24, **rest):
    queries, x = _rows(lengths, dtype, heads, size + size % 2)
    angles = randn(x.shape[1], 1, x.shape[3])
    return Call("npu_rotary_mul", queries.take_each, **{"self": x, "r1": angles.cos(), "r2": angles.sin()} | rest)


def cache_write(
    tokens=21, dtype=torch.bfloat16, heads=1, size=48, name="", stored=None, tiles=1, scale_dtype=torch.float32,
    apart=0, norm=None, turning=16, page=5, padding=0, **rest,
):  # fmt: skip
    """`apart` channels go to cache_rope, `norm` are normalised, and `turning` turn. No `page` means no slots."""
    size = FORMAT_SIZES.get(name, size)
    leading = (cdiv(tokens, page) + 2, page) if page else (tokens,)
    arguments = {"x": randn(tokens, heads, size, dtype=dtype), "gamma": None if norm == 0 else randn(norm or size)}
    if page:
        slots = torch.randperm(math.prod(leading), generator=generator(leading))[:tokens]
        slots[3::7], slots[4::9] = -1, slots[:1]
        arguments["slot_mapping"] = slots
    if turning:
        arguments |= {"cos": randn(tokens, turning).cos(), "sin": randn(tokens, turning).sin()}
    if name:
        cache = empty_cache(name, *leading, dtype=stored or torch.uint8, padding=padding)
        arguments |= {"cache": cache, "cache_format": name, "round_scale": name in ("v4_fp8", "v41_fp8")}
    else:
        arguments["cache"] = randn(*leading, heads, size - apart, seed=1).to(stored or dtype)
        arguments["cache_rope"] = randn(*leading, heads, apart, dtype=dtype) if apart else None
        if stored in (E4M3, torch.int8):
            arguments["cache_scale"] = torch.ones(*leading, heads, tiles).to(scale_dtype)
            arguments["round_scale"] = scale_dtype.itemsize == 1
    return Call("norm_rope_cache", **arguments | rest)


def compressor(
    lengths=LENGTHS,
    dtype=torch.bfloat16,
    size=24,
    hidden=40,
    cmp_ratio=4,
    coff=2,
    layout="TND",
    page=6,
    spare=2,
    **rest,
):
    """Each pair is the new tokens and the earlier ones. Without `hidden`, the tokens are projected already."""
    tokens = Packing(layout, [new for new, _ in lengths], lengths, spare)
    states, width = Packing("PA_BSND", [sum(pair) for pair in lengths], lengths, page=page), coff * size
    state = torch.cat(
        [torch.full((1, page, 2 * width), math.nan), states.random("state", 2 * width, dtype=torch.float32)]
    )
    weights = [randn(width, hidden, seed=seed).div(hidden**0.5).to(dtype) if hidden else None for seed in (1, 2)]
    arguments = {
        "x": tokens.random("x", hidden or 2 * width, dtype=dtype) if layout == "TND"
        else tokens.random("x", 1, hidden or 2 * width, dtype=dtype)[:, :, 0],
        "wkv": weights[0],
        "wgate": weights[1],
        "state_cache": state,
        "ape": randn(cmp_ratio, width),
        "cmp_ratio": cmp_ratio,
        "state_block_table": (states.table + 1).masked_fill(states.table < 0, JUNK),
        "cu_seqlens": tokens.offset_tensor() if layout == "TND" else None,
        "seqused": None if layout == "TND" else tokens.length_tensor(),
        "start_pos": ints(*(earlier for _, earlier in lengths)),
        "coff": coff,
    }  # fmt: skip
    return Call("compressor", **arguments | rest)
