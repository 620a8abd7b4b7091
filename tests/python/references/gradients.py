"""The backward passes of softmax attention, and the indexer's loss. Per-score tensors are `[heads, queries, keys]`."""

import math
from types import SimpleNamespace

import torch

from references.expected import F32_ERROR, Near
from references.indexer import score_gradients, scores
from references.layouts import by_head, deepseek_spans, diffusion_spans, offset_spans, positions, tokens_first
from references.sparse_attention import listed_counts, mla_sequences

TINY = torch.finfo(torch.float32).smallest_normal


def weights_of(query, key, scale, counts, lse):
    """Each score's weight, were its key listed once, and the error. Without `lse` [queries, heads] it is worked out."""
    query, key = by_head(query), by_head(key, query.shape[1])
    logits = (scale * query @ key.mT).masked_fill(counts == 0, -math.inf)
    magnitudes = (abs(scale) * query.abs() @ key.abs().mT).masked_fill(counts == 0, 0)
    if lse is None:
        lse = logits.logsumexp(-1, keepdim=True)
        magnitudes = magnitudes + (logits.softmax(-1) * magnitudes).sum(-1, keepdim=True)
    else:
        lse = lse.double().T[..., None]
    hidden = (counts == 0) | (lse == -math.inf)
    weights = (logits - lse).exp().masked_fill(hidden, 0)
    return weights, (F32_ERROR * weights * (2 + magnitudes + lse.abs()) + TINY).masked_fill(hidden, 0)


