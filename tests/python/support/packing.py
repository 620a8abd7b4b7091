"""Lays random sequences out as a batch, with NaN wherever no sequence is.

A sequence's data depends only on its own pair of lengths, so it is the same among any batch mates and in any layout.
"""

import math
import zlib
from itertools import accumulate

import torch

from references.layouts import cdiv, tokens_first

# Query and key lengths: a prefill, a decoding step, more queries than keys, and a continued prefill.
LENGTHS = [(19, 19), (1, 70), (9, 4), (13, 101)]
# Stands where nothing may be read.
JUNK = 2**31 - 1


def generator(*seed):
    return torch.Generator().manual_seed(zlib.crc32(repr(seed).encode()))


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=generator(seed, shape)).to(dtype)


def stack_padded(parts, shape, fill, dtype):
    """`[len(parts), *shape]`, with each part in a corner."""
    stacked = torch.full((len(parts), *shape), fill, dtype=dtype)
    for item, part in enumerate(parts):
        stacked[item][tuple(map(slice, part.shape))] = part
    return stacked


class Packing:
    """The queries or the keys of a batch. `spare` rows follow the longest sequence, or the last for TND."""

    def __init__(self, layout, lengths, pairs, spare=0, page=16):
        self.layout, self.lengths, self.spare, self.page = layout, list(lengths), spare, page
        self.seeds = [(pair, pairs[at + 1 :].count(pair)) for at, pair in enumerate(pairs)]
        self.offsets = list(accumulate(self.lengths, initial=0))
        if layout == "TND" and (earlier := sum(self.offsets[:-1])):
            # With room for the sum of the totals, they could be lengths, and may be refused.
            self.spare = min(spare, earlier - 1)
        self.longest = max(self.lengths, default=0) + spare
        self.table = None
        if layout == "PA_BSND":
            counts = [cdiv(length, page) for length in self.lengths]
            self.pages = sum(counts) + 2
            shuffled = torch.randperm(self.pages, generator=generator(counts)).split([*counts, 2])
            self.table = stack_padded(shuffled[:-1], [max(counts, default=0) + 1], -1, torch.int32)

    def generators(self, name):
        return [generator(name, seed) for seed in self.seeds]

    def pack(self, parts, row_shape, dtype, fill=math.nan):
        if self.layout == "TND":
            return torch.cat([*parts, torch.full((self.spare, *row_shape), fill)]).to(dtype)
        if self.layout == "PA_BSND":
            cache = torch.full((self.pages, self.page, *row_shape), fill, dtype=dtype)
            for item, part in enumerate(parts):
                cache[self.slots(item, torch.arange(len(part)))] = part.to(dtype)
            return cache
        padded = stack_padded(parts, (self.longest, *row_shape), fill, dtype)
        return padded.flatten(2) if self.layout == "BSH" else tokens_first(padded, self.layout).contiguous()

    def random(self, name, *row_shape, dtype):
        sources = zip(self.lengths, self.generators(name), strict=True)
        return self.pack([torch.randn(n, *row_shape, generator=source) for n, source in sources], row_shape, dtype)

    def slots(self, item, positions):
        """Indexes a paged cache."""
        return self.table[item, positions // self.page].long(), positions % self.page

    def take(self, tensor, item):
        if self.layout == "TND":
            return tensor[self.offsets[item] : self.offsets[item + 1]]
        return tokens_first(tensor, self.layout, 1)[item, : self.lengths[item]]

    def take_each(self, outputs, item):
        return [self.take(output, item) for output in outputs]

    def length_tensor(self):
        """Running totals for TND, otherwise lengths."""
        return torch.tensor(self.offsets[1:] if self.layout == "TND" else self.lengths, dtype=torch.int32)

    def offset_tensor(self):
        return torch.tensor(self.offsets, dtype=torch.int32)


def packings(lengths, layout, key_layout=None, spare=0, page=16):
    """For the queries and for the keys."""
    layouts = enumerate((layout, key_layout or layout))
    return [Packing(name, [pair[side] for pair in lengths], lengths, spare, page) for side, name in layouts]


def uniform_packings(lengths, layout):
    """For operators that take no lengths: every sequence has those of the last."""
    return [Packing(layout, [pair[side] for pair in lengths[-1:]] * len(lengths), lengths) for side in (0, 1)]
