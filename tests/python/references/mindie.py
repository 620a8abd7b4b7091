"""The operators of MindIE-LLM's server."""

import math

import torch

from references.expected import Exactly, Near

# An f32 sum may round to the other side of a tie, and a code then differs by one. This is of a row's largest value.
CODE_ERROR = 2.0**-7


def norm(y, gamma):
    return y * gamma.double() / (y.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def project(a, number, y, weight):
    gamma, beta, descale, scale, offset, bias = (
        getattr(a, f"{name}{number}") for name in ("gamma", "beta", "descale", "quant_scale", "quant_offset", "bias")
    )
    y = norm(y, gamma) + beta.double()
    weight = weight[0].transpose(0, 1).flatten(1) if weight.dim() == 4 else weight
    descale = descale.int().view(torch.float32) if descale.dtype == torch.int64 else descale
    if (a.quant_mode_opt or "").lower() == "per_tensor_quant_asymm":
        codes, step = y / scale.double() + offset, 1
    else:
        step = y.abs().amax(-1, keepdim=True) / 127
        codes, bias = torch.where(step == 0, 0, y / step), 0
    sums = codes.half().double().clamp(-128, 127).round() @ weight.double().T + bias
    return (sums * descale.double() * step).to(a.input.dtype).double()


def npu_mla_process(a):
    def rope(y):
        return y * a.cos.double()[:, None] + torch.cat([-y[..., 32:], y[..., :32]], -1) * a.sin.double()[:, None]

    def near(rows):
        return Near(rows, CODE_ERROR * rows.abs().amax(-1, keepdim=True).expand_as(rows), a.input.dtype)

    def stored(cache, rows):
        after = Near(cache.double().clone(), torch.zeros(cache.shape, dtype=torch.float64), cache.dtype)
        for token, slot in enumerate(a.slotmapping.tolist()):
            if slot != -1:
                after[divmod(slot, cache.shape[1])] = rows.value[token], rows.slack[token]
        return after

    low = project(a, 0, a.input.double(), a.wdqkv)
    heads = project(a, 1, low[:, 576:], a.wuq).unflatten(1, (len(a.wuk), a.wuk.shape[1] + 64))
    return (
        near(torch.einsum("tnd,ndc->tnc", heads[..., :-64], a.wuk.double())),
        near(rope(heads[..., -64:])),
        stored(a.kv_cache, near(norm(low[:, None, :512], a.gamma2))),
        stored(a.kv_cache_rope, near(rope(low[:, None, 512:576]))),
    )


def apply_top_k_top_p_custom(a):
    (values, order), size = a.logits.double().sort(stable=True), a.logits.shape[1]
    if a.k is not None and size:
        least = values.gather(1, torch.where((a.k > 0) & (a.k < size), size - a.k, 0).long()[:, None])
        values = values.masked_fill(values < least, -math.inf)
    if a.p is not None:
        p, weights = a.p.double()[:, None], (values - values[:, -1:]).exp().cumsum(1)
        dropped = (weights <= (1 - p) * weights[:, -1:]) & (p < 1) & (torch.arange(size) < size - 1)
        values = values.masked_fill(dropped, -math.inf)
    return [Exactly(torch.empty(values.shape, dtype=a.logits.dtype).scatter_(1, order, values.to(a.logits.dtype)))]
