"""The block estimate."""

import torch
from torch.nn.functional import pad

from references.expected import Between
from references.layouts import cdiv, diffusion_spans, tokens_first
from references.softmax import Softmax

TIE = 1e-5


def block_weights(query, key, a):
    """`[heads, query blocks, key blocks]`, and their largest relative error."""
    step, per_block = a.stride, a.sparse_size // a.stride
    rows, columns = cdiv(len(query), step), len(key) // step
    # Reversing each run of queries turns the antidiagonal sum into one long dot product.
    runs = pad(query, (0, 0, 0, 0, 0, -len(query) % step)).unflatten(0, (rows, step)).flip(1)
    key_runs = key[: columns * step].unflatten(0, (columns, step))
    chunk = cdiv(128, per_block) * per_block
    ends = (torch.arange(rows)[:, None] // chunk + 1) * chunk if a.causal else columns
    runs, key_runs = (x.transpose(1, 2).flatten(2) for x in (runs, key_runs))
    softmax = Softmax(runs, key_runs, a.scale_value, torch.arange(columns) < ends)
    query_blocks, key_blocks = cdiv(len(query), a.sparse_size), cdiv(len(key), a.sparse_size)
    weights = pad(softmax.weights, (0, key_blocks * per_block - columns, 0, query_blocks * per_block - rows))
    weights = weights.view(len(weights), query_blocks, per_block, key_blocks, per_block).sum((2, 4))
    return weights, 2 * softmax.log_sum_error.max()


def cut_off(weights, threshold, a):
    """`[heads, 1]` for one query block's `[heads, n]`."""
    heads, n = weights.shape
    ranked = weights.sort(descending=True).values
    reach, cut = torch.full((heads, 1), n), weights.new_zeros(heads, 1)
    if a.threshold < 1:
        reach = (ranked.cumsum(-1) < threshold * ranked.sum(-1, keepdim=True)).sum(-1, keepdim=True).clamp(max=n - 1)
        cut = ranked.gather(-1, reach)
    cap = float(torch.tensor(n, dtype=torch.float32) * torch.tensor(a.row_sparse, dtype=torch.float32))
    if n >= 10 and cap < n:
        cut = torch.where(reach > cap, ranked[:, max(int(cap) - 1, 0), None], cut)
    return cut


def kept_columns(weights, error, a):
    """The columns that must be kept, and those that may be."""
    if a.causal and weights.shape[1] <= 2:
        return True, True
    last = a.keep_recent or not a.causal
    weights = weights.clone()
    if last:
        weights[:, -1] = 0
    if a.keep_sink:
        weights[:, 0] = 0
    must, may = True, False
    for threshold in (a.threshold * (1 - error), a.threshold * (1 + error)):
        cut = cut_off(weights, threshold, a)
        near = (weights > cut * (1 - error) - TIE) & (weights < cut * (1 + error))
        in_doubt = near & (near.sum(-1, keepdim=True) > 1)
        keep = weights > cut - TIE
        must, may = must & keep & ~in_doubt, may | keep | in_doubt
    for bound in (must, may):
        bound[:, 0] = True
        bound[:, -1] |= last
    return must, may


def sparse_block_estimate(a):
    query = tokens_first(a.query, a.input_layout, a.num_heads)
    key = tokens_first(a.key, a.input_layout, a.num_key_value_heads)
    shape = (len(query), a.num_heads, cdiv(query.shape[1], a.sparse_size), cdiv(key.shape[1], a.sparse_size * 32) * 32)
    must, may = torch.zeros(2, *shape, dtype=torch.int8)
    spans = diffusion_spans(query, "BSND", a.actual_seq_lengths), diffusion_spans(key, "BSND", a.actual_seq_lengths_kv)
    for item, (span, key_span) in enumerate(zip(*spans, strict=True)):
        if len(query[span]) == 0 or len(key[key_span]) == 0:
            continue
        weights, error = block_weights(query[span], key[key_span], a)
        for row in range(weights.shape[1]):
            n = row + 1 if a.causal else weights.shape[2]
            must[item, :, row, :n], may[item, :, row, :n] = kept_columns(weights[:, row, :n], error, a)
    return Between(must, may), Between(must.sum(-1).int(), may.sum(-1).int())
