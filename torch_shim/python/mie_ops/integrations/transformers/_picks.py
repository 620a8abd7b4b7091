"""V3.2's and GLM's picks, as positions in the attention's cache, which keeps padding. B batch, S new tokens, K picks.

From transformers 5.26 the indexer's cache leaves padding out, and the model's mask is running counts of real tokens:
[B, capacity + 1], or one axis for packed sequences. Before, that cache keeps padding, and `build_mask` counts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as deepseek

from mie_ops.integrations._patching.errors import NEEDS_APPLY, UnsupportedError
from mie_ops.integrations._patching.versions import installed
from mie_ops.integrations.transformers._tokens import known, select

MODEL_COUNTS_TOKENS = installed("transformers") >= (5, 26)


@dataclass
class Counts:
    """Keeps what `build_mask` gives from a stock layer, which would index it as a square mask."""

    values: Tensor

    def __getitem__(self, _: Any) -> NoReturn:
        raise UnsupportedError(NEEDS_APPLY)


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None,
    device: torch.device,
    use_vmap: bool = False,
    **_: Any,
) -> Tensor:
    """Takes the arguments of an `AttentionMaskInterface` function. For packed sequences it gives their offsets."""
    if use_vmap:
        raise UnsupportedError("mie_ops attention supports no mask other than a causal one")
    if attention_mask is None and kv_length == q_length:
        rows, tokens = torch.arange(batch_size, device=device)[:, None], torch.arange(q_length, device=device)
        continues = mask_function(rows, 0, tokens[1:], tokens[:-1]).expand(batch_size, -1)
        if not known(continues):
            # One sequence ends at every token, to keep the shape fixed. Most are empty.
            ends = torch.where(pad(continues, (0, 1)), 0, rows * q_length + tokens + 1)
            return pad(ends.flatten().cummax(0).values, (1, 0))
    # A static cache's unused capacity is a prefix of negative counts.
    ends = torch.arange(-kv_length, 1, device=device) + q_offset + q_length
    if attention_mask is None:
        return ends.repeat(batch_size, 1)
    return torch.where(ends < 0, ends, pad(attention_mask.cumsum(1), (1, 0))[:, ends.clamp_min(0)])


def turned(
    indexer: Any, rotate: Callable[..., Any], query: Tensor, key: Tensor, angles: tuple[Tensor, Tensor], start: int = 0
) -> tuple[Tensor, Tensor]:
    """Both [B, S, heads, size], with their rotary channels from `start` on."""
    end = start + indexer.qk_rope_head_dim
    rotated = rotate(query[..., start:end], key[..., start:end], *angles, unsqueeze_dim=2)
    query, key = (
        torch.cat((x[..., :start], part, x[..., end:]), 3) for part, x in zip(rotated, (query, key), strict=True)
    )
    return query, key


def head_weights(indexer: Any, hidden_states: Tensor) -> Tensor:
    """f32 [B, S, heads]"""
    weights = indexer.weights_proj(hidden_states.to(indexer.weights_proj.weight.dtype)).float()
    return weights * (indexer.softmax_scale * indexer.n_heads**-0.5)


def store_and_pick(
    indexer: Any, query: Tensor, key: Tensor, weights: Tensor, mask: Tensor, cache: Any, kwargs: dict[str, Any]
) -> Tensor:
    """int32 [B, S, K] positions, or -1, for `query` [B, S, heads, size] and the new tokens' `key` [B, S, size]."""
    if mask.ndim > 2:
        raise UnsupportedError(f"the attention mask has {mask.ndim} axes; pass a 2D padding mask")
    if MODEL_COUNTS_TOKENS:
        stored = deepseek.prepare_indexer_keys(key, mask)
        if cache is not None:
            stored = cache.update_compressed_states(stored, indexer.layer_idx, mask, query.shape[1])
    else:
        stored = key if cache is None else cache.update_indexer(key, indexer.layer_idx)
    if mask.ndim == 1:
        return _select_packed(query, key, weights, _offsets(mask, kwargs), indexer.index_topk)

    positions = _positions(mask)
    if positions is None:
        return select(query, stored, weights, mask, indexer.index_topk)
    if not MODEL_COUNTS_TOKENS:
        # take_along_dim would fix the length in a compiled graph.
        rows = positions[:, 1:, None].clamp_max(stored.shape[1] - 1)
        stored = stored.gather(1, rows.expand(-1, -1, stored.shape[2]))
    ranks = select(query, stored, weights, mask, indexer.index_topk)
    return positions.int().gather(1, ranks.flatten(1) + 1).view_as(ranks)


def sequences(mask: Tensor, tokens: int, kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
    """For each sequence, where its real tokens lie among the B * S new ones."""
    if mask.ndim == 1:
        lengths = _offsets(mask, kwargs).diff().tolist()
        return torch.arange(sum(lengths), device=mask.device).split(lengths)
    real = mask[:, -tokens - 1 :].diff() > 0
    return real.flatten().nonzero()[:, 0].split(real.sum(1).tolist())


def _offsets(packed_mask: Tensor, kwargs: dict[str, Any]) -> Tensor:
    return kwargs["cu_seq_lens_q"] if MODEL_COUNTS_TOKENS else packed_mask


def _positions(counts: Tensor) -> Tensor | None:
    """[B, 1 + capacity]: -1, and then where each real token lies. None without padding."""
    capacity, minus_unused = counts.shape[1] - 1, counts[:, :1]
    if known(counts[:, -1:] == capacity + minus_unused):
        return None
    every_rank = torch.arange(-1, capacity, device=counts.device).repeat(counts.shape[0], 1)
    return torch.searchsorted(counts, every_rank, right=True) - 1 + minus_unused


def _select_packed(query: Tensor, key: Tensor, weights: Tensor, offsets: Tensor, top_k: int) -> Tensor:
    """For several sequences in a row, which start at `offsets` among all B * S tokens."""
    (batch, tokens), ends = query.shape[:2], offsets[1:]
    query, key, weights = query.flatten(0, 1), key.flatten(0, 1)[:, None].to(query.dtype), weights.flatten(0, 1)
    picks, _ = torch.ops.mie_ops.lightning_indexer(
        query, key, weights, ends, ends, None, "TND", "TND", top_k, return_value=False
    )
    starts = offsets[torch.searchsorted(ends, torch.arange(batch * tokens, device=ends.device), right=True)] % tokens
    return torch.where(picks < 0, -1, picks + starts.int()[:, None, None]).view(batch, tokens, top_k)
