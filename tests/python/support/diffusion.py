"""Valid calls of the diffusion operators. Keywords that a builder does not know go to the operator."""

import math

import torch

from references.layouts import cdiv
from support.call import Call
from support.packing import JUNK, LENGTHS, Packing, generator, packings, randn, stack_padded, uniform_packings


def _qkv(queries, keys, dtype, heads, key_heads, size):
    return {
        "query": queries.random("query", heads, size, dtype=dtype),
        "key": keys.random("key", key_heads, size, dtype=dtype),
        "value": keys.random("value", key_heads, size, dtype=dtype),
    }


def _ragged(lengths, layout, spare):
    return packings(lengths, layout, spare=0 if layout == "TND" else spare)


def _block_masks(queries, keys, heads, block, density):
    """Each sequence's bool `[heads, query blocks, key blocks]`."""
    sides = zip(queries.lengths, keys.lengths, queries.generators("mask"), strict=True)
    return [
        torch.rand(heads, cdiv(q, block[0]), cdiv(k, block[1]), generator=source) < density for q, k, source in sides
    ]


def attention(
    lengths=LENGTHS, dtype=torch.bfloat16, heads=4, key_heads=1, size=24, value_size=None, masked=False, **rest
):
    queries, keys = uniform_packings(lengths, "BNSD")
    arguments = _qkv(queries, keys, dtype, heads, key_heads, size)
    arguments["value"] = keys.random("value", key_heads, value_size or size, dtype=dtype)
    if masked:
        arguments |= {"attn_mask": randn(queries.longest, keys.longest) > -0.5, "is_causal": True}
    return Call("attention", queries.take_each, **arguments | rest)


def laser(lengths=LENGTHS, dtype=torch.bfloat16, heads=4, key_heads=1, size=24, masked=False, **rest):
    queries, keys = uniform_packings(lengths, "BNSD")
    arguments = _qkv(queries, keys, dtype, heads, key_heads, size) | {"scale_value": size**-0.5, "head_num": heads}
    if masked:
        shape = (queries.longest, keys.longest)
        # Every item drops the same positions, whatever its place in the batch.
        bits = (randn(heads * math.prod(shape)) > -0.7).repeat(len(lengths))
        bits = torch.nn.functional.pad(bits, (0, -len(bits) % 8)).view(-1, 8)
        arguments |= {
            "atten_mask": randn(*shape) > 0.5,
            "alibi_mask": randn(1, heads, *shape, dtype=dtype),
            "drop_mask": (bits * 2 ** torch.arange(8)).sum(-1).to(torch.uint8),
            "keep_prob": 0.75,
        }
    return Call("la", queries.take_each, **arguments | rest)


def laser_preprocess(lengths=LENGTHS, dtype=torch.bfloat16, heads=4, key_heads=1, size=24, align_len=16):
    arguments = _qkv(*uniform_packings(lengths, "BSND"), dtype, heads, key_heads, size)
    return Call("la_preprocess", lambda outputs, item: [x[item] for x in outputs], **arguments, align_len=align_len)


def rain(
    lengths=LENGTHS, dtype=torch.bfloat16, heads=4, key_heads=1, size=24, layout="TND", spare=2, block=(8, 24),
    density=0.6, **rest,
):  # fmt: skip
    queries, keys = _ragged(lengths, layout, spare)
    masks = _block_masks(queries, keys, heads, block, density)
    width = cdiv(keys.longest, block[1]) + 1
    rows = torch.cat([torch.zeros(heads, 0, width, dtype=torch.bool), *(_widened(mask, width) for mask in masks)], 1)
    rows = rows.transpose(0, 1).contiguous()
    arguments = _qkv(queries, keys, dtype, heads, key_heads, size) | {
        "select_idx": torch.where(rows, torch.arange(width), JUNK).sort().values,
        "select_num_idx": rows.sum(-1),
        "blockshape": list(block),
        "actual_seq_qlen": queries.lengths,
        "actual_seq_kvlen": keys.lengths,
        "q_input_layout": layout,
        "kv_input_layout": layout,
        "head_num": key_heads,
        "scale": size**-0.5,
    }
    return Call("rainfusionattention", queries.take_each, **arguments | rest)


def _widened(mask, width):
    return torch.nn.functional.pad(mask, (0, width - mask.shape[-1]))


