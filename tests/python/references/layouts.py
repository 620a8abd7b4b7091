"""Finds each sequence in a batch. An index from here selects that sequence's `[tokens, heads, size]`."""

from itertools import pairwise

import torch


def cdiv(count, size):
    return -(-count // size)


def from_offsets(offsets):
    return [(slice(start, end),) for start, end in pairwise(offsets)]


def from_lengths(lengths):
    return [(item, slice(0, length)) for item, length in enumerate(lengths)]


def offset_spans(tensor, offsets, lengths):
    """Packed sequences have `[B + 1]` offsets. Lengths shorten either kind."""
    if offsets is None:
        return deepseek_spans(tensor, "BSND", lengths)
    lengths = offsets.diff() if lengths is None else lengths
    return [(slice(start, start + length),) for start, length in zip(offsets.tolist(), lengths.tolist(), strict=False)]


def deepseek_spans(tensor, layout, lengths):
    """TND lengths are running totals without the leading 0."""
    if layout == "TND":
        return from_offsets([0, *lengths.tolist()])
    return from_lengths([tensor.shape[1]] * len(tensor) if lengths is None else lengths.tolist())


def deepseek_rows(cache, layout, lengths, table=None):
    """Each sequence's stored rows. Those behind a stale table entry are arbitrary."""
    if layout != "PA_BSND":
        return [cache[span].double() for span in deepseek_spans(cache, layout, lengths)]
    page, positions = cache.shape[1], [torch.arange(length) for length in lengths.tolist()]
    pages = table.long().clamp(0, len(cache) - 1)
    return [cache[pages[item, at // page], at % page].double() for item, at in enumerate(positions)]


def tokens_first(tensor, layout, heads=None):
    """A view of a diffusion tensor as BSND, or TND as it is."""
    if layout == "BSH":
        return tensor.unflatten(2, (heads, tensor.shape[2] // heads))
    return tensor.transpose(1, 2) if layout == "BNSD" else tensor


def diffusion_spans(view, layout, lengths):
    """Lengths are per item in every layout. A padded batch may have none, or one for all."""
    if layout == "TND":
        return from_offsets(torch.tensor([0, *(lengths or [])]).cumsum(0).tolist())
    lengths = lengths or [view.shape[1]]
    return from_lengths(lengths * len(view) if len(lengths) == 1 else lengths)


def by_head(rows, heads=None):
    """`[tokens, heads, size]` as float64 `[heads, tokens, size]`. To reach `heads`, each is repeated for its group."""
    rows = rows.double().transpose(0, 1)
    return rows if heads is None else rows.repeat_interleave(heads // len(rows), dim=0)


def grouped_product(left, right):
    """`[heads, m, k] @ [key heads, k, n]`, where consecutive heads share a key head."""
    groups = left.unflatten(0, (len(right), len(left) // len(right)))
    return torch.einsum("cgmk,ckn->cgmn", groups, right).flatten(0, 1)


def positions(queries, keys):
    """`[queries, 1]` absolute positions, with the last query at the last key."""
    return torch.arange(keys - queries, keys)[:, None]
