"""The operators of MindIE-LLM's server. Both return what they write."""

from types import SimpleNamespace

import torch

from mie_ops._ops.parts.samples import Arguments, ints, normal
from mie_ops._ops.parts.shapes import Outputs
from mie_ops._ops.parts.splits import Split, along
from mie_ops._ops.record import Record


def _mla_fake(a: SimpleNamespace) -> Outputs:
    rows = a.input.shape[0], a.wuk.shape[0]
    return a.kv_cache.new_empty(*rows, 512), a.input.new_empty(*rows, 64)


def _filter_splits(a: SimpleNamespace) -> list[Split]:
    return [Split(a.logits.shape[0], along(0, "logits", "p", "k", "out"), ())]


def _projection(number: int, weight: str, rows: int, columns: int) -> Arguments:
    numbered = {
        "gamma": 1 + normal(columns) / 8,
        "beta": normal(columns) / 8,
        "descale": (1 + torch.rand(rows)) / 2**17,
        "quant_scale": torch.tensor([1 / 32], dtype=torch.bfloat16),
        "quant_offset": ints(3, dtype=torch.int8),
        "bias": torch.randint(-5000, 5000, (rows,), dtype=torch.int32),
    }
    in_nz = torch.randint(-128, 128, (1, columns // 32, rows, 32), dtype=torch.int8)
    return {weight: in_nz} | {f"{name}{number}": tensor for name, tensor in numbered.items()}


def _mla_sample() -> Arguments:
    angles = (torch.rand(2, 32) * 6).tile(2)
    call: Arguments = {"input": normal(2, 2048), "gamma2": normal(512), "wuk": normal(16, 128, 512) / 8}
    call |= {"cos": angles.cos().bfloat16(), "sin": angles.sin().bfloat16(), "slotmapping": ints(130, -1)}
    call |= {"kv_cache": normal(2, 128, 1, 512), "kv_cache_rope": normal(2, 128, 1, 64)}
    call |= _projection(0, "wdqkv", 2112, 2048) | _projection(1, "wuq", 16 * 192, 1536)
    return call | {"quant_mode_opt": "per_tensor_quant_asymm"}


def _filter_sample() -> Arguments:
    """Each logit is well above the next, so that rounding decides no selection."""
    logits, p = -torch.rand(3, 200).argsort(1).bfloat16() / 2, torch.tensor([0.5, 0.9, 0.7], dtype=torch.bfloat16)
    return {"logits": logits, "p": p, "k": ints(50, 3, 20), "out": torch.zeros_like(logits)}


RECORDS = {
    # Every token may write any slot, so it has no split.
    "npu_mla_process": Record(_mla_fake, results=(0, "kv_cache", 1, "kv_cache_rope"), sample=_mla_sample),
    "apply_top_k_top_p_custom": Record(lambda _: None, None, _filter_splits, results=("out",), sample=_filter_sample),
}