class Backward:
    """One sequence's dq, dk and dv, each a value and its slack, `[tokens, heads, size]`."""

    def __init__(self, query, key, value, scale, counts, lse, grad, out):
        heads, key_heads = query.shape[1], key.shape[1]
        self.weights, self.weight_errors = weights_of(query, key, scale, counts, lse)
        weights, errors = self.weights * counts, self.weight_errors * counts
        self.has_keys = (counts.sum(-1, keepdim=True) > 0).expand(heads, len(query), 1)
        grad, out = (by_head(x).where(self.has_keys, 0) for x in (grad, out))
        query, key, value = by_head(query), by_head(key, heads), by_head(value, heads)
        self.delta, self.delta_size = ((x * y).sum(-1, keepdim=True) for x, y in ((grad, out), (grad.abs(), out.abs())))
        centred, size = grad @ value.mT - self.delta, grad.abs() @ value.abs().mT + self.delta_size
        slopes = scale * weights * centred
        slope_errors = abs(scale) * (errors * centred.abs() + F32_ERROR * weights * size) + TINY * (counts > 0)

        def by_key_head(x):
            return x.unflatten(0, (key_heads, heads // key_heads)).sum(1).transpose(0, 1)

        self.dq = (slopes @ key).transpose(0, 1), (slope_errors @ key.abs()).transpose(0, 1)
        self.dk = by_key_head(slopes.mT @ query), by_key_head(slope_errors.mT @ query.abs())
        self.dv = by_key_head(weights.mT @ grad), by_key_head(errors.mT @ grad.abs())


def like(x, otherwise=torch.float32):
    return Near.filled((0,), otherwise) if x is None else Near.filled(x.shape, x.dtype)


def joined(rows, rope):
    return rows if rope is None else torch.cat([rows, rope], dim=-1)


def lse_of(maxima, sums):
    """`[.., key heads, queries, group]` as `[.., queries, heads]`."""
    return (maxima.double() + sums.double().log()).transpose(-3, -2).flatten(-2)


def visible(queries, keys, mode):
    return (torch.arange(keys) <= positions(queries, keys)) | (mode == 0)


def npu_sparse_flash_attention_grad(a):
    dq, dk, dv, dq_rope, dk_rope = (like(x, a.query.dtype) for x in (a.query, a.key, a.value, a.query_rope, a.key_rope))
    query, key, value = joined(a.query, a.query_rope), joined(a.key, a.key_rope), a.key if a.value is None else a.value
    lse, size = lse_of(a.softmax_max, a.softmax_sum), a.key.shape[-1]
    sides = deepseek_spans(query, a.layout, a.actual_seq_qlen), deepseek_spans(key, a.layout, a.actual_seq_kvlen)
    for span, keys in zip(*sides, strict=True):
        counts = listed_counts(a.sparse_indices[span], len(key[keys]), a.skip_holes, a.sparse_block_size)
        counts = by_head(counts, query.shape[-2]) * visible(len(query[span]), len(key[keys]), a.sparse_mode)
        own = Backward(
            query[span], key[keys], value[keys], a.scale_value, counts, lse[span], a.d_out[span], a.out[span]
        )
        dq[span] = (x[..., :size] for x in own.dq)
        dk[keys] = (x[..., :size] + (y if a.value is None else 0) for x, y in zip(own.dk, own.dv, strict=True))
        if a.value is not None:
            dv[keys] = own.dv
        if a.query_rope is not None:
            dq_rope[span], dk_rope[keys] = ((x[..., size:] for x in pair) for pair in (own.dq, own.dk))
    return dq, dk, dv, dq_rope, dk_rope


def _used_slots(a, side):
    indices, lengths = getattr(a, f"{side}_sparse_indices"), getattr(a, f"{side}_topk_length")
    used = indices != -1 if a.skip_holes else (indices == -1).cumsum(-1) == 0
    return used if lengths is None else used & (torch.arange(indices.shape[-1]) < lengths[..., None])


def sparse_flash_mla_grad(a):
    unpaged = {f"{side}_{name}": None for side in ("ori", "cmp") for name in ("scale", "rope", "block_table")}
    forward = SimpleNamespace(**vars(a) | unpaged | {"kv_format": "", "cmp_ratio": a.cmp_ratio or 1})
    scale, lse = a.q.shape[-1] ** -0.5 if a.softmax_scale is None else a.softmax_scale, a.softmax_lse.select(-3, 0)
    dq, dsinks, caches, slots = like(a.q), like(a.sinks), {}, {}
    for side in ("ori", "cmp"):
        indices = getattr(a, f"{side}_sparse_indices")
        caches[side] = like(getattr(a, f"{side}_kv"), a.q.dtype)
        slots[side] = like(None if indices is None else indices.float())
    for item, (span, sides) in enumerate(mla_sequences(forward)):
        rows, counts = (torch.cat(parts, axis) for axis, parts in enumerate(zip(*sides.values(), strict=True)))
        own, end = Backward(a.q[span], rows, rows, scale, counts, lse[span], a.dout[span], a.attn_out[span]), 0
        dq[span] = own.dq
        for side, (stored, _) in sides.items():
            keys, end = slice(end, end + len(stored)), end + len(stored)
            placing = (getattr(a, name) for name in (f"{side}_kv", f"cu_seqlens_{side}_kv", f"seqused_{side}_kv"))
            caches[side][offset_spans(*placing)[item]] = (
                x[keys] + y[keys] for x, y in zip(own.dk, own.dv, strict=True)
            )
            if (indices := getattr(a, f"{side}_sparse_indices")) is not None:
                # Unused slots read one more column, of zeros.
                columns = indices[span].long().where(_used_slots(a, side)[span], len(stored))
                means = (
                    torch.nn.functional.pad(x[..., keys].mean(0), (0, 1)) for x in (own.weights, own.weight_errors)
                )
                slots[side][span] = (x[:, None].gather(-1, columns) for x in means)
        if a.sinks is not None:
            logits, sums = a.sinks.double()[:, None, None], lse[span].double().T[..., None]
            shares = (logits - sums).exp().where(own.has_keys, 0)
            dsinks.value -= (shares * own.delta).sum((1, 2))
            errors = F32_ERROR * shares * own.delta_size * (2 + (logits - sums).abs())
            dsinks.slack += errors.nan_to_num().sum((1, 2))
    return dq, *caches.values(), dsinks, *slots.values()


def npu_block_sparse_attention_backward(a):
    layout, block = a.q_input_layout, a.block_shape or (128, 128)
    results = like(a.query), like(a.key), like(a.value)
    dq, dk, dv = (x.map(lambda x: tokens_first(x, layout)) for x in results)
    inputs = a.query, a.key, a.value, a.softmax_lse, a.d_out, a.attention_out
    query, key, value, lse, grad, out = (tokens_first(x, layout) for x in inputs)
    sides = diffusion_spans(query, layout, a.actual_seq_lengths), diffusion_spans(key, layout, a.actual_seq_lengths_kv)
    for item, (span, keys) in enumerate(zip(*sides, strict=True)):
        rows, columns = torch.arange(len(query[span])) // block[0], torch.arange(len(key[keys])) // block[1]
        counts = torch.ones(len(rows), len(columns), dtype=torch.float64)
        if a.block_sparse_mask is not None:
            counts = counts * (a.block_sparse_mask[item][:, rows][..., columns] != 0)
        saved = lse[span][..., 0], grad[span], out[span]
        own = Backward(query[span], key[keys], value[keys], a.scale_value, counts, *saved)
        dq[span], dk[keys], dv[keys] = own.dq, own.dk, own.dv
    return results


def _target(a, span, keys, counts, lse):
    """The mean weight of each key, and its error: `[queries, keys]`."""
    query, key = joined(a.query, a.query_rope)[span], joined(a.key, a.key_rope)[keys]
    p, errors = (x.mean(0) for x in weights_of(query, key, a.scale_value, counts, None if lse is None else lse[span]))
    if getattr(a, "sinks", None) is None:
        return p, errors
    total, total_error = ((x * counts).sum(-1, keepdim=True) for x in (p, errors))
    total = total.where(total > 0, 1)
    return p / total, (errors + p * total_error / total) / total


def kl_loss(a):
    dq, dk, loss = like(a.query_index), like(a.key_index), Near.filled((1,), torch.float32)
    dw = Near.filled(a.query_index.shape[:-1], a.weights.dtype)
    lse = None if a.softmax_max is None else lse_of(a.softmax_max, a.softmax_sum)
    lengths = (torch.tensor(x) if x or a.layout == "TND" else None for x in (a.actual_seq_qlen, a.actual_seq_klen))
    sides = (deepseek_spans(x, a.layout, own) for x, own in zip((a.query, a.key), lengths, strict=True))
    for span, keys in zip(*sides, strict=True):
        inputs = [x.double() for x in (a.query_index[span], a.key_index[keys], a.weights.reshape(dw.value.shape)[span])]
        counts = visible(len(inputs[0]), len(inputs[1]), a.sparse_mode).double()
        if hasattr(a, "sparse_indices"):
            counts = counts * listed_counts(a.sparse_indices[span][:, 0], len(inputs[1]), a.skip_holes)
        p, p_errors = _target(a, span, keys, counts, lse)
        logits = scores(*inputs)[:, 0]
        y = (logits - (logits + counts.log()).logsumexp(-1, keepdim=True)).exp().where(counts > 0, 0)
        sizes = scores(*(x.abs() for x in inputs))[:, 0]
        drift = F32_ERROR * (1 + sizes + (counts * y * sizes).sum(-1, keepdim=True))
        logs = p.clamp(min=1e-8).log() - y.clamp(min=1e-8).log()
        loss.value += (counts * p * logs).sum()
        loss.slack += (counts * (p_errors * (1 + logs.abs()) + p * drift)).sum()
        dy, errors = counts * (y - p), counts * (y * drift + p_errors + TINY)
        dq[span], dk[keys], dw[span] = score_gradients(*inputs, dy[:, None], dy.abs()[:, None], errors[:, None])
    return dq, dk, dw.map(lambda x: x.reshape(a.weights.shape)), loss
