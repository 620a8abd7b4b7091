"""Softmax attention of one sequence, with the f32 error carried along. Scores are `[heads, queries, keys]`."""

import math

import torch

from references.expected import F32_ERROR
from references.layouts import by_head, grouped_product


class Softmax:
    """`counts` says how many times each key takes part. A sink is one more logit, which has no value.

    A sink of +inf takes all the weight, and a score of +inf is an overflow.
    """

    def __init__(self, query, key, scale, counts, sinks=None, bias=0.0):
        heads = query.shape[1]
        query, key, bias = by_head(query), by_head(key).mT, torch.as_tensor(bias, dtype=torch.float64)
        scores = (scale * grouped_product(query, key) + bias).masked_fill(counts == 0, -math.inf)
        scores = scores.masked_fill(scores == math.inf, math.nan)
        sinks = torch.full((heads,), -math.inf) if sinks is None else sinks
        sinks = sinks.double()[:, None, None].expand(heads, query.shape[1], 1)
        logits = torch.cat([scores, sinks], dim=-1)
        magnitudes = torch.cat([abs(scale) * grouped_product(query.abs(), key.abs()) + bias.abs(), sinks.abs()], dim=-1)
        magnitudes = magnitudes.masked_fill(logits == math.inf, 0)
        errors = (F32_ERROR * (1 + magnitudes)).masked_fill(logits == -math.inf, 0)

        self.maximum = logits.amax(-1, keepdim=True)
        terms = (logits - self.maximum.nan_to_num(neginf=0)).masked_fill(logits == math.inf, 0).exp()
        terms = torch.cat([terms[..., :-1] * counts, terms[..., -1:]], dim=-1)
        self.sum = terms.sum(-1, keepdim=True)
        shares = terms / self.sum.clamp(min=1)
        self.log_sum_error = (shares * errors).sum(-1, keepdim=True)
        self.maximum_error = (errors * (terms > 0.5)).amax(-1, keepdim=True)
        self.weights = shares[..., :-1]
        underflow = torch.finfo(torch.float32).smallest_normal * (self.weights > 0)
        self.weight_errors = self.weights * (errors[..., :-1] + self.log_sum_error) + underflow

    def round_weights(self, dtype):
        """Only a weight that lies next to a rounding boundary stays in doubt."""
        low, high = ((self.weights + sign * self.weight_errors).to(dtype).double() for sign in (-1, 1))
        self.weights = self.weights.to(dtype).double()
        self.weight_errors = high - low + F32_ERROR * self.weights

    def scale_weights(self, factors):
        self.weights, self.weight_errors = self.weights * factors, self.weight_errors * factors

    def output(self, value):
        """The value and slack, `[queries, heads, size]`."""
        pairs = (self.weights, by_head(value)), (self.weight_errors, by_head(value).abs())
        return tuple(grouped_product(*pair).transpose(0, 1) for pair in pairs)

    def log_sum_exp(self):
        """The value and slack, `[queries, heads, 1]`."""
        value = self.maximum + self.sum.log()
        return value.transpose(0, 1), (self.log_sum_error + F32_ERROR * self.sum.log1p()).transpose(0, 1)

    def terms(self):
        """The value and slack, `[queries, heads, 2]`, of the maximum and the sum. Both are 0 for an empty softmax."""
        pairs = (self.maximum, self.sum), (self.maximum_error, self.sum * (self.log_sum_error + self.maximum_error))
        return tuple(torch.cat(pair, -1).masked_fill(self.maximum == -math.inf, 0).transpose(0, 1) for pair in pairs)
