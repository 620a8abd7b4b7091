"""Calls of the operators of MindIE-LLM's server."""

import torch

from references.layouts import cdiv
from support.call import Call
from support.packing import generator, randn

CALIBRATED = "per_tensor_quant_asymm"


def in_nz(weight):
    return weight.unflatten(1, (-1, 32)).transpose(0, 1).contiguous()[None]


def as_int64(descale):
    return descale.view(torch.int32).long()


def _projection(number, name, shape, dtype, nz, calibrated):
    rows, columns = shape
    weight = torch.randint(-128, 128, shape, dtype=torch.int8, generator=generator(shape))
    descale = randn(rows).clamp(-1, 1).exp2() / (74 * (32 if calibrated else 1) * columns**0.5)
    numbered = {
        "gamma": 1 + randn(columns, dtype=dtype, seed=1) / 4,
        "beta": randn(columns, dtype=dtype, seed=2) / 4,
        "descale": as_int64(descale) if dtype == torch.float16 else descale,
    }
    if calibrated:
        numbered["quant_scale"] = torch.tensor([0.021 + number / 100], dtype=dtype)
        numbered["quant_offset"] = torch.tensor([5 - 12 * number], dtype=torch.int8)
        numbered["bias"] = (randn(rows, seed=3) * 5000).int()
    return {name: in_nz(weight) if nz else weight} | {f"{key}{number}": x for key, x in numbered.items()}


def mla_process(
    tokens=5, dtype=torch.bfloat16, hidden=96, rank=64, heads=3, size=8, nz=True, calibrated=True, page=4, **rest
):
    """Some tokens have no slot, and some share one."""
    blocks, angles = cdiv(tokens, page) + 1, randn(tokens, 32).tile(2) * 3
    slots = torch.randperm(blocks * page, generator=generator(tokens))[:tokens].int()
    slots[3::7], slots[4::9] = -1, slots[:1]
    arguments = {
        "input": randn(tokens, hidden, dtype=dtype),
        **_projection(0, "wdqkv", (576 + rank, hidden), dtype, nz, calibrated),
        **_projection(1, "wuq", (heads * (size + 64), rank), dtype, nz, calibrated),
        "gamma2": randn(512, dtype=dtype),
        "cos": angles.cos().to(dtype),
        "sin": angles.sin().to(dtype),
        "wuk": randn(heads, size, 512, dtype=dtype),
        "kv_cache": randn(blocks, page, 1, 512, dtype=dtype),
        "kv_cache_rope": randn(blocks, page, 1, 64, dtype=dtype),
        "slotmapping": slots,
        "quant_mode_opt": CALIBRATED if calibrated else None,
    }
    return Call("npu_mla_process", **arguments | rest)


def top_k_top_p(rows=6, size=100, dtype=torch.bfloat16, spread=2.0, **rest):
    logits, row = (randn(rows, size) * spread).to(dtype), torch.arange(rows)
    p, k = (
        torch.tensor([0.9, 0.3, 1, 0.6, 0], dtype=dtype)[row % 5],
        torch.tensor([20, 0, 1, size - 1, 3, size])[row % 6],
    )
    return Call("apply_top_k_top_p_custom", **{"logits": logits, "p": p, "k": k.int(), "out": -logits} | rest)
