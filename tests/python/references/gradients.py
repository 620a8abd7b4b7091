"""The backward passes of softmax attention, and the indexer's loss. Per-score tensors are `[heads, queries, keys]`."""

import math
from types import SimpleNamespace

import torch

from references.diffusion import masks_of
from references.expected import F32_ERROR, Near
from references.indexer import score_gradients, scores
from references.layouts import by_head, deepseek_spans, diffusion_spans, offset_spans, positions, tokens_first
from references.sparse_attention import empty_slots, listed_counts, mla_sequences

TINY = torch.finfo(torch.float32).smallest_normal


def weights_of(query, key, scale, counts, lse, bias=0.0):
    """Each score's weight, were its key listed once, and the error. Without `lse` [queries, heads] it is worked out."""
    query, key = by_head(query), by_head(key, query.shape[1])
    logits = (scale * query @ key.mT + bias).masked_fill(counts == 0, -math.inf)
    magnitudes = (abs(scale) * query.abs() @ key.abs().mT + abs(bias)).masked_fill(counts == 0, 0)
    if lse is None:
        lse = logits.logsumexp(-1, keepdim=True)
        magnitudes = magnitudes + (logits.softmax(-1) * magnitudes).sum(-1, keepdim=True)
    else:
        lse = lse.double().T[..., None]
    hidden = (counts == 0) | (lse == -math.inf)
    weights = (logits - lse).exp().masked_fill(hidden, 0)
    return weights, (F32_ERROR * weights * (2 + magnitudes + lse.abs())).masked_fill(hidden, 0)


def row_sums(x):
    return x.sum(-1, keepdim=True)


def sinks_of(a, heads):
    return torch.full((heads,), -math.inf) if a.sinks is None else a.sinks


class Backward:
    """One sequence's dq, dk and dv, each a value and its slack, `[tokens, heads, size]`.

    With `sinks`, which are -inf where there are none, the rounding of a 16-bit `out` is undone in a whole softmax.
    """

    def __init__(self, query, key, value, scale, counts, lse, grad, out, d_lse, sinks=None, bias=0.0):
        heads, key_heads = query.shape[1], key.shape[1]
        self.weights, self.weight_errors = weights_of(query, key, scale, counts, lse, bias)
        self.weight_errors += TINY * (counts > 0)
        weights, errors = self.weights * counts, self.weight_errors * counts
        has_keys, last_place = counts.sum(-1, keepdim=True) > 0, torch.finfo(out.dtype).eps
        grad, out = (by_head(x).where(has_keys, 0) for x in (grad, out))
        query, key, value = by_head(query), by_head(key, heads), by_head(value, heads)
        dots, dot_sizes = grad @ value.mT, grad.abs() @ value.abs().mT
        delta, delta_size = row_sums(grad * out), row_sums((grad * out).abs())
        if sinks is not None:
            sums = lse.double().T[..., None]
            self.sink_logits = (sinks.double()[:, None, None] - sums).nan_to_num(0).masked_fill(sums == -math.inf, -1e9)
        if sinks is not None and last_place > F32_ERROR:
            total = row_sums(weights) + self.sink_logits.exp()
            exact = row_sums(weights * dots) / total
            is_whole = ((total - 1).abs() <= 2**-11) & ((exact - delta).abs() <= last_place * delta_size)
            exact_size = row_sums(weights * dot_sizes + errors / F32_ERROR * (dots - exact).abs())
            delta, delta_size = exact.where(is_whole, delta), exact_size.where(is_whole, delta_size)
        d_lse = torch.zeros(()) if d_lse is None else d_lse.double().T[..., None]
        self.delta, self.delta_size = delta - d_lse, delta_size + d_lse.abs()
        centred, size = dots - self.delta, dot_sizes + self.delta_size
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


def by_token(statistic):
    """`[.., key heads, queries, group]` as `[.., queries, heads]`."""
    return statistic.transpose(-3, -2).flatten(-2)


def lse_of(maxima, sums):
    return by_token(maxima.double() + sums.double().log())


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
        saved = lse[span], a.d_out[span], a.out[span], None if a.d_lse is None else by_token(a.d_lse)[span]
        own = Backward(query[span], key[keys], value[keys], a.scale_value, counts, *saved, sinks_of(a, query.shape[-2]))
        dq[span] = (x[..., :size] for x in own.dq)
        dk[keys] = (x[..., :size] + (y if a.value is None else 0) for x, y in zip(own.dk, own.dv, strict=True))
        if a.value is not None:
            dv[keys] = own.dv
        if a.query_rope is not None:
            dq_rope[span], dk_rope[keys] = ((x[..., size:] for x in pair) for pair in (own.dq, own.dk))
    return dq, dk, dv, dq_rope, dk_rope


