"""The attention and mask functions that `transformers` knows as "mie_ops"."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.utils.deprecation import deprecate_kwarg

import mie_ops
from mie_ops._functions.dense import dense_attention
from mie_ops.integrations._patching.errors import NEEDS_APPLY, UnsupportedError
from mie_ops.integrations.transformers import _picks
from mie_ops.integrations.transformers._losses import Lesson
from mie_ops.integrations.transformers._window import Compressed, Window

NAME = "mie_ops"

# As on the forwards that ours replace.
accept_old_cache_name = deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Window | Tensor | None,
    scaling: float,
    dropout: float = 0.0,
    indices: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    s_aux: Tensor | None = None,
    compressed: Compressed | None = None,
    every_earlier_key: bool = False,
    picked: Tensor | None = None,
    output_attentions: bool = False,
    is_patched: bool = False,
    lesson: Lesson | None = None,
    places: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Attends to the keys in `indices` [B, S, K] or `picked` [B, 1, S, L], to a window, or to `every_earlier_key`.

    As the interface has it, inputs are [B, heads, tokens, size] and the output is [B, tokens, heads, size]. A dense
    `lesson` is about the tokens at `places`.
    """
    if not is_patched:
        raise UnsupportedError(NEEDS_APPLY)
    if dropout:
        raise UnsupportedError(
            f"attention dropout is {dropout}, but mie_ops attention has none; set it to 0, or call eval()"
        )
    if output_attentions:
        raise UnsupportedError("output_attentions is not supported: mie_ops never forms the attention weights")

    def by_token(x: Tensor) -> Tensor:
        return x.transpose(1, 2).to(query.dtype)

    if isinstance(attention_mask, Window) and s_aux is not None:
        rows = by_token(key).squeeze(2)
        return attention_mask.attend(by_token(query), rows, s_aux, scaling, compressed, lesson), None
    if every_earlier_key and lesson is not None and places is not None:
        output, lse = torch.ops.mie_ops.attention(query, key, value, is_causal=True, scale=scaling)
        lesson.over_earlier_keys(places, by_token(query), by_token(key), lse, scaling)
        return by_token(output), None
    if every_earlier_key or picked is not None:
        return by_token(dense_attention(query, key, value, scaling, picked, every_earlier_key)), None
    if indices is None:
        raise UnsupportedError(
            f"{type(module).__name__} got a mask that mie_ops attention does not support; pass a 2D padding mask, "
            f'and leave the attention implementation at "{NAME}"'
        )
    inputs = {"query": query, "key": key, "query_rope": query_rope, "key_rope": key_rope}
    given: dict[str, Any] = {name: by_token(x) for name, x in inputs.items() if x is not None}
    given |= {"scale_value": scaling, "sinks": s_aux}
    # The indexer has applied causality already, but Ascend's kernels count a query's picks by the mask.
    output, maxima, sums = mie_ops.npu_sparse_flash_attention(
        **given,
        value=None if value is key else by_token(value),
        sparse_indices=indices.unsqueeze(2),
        sparse_mode=3,
        return_softmax_lse=lesson is not None,
    )
    if lesson is not None:
        lesson.over_lists(slice(None), indices, given, (maxima, sums))
    return output, None


def run_attention(module: Any, *tensors: Any, **kwargs: Any) -> Tensor:
    """Calls the function registered under our name, as a model calls its own."""
    dropout = module.attention_dropout if module.training else 0.0
    return _FUNCTIONS[NAME](module, *tensors, scaling=module.scaling, dropout=dropout, is_patched=True, **kwargs)[0]


def build_mask(**arguments: Any) -> Window | _picks.Counts:
    is_causal_mask = arguments.get("local_size") is None and not _picks.MODEL_COUNTS_TOKENS
    return _picks.Counts(_picks.build_mask(**arguments)) if is_causal_mask else Window.build(**arguments)


_FUNCTIONS = AttentionInterface()
AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, build_mask)
