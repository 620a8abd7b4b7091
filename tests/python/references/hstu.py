"""HSTU attention. Its gradients come from autograd."""

import torch

from references.expected import F32_ERROR, Near
from references.layouts import by_head, from_offsets, positions


def ranked_mask(p, j, history, window, full, context):
    skip = max(context - 1, 0)
    last = history - skip
    row, column = ((x - skip).clamp(min=0).clamp(max=last) for x in (p, j))
    keep = (j == p) | (row > column)
    if window:
        keep &= (row - column <= window) | ((row >= last - full) & (full > 0))
    return keep | ((row == 0) & (column < last) & (context > 0))


def rule_mask(a, item, queries, keys):
    if not a.causal:
        return torch.ones(queries, keys, dtype=torch.bool)
    context, targets = (0 if counts is None else int(counts[item]) for counts in (a.num_context, a.num_target))
    p, j, history = positions(queries, keys), torch.arange(keys), keys - targets
    if a.max_attn_len or a.min_full_attn_seq_len or a.contextual_seq_len:
        return ranked_mask(p, j, history, a.max_attn_len, a.min_full_attn_seq_len, a.contextual_seq_len)
    keep = j <= p
    keep[:context] |= j < history
    same_group = (j - history) // a.target_group_size == (p - history) // a.target_group_size
    return torch.where((p >= history) & (j >= history), (j <= p) & same_group, keep)


def corner(dense, item, queries, keys):
    """Indexes a sequence's part of a `[B or 1, N or 1, max queries, max keys]` tensor."""
    return item % len(dense), slice(None), slice(queries), slice(keys)


class History:
    """One sequence's forward pass, `[heads, queries, keys]` throughout."""

    def __init__(self, a, item, span, key_span):
        self.span, self.key_span, heads = span, key_span, a.q.shape[1]
        sizes = len(a.q[span]), len(a.k[key_span])
        self.bias_span = None if a.rab is None else corner(a.rab, item, *sizes)
        rab = torch.zeros(1, *sizes) if a.rab is None else a.rab[self.bias_span]
        self.inputs = [x.detach().double().requires_grad_() for x in (a.q[span], a.k[key_span], a.v[key_span], rab)]
        q, k, v = (by_head(x, heads) for x in self.inputs[:3])
        factor = (a.scale or 1 / max(a.max_seqlen_q, 1)) * rule_mask(a, item, *sizes).double()
        if a.mask is not None:
            factor = factor * a.mask[corner(a.mask, item, *sizes)]
        weights = factor * torch.nn.functional.silu(a.alpha * (q @ k.mT + self.inputs[3]))
        self.out = (weights @ v).transpose(0, 1)

        self.magnitudes, self.factor = [x.detach().abs() for x in (q, k, v)], factor.abs()
        self.logit_errors = F32_ERROR * abs(a.alpha) * (self.magnitudes[0] @ self.magnitudes[1].mT + rab.detach().abs())
        self.weight_errors = self.factor * self.logit_errors + F32_ERROR * weights.detach().abs()


def histories(a):
    spans = zip(from_offsets(a.seq_offset_q.tolist()), from_offsets(a.seq_offset_k.tolist()), strict=True)
    return (History(a, item, *pair) for item, pair in enumerate(spans))


def hstu_attention(a):
    out = Near.filled((*a.q.shape[:2], a.v.shape[2]), a.q.dtype)
    for history in histories(a):
        out[history.span] = history.out.detach(), (history.weight_errors @ history.magnitudes[2]).transpose(0, 1)
    return (out,)


def hstu_attention_backward(a):
    dq, dk, dv = (Near.filled(x.shape, x.dtype) for x in (a.q, a.k, a.v))
    has_drab = a.rab is not None and a.need_drab
    drab = Near.filled(a.rab.shape if has_drab else (0,), (a.q if a.rab is None else a.rab).dtype)

    def per_key_head(x):
        return x.unflatten(0, (a.k.shape[1], len(x) // a.k.shape[1])).sum(1).transpose(0, 1)

    for history in histories(a):
        grad = a.grad[history.span].double()
        gradients = torch.autograd.grad(history.out, history.inputs, grad)
        (q, k, v), grad = history.magnitudes, grad.abs().transpose(0, 1)
        errors = abs(a.alpha) * history.factor * (grad @ v.mT) * (F32_ERROR + history.logit_errors / 2)
        dq[history.span] = gradients[0], (errors @ k).transpose(0, 1)
        dk[history.key_span] = gradients[1], per_key_head(errors.mT @ q)
        dv[history.key_span] = gradients[2], per_key_head(history.weight_errors.mT @ grad)
        if has_drab:
            drab.value[history.bias_span] += gradients[3]
            drab.slack[history.bias_span] += errors.sum_to_size(gradients[3].shape)
    return dq, dk, dv, drab