def block_sparse(
    lengths=LENGTHS, dtype=torch.bfloat16, heads=4, key_heads=1, size=24, layout="BNSD", spare=2, block=(8, 24),
    density=0.6, fp8=False, **rest,
):  # fmt: skip
    queries, keys = _ragged(lengths, layout, spare)
    blocks = cdiv(queries.longest, block[0]), cdiv(keys.longest, block[1])
    masks = _block_masks(queries, keys, heads, block, density)
    arguments = _qkv(queries, keys, dtype, heads, key_heads, size)
    if fp8:
        arguments = {name: tensor.to(torch.float8_e4m3fn) for name, tensor in arguments.items()}
        for name, packing, count, side in [
            ("q", queries, heads, 0),
            ("k", keys, key_heads, 1),
            ("v", keys, key_heads, 1),
        ]:
            sources = zip(packing.lengths, packing.generators(name), strict=True)
            scales = [0.5 + torch.rand(count, cdiv(n, block[side]), 1, generator=source) for n, source in sources]
            arguments[f"{name}_dequant_scale"] = stack_padded(scales, (count, blocks[side], 1), math.nan, torch.float32)
    arguments |= {
        "block_sparse_mask": stack_padded(masks, (heads, *blocks), 1, torch.int8),
        "block_shape": list(block),
        "q_input_layout": layout,
        "kv_input_layout": layout,
        "num_key_value_heads": key_heads,
        "scale_value": size**-0.5,
        "actual_seq_lengths": queries.lengths,
        "actual_seq_lengths_kv": keys.lengths,
    }
    return Call("block_sparse_attention", queries.take_each, **arguments | rest)


def _padded_inputs(queries, keys, dtype, heads, key_heads, size):
    return _qkv(queries, keys, dtype, heads, key_heads, size) | {
        "input_layout": queries.layout,
        "num_heads": heads,
        "num_key_value_heads": key_heads,
        "actual_seq_lengths": queries.lengths,
        "actual_seq_lengths_kv": keys.lengths,
    }


def ada(
    lengths=LENGTHS, dtype=torch.bfloat16, heads=4, key_heads=1, size=24, layout="BNSD", spare=2, block=12,
    density=0.6, causal=False, **rest,
):  # fmt: skip
    queries, keys = _ragged(lengths, layout, spare)
    masks = _block_masks(queries, keys, heads, (block, block), density)
    rows = cdiv(queries.longest, block)
    arguments = _padded_inputs(queries, keys, dtype, heads, key_heads, size) | {
        "sparse_mask": stack_padded(masks, (heads, rows, cdiv(keys.longest, block)), 1, torch.int8),
        "sparse_count_table": stack_padded([mask.sum(-1) for mask in masks], (heads, rows), 0, torch.int32),
        "sparse_size": block,
        "scale_value": size**-0.5,
        "causal": causal,
    }
    return Call("ada_block_sparse_attention", queries.take_each, **arguments | rest)


def estimate(
    lengths=LENGTHS, dtype=torch.bfloat16, heads=4, key_heads=1, size=24, layout="BNSD", spare=2, block=8, stride=4,
    causal=False, **rest,
):  # fmt: skip
    queries, keys = _ragged(lengths, layout, spare)
    if causal:
        queries = keys = Packing(layout, map(max, lengths), lengths, spare)
    arguments = _padded_inputs(queries, keys, dtype, heads, key_heads, size)
    del arguments["value"]
    arguments |= {"stride": stride, "sparse_size": block, "scale_value": 2 * (size * stride) ** -0.5, "causal": causal}

    def sequence(outputs, item):
        rows, columns = cdiv(queries.lengths[item], block), cdiv(keys.lengths[item], block)
        return outputs[0][item, :, :rows, :columns], outputs[1][item, :, :rows]

    return Call("sparse_block_estimate", sequence, **arguments | {"threshold": 0.7} | rest)


def _rows(lengths, dtype, width):
    """The packing, x, weight and bias."""
    tokens = uniform_packings(lengths, "BSND")[0]
    weight, bias = torch.randn(2, width, generator=generator(width)).to(dtype)
    return tokens, tokens.random("x", width, dtype=dtype) * 3 + 1, {"weight": weight, "bias": bias}


def adaln(lengths=LENGTHS, dtype=torch.bfloat16, heads=1, size=24, per_token=False, name="adaln", **rest):
    tokens, x, affine = _rows(lengths, dtype, heads * size)
    modulated = tokens if per_token else Packing("BSND", [1] * len(lengths), lengths, spare=int(not lengths))
    modulation = {name: modulated.random(name, heads * size, dtype=dtype) for name in ("scale", "shift")}
    return Call(name, tokens.take_each, **{"x": x} | modulation | affine | rest)


def layernorm(lengths=LENGTHS, dtype=torch.bfloat16, heads=1, size=24, **rest):
    tokens, x, affine = _rows(lengths, dtype, heads * size)
    return Call("layernorm", tokens.take_each, **{"input": x, "normalized_shape": [heads * size]} | affine | rest)