def _used_slots(a, side):
    indices, lengths = getattr(a, f"{side}_sparse_indices"), getattr(a, f"{side}_topk_length")
    used = ~empty_slots(indices, a.skip_holes)
    return used if lengths is None else used & (torch.arange(indices.shape[-1]) < lengths[..., None])


def sparse_flash_mla_grad(a):
    unpaged = {f"{side}_{name}": None for side in ("ori", "cmp") for name in ("scale", "rope", "block_table")}
    forward = SimpleNamespace(**vars(a) | unpaged | {"kv_format": "", "cmp_ratio": a.cmp_ratio or 1})
    scale, lse = 1.0 if a.softmax_scale is None else a.softmax_scale, by_token(a.softmax_lse)
    dq, dsinks, caches, slots = like(a.q), like(a.sinks), {}, {}
    for side in ("ori", "cmp"):
        indices = getattr(a, f"{side}_sparse_indices")
        caches[side] = like(getattr(a, f"{side}_kv"), a.q.dtype)
        slots[side] = like(None if indices is None else indices.float())
    for item, (span, sides) in enumerate(mla_sequences(forward)):
        rows, counts = (torch.cat(parts, axis) for axis, parts in enumerate(zip(*sides.values(), strict=True)))
        saved = lse[span], a.dout[span], a.attn_out[span], None if a.d_lse is None else by_token(a.d_lse)[span]
        own, end = Backward(a.q[span], rows, rows, scale, counts, *saved, sinks_of(a, a.q.shape[-2])), 0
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
            shares = own.sink_logits.exp()
            dsinks.value -= (shares * own.delta).sum((1, 2))
            errors = F32_ERROR * shares * own.delta_size * (2 + own.sink_logits.abs())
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
        d_lse = None if a.d_lse is None else tokens_first(a.d_lse, layout)[span][..., 0]
        saved = lse[span][..., 0], grad[span], out[span], d_lse
        own = Backward(query[span], key[keys], value[keys], a.scale_value, counts, *saved)
        dq[span], dk[keys], dv[keys] = own.dq, own.dk, own.dv
    return results


def attention_backward(a):
    (bias, keep), inputs = masks_of(a), (a.query, a.key, a.value)
    results = [Near.filled((len(a.query), *x.shape[1:]), x.dtype) for x in inputs]
    lse = a.statistics[..., 0].double() + a.statistics[..., 1].double().log()
    scale = a.query.shape[3] ** -0.5 if a.scale is None else a.scale
    for item in range(len(a.query)):
        given = (*inputs, lse, a.d_out, a.out, a.d_lse)
        query, key, value, *saved = (None if x is None else x[item % len(x)].transpose(0, 1) for x in given)
        own = Backward(query, key, value, scale, keep[item].double(), *saved, bias=bias[item])
        for result, pair in zip(results, (own.dq, own.dk, own.dv), strict=True):
            result[item] = (x.transpose(0, 1) for x in pair)
    return results


def _target(a, span, keys, counts, lse):
    """Each key's share of the weight of those that count, and its error: `[queries, keys]`."""
    query, key = joined(a.query, a.query_rope)[span], joined(a.key, a.key_rope)[keys]
    p, errors = (x.mean(0) for x in weights_of(query, key, a.scale_value, counts, None if lse is None else lse[span]))
    total, total_error = ((x * counts).sum(-1, keepdim=True) for x in (p, errors))
    total = total.where(total > 0, 1)
    return p / total, (errors + p * total_error / total) / total + TINY * (counts > 0)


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
        log_y = (logits - (logits + counts.log()).logsumexp(-1, keepdim=True)).where(counts > 0, 0)
        y = log_y.exp().where((counts > 0) & (row_sums(counts * p) > 0), 0)
        sizes = scores(*(x.abs() for x in inputs))[:, 0]
        drift = F32_ERROR * (1 + sizes + (counts * y * sizes).sum(-1, keepdim=True))
        logs = (p.log() - log_y).where(p > 0, 0)
        loss.value += (counts * p * logs).sum()
        loss.slack += (counts * (p_errors * (1 + logs.abs()) + p * drift)).sum()
        dy, errors = counts * (y - p), counts * (y * drift + p_errors + TINY)
        dq[span], dk[keys], dw[span] = score_gradients(*inputs, dy[:, None], dy.abs()[:, None], errors[:, None])
    if a.unrounded:
        dq.dtype = dk.dtype = dw.dtype = torch.float32
    return dq, dk, dw.map(lambda x: x.reshape(a.weights.shape)), loss
