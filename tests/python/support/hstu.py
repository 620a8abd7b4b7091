"""Valid calls of HSTU. Keywords that the builder does not know go to the operator."""

import math

import torch

from support.call import Call
from support.packing import LENGTHS, packings, stack_padded


def hstu(
    lengths=LENGTHS, dtype=torch.bfloat16, heads=4, key_heads=1, size=24, value_size=None, spare=2, bias=False,
    masked=False, counts=False, backward=False, **rest,
):  # fmt: skip
    queries, keys = packings(lengths, "TND", spare=spare)
    value_size = value_size or size

    def per_score(name):
        sources = zip(lengths, queries.generators(name), strict=True)
        parts = [torch.randn(heads, *pair, generator=source) for pair, source in sources]
        return stack_padded(parts, (heads, queries.longest, keys.longest), math.nan, dtype)

    arguments = {
        "q": queries.random("query", heads, size, dtype=dtype),
        "k": keys.random("key", key_heads, size, dtype=dtype),
        "v": keys.random("value", key_heads, value_size, dtype=dtype),
        "seq_offset_q": queries.offset_tensor(),
        "seq_offset_k": keys.offset_tensor(),
        "max_seqlen_q": queries.longest,
        "max_seqlen_k": keys.longest,
        "rab": per_score("rab") if bias else None,
        "mask": per_score("mask") > -0.5 if masked else None,
        "alpha": size**-0.5,
        "scale": 0.3,
    }
    if counts:
        tokens = torch.tensor(queries.lengths, dtype=torch.int32)
        arguments |= {"causal": True, "num_context": tokens // 5, "num_target": tokens // 2, "target_group_size": 3}
    if not backward:
        return Call("hstu_attention", queries.take_each, **arguments | rest)

    def sequence(outputs, item):
        drab = [outputs[3][item, :, : lengths[item][0], : lengths[item][1]]] if bias else []
        return [queries.take(outputs[0], item), *keys.take_each(outputs[1:3], item), *drab]

    grad = queries.random("grad", heads, value_size, dtype=dtype)
    return Call("hstu_attention_backward", sequence, **{"grad": grad} | arguments | rest)
