"""The lightning indexer and its gradient."""

import math
from types import SimpleNamespace

import torch

from references.caches import by_tile, views
from references.expected import F32_ERROR, Near, check_form, require
from references.layouts import by_head, deepseek_rows, deepseek_spans, grouped_product


def head_products(query, key):
    """`[heads, queries, keys]`"""
    return grouped_product(by_head(query), by_head(key).mT)


def scores(query, key, weights):
    """`[queries, key heads, keys]`"""
    weighted = weights.T[..., None] * head_products(query, key).relu()
    return weighted.unflatten(0, (key.shape[1], query.shape[1] // key.shape[1])).sum(1).transpose(0, 1)


class Selection:
    """The best keys of each row, in order, where keys whose scores are within `slack` may swap."""

    def __init__(self, all_scores, count):
        self.scores = all_scores.value
        self.slack = all_scores.slack.nan_to_num().amax(-1, keepdim=True)
        best, order = self.scores.sort(descending=True, stable=True)
        self.best = best[..., :count]
        self.indices = order[..., :count].masked_fill(self.best == -math.inf, -1).int()

    def check(self, actual):
        check_form(actual, self.indices.shape, torch.int32)
        filled = self.indices >= 0
        require(torch.where(filled, actual >= 0, actual == -1), lambda at: f"{actual[at]} for {self.indices[at]}")
        ordered = actual.sort().values
        require((ordered.diff() > 0) | (ordered[..., 1:] == -1), lambda at: f"{ordered[at]} is picked twice")
        picked = self.scores.gather(-1, actual.clamp(min=0).long())
        near = ((picked - self.best).abs() <= 2 * self.slack) | (picked.isnan() & self.best.isnan())
        require(near | ~filled, lambda at: f"key {actual[at]} scores {picked[at]}, but that rank has {self.best[at]}")


def lightning_indexer(a):
    spans = deepseek_spans(a.query, a.layout_query, a.actual_seq_lengths_query)
    rows, scale, _ = views(a.key, a.key_format) if a.key_format else (a.key, a.key_dequant_scale, None)
    dtype, all_weights = (
        a.query.dtype if scale is None else torch.float32,
        a.weights.reshape(a.query.shape[:-1]).double(),
    )
    if a.query_dequant_scale is not None:
        all_weights = all_weights * by_tile(a.query_dequant_scale, a.query)[..., 0].double()
    scale = torch.ones(*rows.shape[:-1], 1) if scale is None else by_tile(scale, rows)
    keys, scales = (
        deepseek_rows(x.double(), a.layout_key, a.actual_seq_lengths_key, a.block_table) for x in (rows, scale)
    )
    width = max([a.sparse_count, *map(len, keys)])
    every = Near.filled((*a.query.shape[:-2], a.key.shape[-2], width), dtype, -math.inf)
    for item, (span, key) in enumerate(zip(spans, keys, strict=True)):
        query, weights = a.query[span].double(), all_weights[span]
        scale = scales[item][..., 0].T
        residual = len(query) % a.cmp_ratio if a.cmp_residual is None else int(a.cmp_residual[item])
        tokens = len(key) * a.cmp_ratio + residual
        seen = tokens - len(query) + 1 + torch.arange(len(query)) if a.sparse_mode == 3 else torch.tensor([tokens])
        hidden = torch.arange(len(key)) >= (seen // a.cmp_ratio)[:, None, None]
        every[(*span, ..., slice(len(key)))] = (
            (scores(query, key, weights) * scale).masked_fill(hidden, -math.inf),
            F32_ERROR * (scores(query.abs(), key.abs(), weights.abs()) * scale.abs()).masked_fill(hidden, 0),
        )
    selection = Selection(every, a.sparse_count)
    values = Near(selection.best, selection.slack, dtype)
    return selection, values if a.return_value else Near.filled((0,), dtype)


def npu_lightning_indexer(a):
    rest = {"sparse_count": a.selected_count, "cmp_ratio": 1, "cmp_residual": None, "return_value": False}
    rest |= dict.fromkeys(("query_dequant_scale", "key_dequant_scale", "key_format"))
    return lightning_indexer(SimpleNamespace(**vars(a), **rest))[:1]


def score_gradients(query, key, weights, per_key, magnitudes, given_errors):
    """dq, dk and dweights with their slack, from the scores' gradient, its terms' magnitudes and its own error."""
    heads, key_heads = query.shape[1], key.shape[1]
    inputs = [x.detach().double().requires_grad_() for x in (query, key, weights)]
    dq, dk, dw = torch.autograd.grad(scores(*inputs), inputs, per_key)

    products = head_products(query.detach(), key.detach())
    query, key, weights = (x.detach().abs() for x in inputs)
    product_errors = F32_ERROR * head_products(query, key)
    magnitudes, given_errors = by_head(magnitudes, heads), by_head(given_errors, heads)
    # Next to the ReLU's kink, a whole term may come or go.
    in_doubt = (products.abs() <= product_errors) & (products != 0)
    errors = weights.T[..., None] * ((F32_ERROR * magnitudes + given_errors) * (products > 0) + magnitudes * in_doubt)
    key_errors = (errors.mT @ query.transpose(0, 1)).unflatten(0, (key_heads, heads // key_heads)).sum(1)
    return (
        (dq, grouped_product(errors, by_head(key)).transpose(0, 1)),
        (dk, key_errors.transpose(0, 1)),
        (dw, (magnitudes * product_errors + given_errors * products.relu()).sum(-1).T),
    )


def lightning_indexer_grad(a):
    dq, dk = Near.filled(a.query.shape, a.query.dtype), Near.filled(a.key.shape, a.key.dtype)
    dw = Near.filled(a.query.shape[:-1], a.weights.dtype)
    per_pick = (*a.query.shape[:-2], a.key.shape[-2], a.dy.shape[-1])
    query_spans = deepseek_spans(a.query, a.layout, a.actual_seq_lengths_query)
    for span, key_span in zip(query_spans, deepseek_spans(a.key, a.layout, a.actual_seq_lengths_key), strict=True):
        inputs = a.query[span], a.key[key_span], a.weights.reshape(dw.value.shape)[span]
        indices, dy = a.sparse_indices.reshape(per_pick)[span].long(), a.dy.reshape(per_pick)[span].double()
        # Empty slots go to one more column, which is then dropped.
        keys = len(inputs[1])
        columns, blank = indices.masked_fill(indices < 0, keys), dy.new_zeros(*dy.shape[:2], keys + 1)
        per_key, magnitudes = (blank.scatter_add(2, columns, x)[..., :-1] for x in (dy, dy.abs()))
        dq[span], dk[key_span], dw[span] = score_gradients(*inputs, per_key, magnitudes, torch.zeros_like(per_key))
    return dq, dk, dw.map(lambda x: x.reshape(a.weights.shape))
